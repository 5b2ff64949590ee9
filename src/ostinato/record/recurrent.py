"""Chooses how a recurrent layer is recorded.

At fixed sizes torch's unrolled cells are fastest, since they fuse with what is around them. Once
its sizes have changed, a layer runs as `ostinato::recur`, which serves them all. So does a layer
on a packed sequence, whose packing and padding become gathers, since torch's read the lengths.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ostinato._torch import ambient
from ostinato._torch import recording as private
from ostinato.ir.cells import CELLS
from ostinato.ir.recurrence import ALL, is_worth_a_kernel, places, recur
from ostinato.record.scalars import numbers

_MAX_CELLS, _MAX_CELL_WORK = 128, 1 << 20
_RATE = 5  # the place of the dropout rate, for a sequence that is not packed
_FLOATS = torch.float32, torch.float64

Dropout = Callable[[Tensor, Any], Tensor]


class Recurrent:
    """Runs the recurrent layers of one call."""

    def __init__(self) -> None:
        #: Notes the number at a path, and says whether it has ever differed. Only `jit` has one.
        self.changes: Callable[[str, int], bool] | None = None
        self._calls = 0

    def __call__(self, func: Any, drop: Dropout, /, *args: Any, **kwargs: Any) -> Any:
        """Run `func`. `drop` is a dropout whose rate may be a proxy."""
        name, rate = func.__name__, args[_RATE] if len(args) > _RATE else None
        if numbers.value_of(rate) and not kwargs and ambient.saved_tensor_hooks() is None:
            before, after = numbers.pin_all((args[:_RATE], args[_RATE + 1 :]))
            if _suits(name, args := (*before, rate, *after)):
                return _padded_layers(name, drop, *args)
        args, kwargs = numbers.pin_all(args), numbers.pin_all(kwargs)
        if ambient.saved_tensor_hooks() is not None or not args:
            # A checkpoint may recompute unrecorded, and must then save the same tensors.
            return func(*args, **kwargs)
        if self._has_changed(args[0]) and not kwargs and _suits(name, args):
            return _padded_layers(name, drop, *args)
        if name == "lstm" and _is_small(args) and not torch.is_autocast_enabled("cpu"):
            with private.WithoutMkldnn():  # Fused cells are faster than oneDNN's.
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def packed(self, name: str, drop: Dropout, args: Sequence[Any]) -> Any:
        """Run a function that makes or takes a packed sequence, or return None to leave it."""
        if self.changes is None or len(args) < 3 or ambient.saved_tensor_hooks() is not None:
            return None
        x, counts, *rest = args
        if not (_is_plain(x) and _is_plain(counts) and counts.dtype == torch.int64):
            return None
        if counts.dim() != 1 or not (x.dim() and x.numel() and counts.numel()) or _is_transformed():
            return None
        if name == "_pack_padded_sequence":
            return _pack(x, counts, *numbers.pin_all(rest))
        if name == "_pad_packed_sequence":
            return _pad(x, counts, *numbers.pin_all(rest)) if len(rest) == 3 else None
        rest = [arg if at == _RATE - 1 else numbers.pin_all(arg) for at, arg in enumerate(rest)]
        if not _suits(name, (x, *rest, False), is_packed=True):
            return None
        batch = (rest[0][0] if name == "lstm" else rest[0]).shape[1]
        if not _are_counts(counts, x.shape[0], counts[0] == batch):
            return None
        return _layers(name, drop, x, counts, *rest)

    def _has_changed(self, sequence: Tensor) -> bool:
        if self.changes is None or sequence.is_nested:
            return False
        self._calls += 1
        found = [
            type(size) is not int or self.changes(f"<recurrent call {self._calls}>[{dim}]", size)
            for dim, size in enumerate(sequence.shape[:2])
        ]
        return any(found)


def _is_small(args: Sequence[Any]) -> bool:
    sequence, state = args[0], args[1] if len(args) > 1 else None
    if not (isinstance(state, list | tuple) and sequence.dtype == torch.float32):
        return False
    layers, batch, hidden = state[-1].shape
    cells = layers * sequence.numel() // max(sequence.shape[-1] * batch, 1)
    return cells <= _MAX_CELLS and batch * hidden**2 <= _MAX_CELL_WORK


def _is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cpu and x.layout == torch.strided and not x.is_nested


def _is_transformed() -> bool:
    return private.transforms_are_active() or ambient.forward_level() >= 0


def _never_rise(counts: Tensor) -> Tensor:
    return ((counts == counts.cummin(0).values) & (counts > 0)).all()


def _are_counts(counts: Tensor, rows: int, more: Tensor | bool = True) -> bool:
    """Return whether these are the batch sizes of so many packed rows. It becomes a check."""
    return bool(_never_rise(counts) & (counts.sum() == rows) & (counts[0] <= rows) & more)


def _pack(x: Tensor, lengths: Tensor, batch_first: Any) -> tuple[Tensor, Tensor] | None:
    if x.dim() < 2 or type(batch_first) is not bool:
        return None
    x = x.transpose(0, 1) if batch_first else x
    steps, batch = x.shape[:2]
    if lengths.shape[0] != batch or not (_never_rise(lengths) & (lengths[0] <= steps)):
        return None
    is_live = torch.arange(steps, device=x.device)[:, None] < lengths
    counts = is_live.sum(1)
    return x[is_live.nonzero().unbind(1)].contiguous(), counts[counts > 0]


def _pad(x: Tensor, counts: Tensor, batch_first: Any, fill: Any, steps: Any) -> Any:
    if not (x.dtype in _FLOATS or fill == 0) or not _are_counts(counts, x.shape[0]):
        return None
    if type(batch_first) is not bool or steps < counts.shape[0]:
        return None
    batch = int(counts[0])
    is_live, rows = places(pad(counts, (0, steps - counts.shape[0])), x.shape[0], batch)
    padded = x.index_select(0, rows.flatten()).view(steps, batch, *x.shape[1:])
    padded = padded.masked_fill(~is_live.view(steps, batch, *[1] * (x.dim() - 1)), fill)
    return padded.transpose(0, 1) if batch_first else padded, is_live.sum(0)


def _suits(name: str, args: Sequence[Any], is_packed: bool = False) -> bool:
    """Return whether the call is valid, has plain CPU tensors, and gains by the kernel."""
    if _is_transformed() or torch.is_autocast_enabled("cpu") or len(args) != 9:
        return False
    x, first, weights, has_biases, layers, dropout, _, both_ways, batch_first = args
    if type(has_biases) is not bool or not 0 <= dropout <= 1:
        return False
    states, cell = first if name == "lstm" else [first], CELLS[name]
    if x.dtype not in _FLOATS or len(states) != cell.states:
        return False
    for each in (x, *states, *weights):
        if not (each.is_cpu and each.dtype == x.dtype and each.layout == torch.strided):
            return False
    if x.dim() != 3 - is_packed or states[0].dim() != 3:
        return False
    batch = states[0].shape[1] if is_packed else x.shape[not batch_first]
    width, ways = states[0].shape[2], 1 + both_ways
    rows = cell.gates * width
    expected = [(layers * ways, batch, width)] * cell.states
    for layer in range(layers):
        taken = ways * width if layer else x.shape[-1]
        expected += [(rows, taken), (rows, width), *[(rows,)] * 2 * has_biases] * ways
    fits = [tuple(each.shape) for each in (*states, *weights)] == expected
    is_long = is_packed or x.shape[batch_first] > 1
    if not (fits and is_long and width > 0 and layers > 0 and batch > 0):
        return False
    return is_worth_a_kernel(rows * width * x.dtype.itemsize, batch, is_packed)


def _padded_layers(name: str, drop: Dropout, x: Tensor, *rest: Any) -> Any:
    *rest, batch_first = rest  # type: ignore[assignment]
    x = x.transpose(0, 1) if batch_first else x
    steps, batch, width = x.shape
    counts = torch.full((steps,), ALL, device=x.device)
    rows, *lasts = _layers(name, drop, x.contiguous().view(steps * batch, width), counts, *rest)
    x = rows.view(steps, batch, rows.shape[1])
    return x.transpose(0, 1) if batch_first else x, *lasts


def _layers(name: str, drop: Dropout, x: Tensor, counts: Tensor, *rest: Any) -> Any:
    first, weights, has_biases, layers, dropout, is_training, both_ways = rest
    firsts = iter(torch.stack(first, 1).unbind() if name == "lstm" else first.split(1))
    supply, lasts = iter(weights), []
    for layer in range(layers):
        if layer and is_training and dropout:
            x = drop(x, dropout)
        outputs = []
        for reverse in (False, True)[: 1 + both_ways]:
            of_inputs, weight = next(supply), next(supply)
            inputs = linear(x, of_inputs, next(supply) if has_biases else None)
            bias = next(supply) if has_biases else weight.new_zeros(weight.shape[0])
            output, last, _ = recur(name, reverse, inputs, weight, bias, next(firsts), counts)
            outputs.append(output)
            lasts.append(last.unbind())
        x = torch.cat(outputs, 1) if both_ways else outputs[0]
    return x, *map(torch.stack, zip(*lasts))

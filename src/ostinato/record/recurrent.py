"""Chooses how a recurrent layer is recorded.

At fixed sizes torch's unrolled cells are fastest, since they fuse with what is around them. Once
its sizes have changed, a layer runs as `ostinato::recur`, which serves them all.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import ambient
from ostinato._torch import recording as private
from ostinato.ir.cells import CELLS
from ostinato.ir.recurrence import recur
from ostinato.record.scalars import numbers

# The bytes of a weight that stays in the second cache. With a larger one, eager is as fast.
_MAX_WEIGHT = 1 << 18
_MAX_CELLS, _MAX_CELL_WORK = 128, 1 << 20
_RATE = 5  # the place of the dropout rate, for a sequence that is not packed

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
                return _layers(name, drop, *args)
        args, kwargs = numbers.pin_all(args), numbers.pin_all(kwargs)
        if ambient.saved_tensor_hooks() is not None or not args:
            # A checkpoint may recompute unrecorded, and must then save the same tensors.
            return func(*args, **kwargs)
        if self._has_changed(args[0]) and not kwargs and _suits(name, args):
            return _layers(name, drop, *args)
        if name == "lstm" and _is_small(args) and not torch.is_autocast_enabled("cpu"):
            with private.WithoutMkldnn():  # Fused cells are faster than oneDNN's.
                return func(*args, **kwargs)
        return func(*args, **kwargs)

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


def _suits(name: str, args: Sequence[Any]) -> bool:
    """Return whether the call is valid, and has an unpacked sequence of plain CPU tensors."""
    is_transformed = private.transforms_are_active() or ambient.forward_level() >= 0
    if is_transformed or torch.is_autocast_enabled("cpu") or len(args) != 9:
        return False
    x, first, weights, has_biases, layers, dropout, _, both_ways, batch_first = args
    if type(has_biases) is not bool or not 0 <= dropout <= 1:
        return False
    states, cell = first if name == "lstm" else [first], CELLS[name]
    if x.dtype not in (torch.float32, torch.float64) or len(states) != cell.states:
        return False
    for each in (x, *states, *weights):
        if not (each.is_cpu and each.dtype == x.dtype and each.layout == torch.strided):
            return False
    if x.dim() != 3 or states[0].dim() != 3:
        return False
    steps, batch = x.shape[batch_first], x.shape[not batch_first]
    width, ways = states[0].shape[2], 1 + both_ways
    rows = cell.gates * width
    expected = [(layers * ways, batch, width)] * cell.states
    for layer in range(layers):
        taken = ways * width if layer else x.shape[2]
        expected += [(rows, taken), (rows, width), *[(rows,)] * 2 * has_biases] * ways
    fits = [tuple(each.shape) for each in (*states, *weights)] == expected
    is_small = 0 < rows * width * x.dtype.itemsize <= _MAX_WEIGHT
    return fits and is_small and layers > 0 and steps > 1 and batch > 0


def _layers(
    name: str, drop: Dropout, x: Tensor, first: Any, weights: Sequence[Tensor], *settings: Any
) -> Any:
    has_biases, layers, dropout, is_training, both_ways, batch_first = settings
    firsts = iter(torch.stack(first, 1).unbind() if name == "lstm" else first.split(1))
    supply, lasts = iter(weights), []
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        if layer and is_training and dropout:
            x = drop(x, dropout)
        x, outputs = x.contiguous(), []
        for reverse in (False, True)[: 1 + both_ways]:
            of_inputs, weight = next(supply), next(supply)
            inputs = torch.nn.functional.linear(x, of_inputs, next(supply) if has_biases else None)
            bias = next(supply) if has_biases else weight.new_zeros(weight.shape[0])
            output, last, _ = recur(name, reverse, inputs, weight, bias, next(firsts))
            outputs.append(output)
            lasts.append(last.unbind())
        x = torch.cat(outputs, 2) if both_ways else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts))

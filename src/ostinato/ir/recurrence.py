"""The operator `ostinato::recur`, which is a recurrent layer's loop over steps, and its gradient.

Torch unrolls that loop, which fixes the number of steps. The products that need no loop stay
outside these operators: the projection of the inputs, and the gradients of the weights.

The sequences are packed: each step has a row for each of the first `counts[step]` sequences, or for
all of them if there are no more.

| tensor | sizes |
|---|---|
| `inputs`, already projected | rows, gates * width |
| `weight` and `bias`, which project the hidden state | gates * width, width; gates * width |
| `first` and `last`, the states | states, batch, width |
| `counts` | steps |
| `outputs` | rows, width |
| `saved`: each row's old states, then what its cell keeps | rows, states + kept, width |
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.ops import below_autograd
from ostinato.ir.cells import CELLS, Functions

_library = torch.library.Library("ostinato", "FRAGMENT")
_LAYER = (
    "str cell, bool reverse, Tensor inputs, Tensor weight, Tensor bias, Tensor first, Tensor counts"
)
_library.define(f"recur({_LAYER}) -> (Tensor outputs, Tensor last, Tensor saved)")
_library.define(
    f"recur_backward({_LAYER}, Tensor saved, Tensor of_outputs, Tensor of_last)"
    " -> (Tensor of_inputs, Tensor of_projections, Tensor of_first, Tensor hidden)"
)
recur = torch.ops.ostinato.recur.default
#: It also gives the hidden state that each step began with, and the gradient of its projection.
recur_backward = torch.ops.ostinato.recur_backward.default

_OF_TENSORS = Functions(torch.sigmoid, torch.tanh, torch.where)

#: A count of sequences that no batch exceeds.
ALL = 1 << 62
# Threads share out only sequences, so many to each. With a weight of up to these bytes, the kernel
# beats eager even if there are too few for all threads.
_SEQUENCES, _SMALL_WEIGHT, _SMALL_IF_PACKED = 6, 1 << 18, 1 << 22

Tensors = tuple[Tensor, ...]


def is_worth_a_kernel(weight_bytes: int, batch: int, is_packed: bool = False) -> bool:
    """Return whether `recur` is faster than torch's own layer, with today's threads."""
    is_small = weight_bytes <= (_SMALL_IF_PACKED if is_packed else _SMALL_WEIGHT)
    threads = torch.get_num_threads()
    return is_small or threads == 1 or batch >= _SEQUENCES * threads


def places(counts: Tensor, rows: int, batch: int) -> tuple[Tensor, Tensor]:
    """Return, for each step of each sequence, whether it has a packed row, and some row near it."""
    sequences = torch.arange(batch, device=counts.device)
    starts = counts.cumsum(0) - counts
    return sequences < counts[:, None], (starts[:, None] + sequences).clamp(0, rows - 1)


class _Steps:
    """Moves between packed rows and padded steps. It reads no value, so that it can be recorded."""

    def __init__(self, counts: Tensor, rows: int, batch: int, reverse: bool) -> None:
        self._order = -1 if reverse else 1
        is_live, self._rows = places(counts.clamp(0, batch), rows, batch)
        self.is_live = is_live[..., None].unbind()[:: self._order]
        numbers = torch.arange(self._rows.numel(), device=counts.device) * is_live.flatten()
        self._padded = counts.new_zeros(rows).scatter_add(0, self._rows.flatten(), numbers)

    def of(self, packed: Tensor) -> Sequence[Tensor]:
        return packed[self._rows].unbind()[:: self._order]

    def packed(self, steps: list[Tensor]) -> Tensor:
        return torch.cat(steps[:: self._order]).index_select(0, self._padded)


def _forward(name: str, reverse: bool, *tensors: Tensor) -> Tensors:
    inputs, weight, bias, first, counts = tensors
    cell, steps = CELLS[name], _Steps(counts, inputs.shape[0], first.shape[1], reverse)
    states: Sequence[Tensor] = first.unbind()
    outputs, saved = [], []
    for x, is_live in zip(steps.of(inputs), steps.is_live):
        h = torch.addmm(bias, states[0], weight.t())
        new, kept = cell.forward(_OF_TENSORS, *(p.chunk(cell.gates, 1) for p in (x, h)), states)
        outputs.append(new[0])
        saved.append(torch.stack([*states, *kept], 1))
        states = [torch.where(is_live, *pair) for pair in zip(new, states)]
    return steps.packed(outputs), torch.stack([*states]), steps.packed(saved)


def _backward(name: str, reverse: bool, *tensors: Tensor) -> Tensors:
    inputs, weight, _, first, counts, saved, of_outputs, of_last = tensors
    cell, steps = CELLS[name], _Steps(counts, inputs.shape[0], first.shape[1], not reverse)
    grads = list(of_last.unbind())
    of_inputs, of_projections = [], []
    for step, of_output, is_live in zip(steps.of(saved), steps.of(of_outputs), steps.is_live):
        old, kept = step.unbind(1)[: cell.states], step.unbind(1)[cell.states :]
        given = [grads[0] + of_output, *grads[1:]]
        of_x, of_h, direct = cell.backward(_OF_TENSORS, kept, old, given)
        of_inputs.append(torch.cat([*of_x], 1))
        of_projections.append(torch.cat([*of_h], 1))
        new = [of_projections[-1] @ weight + direct[0], *direct[1:]]
        grads = [torch.where(is_live, *pair) for pair in zip(new, grads)]
    hidden = saved[:, 0].clone(memory_format=torch.contiguous_format)
    return steps.packed(of_inputs), steps.packed(of_projections), torch.stack(grads), hidden


def _forward_types(name: str, reverse: bool, inputs: Tensor, *rest: Tensor) -> Tensors:
    rows, first, cell = inputs.shape[0], rest[2], CELLS[name]
    width = first.shape[2]
    sizes = (rows, width), first.shape, (rows, cell.states + cell.kept, width)
    return tuple(map(inputs.new_empty, sizes))


def _backward_types(name: str, reverse: bool, inputs: Tensor, *rest: Tensor) -> Tensors:
    of_outputs, of_last = rest[-2:]
    return tuple(like.new_empty(like.shape) for like in (inputs, inputs, of_last, of_outputs))


class Recur(torch.autograd.Function):
    """Gives `recur` its gradient. That is only operators, so it is recorded as torch's own are."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        *tensors, ctx.settings = args
        outputs, last, saved = _as_with_grad(recur, *ctx.settings, *tensors)
        ctx.save_for_backward(*tensors, saved)
        ctx.mark_non_differentiable(saved)
        ctx.set_materialize_grads(False)
        return outputs, last, saved

    @staticmethod
    def backward(ctx: Any, of_outputs: Any, of_last: Any, _: Any) -> tuple[Tensor | None, ...]:
        *_, first, _, saved = tensors = ctx.saved_tensors
        if of_outputs is None:
            of_outputs = saved.new_zeros(saved.shape[0], saved.shape[2])
        of_last = saved.new_zeros(first.shape) if of_last is None else of_last
        found = recur_backward(*ctx.settings, *tensors, of_outputs, of_last)
        of_inputs, of_projections, of_first, hidden = found
        of_weight = of_projections.t() @ hidden if ctx.needs_input_grad[1] else None
        of_bias = of_projections.sum(0) if ctx.needs_input_grad[2] else None
        return of_inputs, of_weight, of_bias, of_first, None, None


class _RecurBackward(torch.autograd.Function):
    """Gives `recur_backward` its gradient, by unrolling both loops."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        *tensors, ctx.settings = args
        ctx.save_for_backward(tensors[4], *tensors[:4], *tensors[6:])
        return _as_with_grad(recur_backward, *ctx.settings, *tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        is_tracked, (counts, *tensors) = torch.is_grad_enabled(), ctx.saved_tensors
        with torch.enable_grad():
            # Aliases keep out what one of these owes to another.
            given = [
                each.view_as(each) if each.requires_grad else each.detach().requires_grad_()
                for each in tensors
            ]
            saved = _forward(*ctx.settings, *given[:4], counts)[2]
            results = _backward(*ctx.settings, *given[:4], counts, saved, *given[4:])
        found = torch.autograd.grad(
            results, given, grads, create_graph=is_tracked, allow_unused=True
        )
        return *found[:4], None, None, *found[4:], None


def _as_with_grad(op: Any, *args: Any) -> Tensors:
    """Call a kernel in the grad mode of its caller, which a recording notes for its replays."""
    with torch.enable_grad(), below_autograd():
        return op(*args)


def _tracked(op: Any, function: Any, *args: Any) -> Tensors:
    if torch.is_grad_enabled() and any(each.requires_grad for each in args[2:]):
        return function.apply(*args[2:], args[:2])  # Only the tensors have edges.
    with below_autograd():
        return op(*args)


def _define(op: Any, reference: Any, types: Any, function: Any) -> None:
    _library.impl(op, reference, "CompositeExplicitAutograd")
    _library.impl(op, functools.partial(_tracked, op, function), "Autograd")
    torch.library.register_fake(op, types, lib=_library)


_define(recur, _forward, _forward_types, Recur)
_define(recur_backward, _backward, _backward_types, _RecurBackward)

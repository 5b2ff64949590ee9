"""The operator `ostinato::recur`, which is a recurrent layer's loop over steps, and its gradient.

Torch unrolls that loop, which fixes the number of steps. The products that need no loop stay
outside these operators: the projection of the inputs, and the gradients of the weights.

| tensor | sizes |
|---|---|
| `inputs`, already projected | steps, batch, gates * width |
| `weight` and `bias`, which project the hidden state | gates * width, width; gates * width |
| `first` and `last`, the states | states, batch, width |
| `outputs` | steps, batch, width |
| `saved`: each step's old states, then what its cell keeps | steps, batch, states + kept, width |
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.ops import below_autograd
from ostinato.ir.cells import CELLS, Functions

_library = torch.library.Library("ostinato", "FRAGMENT")
_LAYER = "str cell, bool reverse, Tensor inputs, Tensor weight, Tensor bias, Tensor first"
_library.define(f"recur({_LAYER}) -> (Tensor outputs, Tensor last, Tensor saved)")
_library.define(
    f"recur_backward({_LAYER}, Tensor saved, Tensor of_outputs, Tensor of_last)"
    " -> (Tensor of_inputs, Tensor of_projections, Tensor of_first, Tensor hidden)"
)
recur = torch.ops.ostinato.recur.default
#: It also gives the hidden state that each step began with, and the gradient of its projection.
recur_backward = torch.ops.ostinato.recur_backward.default

_OF_TENSORS = Functions(torch.sigmoid, torch.tanh, torch.where)

Tensors = tuple[Tensor, ...]


def _forward(
    name: str, reverse: bool, inputs: Tensor, weight: Tensor, bias: Tensor, first: Tensor
) -> Tensors:
    cell, order = CELLS[name], -1 if reverse else 1
    states: Sequence[Tensor] = first.unbind()
    outputs, saved = [], []
    for x in inputs.unbind()[::order]:
        h = torch.addmm(bias, states[0], weight.t())
        new, kept = cell.forward(_OF_TENSORS, *(p.chunk(cell.gates, 1) for p in (x, h)), states)
        outputs.append(new[0])
        saved.append(torch.stack([*states, *kept], 1))
        states = new
    return torch.stack(outputs[::order]), torch.stack([*states]), torch.stack(saved[::order])


def _backward(name: str, reverse: bool, *tensors: Tensor) -> Tensors:
    cell, order = CELLS[name], 1 if reverse else -1
    _, weight, _, _, saved, of_outputs, of_last = tensors
    grads = list(of_last.unbind())
    of_inputs, of_projections = [], []
    for step, of_output in list(zip(saved.unbind(), of_outputs.unbind()))[::order]:
        old, kept = step.unbind(1)[: cell.states], step.unbind(1)[cell.states :]
        grads[0] = grads[0] + of_output
        of_x, of_h, direct = cell.backward(_OF_TENSORS, kept, old, grads)
        of_inputs.append(torch.cat([*of_x], 1))
        of_projections.append(torch.cat([*of_h], 1))
        grads = [of_projections[-1] @ weight + direct[0], *direct[1:]]
    found = map(torch.stack, (of_inputs[::order], of_projections[::order], grads))
    return *found, saved[:, :, 0].clone(memory_format=torch.contiguous_format)


def _forward_types(name: str, reverse: bool, inputs: Tensor, *rest: Tensor) -> Tensors:
    leading, first, cell = inputs.shape[:2], rest[-1], CELLS[name]
    width = first.shape[2]
    sizes = (*leading, width), first.shape, (*leading, cell.states + cell.kept, width)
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
        *_, first, saved = tensors = ctx.saved_tensors
        if of_outputs is None:
            of_outputs = saved.new_zeros(*saved.shape[:2], saved.shape[3])
        of_last = saved.new_zeros(first.shape) if of_last is None else of_last
        found = recur_backward(*ctx.settings, *tensors, of_outputs, of_last)
        of_inputs, of_projections, of_first, hidden = found
        rows = of_projections.flatten(0, 1)
        of_weight = rows.t() @ hidden.flatten(0, 1) if ctx.needs_input_grad[1] else None
        of_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return of_inputs, of_weight, of_bias, of_first, None


class _RecurBackward(torch.autograd.Function):
    """Gives `recur_backward` its gradient, by unrolling both loops."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        *tensors, ctx.settings = args
        ctx.save_for_backward(*tensors[:4], *tensors[5:])
        return _as_with_grad(recur_backward, *ctx.settings, *tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        is_tracked = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases keep out what one of these owes to another.
            given = [
                each.view_as(each) if each.requires_grad else each.detach().requires_grad_()
                for each in ctx.saved_tensors
            ]
            saved = _forward(*ctx.settings, *given[:4])[2]
            results = _backward(*ctx.settings, *given[:4], saved, *given[4:])
        found = torch.autograd.grad(
            results, given, grads, create_graph=is_tracked, allow_unused=True
        )
        return *found[:4], None, *found[4:], None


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

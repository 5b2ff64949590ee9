"""Runs formulas an operator at a time, above autograd, for a backward that cannot be compiled.

That is one with `create_graph=True`, or under a mode, a transform or autocast, or with gradients
that are no plain tensors. It also lets an operator that failed natively raise its own error, and
anomaly detection see each step.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import autograd as private
from ostinato._torch.ops import UNSAFE_VIEW, without_autocast
from ostinato.ir import prims
from ostinato.ir.derivative import Derivative, Edge, Formula, Recomputation, Step, zeros_of
from ostinato.ir.graph import Node, Type, Value, leaves, substitute
from ostinato.ir.interpreter import run_node, window
from ostinato.ir.prims import Prim

aten = torch.ops.aten

#: Gives a tensor with the contents of the first argument, whose gradient goes to the edge.
Revive = Callable[[Tensor, Edge | None], Tensor]
#: Calls a checkpointed function, given its parts, and gives the tensors that it saves.
InPython = Callable[[Recomputation, list[Any]], Mapping[Value, Tensor]]


class Stepwise:
    """Evaluates the formulas of one backward. `held` has what the forward kept, by place."""

    def __init__(
        self,
        derivative: Derivative,
        held: Mapping[int, Any],
        revive: Revive,
        in_python: InPython | None,
    ) -> None:
        self._in_python = in_python
        self.derivative, self._held, self._revive = derivative, held, revive
        self._differentiable = torch.is_grad_enabled()
        self._values: dict[Value, Any] = {}

    def run(self, step: Step, grads: list[Tensor | None]) -> list[Any]:
        return self.evaluate(step.formula_for(grads, self._differentiable), grads)

    def evaluate(self, formula: Formula, grads: Iterable[Tensor | None] = ()) -> list[Any]:
        own = {t: self.fit(grad, t.type) for t, grad in zip(formula.grads, grads) if t}
        unrevived = dict(formula.histories)

        def find(value: Value) -> Any:
            if value in unrevived:
                contents = own[value] if value in own else self.older(value)
                own[value] = self._revive(contents, unrevived.pop(value))
            return own[value] if value in own else self.older(value)

        for node in formula.nodes:
            _run(node, find, own)
        return [result and find(result) for result in formula.results]

    def fit(self, grad: Tensor | None, type_: Type) -> Tensor:
        """Return `grad` with the dtype and layout that its formula was recorded for."""
        if grad is None:
            return zeros_of(type_)
        grad = grad if grad.layout == torch.strided else grad.to_dense()
        grad = grad.to(type_.dtype).resolve_conj().resolve_neg()
        if grad.stride() == type_.strides:
            return grad
        order = sorted(range(grad.dim()), key=lambda dim: -type_.strides[dim])
        return grad.permute(order).contiguous().permute([order.index(d) for d in range(grad.dim())])

    def older(self, value: Value) -> Any:
        """Return a value of the forward or of a recomputation, without history."""
        if value in self._values:
            return self._values[value]
        block = self.derivative.recomputed.get(value)
        if block and self._in_python:
            parts = [self.older(part) for part in block.parts]
            saved = self._in_python(block, parts)
            self._values.update((each, self.fit(found, each.type)) for each, found in saved.items())
        elif block:
            with without_autocast():
                for node in block.nodes:
                    _run(node, self.older, self._values)
        elif value in self.derivative.weights:
            self._values[value] = aten.lift_fresh(self.derivative.weights[value].args[0])
        elif value.base:
            self._values[value] = _view(value, self.older)
        else:
            found = self._held[self.derivative.places[value]]
            self._values[value] = found.detach() if isinstance(found, Tensor) else found
        return self._values[value]


def without_nan(
    run: Callable[[Step, list[Tensor | None]], list[Any]],
    steps: Container[int],
    exits: Container[Edge],
    step: Step,
    grads: list[Tensor | None],
) -> list[Tensor | None]:
    """Run a step, and raise as anomaly detection does if it sends a NaN to these steps or exits."""
    sent = [
        grad if edge and (edge.step in steps or edge in exits) else None
        for edge, grad in zip(step.edges, run(step, grads))
    ]
    for at, grad in enumerate(sent):
        if grad is not None and private.has_nan(grad):
            where = [f"\n  {node.source}" for node in step.formulas[0].nodes[:1] if node.source]
            message = f"Function '{step.name}' returned nan values in its {at}th output."
            raise RuntimeError("".join([message, *where]))
    return sent


def add(first: Tensor, second: Tensor) -> Tensor:
    """Add two gradients. A sparse one goes second, as ATen requires."""
    return second + first if first.is_sparse else first + second


def _run(node: Node, find: Callable[[Value], Any], values: dict[Value, Any]) -> None:
    if node.op is prims.check:
        if not find(node.args[0]):
            raise RuntimeError(node.args[1])
        return
    if isinstance(node.op, Prim):
        operands = {operand: find(operand) for operand in node.operands}
        with torch.no_grad():
            run_node(node, operands)
        values[node.result] = operands[node.result]
        return
    args = substitute(node.args, find)
    kwargs = {name: substitute(arg, find) for name, arg in node.kwargs.items()}
    if not (node.results or node.writes) and any(map(private.is_batched, leaves(args))):
        return  # An assertion, which `is_grads_batched` has no rule for.
    if node.op is aten.allclose.default and not private.is_ordinary(args[0]):
        values[node.result] = True  # Nor does eager check such a gradient.
        return
    op = node.op
    if op is aten.view.default or op is UNSAFE_VIEW:
        op = aten.reshape.default  # A batched gradient need not have the recorded strides.
    elif op is aten.diagonal_scatter.default:  # Its own derivative forgets this cast.
        args = (args[0], args[1].to(args[0].dtype), *args[2:])
    elif op is aten.as_strided.default and node.args[0].base is None and args[3:]:
        args = (*args[:3], args[0].storage_offset() + node.result.offset)
    with torch.set_grad_enabled(node.grad):
        returned = op(*args, **kwargs)
    values.update((value, found) for value, found in zip(node.results, leaves(returned)) if value)


def _view(value: Value, find: Callable[[Value], Any]) -> Tensor:
    root = find(value.root)
    offset = value.offset + sum(find(shift.index) * shift.step for shift in value.shifts)
    return window(root, value.type, offset)

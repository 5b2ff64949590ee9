"""Joins a derivative's formulas into one graph, with nothing for gradients that are absent."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from ostinato.diagnostics import Source
from ostinato.ir import prims
from ostinato.ir.derivative import Derivative, Edge, Step, flow
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.passes import layout

aten = torch.ops.aten


@dataclass(frozen=True, slots=True)
class Backward:
    """A backward graph, from the arriving gradients and the tensors at `places` to those `sent`."""

    graph: Graph
    places: tuple[int, ...]
    sent: tuple[Edge, ...]


def join(
    derivative: Derivative,
    among: Sequence[int],
    arrivals: Sequence[tuple[Edge, Type]],
    wanted: Sequence[Edge],
) -> Backward:
    """Return one recorded graph for some steps, given gradients of these types at these edges."""
    joiner = _Joiner(derivative)
    given = [(edge, Value(type_)) for edge, type_ in arrivals]
    left = flow(derivative.steps, among, given, joiner.run, joiner.add)
    sent = tuple(edge for edge in wanted if edge in left)
    inputs = (*(value for _, value in given), *joiner.saved)
    # Autograd may adopt a gradient as `.grad`, so no two may share memory.
    taken, outputs = set(inputs), []
    for grad in map(left.__getitem__, sent):
        if grad.root in taken or not (grad.type.opaque or layout.covers_root(grad)):
            grad = joiner.call(aten.clone.default, _compact(grad.type), grad)
        taken.add(grad.root)
        outputs.append(grad)
    graph = Graph(inputs, tuple(joiner.nodes), tuple(outputs))
    return Backward(graph, tuple(derivative.places[value] for value in joiner.saved), sent)


def _compact(type_: Type) -> Type:
    return type_ if type_.opaque else layout.dense(type_)


class _Joiner:
    """Copies the nodes of formulas into one list, and notes the forward's values that they read."""

    def __init__(self, derivative: Derivative) -> None:
        self.nodes: list[Node] = []
        self.saved: list[Value] = []
        self._recomputed, self._weights = derivative.recomputed, derivative.weights
        self._renamed: dict[Value, Value] = {}
        #: That of the latest formula, whose gradients the calls made here add up or copy.
        self._source: Source | None = None

    def run(self, step: Step, grads: list[Value | None]) -> list[Value | None]:
        formula = step.formula_for(grads)
        for taken, grad in zip(formula.grads, grads):
            if taken:
                self._renamed[taken] = self._conform(grad, taken.type)
        self._repeat(formula.nodes)
        self._source = formula.nodes[-1].source if formula.nodes else self._source
        return [result and self._find(result) for result in formula.results]

    def add(self, first: Value, second: Value) -> Value:
        if first.type.opaque:  # A sparse tensor can be added to a dense one, but not the reverse.
            first, second = second, first
        return self.call(aten.add.Tensor, _compact(first.type), first, second)

    def call(self, op: object, type_: Type, *args: object, **kwargs: object) -> Value:
        self.nodes.append(Node(op, args, (Value(type_),), kwargs, self._source))
        return self.nodes[-1].result

    def _conform(self, grad: Value | None, type_: Type) -> Value:
        if grad is None:
            options = {"dtype": type_.dtype, "device": type_.device}
            return self.call(aten.zeros.default, type_, list(type_.sizes), **options)
        if grad.type == type_ and grad.offset == 0 and layout.is_plain_view(grad):
            return grad
        return self.call(aten.clone.default, type_, grad)

    def _repeat(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            call = node.with_operands(self._find)
            results = tuple(result and self._define(result) for result in node.results)
            self.nodes.append(call.with_results(results))

    def _define(self, value: Value) -> Value:
        base = value.base and self._find(value.base).root
        shifts = value.shifts and tuple(replace(s, index=self._find(s.index)) for s in value.shifts)
        self._renamed[value] = Value(value.type, base, value.offset, shifts)
        return self._renamed[value]

    def _find(self, value: Value) -> Value:
        if value in self._renamed:
            return self._renamed[value]
        if value in self._recomputed:
            self._repeat(self._recomputed[value].nodes)
        elif value in self._weights:
            self._repeat([self._weights[value]])
        elif value.base:
            view = self._define(value)
            self.nodes.append(Node(prims.view, (view.base, view.offset), (view,)))
        else:
            self.saved.append(value)
            self._renamed[value] = value
        return self._renamed[value]

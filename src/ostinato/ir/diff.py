"""Compares two recordings of one function, node by node and step by step."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ostinato.ir import recipe as r
from ostinato.ir.graph import Graph, Node, Value
from ostinato.ir.printer import bytes_of
from ostinato.ir.weights import is_frozen

Key = Callable[[Any], Any]
_EXACT = frozenset({int, bool, str, type(None), torch.dtype, torch.device, torch.layout})


def node_keys(graph: Graph) -> Iterator[Any]:
    """Yield keys that are equal for equal graphs: for the inputs, each node, and the outputs."""
    numbers: dict[Value, int] = {}

    def declared(value: Value | None) -> Any:
        if value is None:
            return None
        shifts = value.shifts and [(numbers[s.index], s.step, s.limit) for s in value.shifts]
        numbers[value] = len(numbers)
        return value.type, value.base and numbers[value.base], value.offset, tuple(shifts)

    def key(arg: Any) -> Any:
        if type(arg) is Value:
            return numbers[arg]
        if type(arg) in _EXACT:
            return type(arg), arg
        if isinstance(arg, (list, tuple)):
            return tuple(map(key, arg)) if arg else ()
        return literal_key(arg)

    yield tuple(map(declared, graph.inputs))
    for node in graph.nodes:
        keywords = key(tuple(node.kwargs.items())) if node.kwargs else ()
        given = tuple(map(key, node.args)), keywords, key(node.writes) if node.writes else ()
        yield node.op, given, node.grad, tuple(map(declared, node.results))
    yield key(graph.outputs)


def literal_key(arg: Any) -> Any:
    """Return a key that is equal for equal constant arguments of nodes."""
    if type(arg) is float:
        return float, repr(arg)
    if is_frozen(arg):
        return torch.Tensor, id(arg)
    if isinstance(arg, torch.Tensor):
        return arg.dtype, arg.shape, bytes_of(arg)
    if isinstance(arg, torch.Generator):  # Each operator is given a new wrapper.
        return torch.Generator
    if isinstance(arg, torch.ScriptObject):  # It has no `==`.
        return torch.ScriptObject, id(arg)
    return type(arg), repr(arg) if isinstance(arg, float | complex) else arg


def step_key(step: r.Step, constant: Key) -> Any:
    """Return a key that is equal for equal steps. `constant` gives the key of a held object."""
    if type(step) is r.Is:
        return r.Is, step.of, id(step.value)
    if type(step) is r.Equals:
        return r.Equals, step.of, constant(step.value)
    if type(step) is r.Known:
        return r.Known, step.out, constant(step.value)
    if type(step) is r.Fields:  # The watched names only grow, so their number identifies them.
        return r.Fields, step.outs, step.of, step.keys, len(step.watched)
    return step


def first_different_nodes(a: Graph, b: Graph) -> tuple[Node | None, Node | None] | None:
    """Return the first two nodes that differ, if any, with None for a graph that has ended."""
    sides = [zip(itertools.islice(node_keys(g), 1, None), g.nodes) for g in (a, b)]
    for (key, node), (other_key, other) in itertools.zip_longest(*sides, fillvalue=(None, None)):
        if key != other_key:
            return node, other
    return None

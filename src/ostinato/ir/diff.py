"""Where two recordings of one function first differ."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ostinato.ir import recipe as r
from ostinato.ir.graph import Graph, Node, Value
from ostinato.ir.printer import bytes_of

Key = Callable[[Any], Any]


def node_keys(graph: Graph) -> Iterator[Any]:
    """Equal for equal graphs: one key for the inputs, one for each node, one for the outputs."""
    numbers: dict[Value, int] = {}

    def declared(value: Value | None) -> Any:
        if value is None:
            return None
        shifts = [(numbers[shift.index], shift.step, shift.limit) for shift in value.shifts]
        numbers[value] = len(numbers)
        return value.type, value.base and numbers[value.base], value.offset, tuple(shifts)

    def key(arg: Any) -> Any:
        if type(arg) is Value:
            return numbers[arg]
        if isinstance(arg, list | tuple):
            return tuple(map(key, arg))
        return literal_key(arg)

    yield tuple(map(declared, graph.inputs))
    for node in graph.nodes:
        given = key(node.args), key(tuple(node.kwargs.items())), key(node.writes)
        yield node.op, given, node.grad, tuple(map(declared, node.results))
    yield key(graph.outputs)


def literal_key(arg: Any) -> Any:
    """Equal for equal arguments of nodes, other than values and lists."""
    if isinstance(arg, torch.Tensor):
        return arg.dtype, arg.shape, bytes_of(arg)
    if isinstance(arg, torch.Generator):  # Each operator is given a new wrapper.
        return torch.Generator
    return type(arg), repr(arg) if isinstance(arg, float | complex) else arg


def step_key(step: r.Step, constant: Key) -> Any:
    """`constant` gives the key of an object that the step holds."""
    match step:
        case r.Known():
            return r.Known, step.out, constant(step.value)
        case r.Is():
            return r.Is, step.of, id(step.value)
        case r.Equals():
            return r.Equals, step.of, constant(step.value)
        case r.Fields():  # What is watched only grows.
            return dataclasses.replace(step, watched=frozenset({len(step.watched)}))
    return step


def first_different_nodes(a: Graph, b: Graph) -> tuple[Node | None, Node | None] | None:
    """None if the nodes agree; a side is None where its graph has already ended."""
    sides = [zip(itertools.islice(node_keys(g), 1, None), g.nodes) for g in (a, b)]
    for (key, node), (other_key, other) in itertools.zip_longest(*sides, fillvalue=(None, None)):
        if key != other_key:
            return node, other
    return None

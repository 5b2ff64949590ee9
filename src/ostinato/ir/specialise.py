"""A graph with symbolic sizes at the sizes of one call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ostinato.ir.expressions import Bindings
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.prims import Exit
from ostinato.ir.sizes import (
    Assumption,
    contiguous_strides,
    dimension_name,
    evaluate,
    is_symbolic,
    show,
    symbols_of,
)


class Unfit(Exit):
    """A graph is not valid for the sizes of these inputs."""

    def __init__(self, reason: str, assumption: Assumption | None = None) -> None:
        where = f"\n  {assumption.source}" if assumption and assumption.source else ""
        super().__init__(reason + where)
        self.assumption = assumption


def is_general(graph: Graph) -> bool:
    return any(is_symbolic(size) for value in graph.inputs for size in value.type.sizes)


def bind(graph: Graph, inputs: Sequence[Any]) -> dict[str, int]:
    """The value of each symbol. Raises `Unfit` unless the sizes suit the graph; ignores strides."""
    found: dict[str, Any] = {}
    wanted: list[tuple[int, int, Any]] = []
    for index, (value, tensor) in enumerate(zip(graph.inputs, inputs, strict=True)):
        if value.type.number or value.type.opaque:
            continue
        sizes = value.type.sizes
        if tensor.dim() != len(sizes):
            raise Unfit(f"input {index} has {tensor.dim()} dimensions, not {len(sizes)}")
        for dim, (size, actual) in enumerate(zip(sizes, tensor.shape)):
            found[dimension_name(index, dim)] = actual
            if getattr(size, "is_Symbol", False) and str(size) not in found:
                found[str(size)] = actual
            else:
                wanted.append((index, dim, size))
    for assumption in graph.assumptions:
        if not holds(assumption, found):
            condition = assumption.condition
            values = ", ".join(f"{name} = {found[name]}" for name in sorted(symbols_of(condition)))
            raise Unfit(f"it assumes {show(condition)}, but {values}", assumption)
    for index, dim, size in wanted:
        actual = found[dimension_name(index, dim)]
        if actual != (expected := evaluate(size, found)):
            formula = f"{show(size)} = " if is_symbolic(size) else ""
            raise Unfit(f"size {dim} of input {index} is {actual}, not {formula}{expected}")
    return found


def holds(assumption: Assumption, bindings: Bindings) -> bool:
    try:
        return bool(evaluate(assumption.condition, bindings))
    except ZeroDivisionError:
        return False


def specialise(graph: Graph, bindings: Bindings) -> Graph:
    """The graph with a number for each expression."""

    def number(thing: Any) -> Any:
        try:
            return evaluate(thing, bindings)
        except ZeroDivisionError:
            raise Unfit(f"it computes {show(thing)}, which divides by zero") from None

    return replace(map_sizes(graph, number), assumptions=())


def map_sizes(graph: Graph, change: Callable[[Any], Any]) -> Graph:
    """The graph with `change` applied to each size, stride, offset and constant argument."""
    values: dict[Value, Value] = {}

    def value(old: Value) -> Value:
        if old not in values:
            type_, offset = map_type(old.type, change), change(old.offset)
            shifts = tuple(
                replace(s, index=value(s.index), step=change(s.step), limit=change(s.limit))
                for s in old.shifts
            )
            base = old.base and value(old.base)
            values[old] = Value(type_, base, 0 if _is_empty(type_.sizes) else offset, shifts)
        return values[old]

    def argument(arg: Any) -> Any:
        if isinstance(arg, Value):
            return value(arg)
        if isinstance(arg, list | tuple):
            return (list if isinstance(arg, list) else tuple)(map(argument, arg))
        return arg if isinstance(arg, torch.Tensor) else change(arg)

    def node(old: Node) -> Node:
        args, results, writes = argument((old.args, old.results, old.writes))
        kwargs = {name: argument(arg) for name, arg in old.kwargs.items()}
        return replace(old, args=args, results=results, kwargs=kwargs, writes=writes)

    inputs, nodes = argument(graph.inputs), tuple(map(node, graph.nodes))
    outputs, writes = argument((graph.outputs, graph.writes))
    return replace(graph, inputs=inputs, nodes=nodes, outputs=outputs, writes=writes)


def map_type(type_: Type, change: Callable[[Any], Any]) -> Type:
    sizes, strides = tuple(map(change, type_.sizes)), tuple(map(change, type_.strides))
    if _is_empty(sizes) and not _is_empty(type_.sizes):  # Torch multiplies by 1 in place of 0.
        strides = contiguous_strides(sizes)
    return replace(type_, sizes=sizes, strides=strides)


def _is_empty(sizes: Sequence[Any]) -> bool:
    return any(type(size) is int and size == 0 for size in sizes)

"""Reduces a trace to what its model needs: no dead call, no constant work, no unread data."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.ops import OpOverload
from ostinato._torch.schemas import aten_name
from ostinato._torch.tracing import UNINITIALISED, returns_list
from ostinato.export.layouts import with_strides
from ostinato.export.reach import Part, needed_parts
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir import prims
from ostinato.ir.code import is_placed
from ostinato.ir.graph import Graph, Node, Type, Value, leaves
from ostinato.ir.interpreter import Environment, run_node
from ostinato.ir.sizes import is_symbolic
from ostinato.ir.specialise import bind

# A larger result is cheaper to compute than to store.
_MAX_ELEMENTS = 1 << 16
# With constant indices, these read only some elements of their first operand.
_SELECTIONS = ("index", "index_select", "embedding", "gather", "take", "masked_select")


def prepare(traced: TracedGraph, state: Sequence[Tensor]) -> tuple[TracedGraph, list[Tensor]]:
    """Return the traced graph to translate, and its state with zeros for what it never reads."""
    graph = traced.graph
    given = len(graph.inputs) - len(state)
    types = [value.type for value in graph.inputs[:given]]
    blanks = (torch.empty((), dtype=type_.dtype, device=type_.device) for type_ in types)
    traced.bind([*map(Tensor.expand, blanks, traced.example), *state])
    weights = {
        value: with_strides(tensor.detach(), value.type.strides)
        for value, tensor in zip(graph.inputs[given:], state)
    }
    graph = propagate_constants(replace(graph, nodes=needed(graph.nodes, graph.outputs)), weights)
    traced = replace(traced, graph=replace(graph, nodes=needed(graph.nodes, graph.outputs)))
    # Under such names they count as private, of which only what is read is kept.
    named = {f"_{at}": ("constant", tensor) for at, tensor in enumerate(weights.values())}
    parts = needed_parts(named, [replace(traced, state=tuple(named))])
    return traced, [_zeroed_outside(parts[name], tensor) for name, (_, tensor) in named.items()]


def bind_shapes(graph: Graph, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Return each symbol's value for inputs of these shapes. Raise `Unfit` unless they suit."""
    return bind(graph, [torch.empty(shape, device="meta") for shape in shapes])


def _zeroed_outside(parts: Sequence[Part], tensor: Tensor) -> Tensor:
    """Return `tensor` with zeros outside these parts."""
    type_ = Type.of(tensor)
    if Part.of(type_) in parts or not tensor.numel():
        return tensor
    is_read = torch.zeros(type_.extent, tensor.itemsize, dtype=torch.bool, device=tensor.device)
    for part in parts:
        is_read.as_strided(*part).fill_(True)
    memory = tensor.as_strided([type_.extent], [1])
    memory = torch.where(is_read.any(1), memory, memory.new_zeros(()))
    return memory.as_strided(type_.sizes, type_.strides)


def is_data_dependent(node: Node) -> bool:
    """Return whether the values of a node's operands decide the sizes of its results."""
    if aten_name(node.op) == "index":
        return any(index.type.dtype in (torch.bool, torch.uint8) for index in node.operands[1:])
    return torch.Tag.dynamic_output_shape in getattr(node.op, "tags", ())


def needed(nodes: Sequence[Node], outputs: Collection[Value]) -> tuple[Node, ...]:
    """Return the calls that lead to the outputs, to a check, or to a size that values decide."""
    used, kept = {*outputs, *(value.root for value in outputs)}, []
    for node in reversed(nodes):
        results = [value for value in node.results if value]
        if (
            not (node.results or node.writes)
            or used.intersection(results)
            or any(target.root in used for target in node.writes)
            or is_data_dependent(node)
        ):
            roots = [value.base for value in (*node.operands, *results) if value.base]
            used.update(node.operands, roots)
            kept.append(node)
    return tuple(_without_unused_results(node, used) for node in reversed(kept))


def _without_unused_results(node: Node, used: Collection[Value]) -> Node:
    """Drop unused results such as a pool's indices, which may be costly or have no translation."""
    if len(node.results) < 2 or node.writes or is_data_dependent(node) or returns_list(node.op):
        return node
    first, *others = node.results
    return replace(node, results=(first, *(value if value in used else None for value in others)))


def propagate_constants(graph: Graph, weights: Mapping[Value, Tensor]) -> Graph:
    """Compute once what depends on no input and on no symbol.

    The `weights` keep their names and ties, so only fixed selections from them are computed.
    """
    written = graph.written_roots()
    known: Environment = dict(weights)
    nodes: list[Node] = []
    for node in graph.nodes:
        if not _folds(node, known, written, weights):
            nodes.append(node)
            continue
        with torch.no_grad():
            run_node(node, known)
        results = [value for value in node.results if value]
        if any(value.base or not value.type.is_dense for value in results):
            nodes.append(node)
        else:
            nodes += [Node(prims.constant, (known[v],), (v,), source=node.source) for v in results]
    return replace(graph, nodes=tuple(nodes))


def _folds(node: Node, known: Environment, written: set[Value], weights: Collection[Value]) -> bool:
    if node.op is not prims.constant:
        is_pure = isinstance(node.op, OpOverload) and node.op.namespace == "aten"
        if not is_pure or node.draws or node.writes or node.kwargs.get("pin_memory"):
            return False
        if node.op.name().partition(".")[0] in UNINITIALISED or is_placed(node):
            return False
    results = [value for value in node.results if value]
    parts: list[Any] = [node.args, tuple(node.kwargs.values()), [v.type.sizes for v in results]]
    if not results or any(map(is_symbolic, leaves(parts))):
        return False
    if not all(value in known for value in node.operands) or any(
        value.root in written or value.type.number or value.type.opaque for value in results
    ):
        return False
    if any(value.root in weights for value in node.operands):
        return all(value.base for value in results) or (
            aten_name(node.op) in _SELECTIONS
            and not any(value.root in weights for value in node.operands[1:])
            and results[0].type.numel < node.operands[0].type.numel
        )
    return all(value.type.numel <= _MAX_ELEMENTS for value in results)

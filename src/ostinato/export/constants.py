"""Constant propagation: what depends on no input and on no symbol is computed once."""

from dataclasses import replace
from typing import Any

import torch

from ostinato._torch.ops import OpOverload
from ostinato._torch.tracing import UNINITIALISED
from ostinato.ir import prims
from ostinato.ir.code import is_placed
from ostinato.ir.graph import Graph, Node, Value, leaves
from ostinato.ir.interpreter import Environment, run_node
from ostinato.ir.sizes import is_dense, is_symbolic

# A larger result is cheaper to compute than to store.
_MAX_ELEMENTS = 1 << 16


def propagate_constants(graph: Graph) -> Graph:
    """Inputs are not constants, so parameters keep their names and their ties."""
    unsettled = {value.root for node in graph.nodes for value in node.writes}
    known: Environment = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        if not _folds(node, known, unsettled):
            nodes.append(node)
            continue
        with torch.no_grad():
            run_node(node, known, {})
        results = [value for value in node.results if value]
        if any(
            value.base or not is_dense(value.type.sizes, value.type.strides) for value in results
        ):
            nodes.append(node)
        else:
            nodes += [Node(prims.constant, (known[v],), (v,), source=node.source) for v in results]
    return _without_dead_nodes(replace(graph, nodes=tuple(nodes)), known)


def _folds(node: Node, known: Environment, unsettled: set[Value]) -> bool:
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
    return all(value in known for value in node.operands) and all(
        value.root not in unsettled
        and not (value.type.number or value.type.opaque)
        and value.type.numel <= _MAX_ELEMENTS
        for value in results
    )


def _without_dead_nodes(graph: Graph, known: Environment) -> Graph:
    used, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        results = [value for value in node.results if value]
        if not results or any(value in used or value not in known for value in results):
            used.update(node.operands, (value.root for value in results))
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))

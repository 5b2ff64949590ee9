"""Gives plain memory to a call's new result that is lazily conjugated or negated."""

from dataclasses import replace

import torch

from ostinato.ir.graph import Graph, Node, Value
from ostinato.passes.layout import without_lazy_bits

aten = torch.ops.aten


def resolve_lazy_results(graph: Graph) -> Graph:
    """Return a recorded graph in which only views have torch's lazy bits.

    A run resolves the bits of what a call returns. Views of that result describe the memory as it
    was before, so a further node makes that memory again.
    """
    if not any(_is_lazy_root(result) for node in graph.nodes for result in node.results):
        return graph
    names: dict[Value, Value] = {}

    def renamed(value: Value) -> Value:
        if value.base in names and value not in names:
            names[value] = replace(value, base=names[value.root].root)
        return names.get(value, value)

    nodes: list[Node] = []
    for node in graph.nodes:
        results, after = [], []
        for result in node.results:
            if not (result and _is_lazy_root(result)):
                results.append(result and renamed(result))
                continue
            memory = Value(without_lazy_bits(result.type))
            results.append(memory)
            for op, applies in (
                (aten._conj_physical, result.type.conj),
                (aten.neg, result.type.neg),
            ):
                if applies:
                    after.append(
                        Node(op.default, (memory,), (Value(memory.type),), source=node.source)
                    )
                    memory = after[-1].result
            names[result] = Value(result.type, memory)
            after.append(Node(aten.alias.default, (memory,), (names[result],), source=node.source))
        nodes += [node.with_operands(renamed).with_results(tuple(results)), *after]
    return replace(graph, nodes=tuple(nodes), outputs=tuple(map(renamed, graph.outputs)))


def _is_lazy_root(value: Value | None) -> bool:
    return value is not None and not value.base and (value.type.conj or value.type.neg)

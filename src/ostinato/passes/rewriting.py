"""Rebuilds a functional graph with some of its values computed in another way."""

from collections.abc import Callable

from ostinato.ir.graph import Graph, Value
from ostinato.passes.expr import Expr, emitting
from ostinato.passes.prune import prune

#: Maps a value of the old graph to its expression in the new one.
Rename = Callable[[Value], Expr]
Rewrite = Callable[[Rename], Expr]
#: A value whose rewrite is None is not computed at all.
Rewrites = dict[Value, Rewrite | None]


def rewritten(graph: Graph, rewrites: Rewrites) -> Graph:
    """Return `graph` with `rewrites` applied, and without the nodes that are then dead."""
    if not rewrites:
        return graph
    renamed = {value: value for value in graph.inputs}

    def new(value: Value) -> Expr:
        return Expr(renamed[value])

    with emitting() as site:
        for node in graph.nodes:
            site.builder.source = node.source
            if not node.results or node.results[0] not in rewrites:
                site.builder.repeat(node, renamed)
            elif rewrite := rewrites[node.result]:
                renamed[node.result] = rewrite(new).laid_out(node.result.type).value
    return prune(site.builder.finish_renamed(graph, renamed))

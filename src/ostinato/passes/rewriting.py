"""Rebuilds a functional graph with some of its values computed in another way."""

from collections.abc import Callable

from ostinato.ir.graph import Graph, Node, Value
from ostinato.passes.expr import SITE, Expr, Site
from ostinato.passes.prune import prune
from ostinato.passes.simplify import Simplifier

#: Maps a value of the old graph to its expression in the new one.
Rename = Callable[[Value], Expr]
Rewrite = Callable[[Rename], Expr]
#: A value whose rewrite is None is not computed at all.
Rewrites = dict[Value, Rewrite | None]


def rebuilt(
    graph: Graph, replaces: Callable[[Node, dict[Value, Value]], bool], at_any_cost: bool = False
) -> Graph:
    """Emit each node again, unless `replaces(node, renamed)` emits another form and returns True.

    `renamed` maps the old graph's values to the new one's, to which `replaces` adds its results.
    """
    builder, renamed = Simplifier(), {value: value for value in graph.inputs}
    token = SITE.set(Site(builder, at_any_cost))
    try:
        for node in graph.nodes:
            builder.source = node.source
            if not replaces(node, renamed):
                builder.repeat(node, renamed)
    finally:
        SITE.reset(token)
    writes = [(target, renamed[final]) for target, final in graph.writes]
    return builder.finish(graph, renamed.__getitem__, writes)


def rewritten(graph: Graph, rewrites: Rewrites) -> Graph:
    """Return `graph` with `rewrites` applied, and without the nodes that are then dead."""

    def replaces(node: Node, renamed: dict[Value, Value]) -> bool:
        if not node.results or node.results[0] not in rewrites:
            return False
        if rewrite := rewrites[node.result]:
            found = rewrite(lambda value: Expr(renamed[value]))
            renamed[node.result] = found.laid_out(node.result.type).value
        return True

    return prune(rebuilt(graph, replaces)) if rewrites else graph

"""Programs for graphs with symbolic sizes. Only a program whose sizes change imports this."""

from ostinato.diagnostics import Unsupported
from ostinato.ir.graph import Graph
from ostinato.ir.sizes import symbols_of
from ostinato.replay.symbolic.executable import SymbolicExecutable

__all__ = ["SymbolicExecutable", "compile_general"]


def compile_general(graph: Graph) -> SymbolicExecutable:
    """The program compiles at its first call, whose sizes it takes for typical."""
    given = {name for value in graph.inputs for s in value.type.sizes for name in symbols_of(s)}
    for node in graph.nodes:
        for size in (size for result in filter(None, node.results) for size in result.type.sizes):
            if not symbols_of(size) <= given:
                raise Unsupported("the size of a result depends on values", node.source)
    return SymbolicExecutable(graph, graph.assumptions)

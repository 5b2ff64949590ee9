"""Compiles a recorded graph into an executable. Every frontend comes through `compile_graph`."""

from ostinato import config
from ostinato.ir.graph import Graph
from ostinato.replay.lowering import DeferredGraph, Symbols, compile_fixed
from ostinato.runtime.executable import Executable


def compile_graph(graph: Graph | DeferredGraph, symbols: Symbols | None = None) -> Executable:
    """Compile a graph, whose sizes are symbolic if `symbols` are given.

    Raises `Unsupported` if it has no exact compiled form. Under `OSTINATO_VERIFY`, the result
    compares each of its runs with the reference interpreter.
    """
    if not config.verifies_replays():
        return _compile(graph, symbols)
    from ostinato.replay.verification import VerifiedExecutable

    return VerifiedExecutable(graph, symbols, _compile)


def _compile(graph: Graph | DeferredGraph, symbols: Symbols | None) -> Executable:
    if symbols is None:
        assert isinstance(graph, Graph)
        return compile_fixed(graph)
    from ostinato.replay.symbolic.executable import SymbolicExecutable

    return SymbolicExecutable(graph, symbols)

"""From a recorded graph to something that runs it."""

from collections.abc import Callable
from typing import Any

from ostinato import cpu, cuda
from ostinato.cpu.program import runner
from ostinato.ir.graph import Graph
from ostinato.ir.specialise import is_general
from ostinato.passes import optimise
from ostinato.plan import make_plan
from ostinato.replay.draws import with_exact_draws

#: From a graph's inputs to its outputs. It raises `Exit`, with nothing changed, if a check fails.
Runnable = Callable[..., list[Any]]


def compile_graph(graph: Graph) -> Runnable:
    """Raises `Unsupported` for a graph that has no exact compiled form."""
    if is_general(graph):
        from ostinato.replay.general import compile_general

        runner.load()  # Its kernels come later, too late to say that no machine code can run.
        return compile_general(graph)
    if cuda.holds_cuda(graph):
        return cuda.Program(graph, optimise, cpu.compile_plan)
    return cpu.compile_plan(make_plan(with_exact_draws(optimise(graph))))

"""From a recorded graph to something that runs it."""

from collections.abc import Callable
from typing import Any

from ostinato import cuda
from ostinato.ir.graph import Graph
from ostinato.ir.specialise import has_symbolic_sizes
from ostinato.passes import optimise
from ostinato.plan import make_plan
from ostinato.replay.draws import with_exact_draws
from ostinato.runtime.plans import compile_plan, runner

#: From a graph's inputs to its outputs. It raises `Exit`, with nothing changed, if a check fails.
Runnable = Callable[..., list[Any]]


def compile_graph(graph: Graph) -> Runnable:
    """Raises `Unsupported` for a graph that has no exact compiled form."""
    if has_symbolic_sizes(graph):
        from ostinato.replay.symbolic import compile_general

        runner.load()  # Its kernels come later, too late to say that no machine code can run.
        return compile_general(graph)
    if cuda.holds_cuda(graph):
        return cuda.CudaExecutable(graph, optimise, compile_plan)
    return compile_plan(make_plan(with_exact_draws(optimise(graph))))

"""The passes that turn a recorded graph into a functional one made of primitives."""

from collections.abc import Callable, Iterator

from ostinato import config
from ostinato.ir.graph import Graph
from ostinato.ir.verify import verify
from ostinato.passes.decompose import decompose
from ostinato.passes.foreach import unroll_foreach
from ostinato.passes.functionalise import functionalise
from ostinato.passes.merge import merge_steps
from ostinato.passes.prune import prune
from ostinato.passes.recompute import recompute
from ostinato.passes.strength_reduce import strength_reduce

__all__ = ["optimise", "stages"]

_PASSES: tuple[Callable[[Graph], Graph], ...] = (
    unroll_foreach,
    functionalise,
    decompose,
    prune,
    merge_steps,
    strength_reduce,
    recompute,
)


def stages(graph: Graph) -> Iterator[tuple[str, Graph]]:
    """Run the passes in order, and yield each one's name with the graph that it gives."""
    verifying = config.checks_itself()
    for step in _PASSES:
        graph = step(graph)
        if verifying:
            verify(graph, functional=step is not unroll_foreach)
        yield step.__name__, graph


def optimise(graph: Graph) -> Graph:
    """Return the functional form of a recorded graph. Raise `Unsupported` if none is exact."""
    for _, result in stages(graph):
        graph = result
    return graph

"""The passes that turn a recorded graph into a functional one made of primitives."""

from collections.abc import Callable, Iterator

from ostinato import config, workers
from ostinato.ir.graph import Graph

__all__ = ["optimise", "stages"]


def _passes() -> tuple[Callable[[Graph], Graph], ...]:
    """Return the passes in order. A process that finds its plans in the cache imports none."""
    from ostinato.passes.channels_last import carry_channels_last
    from ostinato.passes.decompose import decompose
    from ostinato.passes.foreach import unroll_foreach
    from ostinato.passes.functionalise import functionalise
    from ostinato.passes.merge import merge_steps
    from ostinato.passes.prune import prune
    from ostinato.passes.recompute import recompute
    from ostinato.passes.strength_reduce import strength_reduce

    lowering = unroll_foreach, functionalise, carry_channels_last, decompose, prune
    return *lowering, merge_steps, strength_reduce, recompute


def stages(graph: Graph) -> Iterator[tuple[str, Graph]]:
    """Run the passes in order, and yield each one's name with the graph that it gives."""
    verifying = config.checks_itself()
    for place, step in enumerate(_passes()):
        workers.stop_if_closed()
        graph = step(graph)
        if verifying:
            from ostinato.ir.verify import verify

            verify(graph, functional=place > 0)
        yield step.__name__, graph


def optimise(graph: Graph) -> Graph:
    """Return the functional form of a recorded graph. Raise `Unsupported` if none is exact."""
    for _, result in stages(graph):
        graph = result
    return graph

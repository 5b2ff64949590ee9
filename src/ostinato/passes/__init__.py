"""The passes that turn a recorded graph into a functional one made of primitives."""

from collections.abc import Callable, Iterator

from ostinato import config, workers
from ostinato.ir.graph import Graph

__all__ = ["optimise", "stages"]


def _passes(for_gpu: bool) -> tuple[Callable[[Graph], Graph], ...]:
    """Return the passes in order. A process that finds its plans in the cache imports none."""
    from ostinato.passes.channels_last import carry_channels_last
    from ostinato.passes.complex import split_complex
    from ostinato.passes.decompose import decompose
    from ostinato.passes.foreach import unroll_foreach
    from ostinato.passes.functionalise import functionalise
    from ostinato.passes.merge import merge_steps
    from ostinato.passes.prune import prune
    from ostinato.passes.recompute import recompute
    from ostinato.passes.strength_reduce import strength_reduce

    splitting = () if for_gpu else (split_complex,)
    lowering = unroll_foreach, functionalise, *splitting, carry_channels_last, decompose, prune
    return *lowering, merge_steps, strength_reduce, recompute


def stages(graph: Graph, for_gpu: bool = False) -> Iterator[tuple[str, Graph]]:
    """Run the passes in order, and yield each one's name with the graph that it gives."""
    verifying = config.checks_itself()
    for place, step in enumerate(_passes(for_gpu)):
        workers.stop_if_closed()
        graph = step(graph)
        if verifying:
            from ostinato.ir.verify import verify

            verify(graph, functional=place > 0)
        yield step.__name__, graph


def optimise(graph: Graph, for_gpu: bool = False) -> Graph:
    """Return the functional form of a recorded graph. Raise `Unsupported` if none is exact."""
    for _, result in stages(graph, for_gpu):
        graph = result
    return graph

"""What the compiler is given, and the way from a graph with fixed sizes to its device."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ostinato.cuda.devices import holds_cuda
from ostinato.ir.graph import Graph
from ostinato.ir.sizes import Assumption
from ostinato.ir.specialise import Sizes, specialise
from ostinato.passes.opaque import Opaque
from ostinato.runtime.executable import Executable
from ostinato.runtime.plans import compile_for_cpu

#: Returns the result of a compile that a call needs, given a key for it. It may raise `Exit`.
Late = Callable[[Hashable, Callable[[], Any]], Any]


def at_once(key: Hashable, work: Callable[[], Any]) -> Any:
    return work()


class Symbols(NamedTuple):
    """What the compiler must know of a graph's symbolic sizes."""

    #: The sizes to compile for first, which are taken for typical.
    example: Sizes
    assumptions: Sequence[Assumption]
    #: It is told of each plan for other sizes: whether that was cached, and the seconds it took.
    on_recompile: Callable[[bool, float], None] = lambda was_cached, seconds: None
    late: Late = at_once


class DeferredGraph(NamedTuple):
    """A graph that `build` can make from `source` only once the sizes there act like integers."""

    source: Any
    build: Callable[[Any], Graph] = lambda graph: graph

    def at(self, sizes: Sizes) -> Graph:
        """Return the graph for these sizes."""
        return self.build(specialise(self.source, sizes.bindings))


def left_to_lapack(graph: Graph | DeferredGraph) -> Graph | DeferredGraph:
    """Return a graph whose factorisations and solves stay calls, and so take any matrix."""
    from ostinato.plan.products.linalg import RULES

    def with_calls(graph: Graph) -> Graph:
        nodes = (replace(n, op=Opaque(n.op)) if n.op in RULES else n for n in graph.nodes)
        return replace(graph, nodes=tuple(nodes))

    if isinstance(graph, Graph):
        return with_calls(graph)
    return DeferredGraph(graph.source, lambda source: with_calls(graph.build(source)))


def compile_fixed(graph: Graph) -> Executable:
    """Compile a graph with fixed sizes for the device that its tensors are on."""
    if not holds_cuda(graph):
        return compile_for_cpu(graph)
    from ostinato.cuda.executable import CudaExecutable

    return CudaExecutable(graph)

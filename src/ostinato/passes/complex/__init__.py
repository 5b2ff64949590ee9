"""Rewrites work on complex tensors as work on their real and imaginary parts.

No primitive has a complex type. Where a complex tensor enters or leaves such work, `as_pairs` and
`as_complex` reinterpret its memory, which the planner does without a copy.
"""

from ostinato.ir.graph import COMPLEX_DTYPES, Graph
from ostinato.passes.prune import prune
from ostinato.passes.rewriting import rebuilt


def split_complex(graph: Graph) -> Graph:
    values = (*graph.inputs, *(result for node in graph.nodes for result in node.results if result))
    if not any(value.type.dtype in COMPLEX_DTYPES for value in values):
        return graph
    from ostinato.passes.complex.splitter import Splitter

    return prune(rebuilt(graph, Splitter(graph).split))

"""Marks the weights that a frozen trace owns. Nothing writes one, so nothing need copy it.

A graph holds a weight as a `constant`. No pass may read a weight of more than one element, since
plans are cached by its type alone.
"""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Value

_WEIGHTS = WeakIdKeyDictionary()


def mark_frozen(tensor: Tensor) -> Tensor:
    """Promise that nothing will write `tensor`, and return it."""
    _WEIGHTS[tensor] = True
    return tensor


def is_frozen(thing: object) -> bool:
    return type(thing) is Tensor and thing in _WEIGHTS


def weights_of(graph: Graph) -> dict[Value, Node]:
    """Return the node that holds each of the graph's frozen weights."""
    return {n.result: n for n in graph.nodes if n.op is prims.constant and is_frozen(n.args[0])}

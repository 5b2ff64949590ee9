"""Marks the weights that a frozen trace owns. Nothing writes one, so nothing need copy it.

A graph holds a weight as a `constant`. No pass may read a weight of more than one element, since
plans are cached by its type alone.
"""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_WEIGHTS = WeakIdKeyDictionary()


def mark_frozen(tensor: Tensor) -> Tensor:
    """Promise that nothing will write `tensor`, and return it."""
    _WEIGHTS[tensor] = True
    return tensor


def is_frozen(thing: object) -> bool:
    return type(thing) is Tensor and thing in _WEIGHTS

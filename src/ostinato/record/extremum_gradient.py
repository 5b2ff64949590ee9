"""Keeps eager's gradient of `max`, `min` and `median` over a whole tensor.

On a CPU, eager writes the gradient into zeros. Under any dispatch mode torch multiplies it by a
mask instead, which turns a gradient that is not finite into NaN at every other element.
"""

from typing import Any

import torch
from torch import Tensor

from ostinato._torch.autograd import running_node
from ostinato._torch.ops import OpOverload
from ostinato._torch.recording import unseen_by_function_modes
from ostinato.patches import Assigned

aten = torch.ops.aten

_NODES = ("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0")
_MAKES_MASK, _APPLIES_MASK = aten.logical_or_.default, aten.mul.Tensor


class ExtremumGradient:
    """Recognises the multiplication by a mask in the backward of an extremum."""

    def __init__(self) -> None:
        self._node: Any = None
        self._mask: Tensor | None = None

    def call(self, node: Any, *grads: Tensor | None) -> Any:
        """Call a node of autograd by itself, as the engine would."""
        with Assigned(self, _node=node):
            return node(*grads)

    def is_masking(self, func: OpOverload, args: Any) -> bool:
        """Return whether `func` is that multiplication. Call this for each operator in turn."""
        if func is _MAKES_MASK:
            node = self._node or running_node()
            self._mask = args[0] if node and node.name() in _NODES else None
        elif func is _APPLIES_MASK and self._mask is not None:
            mask, self._mask = self._mask, None
            with unseen_by_function_modes():
                return args[0] is mask and mask.is_cpu
        return False


def written_into_zeros(mask: Tensor, share: Tensor) -> Tensor:
    """Return eager's gradient, in place of `mask * share`."""
    return torch.where(mask, share, share.new_zeros(())).contiguous()

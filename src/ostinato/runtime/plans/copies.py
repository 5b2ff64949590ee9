"""Copies of tensors that keep an executable's buffers out of the reach of its ATen calls."""

from typing import Any

from torch import Tensor

from ostinato.ir.graph import Type
from ostinato.ir.interpreter import conform


def private_copy(tensor: Tensor) -> Tensor:
    """The same sizes, strides and values in new memory."""
    sizes, strides = tensor.shape, tensor.stride()
    memory = tensor.detach().as_strided((Type.of(tensor).extent,), (1,))
    return memory.clone().as_strided(sizes, strides)


def remake(expected: Type, found: Any) -> Tensor:
    """What a call returned, as a plain tensor of the recorded type that shares nothing."""
    laid_out = conform(found, expected)
    if laid_out is not found:
        return laid_out.detach()
    return private_copy(found).as_subclass(Tensor)

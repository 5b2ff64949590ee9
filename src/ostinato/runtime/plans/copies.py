"""Copies of tensors that keep an executable's buffers out of the reach of its ATen calls."""

from typing import Any

from torch import Tensor

from ostinato.ir.graph import Type
from ostinato.ir.interpreter import conform


def private_copy(tensor: Tensor) -> Tensor:
    """Return a copy with the same sizes and strides."""
    if tensor.is_contiguous() and tensor.numel():
        return tensor.detach().clone()
    sizes, strides = tensor.shape, tensor.stride()
    memory = tensor.detach().as_strided((Type.of(tensor).extent,), (1,))
    return memory.clone().as_strided(sizes, strides)


def remake(expected: Type, found: Any) -> Tensor:
    """Return a call's result as a plain tensor of the recorded type that shares no memory."""
    laid_out = conform(found, expected)
    if laid_out is not found:
        return laid_out.detach()
    return private_copy(found).as_subclass(Tensor)

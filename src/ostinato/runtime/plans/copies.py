"""The copies and views in which an executable's buffers meet its ATen calls."""

from typing import Any

import torch
from torch import Tensor

from ostinato.ir.graph import Type
from ostinato.ir.interpreter import conform, window


def private_copy(tensor: Tensor) -> Tensor:
    """Return a copy with the same sizes and strides."""
    if tensor.is_contiguous() and tensor.numel():
        return tensor.detach().clone()
    sizes, strides = tensor.shape, tensor.stride()
    memory = tensor.detach().as_strided((Type.of(tensor).extent,), (1,))
    return memory.clone().as_strided(sizes, strides)


def retyped(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Return the first element of a complex tensor as a real one, or the reverse."""
    if int(tensor.storage_offset()) * tensor.itemsize % dtype.itemsize:
        raise ValueError(f"this memory cannot be seen as {dtype}")
    return window(tensor.detach(), Type(dtype))


def remake(expected: Type, found: Any) -> Tensor:
    """Return a call's result as a plain tensor of the recorded type that shares no memory."""
    laid_out = conform(found, expected)
    if laid_out is not found:
        return laid_out.detach()
    return private_copy(found).as_subclass(Tensor)

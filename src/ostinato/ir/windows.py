"""What the passes and the planner share about convolution: a layout, and an operator."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ostinato.ir.graph import Type
from ostinato.ir.polynomial import typical

# Fewer filters in a group would leave most of a vector empty.
_LEAST_FILTERS = 4
# In elements: a sum that is worth sharing, and an image that stays in the cache.
_SHARED, _CACHED = 1 << 16, 1 << 15

_library = torch.library.Library("ostinato", "FRAGMENT")
_library.define(
    "padded_convolution(Tensor image, Tensor weight, Tensor? bias, int[] stride, int[] margins,"
    " int[] dilation, int groups) -> Tensor"
)
#: A 2-D convolution of the image with zeros to its left, right, top and bottom, as `margins` says.
padded_convolution = torch.ops.ostinato.padded_convolution.default


def _reference(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    margins: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    return F.conv2d(F.pad(image, margins), weight, bias, stride, 0, dilation, groups)


_library.impl(padded_convolution, _reference, "CompositeExplicitAutograd")


def channels_last(images: Type) -> Type | None:
    """Return a dense type with adjacent channels. Only the batch may be symbolic.

    Return None for what is no batch of images, and where the layout would make no difference.
    """
    if len(images.sizes) != 4 or any(type(size) is not int for size in images.sizes[1:]):
        return None
    _, channels, rows, columns = images.sizes
    if channels == 1 or rows * columns == 1:
        return None
    return replace(images, strides=(rows * columns * channels, 1, columns * channels, channels))


def is_channels_last(images: Type) -> bool:
    wanted = channels_last(images)
    return wanted is not None and all(
        size == 1 or stride == other
        for size, stride, other in zip(images.sizes, images.strides, wanted.strides)
    )


def has_kernels(image: Type, weight: Type, groups: int) -> bool:
    """Return whether a convolution has kernels whose vectors run along its result's channels."""
    if any(type(size) is not int for size in (*image.sizes[1:], *image.strides[1:], *weight.sizes)):
        return False
    filters, channels = weight.sizes[:2]
    is_depthwise = filters == groups and channels == 1
    return (filters if is_depthwise else filters // groups) >= _LEAST_FILTERS


def summed_first(images: Type, dims: Sequence[int]) -> tuple[int, ...]:
    """Return the dimensions, if any, to sum first in a large sum over all but adjacent channels.

    Threads can then share the images, and each walks its memory in order.
    """
    if tuple(dims) != (0, 2, 3) or not is_channels_last(images) or typical(images.numel) < _SHARED:
        return ()
    return (2, 3) if math.prod(images.sizes[1:]) <= _CACHED else (3,)

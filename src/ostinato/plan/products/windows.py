"""Rules for convolution and its gradients."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ostinato.ir import prims
from ostinato.ir.graph import Type, Value
from ostinato.ir.polynomial import typical
from ostinato.ir.windows import channels_last, has_kernels, is_channels_last
from ostinato.plan import forms
from ostinato.plan.forms import Slide, Window
from ostinato.plan.products.parts import Parts, blank, require, view
from ostinato.plan.steps import Claim, Matmul

# Kernels index within an image by 32-bit numbers.
_MAX_IMAGE = 1 << 30
# Each phase of a strided convolution's transpose is a kernel of its own.
_MAX_PHASES = 4
# Multiply-adds that dwarf the cost of a call to ATen.
_LARGE = 1 << 22
_MANY_CHANNELS, _FEW_PIXELS, _FEW_USES = 16, 8, 256
# A filter gradient is summed in up to this many shares of the batch, for threads to take.
_SHARES = 8
_SHARED_BYTES = 1 << 20


class _Settings(NamedTuple):
    """The arguments of a convolution, with one number for each axis."""

    steps: list[int]
    padding: list[int]
    dilations: list[int]
    groups: int

    @staticmethod
    def of(image: Value, weight: Value, groups: int, *lists: Sequence[int]) -> "_Settings":
        rank = len(image.type.sizes) - 2
        require(rank <= 2 and len(weight.type.sizes) == rank + 2)
        steps, padding, dilations = (per_axis(each, rank) for each in lists)
        return _Settings(steps, padding, dilations, groups)

    def slide(
        self, parts: Parts, image: Value, result: Value, weight: Value, along_channels: bool
    ) -> tuple[Value, Window]:
        """Return the image in a layout that suits the kernels, and the window of `result`."""
        origins = [-pad for pad in self.padding]
        fields = result.type.sizes[2:], weight.type.sizes[2:], self.steps, origins, self.dilations
        if not (along_channels or _is_identity(window_over(image, *fields))):
            image = self.with_rows(parts, image)
        return image, window_over(image, *fields)

    def with_rows(self, parts: Parts, image: Value) -> Value:
        """Return the image with adjacent pixels. For groups, ATen is faster than such a copy."""
        require(self.groups == 1 or has_rows(image))
        return image if has_rows(image) else parts.contiguous(image)


def _is_along_channels(result: Value, image: Value, weight: Type, groups: int) -> bool:
    """Return whether vectors are to run along the channels of a convolution's result."""
    return is_channels_last(result.type) and has_kernels(image.type, weight, groups)


def _for_depthwise(parts: Parts, image: Value, result: Value, groups: int) -> Value:
    """Return the image with adjacent channels if each has one filter. Other kernels copy bands."""
    is_needed = groups == result.type.sizes[1] and image.type.strides[1] != 1
    return parts.channels_last(image) if is_needed else image


def _like(result: Value, sizes: Sequence[int], along_channels: bool) -> Value:
    """Return a new value in the layout that a kernel gives."""
    plain = blank(result, sizes)
    return Value(channels_last(plain.type) or plain.type) if along_channels else plain


def has_rows(image: Value) -> bool:
    return image.type.strides[-1] == 1 or image.type.sizes[-1] == 1


def window_over(
    image: Value,
    results: Sequence[int],
    taps: Sequence[int],
    steps: Sequence[int],
    origins: Sequence[int],
    dilations: Sequence[int],
) -> Window:
    """Return a window over the one or two last dimensions of `[images, channels, ...]`."""
    (_, _, *sizes), (_, channel, *strides) = image.type.sizes, image.type.strides
    require(len(sizes) <= 2)
    lists = [per_axis(each, len(sizes)) for each in (results, taps, origins, steps, dilations)]
    axes = [Slide(*fields) for fields in zip(sizes, strides, *lists)]
    reach = [
        a.size + abs(a.origin) + (a.results + 16) * a.step + a.taps * abs(a.dilation) for a in axes
    ]
    require(sum(n * max(axis.stride, 1) for n, axis in zip(reach, axes)) < _MAX_IMAGE)
    down, across = axes if len(axes) == 2 else (Slide(1, 0, 1, 1, 0, 1, 1), *axes)
    return Window((down, across), channel)


def per_axis(given: int | Sequence[int], rank: int) -> list[int]:
    numbers = [given] if isinstance(given, int) else list(given)
    return numbers * rank if len(numbers) == 1 else numbers


def _is_identity(window: Window) -> bool:
    """Return whether unfolding would only copy an image whose pixels are evenly spaced."""
    down, across = window.axes
    same = all((a.taps, a.origin, a.step, a.results) == (1, 0, 1, a.size) for a in window.axes)
    return same and (down.size == 1 or down.stride == across.size * across.stride)


def _convolve(
    parts: Parts,
    result: Value,
    image: Value,
    window: Window,
    filters: Value,
    groups: int,
    along_channels: bool,
) -> None:
    """Add the product of an unfolded image and `filters`, which has a row per result channel."""
    images, channels = image.type.sizes[:2]
    m, k = result.type.sizes[1] // groups, channels // groups * window.taps
    batch_strides = image.type.strides[0], channels // groups * window.channel
    strides = (0, m * k, k, 1), (*batch_strides, window.channel, window.axes[1].stride)
    product = Matmul(result.type.dtype, (images, groups), m, window.pixels, k, *strides)
    is_matmul = not along_channels and _is_identity(window)
    # Constant filters are put in order just once, when the kernel is compiled.
    is_constant = filters.root in parts.constants and type(filters.offset) is int
    if is_matmul or not (is_constant and filters.type.is_fixed):
        filters = parts.contiguous(filters)
    reads, sizes = (filters, image), (images, groups, m, window.pixels)
    if along_channels:
        places = groups * m * window.pixels, m, 1, groups * m
        convolution = forms.Convolution(product, window, channels_last=True)
        parts.found.append(Claim(convolution, reads, result, sizes, places))
    else:
        form = product if is_matmul else forms.Convolution(product, window)
        parts.product(form, reads, result, *sizes)


def _forward(parts: Parts, result: Value, image: Value, weight: Value, settings: _Settings) -> None:
    along = _is_along_channels(result, image, weight.type, settings.groups)
    image = _for_depthwise(parts, image, result, settings.groups) if along else image
    slid = settings.slide(parts, image, result, weight, along)
    _convolve(parts, result, *slid, weight, settings.groups, along)


class _Phase(NamedTuple):
    """Every `step`th result from `first`, along one axis of a transposed convolution.

    Only every `step`th tap from `tap` reaches those, so they are a convolution with a step of 1.
    """

    first: int
    results: int
    tap: int
    taps: int
    origin: int

    @staticmethod
    def all(size: int, taps: int, step: int, padding: int) -> list["_Phase"]:
        found = []
        for first in range(min(step, size)):
            origin, tap = divmod(first + padding, step)
            counts = (size - first + step - 1) // step, len(range(tap, taps, step))
            found.append(_Phase(first, counts[0], tap, counts[1], origin))
        return [phase for phase in found if phase.taps]


def _transpose(
    parts: Parts, result: Value, image: Value, weight: Value, settings: _Settings
) -> None:
    """Add the transpose of `_forward`: for each phase, a convolution that slides backwards."""
    steps, padding, dilations, groups = settings
    require(all(step == 1 or dilation == 1 for step, dilation in zip(steps, dilations)))
    (filters, channels, *taps), (filter_, channel, *tap) = weight.type.sizes, weight.type.strides
    by_axis = map(_Phase.all, result.type.sizes[2:], taps, steps, padding)
    phases, each = list(itertools.product(*by_axis)), filters // groups
    require(0 < len(phases) <= _MAX_PHASES)
    turned = Type.contiguous(weight.type.dtype, (groups * channels, each, *taps))
    along = _is_along_channels(result, image, turned, groups)
    image = (
        _for_depthwise(parts, image, result, groups) if along else settings.with_rows(parts, image)
    )

    def convolve(target: Value, phase: Sequence[_Phase]) -> Value:
        _, results, first_taps, counts, origins = zip(*phase)
        window = window_over(image, results, counts, [1], origins, [-d for d in dilations])
        strides = each * filter_, channel, filter_, *_times(tap, steps)
        swapped = view(
            weight, (groups, channels, each, *counts), strides, sum(_times(tap, first_taps))
        )
        _convolve(parts, target, image, window, swapped, groups, along)
        return target

    if math.prod(steps) == 1:
        convolve(result, phases[0])
        return
    outer, inner = result.type.strides[:2], result.type.strides[2:]
    merged = parts.apply(prims.convert, Value(result.type), 0)
    for phase in phases:
        firsts, results, *_ = zip(*phase)
        piece = convolve(_like(result, (*result.type.sizes[:2], *results), along), phase)
        place = (*outer, *_times(inner, steps)), sum(_times(inner, firsts))
        target = result if phase is phases[-1] else Value(result.type)
        merged = parts.apply(prims.scatter, target, merged, piece, *place, (), None)


def _times(left: Sequence[int], right: Sequence[int]) -> list[int]:
    return [x * y for x, y in zip(left, right)]


def _suits_aten(image: Value, result: Value, weight: Value, settings: _Settings) -> bool:
    """Return whether ATen is faster, as a step would leave our vectors empty or need a copy."""
    if _is_along_channels(result, image, weight.type, settings.groups):
        return False
    pixels, (_, channels, *taps) = math.prod(result.type.sizes[2:]), weight.type.sizes
    work = typical(result.type.numel * channels * math.prod(taps))
    large = typical(channels) >= _MANY_CHANNELS and work > _LARGE
    strided = max(map(typical, settings.steps)) > 1
    return large and strided and (typical(pixels) < _FEW_PIXELS or not has_rows(image))


def _is_mostly_weights(image: Value, weight: Value) -> bool:
    """Return whether reordering the weight would take as long as multiplying by it."""
    uses = typical(image.type.numel // image.type.sizes[1])
    return uses < _FEW_USES and uses * typical(weight.type.numel) > _LARGE


def convolution(
    parts: Parts,
    image: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> None:
    (result,) = parts.results
    assert result
    settings = _Settings.of(image, weight, groups, stride, padding, dilation)
    require(transposed or not _suits_aten(image, result, weight, settings))
    sums = _like(result, result.type.sizes, is_channels_last(result.type)) if bias else result
    (_transpose if transposed else _forward)(parts, sums, image, weight, settings)
    if bias:
        ones = [1] * len(settings.steps)
        column = view(bias, [*bias.type.sizes, *ones], [*bias.type.strides, *ones])
        parts.apply(prims.add, result, sums, column)


def padded_convolution(
    parts: Parts,
    image: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    margins: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> None:
    """Pad before each axis. The size of the result says how far to pad after it."""
    convolution(parts, image, weight, bias, stride, margins[2::-2], dilation, False, (), groups)


def convolution_backward(
    parts: Parts,
    gradient: Value,
    image: Value,
    weight: Value,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> None:
    of_image, of_weight, of_bias = parts.results
    settings = _Settings.of(gradient, weight, groups, stride, padding, dilation)
    require(has_rows(weight) or not _is_mostly_weights(gradient, weight))
    narrow, wide = (image, gradient) if transposed else (gradient, image)
    along = any(is_channels_last(each.type) for each in (image, gradient))
    along = (
        along and bool(channels_last(narrow.type)) and has_kernels(wide.type, weight.type, groups)
    )
    dense = parts.channels_last if along else parts.contiguous
    gradient = dense(gradient)
    if of_bias:
        parts.total(of_bias, gradient, [0, *range(2, len(gradient.type.sizes))])
    if of_weight:
        narrow, wide = (dense(image), gradient) if transposed else (gradient, image)
        slid = settings.slide(parts, wide, narrow, weight, along)
        _filter_gradient(parts, of_weight, narrow, *slid, groups, along)
    if of_image:
        (_forward if transposed else _transpose)(parts, of_image, gradient, weight, settings)


def _filter_gradient(
    parts: Parts,
    result: Value,
    gradient: Value,
    image: Value,
    window: Window,
    groups: int,
    along_channels: bool,
) -> None:
    images, (filters, channels) = image.type.sizes[0], result.type.sizes[:2]
    m, n, k = filters // groups, channels * window.taps, window.pixels
    most = min(_SHARES, _SHARED_BYTES // (result.type.numel * result.type.dtype.itemsize))
    shares = next((count for count in range(most, 1, -1) if images % count == 0), 1)
    is_small = typical(result.type.numel) <= typical(4 * (m + channels) * groups * k)
    if not isinstance(images, int) and is_small:
        shares = images  # The batch varies, and a sum for each image is small beside the image.
    each, steps = images // shares, (filters * k, image.type.strides[0])
    within = (m, 1, filters) if along_channels else (m * k, k, 1)
    strides = (each * steps[0], *within), (each * steps[1], channels * window.channel, 0, 0)
    product = Matmul(result.type.dtype, (shares, groups), m, n, k, *strides)
    form = forms.FilterGradient(product, window, each, *steps, along_channels)
    sums = result if shares == 1 else blank(result, (shares, *result.type.sizes))
    parts.product(form, (gradient, image), sums, shares, groups, m, n)
    if sums is not result:
        parts.total(result, sums, [0])

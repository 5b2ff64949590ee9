"""Which calls become products of the project's own, and in what form.

A rule takes the call's arguments by name, and gives up by raising `_Declined`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ostinato.ir import prims
from ostinato.ir.graph import Node, Type, Value
from ostinato.ir.sizes import contiguous_strides
from ostinato.plan import forms
from ostinato.plan.forms import Slide, Window
from ostinato.plan.steps import Claim, Matmul

aten = torch.ops.aten

# Kernels index within an image by 32-bit numbers.
_MAX_IMAGE = 1 << 30
# With fewer filters in a group, unfolding costs more than the product that it feeds.
_MIN_FILTERS = 4
# Vectors run along the pixels, so fewer leave most lanes empty.
_MIN_PIXELS = 12
# A block of queries holds its scores against all keys, which must stay in the cache.
_MAX_KEYS = 2048
# A filter gradient is summed in up to this many shares of the batch, for threads to take.
_SHARES = 8
_SHARED_BYTES = 1 << 20


class _Declined(Exception):
    """The call is better left to ATen."""


def claim(node: Node) -> list[Claim | Node] | None:
    """The products and primitives that replace a call, or None if it stays a call."""
    rule = _RULES.get(node.op)
    if rule is None:
        return None
    parts = _Parts(node)
    try:
        values = [*node.operands, *filter(None, node.results)]
        dtype = values[0].type.dtype
        _require(dtype in (torch.float32, torch.float64))
        _require(all(_is_plain(value.type, dtype) for value in values))
        rule(parts, *node.args, **node.kwargs)
    except _Declined:
        return None
    return parts.found


def _require(condition: object) -> None:
    if not condition:
        raise _Declined


def _is_plain(type_: Type, dtype: torch.dtype) -> bool:
    tensor = not (type_.number or type_.opaque) and type_.device.type == "cpu"
    return tensor and type_.dtype in (dtype, torch.int64) and type_.numel > 0


class _Parts:
    """What replaces a node, in the order in which it runs."""

    def __init__(self, node: Node) -> None:
        self.results = node.results
        self.source = node.source
        self.found: list[Claim | Node] = []

    def apply(self, op: prims.Prim, result: Value, *args: Any) -> Value:
        self.found.append(Node(op, args, (result,), source=self.source))
        return result

    def contiguous(self, value: Value) -> Value:
        return value if _is_contiguous(value) else self.apply(prims.convert, _blank(value), value)

    def total(self, result: Value, value: Value, dims: list[int]) -> None:
        sizes = [1 if dim in dims else size for dim, size in enumerate(value.type.sizes)]
        sums = self.apply(prims.total, _blank(result, sizes), value, dims)
        self.apply(prims.convert, result, _view(sums, result.type.sizes))

    def product(self, form: Any, reads: Sequence[Value], result: Value, *sizes: int) -> None:
        """A product that gives the elements of `result` in row-major order, over `sizes`."""
        direct = result if _is_contiguous(result) else _blank(result)
        self.found.append(Claim(form, tuple(reads), direct, sizes, contiguous_strides(sizes)))
        if direct is not result:
            self.apply(prims.convert, result, direct)


def _blank(like: Value, sizes: Sequence[int] | None = None) -> Value:
    return Value(Type.contiguous(like.type.dtype, like.type.sizes if sizes is None else sizes))


def _view(value: Value, sizes: Sequence[int], strides: Sequence[int] | None = None) -> Value:
    strides = contiguous_strides(sizes) if strides is None else strides
    type_ = replace(value.type, sizes=tuple(sizes), strides=tuple(strides))
    return Value(type_, value.root, value.offset)


def _is_contiguous(value: Value) -> bool:
    sizes, strides = value.type.sizes, value.type.strides
    return all(n == 1 or s == t for n, s, t in zip(sizes, strides, contiguous_strides(sizes)))


# Convolution and pooling


def _window(
    image: Value,
    results: Sequence[int],
    taps: Sequence[int],
    steps: Sequence[int],
    origins: Sequence[int],
    dilations: Sequence[int],
) -> Window:
    """A window over the one or two last dimensions of `[images, channels, ...]`."""
    (_, _, *sizes), (_, channel, *strides) = image.type.sizes, image.type.strides
    # ATen is at its best where channels are adjacent, and these kernels are at their worst.
    _require(len(sizes) <= 2 and (strides[-1] == 1 or sizes[-1] == 1))
    lists = [_per_axis(each, len(sizes)) for each in (results, taps, origins, steps, dilations)]
    axes = [Slide(*fields) for fields in zip(sizes, strides, *lists)]
    reach = [
        a.size + abs(a.origin) + (a.results + 16) * a.step + a.taps * abs(a.dilation) for a in axes
    ]
    _require(sum(n * max(axis.stride, 1) for n, axis in zip(reach, axes)) < _MAX_IMAGE)
    down, across = axes if len(axes) == 2 else (Slide(1, 0, 1, 1, 0, 1, 1), *axes)
    return Window((down, across), channel)


def _per_axis(given: int | Sequence[int], rank: int) -> list[int]:
    numbers = [given] if isinstance(given, int) else list(given)
    return numbers * rank if len(numbers) == 1 else numbers


def _is_identity(window: Window) -> bool:
    """Whether unfolding would only copy an image whose pixels are evenly spaced."""
    down, across = window.axes
    same = all((a.taps, a.origin, a.step, a.results) == (1, 0, 1, a.size) for a in window.axes)
    return same and (down.size == 1 or down.stride == across.size * across.stride)


def _convolve(
    parts: _Parts, result: Value, image: Value, filters: Value, window: Window, groups: int
) -> None:
    """`filters` is contiguous, with a row for each channel of `result`."""
    images, channels = image.type.sizes[:2]
    m, k = result.type.sizes[1] // groups, channels // groups * window.taps
    _require(window.pixels >= _MIN_PIXELS and (groups == 1 or m >= _MIN_FILTERS))
    batch_strides = image.type.strides[0], channels // groups * window.channel
    strides = (0, m * k, k, 1), (*batch_strides, window.channel, window.axes[1].stride)
    product = Matmul(result.type.dtype, (images, groups), m, window.pixels, k, *strides)
    form = product if _is_identity(window) else forms.Convolution(product, window)
    parts.product(form, (filters, image), result, images, groups, m, window.pixels)


def _convolution(
    parts: _Parts,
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
    _require(not transposed and len(image.type.sizes) == len(weight.type.sizes))
    pixels, taps = result.type.sizes[2:], weight.type.sizes[2:]
    window = _window(image, pixels, taps, stride, [-pad for pad in padding], dilation)
    sums = _blank(result) if bias else result
    _convolve(parts, sums, image, parts.contiguous(weight), window, groups)
    if bias:
        ones = [1] * len(pixels)
        column = _view(bias, [*bias.type.sizes, *ones], [*bias.type.strides, *ones])
        parts.apply(prims.add, result, sums, column)


def _convolution_backward(
    parts: _Parts,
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
    _require(not transposed and len(image.type.sizes) == len(weight.type.sizes))
    (filters, channels, *taps), pixels = weight.type.sizes, gradient.type.sizes[2:]
    window = _window(image, pixels, taps, stride, [-pad for pad in padding], dilation)
    gradient = parts.contiguous(gradient)
    if of_bias:
        parts.total(of_bias, gradient, [0, *range(2, 2 + len(taps))])
    if of_weight:
        _filter_gradient(parts, of_weight, gradient, image, window, groups)
    if of_image:
        # A convolution of the gradient, whose window slides the other way.
        _require(all(step == 1 for step in stride))
        back = _window(gradient, image.type.sizes[2:], taps, [1], padding, [-d for d in dilation])
        (filter_, channel, *tap), each = weight.type.strides, filters // groups
        sizes, strides = (groups, channels, each, *taps), (each * filter_, channel, filter_, *tap)
        swapped = parts.contiguous(_view(weight, sizes, strides))
        _convolve(parts, of_image, gradient, swapped, back, groups)


def _filter_gradient(
    parts: _Parts, result: Value, gradient: Value, image: Value, window: Window, groups: int
) -> None:
    images, (filters, channels) = image.type.sizes[0], result.type.sizes[:2]
    m, n, k = filters // groups, channels * window.taps, window.pixels
    _require(k >= _MIN_PIXELS and (groups == 1 or m >= _MIN_FILTERS))
    most = min(_SHARES, _SHARED_BYTES // (result.type.numel * result.type.dtype.itemsize))
    shares = next((count for count in range(most, 1, -1) if images % count == 0), 1)
    each, steps = images // shares, (filters * k, image.type.strides[0])
    strides = (each * steps[0], m * k, k, 1), (each * steps[1], channels * window.channel, 0, 0)
    product = Matmul(result.type.dtype, (shares, groups), m, n, k, *strides)
    form = forms.FilterGradient(product, window, each, *steps)
    sums = result if shares == 1 else _blank(result, (shares, *result.type.sizes))
    parts.product(form, (gradient, image), sums, shares, groups, m, n)
    if sums is not result:
        parts.total(result, sums, [0])


def _max_pool(
    parts: _Parts,
    image: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> None:
    result, indices = parts.results
    _require(result and len(image.type.sizes) == 4 and (not indices or _is_contiguous(indices)))
    assert result
    origins = [-pad for pad in _per_axis(padding, 2)]
    steps = stride or kernel_size
    window = _window(image, result.type.sizes[2:], kernel_size, steps, origins, dilation)
    images, channels = image.type.sizes[:2]
    form = forms.MaxPool(
        result.type.dtype, (images, channels), image.type.strides[0], window, bool(indices)
    )
    _require(_is_contiguous(result))
    sizes, fills = (images, channels, window.pixels), (indices,) if indices else ()
    parts.found.append(Claim(form, (image,), result, sizes, contiguous_strides(sizes), fills))


def _max_pool_backward(parts: _Parts, gradient: Value, image: Value, *settings: Any) -> None:
    (result,), indices = parts.results, settings[-1]
    assert result
    _require(len(image.type.sizes) == 4 and _is_contiguous(result))
    images, channels = image.type.sizes[:2]
    pixels, size = math.prod(gradient.type.sizes[2:]), math.prod(image.type.sizes[2:])
    form = forms.MaxPoolGradient(result.type.dtype, (images, channels), pixels, size)
    reads = parts.contiguous(gradient), parts.contiguous(indices)
    parts.product(form, reads, result, images, channels, size)


# Attention


def _attention_form(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    sums: Value,
    causal: bool,
    scale: Any,
) -> forms.Attention:
    images, heads, queries, width = query.type.sizes
    _, shared_heads, keys, _ = key.type.sizes
    _require(key.type.sizes == value.type.sizes == (images, shared_heads, keys, width))
    _require(heads % shared_heads == 0 and keys <= _MAX_KEYS)
    _require(all(each.type.strides[-1] == 1 for each in (query, key, value)))
    sharing = heads // shared_heads
    strides = [_by_query_head(query.type.strides, sharing)]
    strides += [(*each.type.strides[:2], 0, *each.type.strides[2:]) for each in (key, value)]
    if mask:
        _require(mask.type.dtype == query.type.dtype and len(mask.type.sizes) in (2, 4))
        spread = [0 if n == 1 else step for n, step in zip(mask.type.sizes, mask.type.strides)]
        strides.append(_by_query_head([0, 0, *spread][-4:], sharing))
    strides.append(_by_query_head(sums.type.strides, sharing))
    scale = 1 / math.sqrt(width) if scale is None else float(scale)
    batch, settings = (images, shared_heads, sharing), (scale, causal, bool(mask), tuple(strides))
    return forms.Attention(query.type.dtype, batch, queries, keys, width, *settings)


def _by_query_head(strides: Sequence[int], sharing: int) -> tuple[int, ...]:
    """Strides with the heads split by the head of keys that `sharing` of them attend to."""
    image, head, *rest = strides
    return image, head * sharing, head, *rest


def _over_queries(
    form: forms.Attention, claimed: Any, reads: Sequence[Value | None], result: Value, *fills: Value
) -> Claim:
    sizes = (*form.batch, form.queries, form.width)
    strides = _by_query_head(result.type.strides, form.batch[-1])
    return Claim(claimed, tuple(filter(None, reads)), result, sizes, strides, fills)


def _attention(
    parts: _Parts,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> None:
    result, sums = parts.results
    _require(result and not dropout_p)
    assert result
    sums = sums or _blank(query, query.type.sizes[:-1])
    form = _attention_form(query, key, value, attn_mask, sums, is_causal, scale)
    parts.found.append(_over_queries(form, form, (query, key, value, attn_mask), result, sums))


def _attention_backward(
    parts: _Parts,
    gradient: Value,
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    sums: Value,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> None:
    of_query, of_key, of_value = (
        result or _blank(like) for result, like in zip(parts.results, (query, key, value))
    )
    forward = _attention_form(query, key, value, attn_mask, sums, is_causal, scale)
    if gradient.type.strides[-1] != 1:
        gradient = parts.contiguous(gradient)
    more = output, gradient, of_key, of_value
    _require(not dropout_p and forward.batch[-1] == 1)
    _require(all(each.type.strides[-1] == 1 for each in more))
    strides = tuple(_by_query_head(each.type.strides, 1) for each in more)
    form = forms.AttentionGradient(forward, strides)
    reads = query, key, value, attn_mask, sums, output, gradient
    parts.found.append(_over_queries(forward, form, reads, of_query, of_key, of_value))


_RULES: dict[Any, Callable[..., None]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.max_pool2d_with_indices.default: _max_pool,
    aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
}

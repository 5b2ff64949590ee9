"""Rules for pooling and its gradients. All but plain max pooling need adjacent channels."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

from ostinato.ir import prims
from ostinato.ir.graph import Value
from ostinato.ir.sizes import contiguous_strides
from ostinato.ir.windows import is_channels_last
from ostinato.plan import forms
from ostinato.plan.forms import Spans
from ostinato.plan.products.parts import Parts, is_contiguous, require
from ostinato.plan.products.windows import has_rows, per_axis, window_over
from ostinato.plan.steps import Claim


def _sliding(
    image: Value,
    pooled: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1,),
    counts_padding: bool = False,
) -> list[Spans]:
    def along(size: int, results: int, taps: int, step: int, pad: int, apart: int) -> Spans:
        starts = range(-pad, results * step - pad, step)
        ends = [start + (taps - 1) * apart + 1 for start in starts]
        firsts = tuple(start if start >= 0 else start % apart for start in starts)
        stops = tuple(min(end, size) for end in ends)
        counted = (starts, [min(end, size + pad) for end in ends]) if counts_padding else None
        counts = tuple(stop - first for first, stop in zip(*(counted or (firsts, stops))))
        return Spans(firsts, stops, counts, apart)

    settings = (per_axis(each, 2) for each in (kernel, stride or kernel, padding, dilation))
    return list(map(along, *_planes(image, pooled), *settings))


def _adapting(image: Value, pooled: Value) -> list[Spans]:
    def along(size: int, results: int) -> Spans:
        firsts = tuple(at * size // results for at in range(results))
        stops = tuple(-(-(at + 1) * size // results) for at in range(results))
        return Spans(firsts, stops, tuple(stop - first for first, stop in zip(firsts, stops)))

    return list(map(along, *_planes(image, pooled)))


def _planes(image: Value, pooled: Value) -> list[tuple[int, ...]]:
    require(is_channels_last(image.type) and _has_adjacent_channels(pooled))
    return [each.type.sizes[2:] for each in (image, pooled)]


def _has_adjacent_channels(pooled: Value) -> bool:
    is_pixel = all(type(size) is int and size == 1 for size in pooled.type.sizes[2:])
    return is_channels_last(pooled.type) or (is_pixel and is_contiguous(pooled))


def _averaging(
    image: Value,
    pooled: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> list[Spans]:
    axes = _sliding(image, pooled, kernel_size, stride, padding, counts_padding=count_include_pad)
    require(all(first < stop for axis in axes for first, stop in zip(axis.firsts, axis.stops)))
    if divisor_override is None:
        return axes
    divisors = divisor_override, 1
    return [axis._replace(counts=(n,) * len(axis.counts)) for axis, n in zip(axes, divisors)]


def _reversed(spans: Spans, size: int) -> Spans:
    """Return, for each of `size` positions, the results whose spans cover it."""
    firsts = tuple(bisect.bisect_right(spans.stops, at) for at in range(size))
    stops = tuple(bisect.bisect_right(spans.firsts, at) for at in range(size))
    return Spans(firsts, stops, spans.counts)


def _pool(parts: Parts, kind: str, source: Value, axes: Sequence[Spans]) -> None:
    result, *others = parts.results
    fills = tuple(filter(None, others))
    require(result and all(map(_has_adjacent_channels, fills)))
    assert result
    images, channels, rows, columns = source.type.sizes
    pixels, (down, across) = math.prod(result.type.sizes[2:]), axes
    plane = rows, columns
    form = forms.Pool(
        result.type.dtype, kind, (images, channels), plane, (down, across), bool(fills)
    )
    places = pixels * channels, 1, channels
    parts.found.append(Claim(form, (source,), result, (images, channels, pixels), places, fills))


def _first_result(parts: Parts) -> Value:
    require(result := parts.results[0])
    assert result
    return result


def max_pool(
    parts: Parts,
    image: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> None:
    result, indices = _first_result(parts), parts.results[1]
    if is_channels_last(image.type):
        axes = _sliding(image, result, kernel_size, stride, padding, dilation)
        return _pool(parts, "max", image, axes)
    require(len(image.type.sizes) == 4 and has_rows(image))
    require(is_contiguous(result) and (not indices or is_contiguous(indices)))
    origins = [-pad for pad in per_axis(padding, 2)]
    steps = stride or kernel_size
    window = window_over(image, result.type.sizes[2:], kernel_size, steps, origins, dilation)
    images, channels = image.type.sizes[:2]
    form = forms.MaxPool(
        result.type.dtype, (images, channels), image.type.strides[0], window, bool(indices)
    )
    sizes, fills = (images, channels, window.pixels), (indices,) if indices else ()
    parts.found.append(Claim(form, (image,), result, sizes, contiguous_strides(sizes), fills))


def adaptive_max_pool(parts: Parts, image: Value, output_size: Sequence[int]) -> None:
    _pool(parts, "max", image, _adapting(image, _first_result(parts)))


def avg_pool(parts: Parts, image: Value, *settings: Any, **named: Any) -> None:
    _pool(parts, "mean", image, _averaging(image, _first_result(parts), *settings, **named))


def adaptive_avg_pool(parts: Parts, image: Value, output_size: Sequence[int]) -> None:
    _pool(parts, "mean", image, _adapting(image, _first_result(parts)))


def avg_pool_backward(parts: Parts, gradient: Value, image: Value, *settings: Any) -> None:
    gradient, result = parts.channels_last(gradient), _first_result(parts)
    axes = map(_reversed, _averaging(result, gradient, *settings), result.type.sizes[2:])
    _pool(parts, "spread", gradient, list(axes))


def adaptive_avg_pool_backward(parts: Parts, gradient: Value, image: Value) -> None:
    gradient, result = parts.channels_last(gradient), _first_result(parts)
    axes = map(_reversed, _adapting(result, gradient), result.type.sizes[2:])
    _pool(parts, "spread", gradient, list(axes))


def max_pool_backward(parts: Parts, gradient: Value, image: Value, *settings: Any) -> None:
    result, indices = _first_result(parts), settings[-1]
    require(len(image.type.sizes) == 4)
    images, channels = image.type.sizes[:2]
    pixels, size = math.prod(gradient.type.sizes[2:]), math.prod(image.type.sizes[2:])
    if type(size) is not int:  # The kernel keeps a whole plane in scratch memory.
        require(is_contiguous(result))
        zeros, place = (
            parts.apply(prims.convert, Value(result.type), 0),
            (*result.type.strides[:2], 0, 0),
        )
        parts.apply(prims.scatter, result, zeros, gradient, place, 0, ((indices, 1, size),), "add")
        return
    along = is_channels_last(result.type)
    form = forms.MaxPoolGradient(result.type.dtype, (images, channels), pixels, size, along)
    if along:
        reads = parts.channels_last(gradient), parts.channels_last(indices)
        places = size * channels, 1, channels
        parts.found.append(Claim(form, reads, result, (images, channels, size), places))
    else:
        require(is_contiguous(result))
        reads = parts.contiguous(gradient), parts.contiguous(indices)
        parts.product(form, reads, result, images, channels, size)

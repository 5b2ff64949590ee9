"""Rules for pooling and resizing, which must place their windows as torch does at every size."""

import math
from typing import Any

import torch

from ostinato._torch.schemas import aten_name
from ostinato.export.onnx.errors import Untranslatable
from ostinato.export.onnx.rules import Call, rule
from ostinato.export.onnx.values import cast, constant, converted, op, sizes_of


def per_axis(numbers: list[int], rank: int) -> list[int]:
    """Torch lets one number stand for every axis."""
    return numbers * rank if len(numbers) == 1 else numbers


def _rank(call: Call) -> int:
    return next(int(letter) for letter in aten_name(call.node.op) if letter.isdigit())


def _pooled(call: Call, pool: Any, x: Any, filler: Any, ceil: bool, **options: Any) -> Any:
    """Apply `pool` to `x`. Runtimes disagree on `ceil_mode`, so pad for it and cut the result."""
    rank, sizes = _rank(call), call.type.sizes
    axes, is_batched = list(range(-rank, 0)), len(sizes) == rank + 2
    x = x if is_batched else op.Unsqueeze(x, [0])
    padding = options.pop("pads")
    if ceil or any(pad >= size for pad, size in zip(padding, options["kernel_shape"])):
        ends = [pad + stride - 1 for pad, stride in zip(padding, options["strides"])]
        found = pool(op.Pad(x, [0, 0, *padding, 0, 0, *ends], filler), **options)
        found = op.Slice(found, [0] * rank, call.shape(sizes[-rank:]), axes)
    else:
        found = pool(x, pads=padding * 2, **options)
    return found if is_batched else op.Squeeze(found, [0])


@rule("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    call: Call, x: Any, window: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Any:
    """Pool the values only. ONNX Runtime loses NaN and -inf, so a second pool finds those."""
    names = "kernel_shape", "strides", "pads", "dilations"
    given = window, stride or window, padding, dilation
    options = {name: per_axis(numbers, _rank(call)) for name, numbers in zip(names, given)}
    dtype = call.dtype if call.dtype.is_floating_point else torch.float64
    x, lowest = converted(x, dtype), constant(-math.inf, dtype)

    def pool(values: Any) -> Any:
        return _pooled(
            call, lambda *a, **k: op.MaxPool(*a, **k)[0], values, lowest, ceil, **options
        )

    if not call.dtype.is_floating_point:
        return pool(x)
    zero, one, two = (constant(n, dtype) for n in (0, 1, 2))
    kinds = pool(op.Where(op.IsNaN(x), two, cast(op.Greater(x, lowest), dtype)))
    found = op.Where(op.Greater(kinds, zero), pool(x), lowest)
    return op.Where(op.Greater(kinds, one), constant(math.nan, dtype), found)


@rule("avg_pool2d avg_pool3d")
def _average_pool(
    call: Call,
    x: Any,
    window: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Any:
    rank = _rank(call)
    window, stride, padding = (per_axis(each, rank) for each in (window, stride or window, padding))
    options = {"kernel_shape": window, "strides": stride, "pads": padding}
    if not (ceil or divisor):
        return _pooled(
            call, op.AveragePool, x, None, False, **options, count_include_pad=int(counts_padding)
        )
    means = _pooled(call, op.AveragePool, x, None, ceil, **options, count_include_pad=1)
    count = constant(divisor or 1, torch.int64)
    for axis in range(0 if divisor else -rank, 0):
        length, outer = (call.sizes.value(s[axis], True) for s in (sizes_of(x), call.type.sizes))
        starts = op.Sub(op.Mul(op.Range(0, outer, 1), stride[axis]), padding[axis])
        limit = op.Add(length, padding[axis] if counts_padding else 0)
        ends = op.Min(op.Add(starts, window[axis]), limit)
        widths = op.Sub(ends, starts if counts_padding else op.Max(starts, 0))
        count = op.Mul(op.Unsqueeze(count, [-1]), widths)
    return op.Mul(means, op.Div(constant(math.prod(window), call.dtype), cast(count, call.dtype)))


@rule("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
@rule("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d")
def _nearest(call: Call, x: Any, _: Any, *scales: Any) -> Any:
    """Repeat torch's float32 arithmetic, since rounding decides which element is nearest."""
    if call.node.op.name().endswith(".vec"):
        return NotImplemented
    old, new = sizes_of(x)[2:], call.type.sizes[2:]
    factors = [next((k for k in (1, 2, 4, 8) if b == k * a), None) for a, b in zip(old, new)]
    if all(k and scale in (None, k) for k, scale in zip(factors, scales)):
        options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op.Resize(x, None, constant([1, 1, *factors], torch.float32), **options)
    is_exact = "exact" in aten_name(call.node.op)
    for axis, (size, wanted, scale) in enumerate(zip(old, new, scales), 2):
        size, wanted = (converted(call.sizes.value(n, True), torch.int64) for n in (size, wanted))
        step = op.Div(cast(size, torch.float32), cast(wanted, torch.float32))
        step = constant(1 / scale, torch.float32) if scale else step
        counts = op.Range(0, wanted, 1)
        centres = op.Add(cast(counts, torch.float32), constant(is_exact / 2, torch.float32))
        places = op.Min(cast(op.Mul(centres, step), torch.int64), op.Sub(size, 1))
        if scale and not is_exact:  # Torch's kernels differ in whether they heed it then.
            is_plain = op.Or(op.Equal(wanted, size), op.Equal(wanted, op.Mul(size, 2)))
            is_same = op.Equal(places, op.Div(op.Mul(counts, size), wanted))
            call.require(op.Or(op.Not(is_plain), is_same), "sizes at which torch heeds the scale")
        x = op.Gather(x, places, axis=axis)
    return x


@rule("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d")
@rule("_upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def _interpolate(call: Call, x: Any, _: Any, corners: bool, *scales: Any) -> Any:
    if not call.node.result.type.dtype.is_floating_point:
        raise Untranslatable("ONNX rounds interpolated integers in another way")
    name = aten_name(call.node.op)
    if call.node.op.name().endswith(".vec"):
        return NotImplemented
    smooths, is_cubic = name.endswith("_aa"), "cubic" in name
    options = {
        "mode": "cubic" if is_cubic else "linear",
        "coordinate_transformation_mode": "align_corners" if corners else "half_pixel",
        "cubic_coeff_a": -0.5 if smooths else -0.75,
        "antialias": int(smooths),
        "exclude_outside": int(smooths),
    }
    if smooths and corners:
        raise Untranslatable("ONNX does not antialias as torch does with align_corners")
    axes = zip(sizes_of(x)[2:], call.type.sizes[2:], scales)
    if corners or all(not k or (k % 1 == 0 and new == old * int(k)) for old, new, k in axes):
        return op.Resize(x, None, None, call.shape(), **options)
    factors = constant([1, 1, *scales], torch.float32)
    if not is_cubic:  # Torch then leaves alone an axis whose size stays.
        factors = op.Where(
            op.Equal(op.Shape(x), call.shape()), constant(1.0, torch.float32), factors
        )
    found = op.Resize(x, None, factors, **options)
    call.require(op.Equal(op.Shape(found), call.shape()), "a size that scales exactly in float32")
    return found

"""Rules for reductions, with torch's meaning for NaN, for no dimensions and for large integers."""

import functools
import math
from typing import Any

import torch

from ostinato.export.onnx.rules import Call, rule
from ostinato.export.onnx.values import cast, converted, flat, op, sizes_of, type_of
from ostinato.ir.sizes import is_symbolic


def _axes(x: Any, dims: Any) -> list[int]:
    """Return the dimensions to reduce. An empty list, like None, stands for all."""
    rank = len(sizes_of(x))
    if isinstance(dims, list) and dims:
        return sorted(dim % rank for dim in dims) if rank else []
    return [dims % rank] if type(dims) is int and rank else list(range(rank))


def _reduce(operator: Any, x: Any, axes: list[int], keep: Any) -> Any:
    return operator(x, axes, keepdims=int(keep is True)) if axes else x


def _any(mask: Any, axes: list[int], keep: Any) -> Any:
    return op.Greater(_reduce(op.ReduceSum, cast(mask, torch.int64), axes, keep), 0)


@rule("sum")
def _sum(call: Call, x: Any, dims: Any = None, keep: Any = False, *_: Any) -> Any:
    x = converted(x, torch.int64) if call.dtype == torch.bool else x
    axes = _axes(x, dims)
    if not call.dtype == call.node.args[0].type.dtype == torch.int64:
        return _reduce(op.ReduceSum, x, axes, keep)
    for axis in reversed(axes):  # ONNX Runtime adds integers as doubles, except in a running sum.
        x = op.CumSum(op.Pad(x, [1, 0], None, [axis]), axis)
        x = op.Gather(x, [-1] if keep is True else -1, axis=axis)
    return x


@rule("prod")
def _prod(call: Call, x: Any, dim: Any = None, keep: Any = False, *_: Any) -> Any:
    x = converted(x, torch.int64) if call.dtype == torch.bool else x
    if not call.dtype.is_floating_point:  # ONNX Runtime multiplies integers as doubles.
        limit = min(2.0**53, torch.iinfo(type_of(x).dtype).max)
        rough = _reduce(op.ReduceProd, cast(x, torch.float64), _axes(x, dim), keep)
        is_small = op.Less(op.Abs(rough), converted(limit, torch.float64))
        call.require(is_small, "that a product of integers is small enough for ONNX")
    return _reduce(op.ReduceProd, x, _axes(x, dim), keep)


@rule("sort")
def _sort(call: Call, x: Any, *rest: Any) -> Any:
    return _top(call, x, None, *rest[-2:])


@rule("topk")
def _top(call: Call, x: Any, _: Any, dim: int, largest: bool, *__: Any) -> Any:
    """Use ONNX's `TopK`, which puts the lower index first among equals, so a sort is stable."""
    if not sizes_of(x):
        return x, converted(0, torch.int64)
    count = call.shape([call.type.sizes[dim]])
    return op.TopK(_ordered(x), count, axis=dim, largest=int(largest))


@rule("mean")
def _mean(call: Call, x: Any, dims: Any = None, keep: Any = False, *_: Any) -> Any:
    axes = _axes(x, dims)
    count = math.prod(sizes_of(x)[axis] for axis in axes)
    if count and not is_symbolic(count):
        return _reduce(op.ReduceMean, x, axes, keep)
    dtype = torch.promote_types(call.dtype, torch.float32)  # The mean of nothing is NaN.
    total = _reduce(op.ReduceSum, converted(x, dtype), axes, keep)
    return op.Div(total, converted(call.sizes.value(count, is_size=True), dtype))


@rule("any")
def _any_of(call: Call, x: Any, dims: Any = None, keep: Any = False) -> Any:
    return _any(converted(x, torch.bool), [] if dims == [] else _axes(x, dims), keep)


@rule("all")
def _all_of(call: Call, x: Any, dims: Any = None, keep: Any = False) -> Any:
    is_false = op.Not(converted(x, torch.bool))
    return op.Not(_any(is_false, [] if dims == [] else _axes(x, dims), keep))


@rule("equal")
def _equal(call: Call, x: Any, y: Any) -> Any:
    if len(sizes_of(x)) != len(sizes_of(y)):
        return converted(False, torch.bool)
    dtype = torch.promote_types(type_of(x).dtype, type_of(y).dtype)
    counts = op.Size(x), op.Size(y)
    count = op.Unsqueeze(op.Where(op.Less(*counts), *counts), [0])
    a, b = (op.Slice(flat(converted(each, dtype)), [0], count) for each in (x, y))
    differences = op.Not(op.Equal(a, b)), op.Not(op.Equal(op.Shape(x), op.Shape(y)))
    return op.Not(_any(op.Concat(*differences, axis=0), [0], False))


def _ordered(x: Any) -> Any:
    return converted(x, torch.int32) if type_of(x).dtype == torch.bool else x


def _extreme(largest: bool, call: Call, x: Any, dims: Any, keep: Any) -> Any:
    """Return the maximum or minimum, or NaN if there is one, which ONNX Runtime would skip."""
    axes = _axes(x, dims)
    _require_elements(call, x, axes)
    found = _reduce(op.ReduceMax if largest else op.ReduceMin, _ordered(x), axes, keep)
    if not (dtype := type_of(x).dtype).is_floating_point:
        return found
    return op.Where(_any(op.IsNaN(x), axes, keep), converted(math.nan, dtype), found)


def _place(largest: bool, call: Call, x: Any, dim: int | None, keep: bool) -> Any:
    """Return the index of the first extreme element, or of the first NaN."""
    _require_elements(call, x, _axes(x, dim))
    is_float = type_of(x).dtype.is_floating_point
    is_whole = dim is None or not sizes_of(x)
    axis = 0 if is_whole else _axes(x, dim)[0]
    x = flat(_ordered(x)) if is_whole else _ordered(x)
    found = (op.ArgMax if largest else op.ArgMin)(x, axis=axis, keepdims=int(keep))
    if is_float:
        is_nan = op.IsNaN(x)
        first = op.ArgMax(cast(is_nan, torch.int32), axis=axis, keepdims=int(keep))
        found = op.Where(_any(is_nan, [axis], keep), first, found)
    return op.Reshape(found, call.shape()) if is_whole else found


def _require_elements(call: Call, x: Any, axes: list[int]) -> None:
    for size in filter(is_symbolic, (sizes_of(x)[axis] for axis in axes)):
        is_filled = op.Greater(call.sizes.value(size, is_size=True), 0)
        call.require(is_filled, f"that {call.node.op} gets elements")


def _extreme_and_place(
    largest: bool, call: Call, x: Any, dim: Any = None, keep: Any = False
) -> Any:
    found = _extreme(largest, call, x, dim, keep)
    return found if dim is None else (found, _place(largest, call, x, dim, keep))


for _name, _largest in (("max", True), ("min", False)):
    rule(f"a{_name} prims.a{_name}")(functools.partial(_extreme, _largest))
    rule(f"arg{_name}")(functools.partial(_place, _largest))
    rule(_name)(functools.partial(_extreme_and_place, _largest))

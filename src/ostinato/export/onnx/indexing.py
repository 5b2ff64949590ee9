"""Rules for reading and writing by index. An index that torch rejects makes the model fail."""

import functools
import math
from typing import Any

import onnx_ir as ir
import torch

from ostinato.export.onnx.errors import Untranslatable
from ostinato.export.onnx.rules import Call, rule
from ostinato.export.onnx.values import (
    cast,
    constant,
    converted,
    flat,
    op,
    positions_in,
    scattered,
    sizes_of,
    type_of,
    vector,
)

_SIZE_BITS = 32
_FAR_OUT = 2**31 - 1
_REDUCTIONS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


def _from_the_start(index: Any) -> Any:
    """Put a negative index out of range, since ONNX would count it from the end."""
    index = cast(index, torch.int64)
    return op.Where(op.Less(index, 0), _FAR_OUT, index)


@rule("embedding")
def _embedding(call: Call, table: Any, index: Any, *_: Any) -> Any:
    return op.Gather(table, _from_the_start(index))


@rule("index_select")
def _index_select(call: Call, x: Any, dim: int, index: Any) -> Any:
    if not sizes_of(x):
        return op.Reshape(op.Gather(flat(x), _from_the_start(index)), call.shape())
    return op.Gather(x, flat(_from_the_start(index)), axis=dim)


def _with_a_dimension(x: Any) -> Any:
    return x if sizes_of(x) else flat(x)


@rule("gather")
def _gather(call: Call, x: Any, dim: int, index: Any, *_: Any) -> Any:
    index = _from_the_start(_with_a_dimension(index))
    found = op.GatherElements(_with_a_dimension(x), index, axis=dim)
    return found if call.type.sizes else op.Reshape(found, call.shape())


@rule("nonzero")
def _nonzero(call: Call, x: Any) -> Any:
    places = op.Transpose(op.NonZero(_with_a_dimension(converted(x, torch.bool))))
    return places if sizes_of(x) else op.Slice(places, [0], [0], [1])


@rule("_unique _unique2")
def _unique(call: Call, x: Any, *_: Any) -> Any:
    """Require that no element is NaN, then leave it to onnxscript, for which all NaNs are equal."""
    if _is_float(x):
        call.require(op.Not(op.IsNaN(x)), "that unique gets no NaN")
    return NotImplemented


@rule("searchsorted")
def _search(call: Call, edges: Any, x: Any, _: bool, right: bool, side: Any, order: Any) -> Any:
    """Bisect as torch does, so that even edges which are not sorted give its answer."""
    x = x if isinstance(x, ir.Value) else constant(x)
    dtype = torch.promote_types(type_of(edges).dtype, type_of(x).dtype)
    dtype = type_of(edges).dtype if _is_float(edges) and not sizes_of(x) else dtype
    length, is_row = sizes_of(edges)[-1], len(sizes_of(edges)) == 1
    pick = op.Gather if is_row else functools.partial(op.GatherElements, axis=-1)
    edges, x = converted(edges, dtype), converted(x, dtype)
    edges = edges if order is None else pick(edges, order)
    low, high = (op.Expand(n, call.shape()) for n in (0, call.sizes.value(length, is_size=True)))
    is_past = op.Greater if right or side == "right" else op.GreaterOrEqual
    for _step in range(length.bit_length() if type(length) is int else _SIZE_BITS):
        is_open = op.Less(low, high)
        middle = op.Where(is_open, op.Div(op.Add(low, high), 2), 0)
        goes_down = is_past(pick(edges, middle), x)
        high = op.Where(op.And(is_open, goes_down), middle, high)
        low = op.Where(op.And(is_open, op.Not(goes_down)), op.Add(middle, 1), low)
    if type(length) is not int:
        call.require(op.Equal(low, high), "that a search has ended")
    return low


@rule("bucketize")
def _bucketize(call: Call, x: Any, edges: Any, narrow: bool, right: bool) -> Any:
    return _search(call, edges, x, narrow, right, None, None)


@rule("take")
def _take(call: Call, x: Any, index: Any) -> Any:
    return op.Gather(flat(x), index)


@rule("scatter_add")
def _scatter_add(call: Call, x: Any, dim: int, index: Any, source: Any) -> Any:
    return _scatter(call, x, dim, index, source, "sum")


@rule("scatter scatter_reduce")
def _scatter(
    call: Call, x: Any, dim: int, index: Any, source: Any, how: Any = None, with_self: bool = True
) -> Any:
    dtype = torch.promote_types(call.dtype, torch.float32 if _is_float(x) else torch.int32)
    whole = _with_a_dimension(converted(x, dtype))
    places = _from_the_start(_with_a_dimension(index))
    source = converted(converted(source, call.type.dtype), dtype)
    if sizes_of(source):  # It may be larger than the index.
        source = op.Slice(source, vector([0] * len(sizes_of(source))), op.Shape(places))

    def put(target: Any, values: Any, reduction: str) -> Any:
        values = op.Expand(values, op.Shape(places))
        return op.ScatterElements(target, places, values, axis=dim, reduction=reduction)

    def count(start: int, values: Any) -> Any:
        return put(op.Expand(converted(start, dtype), op.Shape(whole)), values, "add")

    if not with_self:  # A place that is written starts from one of its own values.
        neutral = {"add": 0, "mul": 1}.get(_REDUCTIONS[how])
        whole = put(whole, source if neutral is None else converted(neutral, dtype), "none")
    found = put(whole, source, _REDUCTIONS.get(how, "none"))
    if how == "mean":
        if not _is_float(x):
            raise Untranslatable("ONNX has no mean of integers")
        found = op.Div(found, op.Max(count(with_self, converted(1, dtype)), converted(1, dtype)))
    if how in ("amax", "amin") and _is_float(x):
        has_nan = op.Or(op.IsNaN(whole), cast(count(0, cast(op.IsNaN(source), dtype)), torch.bool))
        found = op.Where(has_nan, converted(math.nan, dtype), found)
    return found if call.type.sizes else op.Reshape(found, call.shape())


def _is_float(x: Any) -> bool:
    return type_of(x).dtype.is_floating_point


def _is_mask(index: Any) -> bool:
    return type_of(index).dtype in (torch.bool, torch.uint8)


def _indexed(x: Any, rank: int, indices: list[Any]) -> Any:
    """Return `x[indices]`, where None takes a whole dimension."""
    dims: list[int] = []
    columns: list[Any] = []
    at = index_rank = 0
    for index in indices:
        if index is not None and _is_mask(index):
            places, width = op.NonZero(cast(index, torch.bool)), len(sizes_of(index))
            columns += [op.Gather(places, row) for row in range(width)]
            dims += range(at, at + width)
            at, index_rank = at + width, max(index_rank, 1)
            continue
        if index is not None:
            columns.append(cast(index, torch.int64))
            dims.append(at)
            index_rank = max(index_rank, len(sizes_of(index)))
        at += 1
    if len(dims) == 1:
        return op.Gather(x, columns[0], axis=dims[0])
    shape = op.Shape(functools.reduce(op.Add, columns))
    stacked = op.Concat(*(op.Unsqueeze(op.Expand(c, shape), [-1]) for c in columns), axis=-1)
    others = [dim for dim in range(rank) if dim not in dims]
    found = op.GatherND(
        op.Transpose(x, perm=dims + others) if dims[-1] >= len(dims) else x, stacked
    )
    if not dims[0] or dims[-1] - dims[0] >= len(dims):  # Those that lie apart come first.
        return found
    order = [*range(index_rank, index_rank + dims[0]), *range(index_rank)]
    return op.Transpose(found, perm=order + list(range(len(order), index_rank + len(others))))


@rule("index _unsafe_index", takes_complex=True)
def _index(call: Call, x: Any, indices: list[Any]) -> Any:
    return _indexed(x, len(x.shape), indices)


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(call: Call, x: Any, indices: list[Any], values: Any, adds: bool, *_: Any) -> Any:
    dtype = call.dtype
    if adds or dtype in (torch.bool, torch.int8, torch.int16):
        dtype = torch.promote_types(dtype, torch.float32 if _is_float(x) else torch.int32)
    rank, whole, values = len(sizes_of(x)), converted(x, dtype), converted(values, dtype)
    if len(indices) == 1 and _is_mask(indices[0]) and not (adds or sizes_of(values)):
        mask, rest = cast(indices[0], torch.bool), range(len(sizes_of(indices[0])), rank)
        return op.Where(op.Unsqueeze(mask, list(rest)) if rest else mask, values, whole)
    positions = _indexed(positions_in(whole), rank, indices)
    return scattered(whole, positions, values, "add" if adds else "none")


@rule("_grouped_mm")
def _grouped_product(call: Call, x: Any, weights: Any, ends: Any, bias: Any, *_: Any) -> Any:
    """Multiply each run of rows by its own matrix, for mixtures of experts. Later rows give 0."""
    if (len(sizes_of(x)), len(sizes_of(weights))) != (2, 3) or ends is None or bias is not None:
        return NotImplemented
    if type(count := sizes_of(weights)[0]) is not int:
        raise Untranslatable("its number of groups is symbolic")
    edges = [vector([0]), *(op.Gather(cast(ends, torch.int64), [at]) for at in range(count))]
    parts = [
        op.MatMul(op.Slice(x, *edges[at : at + 2]), op.Gather(weights, at)) for at in range(count)
    ]
    rest = op.Sub(op.Shape(x, end=1), edges[-1])
    return op.Pad(op.Concat(*parts, axis=0), op.Concat(vector([0, 0]), rest, vector([0]), axis=0))


@rule("slice_scatter")
def _slice_scatter(
    call: Call, x: Any, source: Any, dim: int, start: Any, end: Any, step: Any
) -> Any:
    bounds = 0 if start is None else start, 2**63 - 1 if end is None else end, dim, step
    positions = op.Slice(positions_in(x), *(vector([each]) for each in bounds))
    return scattered(x, positions, converted(source, call.dtype))


@rule("select_scatter")
def _select_scatter(call: Call, x: Any, source: Any, dim: int, index: Any) -> Any:
    return scattered(x, op.Gather(positions_in(x), index, axis=dim), converted(source, call.dtype))

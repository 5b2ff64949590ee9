"""Reads and writes at run-time positions, as `gather` and `scatter`."""

from collections.abc import Sequence
from typing import Any

import torch

from ostinato.ir import prims
from ostinato.ir.graph import Type
from ostinato.ir.sizes import Size
from ostinato.passes.expr import (
    SITE,
    Expr,
    Operand,
    check,
    emit,
    filled,
    floordiv,
    full,
    iota,
    is_at_most,
    maximum,
    minimum,
    replaced,
    require,
    result,
    stored,
    where,
    worthwhile,
)
from ostinato.passes.layout import broadcast, dense
from ostinato.passes.rules.arithmetic import scaled
from ostinato.passes.rules.table import aten, decomposes

# The run-time index for each indexed dimension. It broadcasts to the elements that move.
Indices = dict[int, Expr]

# Up to this many elements, moving them one by one costs less than a call of ATen does.
FEW_ELEMENTS = 4096
_MEAN, _FEW_BAGS = 1, 128


def _terms(x: Expr, indices: Indices) -> tuple[Any, ...]:
    return tuple((_long(at).value, x.strides[dim], x.sizes[dim]) for dim, at in indices.items())


def _long(index: Expr) -> Expr:
    """Return an index as int64. Bools and bytes are masks, which give no fixed size."""
    require(index.dtype in (torch.int64, torch.int32))
    return index.to(torch.int64)


def _strides(x: Expr, dims: Sequence[int | None]) -> tuple[Size, ...]:
    return tuple(0 if dim is None else x.strides[dim] for dim in dims)


def read(x: Expr, sizes: Sequence[Size], dims: Sequence[int | None], indices: Indices) -> Expr:
    """Gather from `x` by `indices`. Result dimension `i` also walks `dims[i]` of `x`, if any."""
    args = (x.value.root, _strides(x, dims), x.value.offset, _terms(x, indices))
    return emit(prims.gather, args, Type.contiguous(x.dtype, sizes))


def write(
    x: Expr, source: Expr, dims: Sequence[int | None], indices: Indices, combine: str | None
) -> Expr:
    """Return `x` with `source` at the places that `read` would take it from.

    If `combine` names a primitive, that joins each element to what the place holds.
    """
    x = _writable(x)
    place = (_strides(x, dims), 0, _terms(x, indices))
    return emit(prims.scatter, (x.value, source.value, *place, combine), x.value.type)


def write_view(x: Expr, window: Any, source: Expr) -> Expr:
    """Return `x` with `source` stored in the view `window(x)`."""
    x = _writable(x)
    view = window(x)
    place = (view.strides, view.value.offset, ())
    source = source.to(x.dtype).expand(view.sizes)
    return emit(prims.scatter, (x.value, source.value, *place, None), x.value.type)


def _writable(x: Expr) -> Expr:
    return Expr(SITE.get().builder.own(x.laid_out(dense(x.value.type)).value))


def _all_but(dim: int, rank: int) -> list[int | None]:
    return [None if other == dim else other for other in range(rank)]


@decomposes(aten.gather)
def gather(x: Expr, dim: int, index: Expr, sparse_grad: bool = False) -> Expr:
    require(x.rank == index.rank != 0)
    dim = x.axis(dim)
    return read(x, index.sizes, _all_but(dim, x.rank), {dim: index})


@decomposes(aten.take)
def take_wrapping(x: Expr, index: Expr) -> Expr:
    return take(x, _wrapped(index, x.numel))


def take(vector: Expr, index: Expr) -> Expr:
    return read(vector.reshape((vector.numel,)), index.sizes, [None] * index.rank, {0: index})


def write_elements(x: Expr, dim: int, index: Expr, source: Operand, combine: str | None) -> Expr:
    """Return `x` with `source` at the positions along `dim` that `index` gives for each element."""
    require(x.rank == index.rank != 0 and not (combine and x.dtype == torch.bool))
    dim = x.axis(dim)
    require(_are_within(replaced(index.sizes, dim, 0), x.sizes))
    if isinstance(source, Expr) and source.rank:
        require(_are_within(index.sizes, source.sizes))
        source = source.view(index.sizes, source.strides)
    else:
        source = full(index.sizes, stored(source, x.dtype), x.dtype)
    return write(x, source, _all_but(dim, x.rank), {dim: index}, combine)


def _are_within(sizes: Sequence[Size], limits: Sequence[Size]) -> bool:
    return all(size <= limit for size, limit in zip(sizes, limits))


@decomposes(aten.scatter.src, aten.scatter.value)
def scatter(x: Expr, dim: int, index: Expr, source: Operand) -> Expr:
    return write_elements(x, dim, index, source, None)


@decomposes(aten.scatter_add)
def scatter_add(x: Expr, dim: int, index: Expr, source: Expr) -> Expr:
    return write_elements(x, dim, index, source, "add")


@decomposes(aten.index_select)
def index_select(x: Expr, dim: int, index: Expr) -> Expr:
    require(x.rank)
    dim = x.axis(dim)
    sizes = replaced(x.sizes, dim, index.numel)
    return read(x, sizes, _all_but(dim, x.rank), {dim: index.along(dim, x.rank)})


def write_slices(x: Expr, dim: int, index: Expr, source: Operand, combine: str | None) -> Expr:
    """Return `x` with the slices of `source`, or a number, at the positions `index` along `dim`."""
    require(x.rank and not (combine and x.dtype == torch.bool))
    dim = x.axis(dim)
    sizes = replaced(x.sizes, dim, index.numel)
    if not isinstance(source, Expr):
        source = full((), source, x.dtype)
    require(source.sizes in (sizes, ()))
    indices = {dim: index.along(dim, x.rank)}
    return write(x, source.expand(sizes), _all_but(dim, x.rank), indices, combine)


@decomposes(aten.index_add)
def index_add(x: Expr, dim: int, index: Expr, source: Expr, alpha: Operand = 1) -> Expr:
    require(source.rank or index.numel == 1)
    return write_slices(x, dim, index, scaled(source, stored(alpha, x.dtype)).to(x.dtype), "add")


@decomposes(aten.index_copy)
def index_copy(x: Expr, dim: int, index: Expr, source: Expr) -> Expr:
    require(source.rank or index.numel == 1)
    return write_slices(x, dim, index, source, None)


@decomposes(aten.index_fill)
def index_fill(x: Expr, dim: int, index: Expr, fill: Operand) -> Expr:
    require(x.rank)
    return write_slices(x, dim, _wrapped(index, x.sizes[dim]), stored(fill, x.dtype), None)


@decomposes(aten.embedding)
def embedding(table: Expr, index: Expr, *options: Any) -> Expr:
    require(table.rank == 2)
    return read(table, result().sizes, [*[None] * index.rank, 1], {0: index.unsqueeze(-1)})


@decomposes(aten.embedding_dense_backward)
def embedding_backward(grad: Expr, index: Expr, rows: int, padding: int, by_count: bool) -> Expr:
    require(not by_count and grad.sizes[:-1] == index.sizes)
    dims, index = [*[None] * index.rank, 1], index.unsqueeze(-1)
    grad = grad if padding < 0 else where(index == padding, 0, grad)
    return write(filled(result(), 0), grad, dims, {0: index}, "add")


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def mean_of_bags(
    table: Expr,
    index: Expr,
    starts: Expr,
    by_count: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Expr | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Expr, ...]:
    """Return each bag's mean, each index's bag, and twice each bag's size. ATen sums faster."""
    require(mode == _MEAN and weights is None and padding_idx < 0 and not include_last_offset)
    require(index.rank == 1 and index.dtype == starts.dtype and result(1).sizes == index.sizes)
    require(result(2).sizes == result(3).sizes == starts.sizes)
    bags, count = starts.numel, index.numel
    worthwhile(is_at_most(bags, _FEW_BAGS))
    following = take(starts, minimum(iota(bags) + 1, bags - 1))
    sizes = where(iota(bags) == bags - 1, count, following) - starts
    check((sizes >= 0) & ((iota(bags) > 0) | (starts == 0)), "the bags' offsets are out of order")
    bag = (starts <= iota(count, 0, 2)).sum(1, keepdim=False) - 1
    total = index_add(filled(result(), 0), 0, bag, index_select(table, 0, index))
    return total / maximum(sizes, 1).unsqueeze(1), bag, sizes, sizes


def _wrapped(index: Expr, size: Size) -> Expr:
    index = _long(index)
    return where(index < 0, index + size, index)


def _expands_to(sizes: Sequence[Size], target: Sequence[Size]) -> bool:
    pairs = zip(reversed(sizes), reversed(target))
    return len(sizes) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _advanced(x: Expr, given: Sequence[Expr | None]) -> tuple[list[Size], list[Any], Indices]:
    """Return the arguments of `read` for NumPy's advanced indexing."""
    indexed = {dim: index for dim, index in enumerate(given) if index is not None}
    require(indexed)
    common = broadcast(index.sizes for index in indexed.values())
    require(all(_expands_to(index.sizes, common) for index in indexed.values()))
    others = [dim for dim in range(x.rank) if dim not in indexed]
    adjacent = max(indexed) - min(indexed) + 1 == len(indexed)
    split = min(indexed) if adjacent else 0
    before, after = others[:split], others[split:]
    sizes = [*(x.sizes[dim] for dim in before), *common, *(x.sizes[dim] for dim in after)]
    indices = {
        dim: _wrapped(index, x.sizes[dim]).reshape((*index.sizes, *[1] * len(after)))
        for dim, index in indexed.items()
    }
    return sizes, [*before, *[None] * len(common), *after], indices


@decomposes(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Expr, given: Sequence[Expr | None]) -> Expr:
    return read(x, *_advanced(x, given))


@decomposes(aten.index_put, aten._unsafe_index_put, aten._index_put_impl_)
def index_put(
    x: Expr,
    given: Sequence[Expr | None],
    source: Expr,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Expr:
    require(isinstance(source, Expr) and source.dtype == x.dtype)
    require(not accumulate or x.dtype != torch.bool)
    mask = given[-1]
    only_last = all(index is None for index in given[:-1])
    if only_last and mask is not None and mask.dtype == torch.bool and source.numel == 1:
        require(mask.sizes == x.sizes[len(given) - 1 :][: mask.rank])
        mask = mask.reshape((*mask.sizes, *[1] * (x.rank - len(given) + 1 - mask.rank)))
        source = source.reshape(())
        return where(mask, x + source if accumulate else source, x)
    sizes, dims, indices = _advanced(x, given)
    require(_expands_to(source.sizes, sizes))
    return write(x, source.expand(sizes), dims, indices, "add" if accumulate else None)


@decomposes(aten.searchsorted.Tensor)
def searchsorted(
    edges: Expr,
    x: Expr,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Expr | None = None,
) -> Expr:
    """Bisect as eager does, so that edges with NaNs or out of order give its answer too."""
    require(sorter is None and edges.dtype == x.dtype)
    worthwhile(is_at_most(x.numel, FEW_ELEMENTS))
    size = edges.sizes[-1]
    start, stop = (full(x.sizes, bound, torch.int64) for bound in (0, size))
    for _ in range(int(size).bit_length()):
        middle = floordiv(start + stop, 2)
        place = minimum(middle, size - 1)
        edge = take(edges, place) if edges.rank == 1 else gather(edges, -1, place)
        stays = (edge > x if right or side == "right" else edge >= x) | (start == stop)
        start, stop = where(stays, start, middle + 1), where(stays, middle, stop)
    return start


@decomposes(aten.bucketize.Tensor)
def bucketize(x: Expr, edges: Expr, **options: Any) -> Expr:
    return searchsorted(edges, x, **options)

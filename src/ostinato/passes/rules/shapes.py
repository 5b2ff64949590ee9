"""Factories, copies, and operators that only move elements."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ostinato.ir import prims
from ostinato.ir.graph import Type
from ostinato.ir.polynomial import typical
from ostinato.ir.sizes import Size
from ostinato.passes.expr import (
    Expr,
    Operand,
    cast,
    concatenate,
    emit,
    filled,
    iota,
    is_at_most,
    replaced,
    require,
    result,
    stored,
    where,
    worthwhile,
)
from ostinato.passes.layout import strides_like
from ostinato.passes.rules.indexing import FEW_ELEMENTS, read, write_view
from ostinato.passes.rules.table import aten, decomposes

# Selecting by position fuses with its neighbours, but visits the whole of a dimension.
_SHORT_DIMENSION = 4

_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
_EMPTIES = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)


@decomposes(*_ZEROS, *_EMPTIES, takes_empty=True)
def zeros(*args: Any, **options: Any) -> Expr:
    return filled(result(), 0)


@decomposes(aten.ones, aten.ones_like, aten.new_ones, takes_empty=True)
def ones(*args: Any, **options: Any) -> Expr:
    return filled(result(), 1)


@decomposes(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill)
def fill(*args: Any, **options: Any) -> Expr:
    return filled(result(), stored(args[-1], result().dtype))


@decomposes(aten.clone, aten._to_copy, aten.lift_fresh_copy)
def clone(x: Operand, **options: Any) -> Expr:
    return filled(result(), x)


@decomposes(aten.copy, aten.fill.Tensor)
def copy(target: Expr, source: Operand, non_blocking: bool = False) -> Expr:
    """Also fill from a tensor, which unlike a number is cast whether or not it fits."""
    return filled(result(), source)


def _tabulated(factory: Callable[..., torch.Tensor], *bounds: Any) -> Expr:
    """Store eager's own result as a constant, since programs compare with a grid's exact points."""
    require(not any(isinstance(bound, Expr) for bound in bounds))
    worthwhile(is_at_most(result().numel, FEW_ELEMENTS))
    table = factory(*bounds, dtype=result().dtype, device="cpu")
    return emit(prims.constant, (table,), Type.of(table))


@decomposes(aten.arange)
def arange(*bounds: Operand, **options: Any) -> Expr:
    require(not any(isinstance(bound, Expr) for bound in bounds))  # they decide the size
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    if not _counts_exactly(start, step):
        return _tabulated(torch.arange, *bounds)
    return iota(result().numel) * cast(step, torch.int64) + cast(start, torch.int64)


def _counts_exactly(start: Any, step: Any) -> bool:
    """Return whether the range is of whole numbers that eager reaches with no rounding."""
    if not (float(start).is_integer() and float(step).is_integer()) or repr(start) == "-0.0":
        return False
    dtype = result().dtype
    if not dtype.is_floating_point:
        return True
    return abs(int(start)) + abs(int(step)) * result().numel <= int(2 / torch.finfo(dtype).eps)


@decomposes(aten.linspace.default)
def linspace(start: float, end: float, steps: int, **options: Any) -> Expr:
    return _tabulated(torch.linspace, start, end, steps)


@decomposes(aten.eye)
def eye(*sizes: int, **options: Any) -> Expr:
    rows, columns = result().sizes
    return iota(rows, 0, 2) == iota(columns)


def _diagonals(x: Expr) -> Expr:
    return iota(x.sizes[-1]) - iota(x.sizes[-2], 0, 2)


@decomposes(aten.tril)
def tril(x: Expr, diagonal: int = 0) -> Expr:
    return where(_diagonals(x) <= diagonal, x, False)


@decomposes(aten.triu)
def triu(x: Expr, diagonal: int = 0) -> Expr:
    return where(_diagonals(x) >= diagonal, x, False)


@decomposes(aten.cat, takes_empty=True)
def cat(pieces: Sequence[Expr], dim: int = 0) -> Expr:
    pieces = [piece.to(result().dtype) for piece in pieces if piece.numel != 0]
    return emit(prims.cat, (tuple(piece.value for piece in pieces), pieces[0].axis(dim)), result())


@decomposes(aten.stack)
def stack(pieces: Sequence[Expr], dim: int = 0) -> Expr:
    return cat([piece.unsqueeze(dim) for piece in pieces], dim)


@decomposes(aten.repeat)
def repeat(x: Expr, times: Sequence[int]) -> Expr:
    x = x.expand((*[1] * (len(times) - x.rank), *x.sizes))
    sizes = [size for pair in zip(times, x.sizes) for size in pair]
    strides = [stride for own in x.strides for stride in (0, own)]
    return x.view(sizes, strides).reshape(result().sizes)


@decomposes(aten.flip)
def flip(x: Expr, dims: Sequence[int]) -> Expr:
    """Leave many narrow integers to ATen, which reverses a whole vector of them at once."""
    is_narrow = x.dtype in (torch.uint8, torch.int8, torch.int16)
    worthwhile(not is_narrow or typical(x.numel) <= FEW_ELEMENTS)
    flipped = x.axes(dims) if dims else ()
    indices = {dim: x.sizes[dim] - 1 - iota(x.sizes[dim], dim, x.rank) for dim in flipped}
    walked = [None if dim in indices else dim for dim in range(x.rank)]
    return read(x, x.sizes, walked, indices) if indices else x


@decomposes(aten.roll)
def roll(x: Expr, shifts: Sequence[int], dims: Sequence[int] = ()) -> Expr:
    if not dims:
        return roll(x.reshape((x.numel,)), shifts, [0]).reshape(x.sizes)
    require(x.rank)
    for shift, dim in zip(shifts, map(x.axis, dims)):
        moved, size = shift % x.sizes[dim], x.sizes[dim]
        if moved:
            x = concatenate(
                [x.narrow(dim, size - moved, moved), x.narrow(dim, 0, size - moved)], dim
            )
    return x


def padded(x: Expr, margins: Sequence[tuple[int, int]], fill: Operand) -> Expr:
    """Pad the last dimensions of `x` by `margins`: a (before, after) pair each, none negative."""
    margins = [*[(0, 0)] * (x.rank - len(margins)), *margins]
    sizes = [size + before + after for size, (before, after) in zip(x.sizes, margins)]
    if tuple(sizes) == x.sizes:
        return x

    def interior(whole: Expr) -> Expr:
        offset = sum(before * stride for (before, _), stride in zip(margins, whole.strides))
        return whole.view(x.sizes, whole.strides, offset)

    border = filled(Type(x.dtype, tuple(sizes), strides_like(tuple(sizes), x.strides)), fill)
    return write_view(border, interior, x)


@decomposes(aten.constant_pad_nd)
def constant_pad(x: Expr, widths: Sequence[int], fill: Operand = 0) -> Expr:
    margins = list(zip(widths[::2], widths[1::2]))[::-1]
    for dim, (before, after) in enumerate(margins, x.rank - len(margins)):
        length = x.sizes[dim] + min(before, 0) + min(after, 0)
        require(length > 0)
        x = x.narrow(dim, max(-before, 0), length)
    margins = [(max(before, 0), max(after, 0)) for before, after in margins]
    return padded(x, margins, stored(fill, x.dtype))


def _sliced(size: Size, start: Any, end: Any, step: Size) -> tuple[Size, Size]:
    """Return where a slice of a dimension starts, and its length."""

    def clamped(index: Size, least: Size) -> Size:
        return min(max(index + size if index < 0 else index, least), size)

    first = 0 if start is None else clamped(start, 0)
    stop = size if end is None else clamped(end, first)
    return first, (stop - first + step - 1) // step


@decomposes(aten.slice_scatter)
def slice_scatter(
    x: Expr, source: Expr, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Expr:
    dim = x.axis(dim)
    size = x.sizes[dim]
    first, length = _sliced(size, start, end, step)
    require(source.sizes == replaced(x.sizes, dim, length))
    if source.sizes == x.sizes:
        return source
    if source.sizes[dim] == 1 and is_at_most(size, _SHORT_DIMENSION):
        return where(iota(size, dim, x.rank) == first, source.to(x.dtype), x)

    def window(whole: Expr) -> Expr:
        stride = whole.strides[dim]
        return whole.view(source.sizes, replaced(whole.strides, dim, stride * step), first * stride)

    return write_view(x, window, source)


@decomposes(aten.select_scatter)
def select_scatter(x: Expr, source: Expr, dim: int, index: int) -> Expr:
    require(-x.sizes[dim] <= index < x.sizes[dim])
    first = index + x.sizes[dim] if index < 0 else index
    return slice_scatter(x, source.unsqueeze(x.axis(dim)), dim, first, first + 1)


@decomposes(aten.slice_backward)
def slice_backward(grad: Expr, sizes: Any, dim: int, start: int, end: int, step: int) -> Expr:
    require(grad.rank == len(sizes))
    return slice_scatter(zeros(), grad, dim, start, end, step)


@decomposes(aten.select_backward)
def select_backward(grad: Expr, sizes: Any, dim: int, index: int) -> Expr:
    require(grad.rank == len(sizes) - 1)
    return select_scatter(zeros(), grad, dim, index)


@decomposes(aten.diagonal_scatter)
def diagonal_scatter(
    x: Expr, source: Expr, offset: int = 0, first: int = 0, second: int = 1
) -> Expr:
    pair = x.axis(first), x.axis(second)

    def diagonal(whole: Expr) -> Expr:
        down, across = (whole.strides[dim] for dim in pair)
        others = [stride for dim, stride in enumerate(whole.strides) if dim not in pair]
        start = offset * across if offset > 0 else -offset * down
        return whole.view(source.sizes, (*others, down + across), start)

    return write_view(x, diagonal, source)


@decomposes(aten.diag_embed)
def diag_embed(x: Expr, offset: int = 0, first: int = -2, second: int = -1) -> Expr:
    require(x.rank)
    return diagonal_scatter(zeros(), x, offset, first, second)


@decomposes(aten.diagonal_backward)
def diagonal_backward(grad: Expr, sizes: Any, offset: int, first: int, second: int) -> Expr:
    return diagonal_scatter(zeros(), grad, offset, first, second)


@decomposes(aten.pixel_shuffle)
def pixel_shuffle(x: Expr, factor: int) -> Expr:
    *_, rows, columns = x.sizes
    blocks = x.reshape((x.numel // (factor**2 * rows * columns), factor, factor, rows, columns))
    return blocks.permute((0, 3, 1, 4, 2)).reshape(result().sizes)


@decomposes(aten.pixel_unshuffle)
def pixel_unshuffle(x: Expr, factor: int) -> Expr:
    *_, rows, columns = result().sizes
    blocks = x.reshape((x.numel // (factor**2 * rows * columns), rows, factor, columns, factor))
    return blocks.permute((0, 2, 4, 1, 3)).reshape(result().sizes)

"""Operators that repeat elements at fixed places: padding from the border, and upsampling."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ostinato.ir.sizes import Size
from ostinato.passes.expr import (
    Expr,
    filled,
    iota,
    is_at_most,
    replaced,
    require,
    result,
    worthwhile,
)
from ostinato.passes.rules.arithmetic import clamp
from ostinato.passes.rules.indexing import FEW_ELEMENTS, Indices, read, write
from ostinato.passes.rules.table import aten, decomposes

# Maps a position, which may lie outside a dimension of some size, to the one that it copies.
Border = Callable[[Expr, Size], Expr]


def _reflected(position: Expr, size: Size) -> Expr:
    return size - 1 - abs(size - 1 - abs(position))


def _replicated(position: Expr, size: Size) -> Expr:
    return clamp(position, 0, size - 1)


def _sources(
    border: Border, x: Expr, sizes: Sequence[Size], widths: Sequence[int]
) -> tuple[list[int | None], Indices]:
    require(min(widths) >= 0)
    worthwhile(is_at_most(x.numel, FEW_ELEMENTS))
    indices = {
        dim: border(iota(sizes[dim], dim, x.rank) - before, x.sizes[dim])
        for dim, before in zip(reversed(range(x.rank)), widths[::2])
    }
    return [None if dim in indices else dim for dim in range(x.rank)], indices


def _pad(border: Border, x: Expr, widths: Sequence[int]) -> Expr:
    return read(x, result().sizes, *_sources(border, x, result().sizes, widths))


def _pad_backward(border: Border, grad: Expr, x: Expr, widths: Sequence[int]) -> Expr:
    places = _sources(border, x, grad.sizes, widths)
    return write(filled(result(), 0), grad, *places, "add")


for _name, _border in (("reflection", _reflected), ("replication", _replicated)):
    for _op in (f"{_name}_pad{rank}d" for rank in (1, 2, 3)):
        decomposes(getattr(aten, _op))(functools.partial(_pad, _border))
        decomposes(getattr(aten, f"{_op}_backward"))(functools.partial(_pad_backward, _border))


def _factors(small: Sequence[Size], large: Sequence[Size], scales: Sequence[Any]) -> list[Size]:
    """Return the scale of each dimension: powers of two only, or eager's rounding would matter."""
    factors = [after // before for before, after in zip(small, large)]
    require(all(s * f == size and f & (f - 1) == 0 for s, f, size in zip(small, factors, large)))
    require(all(scale is None or scale == f for scale, f in zip(scales, factors[2:])))
    return factors


@decomposes(*(getattr(aten, f"upsample_nearest{rank}d").default for rank in (1, 2, 3)))
def upsample_nearest(x: Expr, sizes: Any, *scales: Any) -> Expr:
    factors = _factors(x.sizes, result().sizes, scales)
    tiles = [size for pair in zip(x.sizes, factors) for size in pair]
    return x.view(tiles, [s for stride in x.strides for s in (stride, 0)]).reshape(result().sizes)


@decomposes(*(getattr(aten, f"upsample_nearest{rank}d_backward") for rank in (1, 2, 3)))
def upsample_nearest_backward(grad: Expr, large: Any, small: Sequence[int], *scales: Any) -> Expr:
    factors = _factors(small, grad.sizes, scales)
    tiles = [size for pair in zip(small, factors) for size in pair]
    strides = [s for stride, f in zip(grad.strides, factors) for s in (stride * f, stride)]
    return grad.view(tiles, strides).sum(range(1, len(tiles), 2), keepdim=False)


@decomposes(aten.unfold_backward)
def unfold_backward(grad: Expr, sizes: Sequence[int], dim: int, size: int, step: int) -> Expr:
    require(sizes and grad.is_float)
    worthwhile(is_at_most(grad.numel, FEW_ELEMENTS))
    dim %= len(sizes)
    places = iota(grad.sizes[dim], dim, grad.rank) * step + iota(size)
    walked = [*replaced(range(len(sizes)), dim, None), None]
    return write(filled(result(), 0), grad, walked, {dim: places}, "add")

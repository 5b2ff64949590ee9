"""Reductions into the places that an index names, and over segments of a dimension."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ostinato.passes.expr import (
    Expr,
    Operand,
    check,
    concatenate,
    filled,
    full,
    maximum,
    minimum,
    replaced,
    require,
    result,
    stored,
    where,
)
from ostinato.passes.rules.indexing import index_select, write_elements, write_slices
from ostinato.passes.rules.reductions import running_sum
from ostinato.passes.rules.table import aten, decomposes

#: For each reduction, the primitive that takes in an element, and the value that it starts from.
_REDUCTIONS: dict[str, tuple[str, float]] = {
    "sum": ("add", 0),
    "mean": ("add", 0),
    "prod": ("mul", 1),
    **dict.fromkeys(("amax", "max"), ("maximum", -math.inf)),
    **dict.fromkeys(("amin", "min"), ("minimum", math.inf)),
}
_WHOLE_LIMITS = {-math.inf: -(2**63), math.inf: 2**63 - 1}

Write = Callable[[Expr, Operand, str | None], Expr]


def _reduce_into(x: Expr, source: Expr, write: Write, reduce: str, include_self: bool) -> Expr:
    """Reduce `source` into `x` at the places of `write(target, source, combine)`."""
    require(x.dtype in (torch.float32, torch.float64, torch.int64))
    require(x.is_float or reduce != "mean")
    combine, start = _REDUCTIONS[reduce]
    start = start if x.is_float else _WHOLE_LIMITS.get(start, start)
    total = write(x if include_self else write(x, start, None), source, combine)
    if reduce != "mean":
        return total
    counts = write(full(x.sizes, int(include_self), x.dtype), 1, "add")
    return total / where(counts == 0, 1, counts)


@decomposes(aten.scatter_reduce.two)
def scatter_reduce(
    x: Expr, dim: int, index: Expr, source: Expr, reduce: str, include_self: bool = True
) -> Expr:
    def write(target: Expr, given: Operand, combine: str | None) -> Expr:
        return write_elements(target, dim, index, given, combine)

    return _reduce_into(x, source, write, reduce, include_self)


@decomposes(aten.index_reduce)
def index_reduce(
    x: Expr, dim: int, index: Expr, source: Expr, reduce: str, include_self: bool = True
) -> Expr:
    def write(target: Expr, given: Operand, combine: str | None) -> Expr:
        return write_slices(target, dim, index, given, combine)

    require(source.rank or index.numel == 1)
    return _reduce_into(x, source, write, reduce, include_self)


def _segments(x: Expr, axis: int, lengths: Expr | None, offsets: Expr | None) -> tuple[Expr, ...]:
    """Return each row's nearest segment, whether it lies in that, and each segment's length."""
    given = lengths if offsets is None else offsets
    assert given is not None
    require(x.dtype in (torch.float32, torch.float64) and x.rank and x.axis(axis) == 0)
    require(given.rank == 1 and given.dtype == torch.int64)
    rows, count = x.sizes[0], given.numel - (offsets is not None)
    require(count > 0)
    if offsets is None:
        offsets = concatenate([full((1,), 0, torch.int64), running_sum(given, 0)], 0)
    lengths = offsets.narrow(0, 1, count) - offsets.narrow(0, 0, count)
    check(lengths >= 0, "a segment's length is negative")
    marks = write_slices(full((rows + 1,), 0, torch.int64), 0, offsets, 1, "add")
    segment = running_sum(marks, 0).narrow(0, 0, rows) - 1
    nearest = minimum(maximum(segment, 0), count - 1)
    return nearest, (segment == nearest).along(0, x.rank), lengths.along(0, x.rank)


@decomposes(aten.segment_reduce)
def segment_reduce(
    x: Expr,
    reduce: str,
    lengths: Expr | None = None,
    indices: Expr | None = None,
    offsets: Expr | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Expr:
    segment, inside, lengths = _segments(x, axis, lengths, offsets)
    require(result().sizes == replaced(x.sizes, 0, lengths.numel))
    if offsets is None and not unsafe:
        check(inside, "the segments leave out some rows")
    combine, start = _REDUCTIONS[reduce]
    first = filled(result(), start if initial is None else stored(initial, x.dtype))
    total = write_slices(first, 0, segment, where(inside, x, start or -0.0), combine)
    if reduce != "mean":
        return total
    return total / (lengths if initial is None else maximum(lengths, 1))


@decomposes(aten._segment_reduce_backward)
def segment_reduce_backward(
    grad: Expr,
    output: Expr,
    x: Expr,
    reduce: str,
    lengths: Expr | None = None,
    offsets: Expr | None = None,
    axis: int = 0,
    initial: Any = None,
) -> Expr:
    require(reduce != "prod")
    segment, inside, lengths = _segments(x, axis, lengths, offsets)
    if reduce in ("sum", "mean"):
        shares = grad if reduce == "sum" else grad / lengths
        return where(inside, index_select(shares, 0, segment), 0)
    wins = inside & ((x != x) | (x == index_select(output, 0, segment)))
    ties = write_slices(full(grad.sizes, 0, x.dtype), 0, segment, wins.to(x.dtype), "add")
    shares = grad / ties if _shares_negative_gradients() else where(grad > 0, grad / ties, grad)
    return where(wins, index_select(shares, 0, segment), 0)


@functools.cache
def _shares_negative_gradients() -> bool:
    """Return whether eager divides a negative gradient among a segment's equal extremes."""
    tied, lengths = torch.ones(2, device="cpu"), torch.tensor([2], device="cpu")
    found = aten._segment_reduce_backward(-tied[:1], tied[:1], tied, "max", lengths=lengths)
    return bool(found[0] != -1)

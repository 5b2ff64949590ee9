"""Sums, extremes, moments and norms."""

import functools
import math
import operator
from typing import Any

import torch

from ostinato.ir import prims
from ostinato.ir.graph import Type
from ostinato.passes.expr import (
    SITE,
    Dims,
    Expr,
    call,
    exp,
    iota,
    is_at_most,
    log,
    power,
    require,
    result,
    sqrt,
    where,
    worthwhile,
)
from ostinato.passes.rules.table import aten, decomposes

# Scans cost the square of their length, and products a node for each factor.
_SHORT, _FEW_TERMS = 8, 1 << 15
_SHORT_MEAN = 16


@decomposes(aten.sum)
def total(x: Expr, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    return x.to(result().dtype).sum(dims, keepdim)


@decomposes(aten.nansum)
def nansum(x: Expr, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    require(x.dtype == result().dtype)
    return where(x != x, 0, x).sum(dims, keepdim)


@decomposes(aten.mean)
def mean(x: Expr, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    """Sum long means in float64, since programs subtract them and repeated terms round one way."""
    x = x.to(result().dtype)
    is_short = is_at_most(x.count(dims), _SHORT_MEAN)
    return (x if is_short else x.to(torch.float64)).mean(dims, keepdim).to(x.dtype)


@decomposes(aten.amax, aten.max.default)
def amax(x: Expr, dims: Dims = None, keepdim: bool = False) -> Expr:
    return x.amax(dims, keepdim)


@decomposes(aten.amin, aten.min.default)
def amin(x: Expr, dims: Dims = None, keepdim: bool = False) -> Expr:
    return x.amin(dims, keepdim)


@decomposes(aten.aminmax)
def aminmax(x: Expr, dim: int | None = None, keepdim: bool = False) -> tuple[Expr, Expr]:
    return x.amin(dim, keepdim), x.amax(dim, keepdim)


def _truths(x: Expr, op: prims.Prim, dims: Dims, keepdim: bool) -> Expr:
    """Reduce as `any` or `all`, for which an empty list of dimensions means none, not all."""
    truths = x.to(torch.bool)
    return truths if dims in ([], ()) else truths.reduce(op, dims, keepdim)


@decomposes(aten.any, aten._is_any_true)
def any_true(x: Expr, dims: Dims = None, keepdim: bool = False) -> Expr:
    return _truths(x, prims.amax, dims, keepdim)


@decomposes(aten.all, aten._is_all_true)
def all_true(x: Expr, dims: Dims = None, keepdim: bool = False) -> Expr:
    return _truths(x, prims.amin, dims, keepdim)


@decomposes(aten.count_nonzero)
def count_nonzero(x: Expr, dims: Dims = None) -> Expr:
    return (x != 0).sum(dims, keepdim=False)


@decomposes(aten.equal)
def equal(a: Expr, b: Expr) -> Expr:
    require(a.sizes == b.sizes and a.dtype == b.dtype)
    return all_true(a == b)


def _search(x: Expr, op: prims.Prim, dim: int | None) -> Expr:
    x = x.to(torch.int64) if x.dtype == torch.bool else x
    return x.reshape((x.numel,)).reduce(op, 0) if dim is None else x.reduce(op, dim)


@decomposes(aten.argmax)
def argmax(x: Expr, dim: int | None = None, keepdim: bool = False) -> Expr:
    return _search(x, prims.argmax, dim).reshape(result().sizes)


@decomposes(aten.argmin)
def argmin(x: Expr, dim: int | None = None, keepdim: bool = False) -> Expr:
    return _search(x, prims.argmin, dim).reshape(result().sizes)


@decomposes(aten.max.dim)
def max_with_index(x: Expr, dim: int, keepdim: bool = False) -> tuple[Expr, Expr]:
    return x.amax(dim, keepdim), argmax(x, dim)


@decomposes(aten.min.dim)
def min_with_index(x: Expr, dim: int, keepdim: bool = False) -> tuple[Expr, Expr]:
    return x.amin(dim, keepdim), argmin(x, dim)


@decomposes(aten.logsumexp)
def logsumexp(x: Expr, dims: Dims, keepdim: bool = False) -> Expr:
    x = x.to(result().dtype)
    peak = x.amax(dims)
    peak = where(abs(peak) == math.inf, 0, peak)
    return (log(exp(x - peak).sum(dims)) + peak).reshape(result().sizes)


@decomposes(aten.var.correction)
def var(x: Expr, dims: Dims = None, correction: Any = None, keepdim: bool = False) -> Expr:
    """Compute in float64, as eager does, so that a large mean does not swamp a small variance."""
    freedom = x.count(dims) - (1 if correction is None else correction)
    require(freedom > 0)  # or eager warns
    wide = x.to(torch.float64)
    centred = wide - (x.centre(dims) if x.dtype == torch.float64 else wide.mean(dims))
    return (centred * centred).sum(dims, keepdim) / freedom


@decomposes(aten.std.correction)
def std(x: Expr, dims: Dims = None, **options: Any) -> Expr:
    return sqrt(var(x, dims, **options))


@decomposes(aten.linalg_vector_norm)
def vector_norm(
    x: Expr, order: float = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Expr:
    x, order = x.to(result().dtype), float(order)
    if order == 0:
        return (x != 0).sum(dims, keepdim)
    if order == 1 or x.count(dims) == 1:
        return abs(x).sum(dims, keepdim)
    if order == 2:
        return sqrt((x * x).sum(dims, keepdim))
    if math.isinf(order):
        return abs(x).reduce(prims.amax if order > 0 else prims.amin, dims, keepdim)
    return power(power(abs(x), order).sum(dims, keepdim), 1 / order)


@decomposes(aten.norm.ScalarOpt_dim, aten.norm.Scalar)
def norm(x: Expr, order: float | None = 2, dims: Dims = None, keepdim: bool = False) -> Expr:
    return vector_norm(x, 2 if order is None else order, dims, keepdim)


@decomposes(aten.dist)
def dist(a: Expr, b: Expr, order: float = 2) -> Expr:
    return vector_norm(a - b, order)


@decomposes(aten.trace)
def trace(x: Expr) -> Expr:
    return x.view((min(x.sizes),), (sum(x.strides),)).sum(keepdim=False)


@decomposes(aten.cumsum)
def cumsum(x: Expr, dim: int, dtype: Any = None) -> Expr:
    require(x.rank and result().dtype != torch.bool)
    worthwhile(_is_short_scan(x, x.axis(dim)))
    return running_sum(x.to(result().dtype), x.axis(dim))


def _is_short_scan(x: Expr, dim: int) -> bool:
    return is_at_most(x.sizes[dim], _SHORT) or is_at_most(x.sizes[dim] * x.numel, _FEW_TERMS)


def running_sum(x: Expr, dim: int) -> Expr:
    """Compute each prefix as a masked sum. Floats add up in float64, as they do in eager.

    A long scan is left as a call, for which the planner has a kernel.
    """
    site, size, rank = SITE.get(), x.sizes[dim], x.rank + 1
    if not (site.at_any_cost or _is_short_scan(x, dim)):
        return call(aten.cumsum.default, (x, dim), [Type.contiguous(x.dtype, x.sizes)])[0]
    x = x.to(torch.float64) if x.is_float else x
    earlier = iota(size, dim, rank) <= iota(size, dim + 1, rank)
    return where(earlier, x.unsqueeze(dim + 1), 0).sum(dim, keepdim=False)


def _slices(x: Expr, dim: int) -> list[Expr]:
    require(x.rank)
    dim = x.axis(dim)
    worthwhile(is_at_most(x.sizes[dim], _SHORT))
    return [x.narrow(dim, place, 1) for place in range(x.sizes[dim])]


@decomposes(aten.prod)
def prod(x: Expr, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    x = x.to(result().dtype)
    factors = _slices(x.reshape((x.numel,)), 0) if dim is None else _slices(x, dim)
    return functools.reduce(operator.mul, factors).reshape(result().sizes)

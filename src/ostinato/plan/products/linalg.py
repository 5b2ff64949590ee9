"""Rules for factorisations, solves and determinants of small matrices.

The kernels exit unless they succeed, so an `info` is always zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ostinato._torch.lapack import factors_transpose
from ostinato.ir import prims
from ostinato.ir.graph import Type, Value
from ostinato.plan import forms
from ostinato.plan.forms import Sweep
from ostinato.plan.products.parts import Parts, blank, is_contiguous, require, view
from ostinato.plan.steps import Claim

aten = torch.ops.aten

# LAPACK is about as fast for matrices with more rows, and sooner where it must pivot.
MAX_ROWS, MAX_PIVOTED_ROWS = 128, 64


def _rows(matrix: Value) -> int:
    *_, rows, columns = matrix.type.sizes
    require(type(rows) is int and rows <= MAX_ROWS and columns == rows)
    return rows


def _transposed(matrix: Value, does: bool = True) -> Value:
    (*batch, m, n), (*steps, down, across) = matrix.type.sizes, matrix.type.strides
    return view(matrix, (*batch, n, m), (*steps, across, down)) if does else matrix


def _as_column(vector: Value) -> Value:
    return view(vector, (*vector.type.sizes, 1), (*vector.type.strides, 1))


def _spread(value: Value, sizes: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of `value` when it is broadcast to `sizes`."""
    own, added = value.type.sizes, len(sizes) - len(value.type.sizes)
    require(added >= 0 and all(n == 1 or n == m for n, m in zip(own, sizes[added:])))
    return (0,) * added + tuple(0 if n == 1 else s for n, s in zip(own, value.type.strides))


def _results(parts: Parts) -> list[Value]:
    require(all(parts.results))
    return list(filter(None, parts.results))


def _claim(parts: Parts, form: Any, reads: Sequence[Value], fills: Sequence[Value]) -> None:
    roots = tuple(each.root for each in fills)
    parts.found.append(Claim(form, tuple(reads), None, fills[0].type.sizes, fills=roots))


def _factor(parts: Parts, a: Value, *fills: Value, summary: str | None = None) -> None:
    strides = tuple(each.type.strides for each in (a, *fills))
    require(a.type.sizes == fills[0].type.sizes and _rows(a) <= MAX_PIVOTED_ROWS)
    form = forms.Lu(a.type.dtype, a.type.sizes[:-2], _rows(a), strides, summary)
    _claim(parts, form, [a], fills)


def _substitute(
    parts: Parts,
    factors: Value,
    given: Value,
    found: Value,
    sweeps: Sequence[Sweep],
    pivots: Value | None = None,
) -> None:
    *batch, n, columns = found.type.sizes
    require(_rows(factors) == n and given.type.sizes[-2:] == (n, columns))
    shapes = [(factors, (n, n)), *([(pivots, (n,))] if pivots else []), (given, (n, columns))]
    strides = [_spread(value, (*batch, *sizes)) for value, sizes in shapes]
    swaps = ("after" if sweeps[0].transposed else "before") if pivots else None
    layout = tuple(batch), _rows(factors), (*strides, found.type.strides)
    form = forms.Substitution(found.type.dtype, *layout, columns, tuple(sweeps), swaps)
    _claim(parts, form, [value for value, _ in shapes], [found])


def _solve_with_lu(
    parts: Parts, lu: Value, pivots: Value, given: Value, found: Value, left: bool, adjoint: bool
) -> None:
    """Solve `a @ found = given`, or its transpose if not `left`. `adjoint` transposes `a`."""
    flips = adjoint == left
    sweeps = [Sweep(flips, lower=True, unit=not flips), Sweep(flips, lower=False, unit=flips)]
    given, found = _transposed(given, not left), _transposed(found, not left)
    _substitute(parts, lu, given, found, sweeps, pivots)


def _identity(parts: Parts, like: Value) -> Value:
    n = _rows(like)
    row, column = (
        parts.apply(prims.iota, Value(Type.contiguous(torch.int64, (n, n))), dim) for dim in (0, 1)
    )
    same = parts.apply(prims.eq, Value(Type.contiguous(torch.bool, (n, n))), row, column)
    return parts.apply(prims.convert, blank(like, (n, n)), same)


def _is_factored_transposed(op: Any, a: Value) -> bool:
    """Return whether eager factors the transpose of `a`, as the gradient then expects."""
    return factors_transpose(op) and is_contiguous(a)


def solve(parts: Parts, a: Value, b: Value, left: bool = True, check_errors: bool = False) -> None:
    found, lu, pivots, info = _results(parts)
    sizes = b.type.sizes
    if len(sizes) == 1 or sizes == a.type.sizes[:-1]:
        require(left)
        b, found = _as_column(b), _as_column(found)
    flips = _is_factored_transposed(aten._linalg_solve_ex.default, a)
    _factor(parts, _transposed(a, flips), lu, pivots)
    _solve_with_lu(parts, lu, pivots, b, found, left, flips)
    parts.apply(prims.convert, info, 0)


def lu_solve(
    parts: Parts, lu: Value, pivots: Value, b: Value, left: bool = True, adjoint: bool = False
) -> None:
    require(pivots.type.sizes == lu.type.sizes[:-1])
    _solve_with_lu(parts, lu, pivots, b, _results(parts)[0], left, adjoint)


def inverse(parts: Parts, a: Value, check_errors: bool = False) -> None:
    found, info = _results(parts)
    lu, pivots = blank(a), Value(Type.contiguous(torch.int32, a.type.sizes[:-1]))
    _factor(parts, a, lu, pivots)
    _solve_with_lu(parts, lu, pivots, _identity(parts, a), found, left=True, adjoint=False)
    parts.apply(prims.convert, info, 0)


def det(parts: Parts, a: Value) -> None:
    found, lu, pivots = _results(parts)
    a = _transposed(a, _is_factored_transposed(aten._linalg_det.default, a))
    _factor(parts, a, lu, pivots, found, summary="det")


def slogdet(parts: Parts, a: Value) -> None:
    sign, logarithm, lu, pivots = _results(parts)
    a = _transposed(a, _is_factored_transposed(aten._linalg_slogdet.default, a))
    _factor(parts, a, lu, pivots, sign, summary="sign")
    *steps, down, across = lu.type.strides
    diagonal = view(lu, lu.type.sizes[:-1], (*steps, down + across))
    sizes = parts.apply(prims.absolute, blank(diagonal), diagonal)
    parts.total(logarithm, parts.apply(prims.log, blank(sizes), sizes), [len(steps)])


def cholesky(parts: Parts, a: Value, upper: bool = False, check_errors: bool = False) -> None:
    found, info = _results(parts)
    require(a.type.sizes == found.type.sizes)
    strides = tuple(_transposed(each, not upper).type.strides for each in (a, found))
    _claim(parts, forms.Cholesky(a.type.dtype, a.type.sizes[:-2], _rows(a), strides), [a], [found])
    parts.apply(prims.convert, info, 0)


def _both_triangles(upper: bool) -> list[Sweep]:
    return [Sweep(upper, lower=True, unit=False), Sweep(not upper, lower=False, unit=False)]


def cholesky_solve(parts: Parts, b: Value, factor: Value, upper: bool = False) -> None:
    _substitute(parts, factor, b, _results(parts)[0], _both_triangles(upper))


def cholesky_inverse(parts: Parts, factor: Value, upper: bool = False) -> None:
    """Average the solution with its transpose, since eager's is exactly symmetric."""
    rough = blank(factor)
    _substitute(parts, factor, _identity(parts, factor), rough, _both_triangles(upper))
    half = parts.apply(prims.mul, blank(rough), rough, 0.5)
    parts.apply(prims.add, _results(parts)[0], half, _transposed(half))


def solve_triangular(
    parts: Parts, a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> None:
    given, found = (_transposed(each, not left) for each in (b, _results(parts)[0]))
    _substitute(parts, a, given, found, [Sweep(not left, upper != left, unitriangular)])


def triangular_solve(
    parts: Parts,
    b: Value,
    a: Value,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> None:
    found, copy = _results(parts)
    _substitute(parts, a, b, found, [Sweep(transpose, upper == transpose, unitriangular)])
    parts.apply(prims.convert, copy, a)


RULES: dict[Any, Callable[..., None]] = {
    aten._linalg_solve_ex.default: solve,
    aten.linalg_lu_solve.default: lu_solve,
    aten.linalg_inv_ex.default: inverse,
    aten._linalg_det.default: det,
    aten._linalg_slogdet.default: slogdet,
    aten.linalg_cholesky_ex.default: cholesky,
    aten.cholesky_solve.default: cholesky_solve,
    aten.cholesky_inverse.default: cholesky_inverse,
    aten.linalg_solve_triangular.default: solve_triangular,
    aten.triangular_solve.default: triangular_solve,
}

"""Rules for the sizes of factorisations, solves and determinants."""

from typing import Any

from torch import Tensor

from ostinato.record.sizes.rules.table import Shape, broadcast, covers, require, same, sizes_of


@sizes_of("cholesky_inverse")
def _square(a: Tensor, *_: Any) -> Shape:
    require(a.shape[-2] == a.shape[-1])
    return tuple(a.shape)


@sizes_of("linalg_inv_ex linalg_cholesky_ex")
def _with_info(a: Tensor, **_: Any) -> list[Shape]:
    return [_square(a), a.shape[:-2]]


@sizes_of("_linalg_det")
def _det(a: Tensor) -> list[Shape]:
    return [a.shape[:-2], _square(a), a.shape[:-1]]


@sizes_of("_linalg_slogdet")
def _slogdet(a: Tensor) -> list[Shape]:
    return [a.shape[:-2], *_det(a)]


@sizes_of("linalg_solve_triangular")
def _solution(a: Tensor, b: Tensor, left: bool = True, **_: Any) -> Shape:
    require(_square(a)[-1] == b.shape[-2 if left else -1])
    return (*broadcast(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])


@sizes_of("cholesky_solve")
def _cholesky_solution(b: Tensor, factor: Tensor, *_: Any) -> Shape:
    return _solution(factor, b)


@sizes_of("linalg_lu_solve")
def _lu_solution(lu: Tensor, pivots: Tensor, b: Tensor, **options: Any) -> Shape:
    same(pivots.shape, lu.shape[:-1])
    return _solution(lu, b, **options)


@sizes_of("_linalg_solve_ex")
def _solve(a: Tensor, b: Tensor, left: bool = True, **_: Any) -> list[Shape]:
    """`b` is a batch of vectors if it has the sizes of `a` without the last."""
    is_batch = b.dim() == a.dim() - 1 and all(m == n for m, n in zip(b.shape, a.shape))
    if b.dim() == 1 or is_batch:
        covers(left)
        require(_square(a)[-1] == b.shape[-1])
        found = tuple(a.shape[:-1])
    else:
        found = _solution(a, b, left)
    return [found, a.shape, a.shape[:-1], a.shape[:-2]]


@sizes_of("diag_embed")
def _diag_embed(x: Tensor, offset: int = 0, first: int = -2, second: int = -1) -> Shape:
    covers(x.dim() > 0, (offset, first, second) == (0, -2, -1))
    return (*x.shape, x.shape[-1])


@sizes_of("_linalg_check_errors")
def _no_results(*_: Any, **__: Any) -> list[Shape]:
    return []

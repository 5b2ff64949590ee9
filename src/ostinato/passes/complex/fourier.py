"""Small Fourier transforms, as products with a constant matrix.

That takes more arithmetic than an FFT, so it pays only while a call's fixed cost is the larger.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ostinato._torch.tensor_abi import plainly
from ostinato.ir import prims
from ostinato.ir.graph import Type
from ostinato.ir.polynomial import typical
from ostinato.passes.complex.numbers import COMPLEX, Complex
from ostinato.passes.complex.rules import finite
from ostinato.passes.expr import Expr, emit, is_at_most, require, worthwhile
from ostinato.passes.rules.products import matmul
from ostinato.passes.rules.table import aten, decomposes

_LONGEST = 128
# An FFT takes about as long as `_SETUP` multiply-adds, and `_EACH` more for each element.
_SETUP, _EACH = 300_000, 8
# A shorter product is no quicker for each element than one of this length.
_SHORT = 32


@functools.lru_cache(maxsize=64)
def _waves(n: int, kept: int, sign: int, normalization: int, folded: bool, dtype: Any) -> Any:
    """Return the `[n, kept]` cosines and sines of a transform, which are exact where they are 0.

    If `folded`, a frequency that stands for its mirror image too counts twice.
    """
    with plainly():
        times, frequencies = (torch.arange(size, device="cpu") for size in (n, kept))
        phases = times[:, None] * frequencies % n
        angles = phases.double() * (2 * math.pi / n)
        weights = n ** (-normalization / 2) * (1 + folded * (2 * frequencies % n != 0).double())
        cosines = angles.cos().masked_fill(4 * phases % (2 * n) == n, 0)
        sines = (sign * angles.sin()).masked_fill(2 * phases % n == 0, 0)
        found = [(wave * weights).to(dtype) for wave in (cosines, sines)]
        return [wave.T.contiguous() for wave in found] if folded else found


def _matrix(*description: Any) -> Complex:
    return Complex(*(emit(prims.constant, (t,), Type.of(t)) for t in _waves(*description)))


def _along(dim: int, x: Expr, matrix: Expr) -> Expr:
    """Multiply each line of `x` along `dim` by `matrix`."""
    order = sorted(range(x.rank), key=lambda other: (other == dim, -typical(x.strides[other])))
    lines = x.permute(order)
    rows = lines.reshape((math.prod(lines.sizes[:-1]), lines.sizes[-1]))
    found = matmul(rows, matrix).reshape((*lines.sizes[:-1], matrix.sizes[1]))
    return found.permute([order.index(other) for other in range(x.rank)])


def _require_short(x: Expr, dims: Sequence[int], real: Any = 0, products: int = 1) -> None:
    """Decline unless products take less time than ATen's FFT.

    `dims` are transformed as complex. A dimension of length `real` takes so many `products`.
    """
    lengths = [x.sizes[dim] for dim in dims]
    require((dims or real) and all(is_at_most(n, _LONGEST) for n in (*lengths, real)))
    extra = sum(4 * max(n, _SHORT) - _EACH for n in lengths)
    extra += products * max(real, _SHORT) - _EACH // 2 if real else 0
    worthwhile(is_at_most(x.numel * extra, _SETUP))


def _transformed(z: Complex, dims: Sequence[int], normalization: int, sign: int) -> Complex:
    for dim in dims:
        n = z.re.sizes[dim]
        matrix = _matrix(n, n, sign, normalization, False, z.re.dtype)
        z = z.times(matrix, functools.partial(_along, dim))
    return z


@decomposes(aten._fft_c2c.default, table=COMPLEX)
def complex_to_complex(
    z: Complex, dims: Sequence[int], normalization: int, forward: bool
) -> Complex:
    _require_short(z.re, dims)
    return finite(_transformed(z, dims, normalization, -1 if forward else 1))


@decomposes(aten._fft_r2c.default, table=COMPLEX)
def real_to_complex(x: Expr, dims: Sequence[int], normalization: int, onesided: bool) -> Complex:
    """Only the last of `dims` is real, and may keep just its first half."""
    n = x.sizes[dims[-1]]
    _require_short(x, dims[:-1], n, 1 if onesided else 2)
    matrix = _matrix(n, n // 2 + 1 if onesided else n, -1, normalization, False, x.dtype)
    z = matrix.each(lambda wave: _along(dims[-1], x, wave) + 0)
    return finite(_transformed(z, dims[:-1], normalization, -1))


@decomposes(aten._fft_c2r.default, table=COMPLEX)
def complex_to_real(z: Complex, dims: Sequence[int], normalization: int, n: int) -> Expr:
    _require_short(z.re, dims[:-1], n, 2)
    require(z.re.sizes[dims[-1]] == n // 2 + 1)
    z = _transformed(z, dims[:-1], normalization, 1)
    matrix = _matrix(n, n // 2 + 1, 1, normalization, True, z.re.dtype)
    found = _along(dims[-1], z.re, matrix.re) - _along(dims[-1], z.im, matrix.im)
    return finite(Complex(found, found)).re

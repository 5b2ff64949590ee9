"""Rules for complex arithmetic, functions, products, and operators that only move or add elements.

Where eager's answer at an infinity or a NaN follows from no formula, a rule exits there.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ostinato.ir import prims
from ostinato.ir.polynomial import typical
from ostinato.passes.complex.numbers import COMPLEX, Complex, lifted, promoted
from ostinato.passes.expr import (
    Expr,
    apply,
    check,
    cos,
    exp,
    full,
    log,
    maximum,
    require,
    result,
    sin,
    sqrt,
    where,
    worthwhile,
)
from ostinato.passes.layout import dense
from ostinato.passes.rules import GENERAL, arithmetic, products, reductions
from ostinato.passes.rules.table import aten, decomposes

#: For these, the real rule applies to each part. The numbers are the places of their data.
_PARTWISE: dict[tuple[int, ...], Sequence[Any]] = {
    (0,): (
        *(aten.clone, aten._to_copy, aten.lift_fresh_copy, aten.neg, aten.sum, aten.trace),
        *(aten.cat, aten.stack, aten.repeat, aten.flip, aten.roll, aten.tril, aten.triu),
        *(aten.diag_embed, aten.slice_backward, aten.select_backward, aten.diagonal_backward),
        *(aten.index.Tensor, aten.index_select, aten.gather, aten.embedding, aten.scalar_tensor),
    ),
    (0, 1): (aten.copy, aten.fill, aten.full_like, aten.slice_scatter, aten.select_scatter),
    (0, 2): (
        aten.masked_fill,
        aten.constant_pad_nd,
        aten.new_full,
        aten.index_put,
        aten._index_put_impl_,
    ),
    (0, 3): (aten.scatter.src, aten.scatter_add, aten.index_copy, aten.index_fill, aten.index_add),
    (1,): (aten.full,),
    (1, 2): (aten.where.self,),
}
# Eager raises if the value of these does not fit, so their rules must see it unrounded.
_CHECKS_FILL = (aten.masked_fill, aten.index_fill)

#: ATen does these at the speed of memory, which taking pairs apart and joining them cannot match.
CHEAP = frozenset(op for ops in _PARTWISE.values() for op in ops).union(
    (aten.add, aten.sub, aten.mul, aten.pow, aten.dot, aten._conj_physical, aten.conj_physical)
)
# BLAS is as fast for a product with more multiply-adds, or a matrix or a batch with more elements.
_SMALL_PRODUCT, _SMALL_MATRIX, _SMALL_BATCH = 1 << 16, 1 << 12, 1 << 15


def _rule(*ops: Any) -> Any:
    return decomposes(*ops, table=COMPLEX)


def _partwise(op: Any, places: Sequence[int]) -> None:
    @_rule(op)
    def each_part(*args: Any, **options: Any) -> Complex:
        dtype = result().dtype
        require(dtype in (torch.float32, torch.float64))
        require(options.get("alpha", 1) == 1)
        if options.get("dtype"):
            options["dtype"] = dtype

        def part(arg: Any, name: str) -> Any:
            if isinstance(arg, list | tuple):
                return [part(each, name) for each in arg]
            is_checked = op in _CHECKS_FILL and arg is not args[0]
            return getattr(lifted(arg, torch.float64 if is_checked else dtype), name)

        def found(name: str) -> Expr:
            given = (part(arg, name) if at in places else arg for at, arg in enumerate(args))
            return GENERAL[op].function(*given, **options)

        return Complex(found("re"), found("im"))


for _places, _ops in _PARTWISE.items():
    for _op in _ops:
        _partwise(_op, _places)


@_rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@_rule(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)
def zeros(*args: Any, **options: Any) -> Complex:
    return lifted(0, result().dtype)


@_rule(aten.ones, aten.ones_like, aten.new_ones)
def ones(*args: Any, **options: Any) -> Complex:
    return lifted(1, result().dtype)


@_rule(aten.eye)
def eye(*sizes: int, **options: Any) -> Complex:
    return lifted(GENERAL[aten.eye].function(*sizes), result().dtype)


@_rule(aten.complex)
def from_parts(re: Expr, im: Expr) -> Complex:
    return Complex(re, im)


@_rule(aten.polar)
def polar(size: Expr, angle: Expr) -> Complex:
    return Complex(size * cos(angle), size * sin(angle))


@_rule(aten._conj_physical, aten.conj_physical, aten._conj)
def conjugate(x: Any) -> Complex:
    """`_conj` is no view if it is given a number."""
    return lifted(x, result().dtype).conj()


# Arithmetic. Eager makes a real operand complex first, so an infinity times 1 has a NaN in it.


@_rule(aten.add)
def add(a: Any, b: Any, alpha: Any = 1) -> Complex:
    a, b = promoted(a, b)
    return a + lifted(alpha, a.re.dtype) * b


@_rule(aten.sub)
def sub(a: Any, b: Any, alpha: Any = 1) -> Complex:
    return add(a, b, -alpha)


@_rule(aten.rsub)
def rsub(a: Any, b: Any, alpha: Any = 1) -> Complex:
    return sub(b, a, alpha)


@_rule(aten.mul)
def mul(a: Any, b: Any) -> Complex:
    a, b = promoted(a, b)
    return a * b


@_rule(aten.div)
def div(a: Any, b: Any, rounding_mode: None = None) -> Complex:
    a, b = promoted(a, b)
    return a / b


@_rule(aten.reciprocal)
def reciprocal(z: Complex) -> Complex:
    return div(1, z)


@_rule(aten.addcmul)
def addcmul(x: Any, a: Any, b: Any, value: Any = 1) -> Complex:
    x, a, b = promoted(x, a, b)
    return x + lifted(value, x.re.dtype) * a * b


@_rule(aten.addcdiv)
def addcdiv(x: Any, a: Any, b: Any, value: Any = 1) -> Complex:
    x, a, b = promoted(x, a, b)
    return x + lifted(value, x.re.dtype) * a / b


@_rule(aten.pow.Tensor_Scalar)
def power(z: Any, exponent: Any) -> Complex:
    require(type(z) is Complex and type(exponent) in (int, float) and exponent in _POWERS)
    return _POWERS[exponent](z)


@_rule(aten.mean)
def mean(x: Any, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Complex:
    z = lifted(x, result().dtype)
    return div(z.each(lambda part: part.sum(dims, keepdim)), z.re.count(dims))


@_rule(aten.eq)
def eq(a: Any, b: Any) -> Expr:
    a, b = promoted(a, b)
    return (a.re == b.re) & (a.im == b.im)


@_rule(aten.ne)
def ne(a: Any, b: Any) -> Expr:
    return ~eq(a, b)


@_rule(aten.isnan)
def isnan(z: Complex) -> Expr:
    return ne(z, z)


@_rule(aten.isinf)
def isinf(z: Complex) -> Expr:
    return arithmetic.isinf(z.re) | arithmetic.isinf(z.im)


# Functions


def finite(z: Complex) -> Complex:
    """Return `z`, and exit unless it is finite."""
    check((abs(z.re) < math.inf) & (abs(z.im) < math.inf), "a complex number is not finite")
    return z


@_rule(aten.abs)
def magnitude(z: Complex) -> Expr:
    """Scale by a power of two, so that the squares neither overflow nor underflow."""
    a, b, step = abs(z.re), abs(z.im), 2.0 ** (90 if z.re.dtype == torch.float32 else 700)
    large, edge = maximum(a, b), math.sqrt(step)
    up, down = full((), step, a.dtype), full((), 1 / step, a.dtype)
    scale = where(large > edge, down, where(large < 1 / edge, up, 1))
    back = where(large > edge, up, where(large < 1 / edge, down, 1))
    found = sqrt((a * scale) * (a * scale) + (b * scale) * (b * scale)) * back
    return where((a == math.inf) | (b == math.inf), math.inf, found)


@_rule(aten.angle)
def angle(z: Complex) -> Expr:
    return apply(prims.atan2, z.im, z.re)


@_rule(aten.sgn)
def sgn(z: Complex) -> Complex:
    size = magnitude(z)
    return finite(z.each(lambda part: where(size == 0, 0, part / size)))


@_rule(aten.linalg_vector_norm)
def vector_norm(z: Any, *args: Any, dtype: Any = None) -> Expr:
    require(dtype is None)
    return reductions.vector_norm(magnitude(z), *args)


@_rule(aten.exp)
def exponential(z: Complex) -> Complex:
    return finite(polar(exp(z.re), z.im))


@_rule(aten.log)
def logarithm(z: Complex) -> Complex:
    return finite(Complex(log(_ordinary_magnitude(z)), angle(z)))


@_rule(aten.sqrt)
def root(z: Complex) -> Complex:
    large = sqrt(0.5 * abs(z.re) + 0.5 * _ordinary_magnitude(z))
    small, is_below = where(large == 0, 0, 0.5 * abs(z.im) / large), (z.im < 0) | (1 / z.im < 0)
    im = where(z.re < 0, large, small)
    return Complex(where(z.re < 0, small, large), where(is_below, -im, im))


def _ordinary_magnitude(z: Complex) -> Expr:
    size = magnitude(z)
    is_normal = (size >= torch.finfo(size.dtype).tiny) & (size < math.inf)
    check(is_normal | (size == 0), "a complex number is denormal or not finite")
    return size


@_rule(aten.sin)
def sine(z: Complex) -> Complex:
    return finite(Complex(sin(z.re) * arithmetic.cosh(z.im), cos(z.re) * arithmetic.sinh(z.im)))


@_rule(aten.cos)
def cosine(z: Complex) -> Complex:
    return finite(Complex(cos(z.re) * arithmetic.cosh(z.im), -sin(z.re) * arithmetic.sinh(z.im)))


_POWERS: dict[float, Any] = {
    0: ones,
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    0.5: root,
    -1: reciprocal,
    -2: lambda z: reciprocal(z * z),
}


# Products


@_rule(aten.mm.default, aten.bmm.default)
def matmul(a: Complex, b: Complex) -> Complex:
    m, k, n = map(typical, (*a.re.sizes[-2:], b.re.sizes[-1]))
    batch, largest = typical(math.prod(a.re.sizes[:-2])), max(m * k, k * n, m * n)
    worthwhile(m * k * n <= _SMALL_PRODUCT and largest <= min(_SMALL_MATRIX, _SMALL_BATCH / batch))
    a, b = (z.each(_compact) for z in (a, b))
    return finite(a.times(b, products.matmul))


def _compact(part: Expr) -> Expr:
    """Return a part that lies among pairs as a copy without gaps, which products read faster."""
    has_run = any(step == 1 and size != 1 for size, step in zip(part.sizes, part.strides))
    return part if has_run or 0 in part.strides else part.laid_out(dense(part.value.type))


@_rule(aten.mv)
def mv(matrix: Complex, vector: Complex) -> Complex:
    return finite(matrix.times(vector, lambda a, b: (a * b).sum(-1, keepdim=False)))


@_rule(aten.dot)
def dot(a: Complex, b: Complex) -> Complex:
    return finite((a * b).each(lambda part: part.sum(keepdim=False)))


@_rule(aten.vdot)
def vdot(a: Complex, b: Complex) -> Complex:
    return dot(a.conj(), b)


@_rule(aten.addmm.default, aten.baddbmm.default)
def addmm(x: Complex, a: Complex, b: Complex, beta: Any = 1, alpha: Any = 1) -> Complex:
    """A `beta` of zero hides NaNs, as it does in BLAS."""
    product = mul(matmul(a, b), alpha)
    return finite(product if beta == 0 else product + mul(x, beta))

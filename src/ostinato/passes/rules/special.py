"""Functions that statistics needs, and elementary ones that have no primitive.

Where a formula loses digits it runs in float64, and so serves float32 only.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ostinato.ir import prims
from ostinato.passes.expr import (
    Expr,
    Operand,
    apply,
    cos,
    floor,
    full,
    is_at_most,
    log,
    log1p,
    maximum,
    minimum,
    power,
    require,
    sin,
    sqrt,
    where,
    worthwhile,
)
from ostinato.passes.rules.arithmetic import clamp, isinf
from ostinato.passes.rules.table import aten, decomposes, pointwise

# The Bernoulli numbers B2, B4... of Stirling's series, which is good to 1e-12 from `_SHIFT` on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
_SHIFT = 6
# Beyond this many elements, ATen's faster formula repays the cost of calling it.
_FEW_ELEMENTS = 1024


def _widened(x: Any) -> Expr:
    require(isinstance(x, Expr) and x.dtype == torch.float32)
    return x.to(torch.float64)


def _horner(x: Expr, coefficients: Sequence[float]) -> Any:
    """Evaluate the polynomial with these coefficients, the constant first."""
    constant, *higher = coefficients
    return x * _horner(x, higher) + constant if higher else constant


def _reduced_angle(x: Expr) -> Expr:
    """Return pi times the distance from the nearest whole number. That distance is exact."""
    return math.pi * (x - apply(prims.nearest, x))


@pointwise(aten.lgamma, floats=True)
def lgamma(x: Expr) -> Expr:
    """Sum Stirling's series after a shift, and reflect it for negative arguments."""
    worthwhile(is_at_most(x.numel, _FEW_ELEMENTS))
    x = _widened(x)
    positive = where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    rising = math.prod((positive + step for step in range(1, _SHIFT)), start=positive)
    terms = [b / ((2 * n + 2) * (2 * n + 1)) for n, b in enumerate(_BERNOULLI)]
    found = (z - 0.5) * log(z) - z + math.log(2 * math.pi) / 2 + _horner(1 / (z * z), terms) / z
    found = found - log(rising)
    found = where(x < 0, log(math.pi / abs(sin(_reduced_angle(x)))) - found, found)
    return where(isinf(x), math.inf, where((x == 1) | (x == 2), 0, found))


@pointwise(aten.digamma, floats=True)
def digamma(x: Expr) -> Expr:
    x = _widened(x)
    positive = where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    terms = [0, *(b / (2 * n + 2) for n, b in enumerate(_BERNOULLI))]
    found = log(z) - 0.5 / z - _horner(1 / (z * z), terms)
    found = found - sum((1 / (positive + step) for step in range(1, _SHIFT)), start=1 / positive)
    reflected = where(
        x == floor(x), math.nan, found - math.pi * cos(_reduced_angle(x)) / sin(_reduced_angle(x))
    )
    return where(x < 0, reflected, found)


@decomposes(aten.logit)
def logit(x: Expr, eps: float | None = None) -> Expr:
    require(x.is_float and (eps is None or 0 <= eps <= 0.5))
    x = x if eps is None else clamp(x, eps, 1 - full((), eps, x.dtype))
    return log(x / (1 - x))


@decomposes(aten.logit_backward)
def logit_backward(grad: Expr, x: Expr, eps: float | None = None) -> Expr:
    require(grad.dtype == x.dtype and (eps is None or 0 <= eps <= 0.5))
    low = full((), eps or 0, x.dtype)
    outside = math.nan if eps is None else 0
    return where((x < low) | (x > 1 - low), outside, grad / abs(x * (1 - x)))


@pointwise(aten.special_xlog1py, floats=True)
def xlog1py(x: Any, y: Any) -> Expr:
    return where((x == 0) & (y == y), 0, x * log1p(y))


@pointwise(aten.special_entr, floats=True)
def entr(x: Expr) -> Expr:
    return where(x < 0, -math.inf, where(x == 0, 0, -x * log(x)))


@pointwise(aten.exp2, floats=True)
def exp2(x: Expr) -> Expr:
    worthwhile(is_at_most(x.numel, _FEW_ELEMENTS))
    return power(2, x)


@pointwise(aten.asin, floats=True)
def asin(x: Expr) -> Expr:
    return apply(prims.atan2, x, sqrt((1 - x) * (1 + x)))


@pointwise(aten.acos, floats=True)
def acos(x: Expr) -> Expr:
    return apply(prims.atan2, sqrt((1 - x) * (1 + x)), x)


@pointwise(aten.atanh, floats=True)
def atanh(x: Expr) -> Expr:
    return (log1p(x) - log1p(-x)) / 2


@pointwise(aten.asinh, floats=True)
def asinh(x: Expr) -> Expr:
    size = abs(_widened(x))
    found = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return where((x == 0) | isinf(x), x, where(x < 0, -found, found))


@pointwise(aten.acosh, floats=True)
def acosh(x: Expr) -> Expr:
    x = _widened(x)
    return log(x + sqrt(x - 1) * sqrt(x + 1))


@pointwise(aten.hypot)
def hypot(a: Expr, b: Expr) -> Expr:
    a, b = _widened(a), _widened(b)
    return where(isinf(a) | isinf(b), math.inf, sqrt(a * a + b * b))


@pointwise(aten.sinc, floats=True)
def sinc(x: Expr) -> Expr:
    return where(x == 0, 1, sin(x * math.pi) / (x * math.pi))


@pointwise(aten.deg2rad, floats=True)
def deg2rad(x: Expr) -> Expr:
    return x * (math.pi / 180)


@pointwise(aten.rad2deg, floats=True)
def rad2deg(x: Expr) -> Expr:
    return x * (180 / math.pi)


@pointwise(aten.heaviside)
def heaviside(x: Expr, at_zero: Operand) -> Expr:
    return where(x == 0, at_zero, x > 0)


@pointwise(aten.fmax)
def fmax(a: Expr, b: Expr) -> Expr:
    return where(a != a, b, where(b != b, a, maximum(a, b)))


@pointwise(aten.fmin)
def fmin(a: Expr, b: Expr) -> Expr:
    return where(a != a, b, where(b != b, a, minimum(a, b)))

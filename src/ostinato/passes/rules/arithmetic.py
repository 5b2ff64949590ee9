"""Arithmetic, elementary functions, comparisons and logic."""

import functools
import math
from typing import Any

import torch

from ostinato.ir import prims
from ostinato.ir.graph import INTEGER_DTYPES
from ostinato.passes.expr import (
    Expr,
    Operand,
    apply,
    check,
    common_dtype,
    cos,
    exp,
    expm1,
    floordiv,
    full,
    log,
    log1p,
    maximum,
    minimum,
    mod,
    power,
    require,
    sin,
    sqrt,
    stored,
    trunc,
    where,
)
from ostinato.passes.rules.table import aten, decomposes, pointwise, promoted

_FLOAT_FUNCTIONS = {
    aten.sqrt: prims.sqrt,
    aten.exp: prims.exp,
    aten.expm1: prims.expm1,
    aten.log: prims.log,
    aten.log1p: prims.log1p,
    aten.tanh: prims.tanh,
    aten.sigmoid: prims.sigmoid,
    aten.erf: prims.erf,
    aten.sin: prims.sin,
    aten.cos: prims.cos,
    aten.atan2: prims.atan2,
}
_FUNCTIONS = {
    aten.neg: prims.neg,
    aten.abs: prims.absolute,
    aten.mul: prims.mul,
    aten.maximum: prims.maximum,
    aten.minimum: prims.minimum,
    aten.bitwise_not: prims.invert,
    aten.bitwise_and: prims.both,
    aten.bitwise_or: prims.either,
    aten.bitwise_xor: prims.differ,
    aten.bitwise_left_shift: prims.shift_left,
    aten.__lshift__: prims.shift_left,
    aten.bitwise_right_shift: prims.shift_right,
    aten.__rshift__: prims.shift_right,
    aten.eq: prims.eq,
    aten.ne: prims.ne,
    aten.lt: prims.lt,
    aten.le: prims.le,
}
_ROUNDINGS: dict[Any, prims.Prim] = {
    aten.floor: prims.floor,
    aten.ceil: prims.ceil,
    aten.trunc: prims.trunc,
    aten.round.default: prims.nearest,
}
_LOGIC = {
    aten.logical_not: prims.invert,
    aten.logical_and: prims.both,
    aten.logical_or: prims.either,
    aten.logical_xor: prims.differ,
}


def _rounded(prim: prims.Prim, x: Expr) -> Expr:
    return apply(prim, x) if x.is_float else x


def _logical(prim: prims.Prim, *operands: Expr) -> Expr:
    return apply(prim, *(operand.to(torch.bool) for operand in operands))


for _op, _prim in _FLOAT_FUNCTIONS.items():
    pointwise(_op, floats=True)(functools.partial(apply, _prim))
for _op, _prim in _FUNCTIONS.items():
    decomposes(_op)(functools.partial(apply, _prim))
for _op, _prim in _ROUNDINGS.items():
    decomposes(_op)(functools.partial(_rounded, _prim))
for _op, _prim in _LOGIC.items():
    decomposes(_op)(functools.partial(_logical, _prim))


def scaled(x: Any, factor: Operand) -> Any:
    """Return `x * factor`, where a factor of 1 changes no dtype and costs nothing."""
    return x if type(factor) is int and factor == 1 else x * factor


def _as_factor(factor: Operand, x: Operand) -> Operand:
    """Return `alpha` as a bool if `x` is of bools, whichever way it was written."""
    is_bool = isinstance(x, Expr) and x.dtype == torch.bool
    return factor != 0 if is_bool else factor


@pointwise(aten.add)
def add(a: Operand, b: Operand, alpha: Operand = 1) -> Expr:
    return apply(prims.add, a, scaled(b, _as_factor(alpha, b)))


@pointwise(aten.sub)
def sub(a: Operand, b: Operand, alpha: Operand = 1) -> Expr:
    return apply(prims.sub, a, scaled(b, alpha))


@pointwise(aten.rsub)
def rsub(a: Operand, b: Operand, alpha: Operand = 1) -> Expr:
    return sub(b, a, alpha)


@decomposes(aten.div)
def div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Expr:
    rules = {None: true_divide, "floor": floor_divide, "trunc": _truncating_divide}
    return rules[rounding_mode](*promoted(a, b, floats=rounding_mode is None))


def true_divide(a: Operand, b: Operand) -> Expr:
    return apply(prims.div, a, b)


def _integer_division(a: Operand, b: Operand) -> None:
    require(common_dtype((a, b)) in INTEGER_DTYPES)
    check(b != 0, "an integer is divided by zero")


@pointwise(aten.floor_divide)
def floor_divide(a: Operand, b: Operand) -> Expr:
    _integer_division(a, b)
    return floordiv(a, b)


def _truncating_divide(a: Operand, b: Operand) -> Expr:
    if common_dtype((a, b)).is_floating_point:
        return trunc(true_divide(a, b))
    return floor_divide(a, b) + _rounds_down(a, b)


def _rounds_down(a: Any, b: Any) -> Expr:
    """Return where the quotient of two integers is negative and inexact."""
    return (mod(a, b) != 0) & ((a < 0) != (b < 0))


@pointwise(aten.remainder)
def remainder(a: Operand, b: Operand) -> Expr:
    _integer_division(a, b)
    return mod(a, b)


@pointwise(aten.fmod)
def fmod(a: Operand, b: Operand) -> Expr:
    return remainder(a, b) - _rounds_down(a, b) * b


@pointwise(aten.reciprocal, floats=True)
def reciprocal(x: Expr) -> Expr:
    return 1 / x


@pointwise(aten.rsqrt, floats=True)
def rsqrt(x: Expr) -> Expr:
    return 1 / sqrt(x)


# Eager computes these exponents so, which differs from `pow` at infinity and at negative zero.
_POWERS: dict[float, Any] = {
    0: lambda x: full(x.sizes, 1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: sqrt,
    -0.5: rsqrt,
    -1: reciprocal,
    -2: lambda x: 1 / (x * x),
}


@pointwise(aten.pow.Tensor_Scalar)
def pow_scalar(x: Expr, exponent: Operand) -> Expr:
    require(x.dtype != torch.bool and (x.is_float or exponent >= 0))
    if exponent in _POWERS:
        return _POWERS[float(exponent)](x)
    require(x.is_float)
    if exponent == 4:
        return (x * x) * (x * x)
    return power(x, exponent)


@pointwise(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def pow_tensor(x: Operand, exponent: Expr) -> Expr:
    require(isinstance(exponent, Expr) and exponent.is_float)
    return power(x, exponent)


@pointwise(aten.addcmul)
def addcmul(x: Expr, a: Expr, b: Expr, value: Operand = 1) -> Expr:
    require(common_dtype((x, value)) == x.dtype)  # or eager truncates the factor
    return x + scaled(a, value) * b


@pointwise(aten.addcdiv)
def addcdiv(x: Expr, a: Expr, b: Expr, value: Operand = 1) -> Expr:
    return x + scaled(a, value) / b


@pointwise(aten.lerp)
def lerp(start: Expr, end: Expr, weight: Any) -> Expr:
    near = abs(weight) < 0.5
    return where(near, start, end) + where(near, weight, weight - 1) * (end - start)


@pointwise(aten.log2, floats=True)
def log2(x: Expr) -> Expr:
    """Compute in float64, for float32 only, so that powers of two give whole numbers."""
    require(x.dtype == torch.float32)
    return log(x.to(torch.float64)) / math.log(2)


@pointwise(aten.log10, floats=True)
def log10(x: Expr) -> Expr:
    require(x.dtype == torch.float32)
    return log(x.to(torch.float64)) / math.log(10)


@pointwise(aten.tan, floats=True)
def tan(x: Expr) -> Expr:
    return sin(x) / cos(x)


@pointwise(aten.atan, floats=True)
def atan(x: Expr) -> Expr:
    return apply(prims.atan2, x, 1)


@pointwise(aten.cosh, floats=True)
def cosh(x: Expr) -> Expr:
    root = exp(abs(x) / 2)  # e^x overflows before cosh does
    return 0.5 * root * root + 0.5 / root / root


@pointwise(aten.sinh, floats=True)
def sinh(x: Expr) -> Expr:
    grown = expm1(abs(x))
    size = where(abs(x) < 20, (grown + grown / (grown + 1)) / 2, cosh(x))
    return where(x == 0, x, where(x < 0, -size, size))


@pointwise(aten.logaddexp)
def logaddexp(a: Expr, b: Expr) -> Expr:
    require(a.is_float)
    return where((a == b) & isinf(a), a, maximum(a, b) + log1p(exp(-abs(a - b))))


@pointwise(aten.xlogy, floats=True)
def xlogy(x: Any, y: Any) -> Expr:
    return where((x == 0) & (y == y), 0, x * log(y))


@pointwise(aten.frac)
def frac(x: Expr) -> Expr:
    return x - trunc(x)


@decomposes(aten.sign, aten.sgn)
def sign(x: Expr) -> Expr:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0)


@decomposes(aten.gt)
def gt(a: Operand, b: Operand) -> Expr:
    return apply(prims.lt, b, a)


@decomposes(aten.ge)
def ge(a: Operand, b: Operand) -> Expr:
    return apply(prims.le, b, a)


@decomposes(aten.isnan)
def isnan(x: Expr) -> Expr:
    return x != x


@decomposes(aten.isinf)
def isinf(x: Expr) -> Expr:
    return abs(x) == math.inf if x.is_float else full(x.sizes, False, torch.bool)


@decomposes(aten.isposinf)
def isposinf(x: Expr) -> Expr:
    return isinf(x) & (x > 0)


@decomposes(aten.isneginf)
def isneginf(x: Expr) -> Expr:
    return isinf(x) & (x < 0)


@decomposes(aten.nan_to_num)
def nan_to_num(x: Expr, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Expr:
    if not x.is_float:
        return x
    largest = torch.finfo(x.dtype).max
    found = where(x == math.inf, largest if posinf is None else posinf, x)
    found = where(x == -math.inf, -largest if neginf is None else neginf, found)
    return where(x != x, 0 if nan is None else nan, found)


def _is_ordinary(bound: Operand) -> bool:
    return not isinstance(bound, Expr) and not math.isnan(bound)


@pointwise(aten.clamp_min)
def clamp_min(x: Expr, low: Operand) -> Expr:
    return where(x < low, low, x) if _is_ordinary(low) else maximum(x, low)


@pointwise(aten.clamp_max)
def clamp_max(x: Expr, high: Operand) -> Expr:
    return where(x > high, high, x) if _is_ordinary(high) else minimum(x, high)


@pointwise(aten.clamp)
def clamp(x: Expr, low: "Operand | None" = None, high: "Operand | None" = None) -> Expr:
    x = x if low is None else clamp_min(x, low)
    return x if high is None else clamp_max(x, high)


@decomposes(aten.where.self)
def select(condition: Expr, yes: Operand, no: Operand) -> Expr:
    return where(condition, yes, no)


@decomposes(aten.masked_fill)
def masked_fill(x: Expr, mask: Expr, fill: Operand) -> Expr:
    return where(mask, stored(fill, x.dtype), x)

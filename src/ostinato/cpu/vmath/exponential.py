"""The exponential and what is made from it: expm1, sigmoid, tanh and erf. None branches."""

import math

from ostinato.cpu.builder import Operand, Value
from ostinato.cpu.vmath.coefficients import ERF, EXP, EXP2, LN2
from ostinato.cpu.vmath.floats import (
    bits_of,
    clamp,
    copysign,
    fitted,
    format_of,
    polynomial,
    with_bits,
)

_LN2 = math.log(2)
# From here on, these functions round to 1.
_TANH_LIMIT = {32: 10.0, 64: 20.0}
_ERF_LIMIT = {32: 4.0, 64: 6.0}


def nearest_integer(x: Value, factor: Operand, offset: int) -> tuple[Value, Value]:
    """Return `k = round(x * factor)`, and an integer whose low bits are `k + offset`."""
    rounder = format_of(x).rounder + offset
    shifted = x.b.fma(x, factor, rounder)
    return shifted - rounder, bits_of(shifted)


def _power_of_two(biased: Value, like: Value) -> Value:
    return with_bits(biased << format_of(like).fraction_bits, like)


def _reduce(x: Value, offset: int) -> tuple[Value, Value]:
    """Return `r` of `x = k ln(2) + r`, and `k + offset` as in `nearest_integer`."""
    k, biased = nearest_integer(x, 1 / _LN2, offset)
    high, low = LN2[x.type.bits]
    return x.b.fma(k, -low, x.b.fma(k, -high, x)), biased


def clamp_exponent(x: Value) -> Value:
    """Clamp `x` for `exp`. At the low end `scale` multiplies by zero, with no slow underflow."""
    bias = format_of(x).bias
    return clamp(x, -2 * bias * _LN2, (bias + 1.4) * _LN2)


def scale(x: Value, twice_biased: Value) -> Value:
    """Return `x * 2^k`, given `k + 2 * bias`. Two steps reach both denormals and infinity."""
    half = twice_biased.lshr(1)
    return x * _power_of_two(half, x) * _power_of_two(twice_biased - half, x)


def _exp_series(r: Value, factor: float) -> Value:
    """Return `factor * exp(r)`, for a small `r`."""
    return polynomial(r, [factor * c for c in (1, 1, *EXP[r.type.bits])])


def exp(x: Value) -> Value:
    r, twice_biased = _reduce(clamp_exponent(x), 2 * format_of(x).bias)
    return scale(_exp_series(r, 1), twice_biased)


def _reduce_without_underflow(x: Value) -> tuple[Value, Value]:
    """Return `r` and `2^(k - 1)`, for callers that add 1 to `exp(x)`. `2^k` overflows too soon."""
    bias = format_of(x).bias
    r, biased = _reduce(clamp(x, -50, (bias + 1.4) * _LN2), bias - 1)
    return r, _power_of_two(biased, x)


def expm1(x: Value) -> Value:
    b = x.b
    r, half_scale = _reduce_without_underflow(x)
    small = b.fma(r * r, fitted(r, EXP), r)
    large = b.fma(small, half_scale, half_scale - 0.5) * 2
    return copysign(b.select(half_scale == 0.5, small, large), x)


def sigmoid(x: Value) -> Value:
    """Return the sigmoid. As in eager, it is 0 once `exp(-x)` overflows, and not a denormal."""
    r, half_scale = _reduce_without_underflow(-x)
    return 1 / x.b.fma(_exp_series(r, 2), half_scale, 1)


def _exp2m1(x: Value, factor: Operand) -> Value:
    """Return `2^(x * factor) - 1`, for a product well within the range of exponents."""
    b = x.b
    k, biased = nearest_integer(x, factor, format_of(x).bias)
    r = b.fma(x, factor, -k)
    power = _power_of_two(biased, x)
    return b.fma(r * power, fitted(r, EXP2), power - 1)


def tanh(x: Value) -> Value:
    grown = _exp2m1(x.b.min(_TANH_LIMIT[x.type.bits], abs(x)), 2 / _LN2)
    return copysign(grown / (grown + 2), x)


def erf(x: Value) -> Value:
    size = x.b.min(_ERF_LIMIT[x.type.bits], abs(x))
    return copysign(_exp2m1(size, fitted(size, ERF)), x)

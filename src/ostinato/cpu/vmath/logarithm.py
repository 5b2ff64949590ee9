"""Logarithms and powers."""

import math
from fractions import Fraction

from ostinato.cpu.builder import Operand, Value, f32, f64
from ostinato.cpu.vmath.coefficients import EXP, LN2, LOG, LONG_LOG
from ostinato.cpu.vmath.exponential import clamp_exponent, exp, nearest_integer, scale
from ostinato.cpu.vmath.floats import (
    bits_of,
    fitted,
    format_of,
    libm,
    small_integer_as,
    with_bits,
)

Pair = tuple[Value, Value]  # an unevaluated sum, of twice the precision


def _split_normal(x: Value) -> Pair:
    """Return `k` and `f` of `x = 2^k (1 + f)`, where `1 + f` is within a factor sqrt(2) of 1."""
    b, form = x.b, format_of(x)
    root, one = (bits_of(b.value(number, x.type)) for number in (math.sqrt(0.5), 1.0))
    moved = bits_of(x) + (one - root)
    k = small_integer_as(moved.lshr(form.fraction_bits) - form.bias, x)
    return k, with_bits((moved & (1 << form.fraction_bits) - 1) + root, x) - 1


def _split(x: Value) -> Pair:
    b, form = x.b, format_of(x)
    denormal = x < form.smallest_normal
    k, f = _split_normal(b.select(denormal, x * 2.0**form.fraction_bits, x))
    return b.select(denormal, k - form.fraction_bits, k), f


def _log_of_split(k: Value, f: Value, correction: Operand = 0) -> Value:
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f keeps the rounding of s out of the leading term.
    b = f.b
    high, low = LN2[f.type.bits]
    s = f / (f + 2)
    square = s * s
    rest = b.fma(s, b.fma(square, fitted(square, LOG), -f), b.fma(k, low, correction))
    return b.fma(k, high, f + rest)


def _or_special(x: Value, logarithm: Value) -> Value:
    """Return `logarithm` where `x` is positive and finite, and `log`'s special values elsewhere."""
    b = x.b
    special = b.select(x == 0, -math.inf, b.select(x < 0, math.nan, x))
    return b.select((x > 0) & (x < math.inf), logarithm, special)


def log_of_normal(x: Value) -> Value:
    """Return the logarithm of a positive, finite `x` that is no denormal."""
    return _log_of_split(*_split_normal(x))


def log(x: Value) -> Value:
    return _or_special(x, _log_of_split(*_split(x)))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    found = _or_special(rounded, _log_of_split(*_split_normal(rounded), lost))
    return x.b.select(x == 0, x, found)


def _sum(large: Value, small: Value) -> Pair:
    total = large + small
    return total, small - (total - large)


def _product(x: Value, y: Operand) -> Pair:
    product = x * y
    return product, x.b.fma(x, y, -product)


def _long_log(x: Value) -> Pair:
    """Return the logarithm of a positive, finite float64, to about 65 bits."""
    fma = x.b.fma
    k, f = _split(x)
    divisor, divisor_low = _sum(x.b.value(2, x.type), f)
    s = f / divisor
    s_low = fma(-s, divisor_low, fma(-s, divisor, f)) / divisor

    square, square_low = _product(s, s)
    cube, cube_low = _product(square, s)
    term, term_low = _product(cube, 2 / 3)
    term_low = fma(fma(square_low, s, cube_low), 2 / 3, term_low)
    term_low = fma(cube, float(Fraction(2, 3) - Fraction(2 / 3)), term_low)
    slope = fma(fma(square, square, square), 2, 2)  # of 2 atanh(s)
    rest = fma(cube * square, fitted(square, LONG_LOG), fma(s_low, slope, term_low))

    series, series_low = _sum(s + s, term)
    total, total_low = _sum(k * LN2[64][0], series)
    return _sum(total, fma(k, LN2[64][1], total_low + series_low + rest))


def _long_exp(x: Value, x_low: Value) -> Value:
    b = x.b
    clamped = clamp_exponent(x)
    k, twice_biased = nearest_integer(clamped, 1 / math.log(2), 2 * format_of(x).bias)
    high, low = LN2[64]
    r, r_low = _sum(b.fma(k, -high, clamped), b.fma(k, -low, b.select(clamped == x, x_low, 0)))
    return scale(1 + (r + b.fma(r * r, fitted(r, EXP), r_low)), twice_biased)


def _power_of_size(size: Value, y: Value) -> Value:
    """Return `exp(y log(size))`. The logarithm needs extra bits, as its error is magnified."""
    if size.type.bits == 32:
        wide = size.to(f64)
        return exp(y.to(f64) * _or_special(wide, log_of_normal(wide))).to(f32)
    logarithm, logarithm_low = _long_log(size)
    exponent, exponent_low = _product(_or_special(size, logarithm), y)
    return _long_exp(exponent, size.b.fma(logarithm_low, y, exponent_low))


def power(x: Value, y: Value) -> Value:
    b = x.b
    if x.type.bits == 64 and not b.target.fuses:
        return libm("pow", x, y)
    size = abs(x)
    found = b.select((size == 1) | (y == 0), 1, _power_of_size(size, y))
    whole = b.intrinsic("trunc", y) == y
    odd = whole & (b.intrinsic("trunc", y * 0.5) != y * 0.5)
    found = b.select(odd & (bits_of(x) < 0), -found, found)
    return b.select((x < 0) & (x > -math.inf) & ~whole, math.nan, found)

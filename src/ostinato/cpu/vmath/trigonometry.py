"""Sine, cosine and the arc tangent."""

import math

from ostinato.cpu.builder import Value
from ostinato.cpu.vmath.coefficients import ATAN, COS, HALF_PI, SIN
from ostinato.cpu.vmath.exponential import nearest_integer
from ostinato.cpu.vmath.floats import bits_of, copysign, fitted, libm, with_bits

# Three pieces of pi reduce arguments up to here; the C library takes the rest.
_REDUCIBLE = {32: 2.0**16, 64: 2.0**30}


def sin_and_cos(x: Value) -> tuple[Value, Value]:
    """Return both for a moderate `x`. Near their zeros they need a fused `fma` to be accurate."""
    b = x.b
    k, quadrant = nearest_integer(x, 2 / math.pi, 0)
    r = x
    for piece in HALF_PI[x.type.bits]:
        r = b.fma(k, -piece, r)
    square = r * r
    sine = b.fma(r * square, fitted(square, SIN), r)
    cosine = b.fma(square, fitted(square, COS), 1)
    swapped = (quadrant << x.type.bits - 1) < 0
    return (
        _negated_if_bit_1(quadrant, b.select(swapped, cosine, sine)),
        _negated_if_bit_1(quadrant + 1, b.select(swapped, sine, cosine)),
    )


def _negated_if_bit_1(quadrant: Value, x: Value) -> Value:
    return with_bits(bits_of(x) ^ ((quadrant & 2) << x.type.bits - 2), x)


def _or_libm(name: str, x: Value, moderate: Value) -> Value:
    b = x.b
    result = b.variable(moderate)
    beyond = (abs(x) > _REDUCIBLE[x.type.bits]) | (not b.target.fuses)
    with b.when(beyond.any(), likely=False):
        # The other lanes keep their results, so that none depends on its neighbours.
        result.value = b.select(beyond, libm(name, x), moderate)
    return result.value


def sin(x: Value) -> Value:
    return _or_libm("sin", x, x.b.select(x == 0, x, sin_and_cos(x)[0]))


def cos(x: Value) -> Value:
    return _or_libm("cos", x, sin_and_cos(x)[1])


def atan2(y: Value, x: Value) -> Value:
    b = x.b
    across, up = abs(x), abs(y)
    steep = up > across
    t = b.select(steep, across, up) / b.select(steep, up, across)
    t = b.select(up == across, (up != 0).to(x.type.element), t)  # 0 / 0 and inf / inf
    square = t * t
    angle = b.fma(t * square, fitted(square, ATAN), t)
    angle = b.select(steep, math.pi / 2 - angle, angle)
    return copysign(b.select(bits_of(x) < 0, math.pi - angle, angle), y)

"""What the elementary functions share: a float's fields, polynomials, and the C library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ostinato.cpu.builder import Operand, Value, i32

Table = Mapping[int, tuple[float, ...]]


@dataclass(frozen=True, slots=True)
class Format:
    """The fields of an IEEE float."""

    fraction_bits: int
    bias: int

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """The number whose sum with a small float holds the nearest integer in its low bits."""
        return 1.5 * 2.0**self.fraction_bits


_FORMATS = {32: Format(23, 127), 64: Format(52, 1023)}


def format_of(x: Value) -> Format:
    return _FORMATS[x.type.bits]


def bits_of(x: Value) -> Value:
    return x.bitcast(x.type.integer.element)


def with_bits(bits: Value, like: Value) -> Value:
    return bits.bitcast(like.type.element)


def small_integer_as(n: Value, like: Value) -> Value:
    # AVX2 converts vectors of 32-bit integers only.
    return n.to(i32).to(like.type.element)


def copysign(magnitude: Value, sign: Value) -> Value:
    return sign.b.intrinsic("copysign", magnitude, sign)


def clamp(x: Value, low: float, high: float) -> Value:
    """Clamp `x` between `low` and `high`. NaN stays NaN."""
    return x.b.min(high, x.b.max(low, x))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate by Estrin's scheme, for latency, with a last step of Horner's, for accuracy."""
    fma = x.b.fma
    terms: list[Operand] = list(coefficients[1:])
    power = x
    while len(terms) > 1:
        pairs = [fma(high, power, low) for low, high in zip(terms[::2], terms[1::2])]
        terms = [*pairs, *terms[2 * len(pairs) :]]
        if len(terms) > 1:
            power = power * power
    return fma(terms[0], x, coefficients[0])


def fitted(x: Value, table: Table) -> Value:
    return polynomial(x, table[x.type.bits])


def libm(name: str, *operands: Value) -> Value:
    """Call the C library's function, lane by lane."""
    b, type = operands[0].b, operands[0].type
    name += "f" if type.bits == 32 else ""
    if type.lanes == 1:
        return b.call(name, type, *operands)
    result = b.variable(0, type)
    with b.loop(type.lanes) as i:
        found = b.call(name, type.element, *(operand.lane(i) for operand in operands))
        result.value = result.value.with_lane(i, found)
    return result.value

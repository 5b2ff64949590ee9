"""Casts between dtypes, with eager's results and no call of a compiler's support routines."""

from ostinato.cpu.builder import Type, Value
from ostinato.cpu.types import bf16, f16, f32, i16, i32, i64, u8

# Bits of float32: infinity, the least normal float16, and 2^16, from where float16 has no exponent.
_INFINITY, _LEAST_NORMAL, _TOO_LARGE = 0x7F800000, 0x38800000, 0x47800000
# What float16 lacks of float32's fraction, in bits, and of its exponent's bias, in place.
_LOST, _REBIAS = 13, (127 - 15) << 23


def convert(x: Value, element: Type) -> Value:
    """Cast as eager does, which reaches and leaves the 16-bit floats by way of float32.

    NaN and floats beyond an integer's range give the processor's result.
    """
    if x.type.element is element:
        return x
    if x.type.element in (bf16, f16):
        return convert(_widened(x), element)
    if element in (bf16, f16):
        return (_to_bfloat16 if element is bf16 else _to_float16)(x.to(f32)).bitcast(element)
    if not x.type.is_float or element.is_float or element.bits == 1:
        return x.to(element)
    # Eager makes bytes from int64. A float32 beyond int32 has a low byte of zero either way.
    whole = i64 if element is i64 or (element is u8 and x.type.bits == 64) else i32
    limit = 2 ** (whole.bits - 1)
    return x.b.select(abs(x) < limit, x.to(whole), -limit).to(element)


def _nearest(bits: Value, lost: int) -> Value:
    """Drop the `lost` lowest bits, rounding ties to even."""
    return (bits + ((1 << lost - 1) - 1) + (bits.lshr(lost) & 1)).lshr(lost)


def _to_bfloat16(x: Value) -> Value:
    return x.b.select(x != x, 0x7FC0, _nearest(x.bitcast(i32), 16)).to(i16)


def _to_float16(x: Value) -> Value:
    b = x.b
    if b.target.has("f16c"):
        new, half = i16.vector(x.type.lanes), _llvm_half(x.type.lanes)
        rounded = b.compute(f"fptrunc {x.typed} to {half}", new)
        return b.compute(f"bitcast {half} {rounded.ir} to {new.llvm}", new)
    size = abs(x).bitcast(i32)
    # The last place of 0.5 is worth the least subnormal, so the sum rounds to a count of those.
    subnormal = (abs(x) + 0.5).bitcast(i32) & 0xFFFF
    found = b.select(size < _LEAST_NORMAL, subnormal, _nearest(size - _REBIAS, _LOST))
    found = b.select(size > _INFINITY, 0x7E00, b.select(size < _TOO_LARGE, found, 0x7C00))
    return (found | x.bitcast(i32).lshr(16) & 0x8000).to(i16)


def _widened(x: Value) -> Value:
    b, lanes = x.b, x.type.lanes
    if x.type.element is f16 and b.target.has("f16c"):
        new, half = f32.vector(lanes), _llvm_half(lanes)
        held = b.compute(f"bitcast {x.typed} to {half}", x.type)
        return b.compute(f"fpext {half} {held.ir} to {new.llvm}", new)
    bits = x.bitcast(i16).to(i32, unsigned=True)
    if x.type.element is bf16:
        return (bits << 16).bitcast(f32)
    size = bits & 0x7FFF
    subnormal = (size.to(f32) * 2.0**-24).bitcast(i32)
    found = b.select(size < 0x400, subnormal, (size << _LOST) + _REBIAS)
    found = b.select(size < 0x7C00, found, size << _LOST | _INFINITY)
    return (found | (bits & 0x8000) << 16).bitcast(f32)


def _llvm_half(lanes: int) -> str:
    """Spell LLVM's own type, which only F16C's instructions may meet: others would be calls."""
    return "half" if lanes == 1 else f"<{lanes} x half>"

"""Rules for pointwise operators. Their operands arrive in one dtype, and numbers as constants."""

import math
from typing import Any

import torch

from ostinato.export.onnx.rules import Call, rule
from ostinato.export.onnx.sizes import float_remainder, floored_float_quotient, floored_quotient
from ostinato.export.onnx.values import cast, compared, constant, converted, op
from ostinato.ir.operations import COMPARISONS

#: Pointwise operators that torch does not tag as such.
UNTAGGED = frozenset("floor_divide rsub masked_fill where".split())
#: These choose among their operands, so a number is rounded to the result's dtype first.
SELECTIONS = frozenset("where masked_fill clamp clamp_min clamp_max".split())


def _number(call: Call, number: Any) -> Any:
    return converted(number, call.dtype)


def _scaled(call: Call, x: Any, alpha: Any) -> Any:
    return x if type(alpha) in (int, float) and alpha == 1 else op.Mul(x, _number(call, alpha))


@rule("add")
def _add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Any:
    return op.Add(a, _scaled(call, b, alpha))


@rule("sub")
def _sub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Any:
    return op.Sub(a, _scaled(call, b, alpha))


@rule("rsub")
def _rsub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Any:
    return op.Sub(b, _scaled(call, a, alpha))


@rule("mul")
def _mul(call: Call, a: Any, b: Any) -> Any:
    return op.Mul(a, b)


@rule("div")
def _div(call: Call, a: Any, b: Any, rounding: str | None = None) -> Any:
    if rounding == "floor":
        return _floor_divide(call, a, b)
    if not call.dtype.is_floating_point:
        return op.Div(a, _divisor(call, b))
    return _trunc(call, op.Div(a, b)) if rounding else op.Div(a, b)


@rule("floor_divide")
def _floor_divide(call: Call, a: Any, b: Any) -> Any:
    if not call.dtype.is_floating_point:
        return floored_quotient(a, _divisor(call, b))
    return op.Where(op.Equal(b, _number(call, 0)), op.Div(a, b), floored_float_quotient(a, b))


@rule("remainder")
def _remainder(call: Call, a: Any, b: Any) -> Any:
    return float_remainder(a, b) if call.dtype.is_floating_point else op.Mod(a, _divisor(call, b))


@rule("fmod")
def _fmod(call: Call, a: Any, b: Any) -> Any:
    if call.dtype.is_floating_point:
        return op.Mod(a, b, fmod=1)
    b = _divisor(call, b)  # ONNX Runtime's `fmod` takes integers through a double.
    return op.Sub(a, op.Mul(op.Div(a, b), b))


def _divisor(call: Call, b: Any) -> Any:
    """Check that an integer divisor is not zero. Torch raises then, and a runtime might crash."""
    is_zero = op.Equal(b, _number(call, 0))
    call.require(op.Not(is_zero), "that no integer is divided by zero")
    return op.Where(is_zero, _number(call, 1), b)


@rule("trunc")
def _trunc(call: Call, x: Any) -> Any:
    if not call.dtype.is_floating_point:
        return x
    return op.Where(op.Less(x, _number(call, 0)), op.Ceil(x), op.Floor(x))


@rule("floor ceil round")
def _whole_already(call: Call, x: Any, *digits: int) -> Any:
    return NotImplemented if call.dtype.is_floating_point or digits else x


@rule("isnan")
def _isnan(call: Call, x: Any) -> Any:
    return op.IsNaN(x) if call.dtype.is_floating_point else op.Not(op.Equal(x, x))


@rule("sign sgn")
def _sign(call: Call, x: Any) -> Any:
    """Return the sign, which for NaN is zero."""
    zero = _number(call, 0)
    return op.Sub(cast(op.Greater(x, zero), call.dtype), cast(op.Less(x, zero), call.dtype))


@rule("where")
def _where(call: Call, condition: Any, a: Any, b: Any) -> Any:
    return op.Where(cast(condition, torch.bool), a, b)


@rule("masked_fill")
def _masked_fill(call: Call, x: Any, mask: Any, value: Any) -> Any:
    return op.Where(mask, value, x)


for _name in COMPARISONS:
    rule(_name)(lambda call, a, b, name=_name: compared(name, a, b))


@rule("maximum clamp_min")
def _maximum(call: Call, a: Any, b: Any) -> Any:
    return op.Max(a, b) if call.dtype.is_floating_point else op.Where(op.Less(a, b), b, a)


@rule("minimum clamp_max")
def _minimum(call: Call, a: Any, b: Any) -> Any:
    return op.Min(a, b) if call.dtype.is_floating_point else op.Where(op.Less(b, a), b, a)


@rule("clamp")
def _clamp(call: Call, x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else _maximum(call, x, low)
    return x if high is None else _minimum(call, x, high)


@rule("relu")
def _relu(call: Call, x: Any) -> Any:
    return op.Relu(x) if call.dtype.is_floating_point else _maximum(call, x, _number(call, 0))


@rule("pow")
def _pow(call: Call, a: Any, b: Any) -> Any:
    exponent = call.node.args[1]
    if call.dtype.is_floating_point:
        if type(exponent) is float and abs(exponent) == 0.5:  # These differ at minus infinity.
            return op.Sqrt(a) if exponent > 0 else op.Reciprocal(op.Sqrt(a))
        return op.Pow(a, b)
    # ONNX Runtime's power of integers goes through a double, so this squares and multiplies.
    zero, one, two = (_number(call, n) for n in (0, 1, 2))
    is_fixed = type(exponent) is int
    is_small = op.Or(op.GreaterOrEqual(b, zero), op.Equal(op.Abs(a), one))
    found, b = op.Expand(one, call.shape()), op.Abs(b)
    for bit in range(exponent.bit_length() if is_fixed else 6):
        if not is_fixed:
            found = op.Where(op.Equal(op.Mod(b, two), one), op.Mul(found, a), found)
            b = op.Div(b, two)
        elif exponent >> bit & 1:
            found = op.Mul(found, a)
        a = op.Mul(a, a)
    if is_fixed:
        return found
    call.require(op.Equal(b, zero), "that an integer exponent is below 64")
    return op.Where(is_small, found, zero)


@rule("signbit")
def _signbit(call: Call, x: Any) -> Any:
    zero = _number(call, 0)
    if not call.dtype.is_floating_point:
        return op.Less(x, zero)
    return op.Or(op.Less(x, zero), op.Less(op.Reciprocal(x), zero))


@rule("atan2")
def _atan2(call: Call, y: Any, x: Any) -> Any:
    one, pi = _number(call, 1), _number(call, math.pi)
    across, up = op.Abs(x), op.Abs(y)
    slope = op.Where(op.Equal(up, across), op.Sign(up), op.Div(up, across))
    angle = op.Atan(slope)
    angle = op.Where(_signbit(call, x), op.Sub(pi, angle), angle)
    return op.Mul(angle, op.Where(_signbit(call, y), op.Neg(one), one))


@rule("log1p")
def _log1p(call: Call, x: Any) -> Any:
    """Return `log(1 + x)`, corrected by what the sum has rounded away."""
    one = _number(call, 1)
    total = op.Add(x, one)
    corrected = op.Mul(op.Log(total), op.Div(x, op.Sub(total, one)))
    is_itself = op.Or(op.Equal(total, one), op.Equal(x, _number(call, math.inf)))
    return op.Where(is_itself, x, corrected)


@rule("expm1")
def _expm1(call: Call, x: Any) -> Any:
    """Use a series near zero, where `exp(x) - 1` would lose the digits of a small `x`."""
    series = one = _number(call, 1)
    for n in range(9, 1, -1):
        series = op.Add(one, op.Mul(op.Div(x, _number(call, n)), series))
    is_small = op.Less(op.Abs(x), constant(0.1, call.dtype))
    return op.Where(is_small, op.Mul(x, series), op.Sub(op.Exp(x), one))


@rule("gelu")
def _gelu(call: Call, x: Any, approximate: str) -> Any:
    if approximate == "tanh":
        cubic = op.Add(x, op.Mul(op.Pow(x, _number(call, 3)), _number(call, 0.044715)))
        step = op.Tanh(op.Mul(cubic, _number(call, math.sqrt(2 / math.pi))))
    else:
        step = op.Erf(op.Div(x, _number(call, math.sqrt(2))))
    return op.Mul(op.Mul(x, op.Add(step, _number(call, 1))), _number(call, 0.5))

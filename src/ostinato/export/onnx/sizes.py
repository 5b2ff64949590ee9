"""Expressions over sizes as ONNX nodes, which give Python's result or make the model fail."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ostinato.export.onnx.errors import Untranslatable
from ostinato.export.onnx.values import cast, compared, constant, op, typed, vector
from ostinato.ir.expressions import fold
from ostinato.ir.graph import NUMBER_DTYPES, Type
from ostinato.ir.operations import COMPARISONS, ELEMENTARY, ROUNDINGS
from ostinato.ir.sizes import Size, is_symbolic, symbols_of

# No memory holds a tensor with a longer dimension.
_MAX_SIZE = 2.0**48
_MAX_INT = 2.0**63 - 2.0**12
_MAX_EXACT = 2.0**53
_RING = {"add": "Add", "sub": "Sub", "mul": "Mul"}


class _Accuracy(enum.IntEnum):
    """How much of a float is Python's. Libraries differ in the last bit of a sine or logarithm."""

    EXACT = 0
    INTEGER_PART = 1
    ROUNDED = 2


@dataclass(frozen=True)
class _Number:
    """An ONNX scalar, with what is known of the Python number that it computes."""

    value: Any
    kind: type
    #: The largest magnitude that an integer can have.
    bound: float = _MAX_INT
    accuracy: _Accuracy = _Accuracy.EXACT
    #: Its value in Python, if that is fixed.
    fixed: Any = None


class Sizes:
    """The ONNX value of each symbol, and of the expressions over them."""

    def __init__(self, require: Callable[[Any, str], Any]) -> None:
        """`require(condition, what)` makes the model fail unless the condition holds."""
        self._require = require
        self._symbols: dict[str, Any] = {}
        self._known: dict[Any, Any] = {}
        self._may_overflow = True

    def bind(self, name: str, size: Any) -> None:
        """Give a symbol the value of an integer, of an expression, or of an ONNX scalar."""
        self._symbols[name] = size

    def knows(self, expr: Any) -> bool:
        return symbols_of(expr) <= self._symbols.keys()

    def value(self, expr: Any, is_size: bool = False) -> Any:
        """Return a typed scalar for an expression. A plain number stays as it is.

        Sums and products that wrap round still come out right if `is_size`, since a size fits.
        """
        if not is_symbolic(expr):
            return expr
        if expr not in self._known:
            outer = self._may_overflow
            self._may_overflow = not (is_size and _is_polynomial(expr))
            found = _number(fold(expr, self._symbol, self._operation))
            self._may_overflow = outer
            type_ = Type(NUMBER_DTYPES[found.kind], number=True)
            self._known[expr] = typed(op.Identity(found.value), type_)
        return self._known[expr]

    def shape(self, sizes: Sequence[Size]) -> Any:
        return vector([self.value(size, is_size=True) for size in sizes])

    def _symbol(self, name: str) -> _Number:
        if type(size := self._symbols[name]) is int:
            return _number(size)
        return _Number(self.value(size, is_size=True), int, _MAX_SIZE)

    def _operation(self, name: str, kind: type, *operands: Any) -> _Number:
        numbers = [_number(operand) for operand in operands]
        if all(number.kind is bool for number in numbers):
            return _Number(getattr(op, name.capitalize())(*(n.value for n in numbers)), bool)
        if all(number.kind is int for number in numbers) and kind is not float:
            return self._on_integers(name, *numbers)
        if name == "truediv" or name in COMPARISONS:  # Python does not round an integer for these.
            for number in numbers:
                if number.kind is int and number.bound > _MAX_EXACT:
                    self._require_below(cast(number.value, torch.float64), _MAX_EXACT)
        return self._on_floats(name, numbers)

    def _on_integers(self, name: str, x: _Number, y: _Number | None = None) -> _Number:
        a = x.value
        if name == "neg":
            return _Number(op.Neg(a), int, x.bound)
        if name == "abs":
            return _Number(_magnitude(a), int, x.bound)
        if name == "isfinite":
            return _number(True)
        if name == "bit_length":
            reached = op.GreaterOrEqual(_magnitude(a), vector([2**bit for bit in range(63)]))
            return _Number(op.ReduceSum(cast(reached, torch.int64), keepdims=0), int, 64)
        assert y is not None
        b = y.value
        if name in COMPARISONS:
            return _Number(compared(name, a, b), bool)
        if name in ("max", "min"):
            return _Number(_extreme(name, a, b), int, max(x.bound, y.bound))
        if name in ("and", "or", "xor"):
            bound = min(2 * max(x.bound, y.bound), _MAX_INT)
            return _Number(getattr(op, f"Bitwise{name.capitalize()}")(a, b), int, bound)
        if name in _RING:
            bound = x.bound * y.bound if name == "mul" else x.bound + y.bound
            function = getattr(op, _RING[name])
            if bound > _MAX_INT and self._may_overflow:
                self._require_below(function(_as_float(x), _as_float(y)), _MAX_INT)
            return _Number(function(a, b), int, min(bound, _MAX_INT))
        if name == "pow" and y.fixed is not None and 0 < y.fixed < 64:
            return functools.reduce(functools.partial(self._on_integers, "mul"), [x] * y.fixed)
        if name == "pow":
            self._require(op.GreaterOrEqual(b, 0), "an exponent is not negative")
            power = _power(_as_float(x), _as_float(y))
            self._require_below(power, _MAX_INT if x.fixed == 2 else _MAX_EXACT)
            return _Number(cast(power, torch.int64), int)
        if not y.fixed:
            self._require(op.Not(is_zero := op.Equal(b, 0)), "a divisor is not zero")
            b = op.Where(is_zero, 1, b)
        if name == "mod":
            return _Number(op.Mod(a, b), int, y.bound)
        return _Number(floored_quotient(a, b), int, x.bound)

    def _on_floats(self, name: str, numbers: Sequence[_Number]) -> _Number:
        a, b = _as_float(numbers[0]), _as_float(numbers[-1])
        accuracy = max(number.accuracy for number in numbers)
        if name == "isfinite":
            return _Number(op.Less(_magnitude(a), _number(math.inf).value), bool)
        if name in (*ROUNDINGS, *COMPARISONS, "floordiv", "mod"):
            is_whole = all(n.accuracy or n.kind is int or _is_whole(n.fixed) for n in numbers)
            if accuracy > (is_whole and name not in ("floordiv", "mod")):
                raise Untranslatable("the last bit of a function of a size could decide a number")
        if name in COMPARISONS:
            return _Number(compared(name, a, b), bool)
        if name in ROUNDINGS:
            self._require_below(a, _MAX_INT)
            whole = a if name == "trunc" else getattr(op, name.capitalize())(a)
            return _Number(cast(whole, torch.int64), int)
        if name == "truediv" and numbers[0].fixed == 1:
            found = op.Reciprocal(b)  # ONNX Runtime would turn `1 / b * c` into `c / b`.
        elif name in _ON_FLOATS:
            found = _ON_FLOATS[name](a, b)
        elif name in ELEMENTARY and name != "log2":
            return _Number(getattr(op, name.capitalize())(a), float, accuracy=_Accuracy.ROUNDED)
        elif name == "log2":
            return self._logarithm(a, accuracy)
        else:
            raise Untranslatable(f"ONNX cannot compute `{name}` of a size as Python does")
        return _Number(found, float, accuracy=_Accuracy.ROUNDED if accuracy else accuracy)

    def _logarithm(self, x: Any, accuracy: _Accuracy) -> _Number:
        """Return the logarithm to base 2, which is exact at a power of two."""
        near = op.Div(op.Log(x), _number(math.log(2)).value)
        whole = op.Round(near)
        is_power = op.Equal(_power(_number(2.0).value, whole), x)
        is_clear = op.Greater(_magnitude(op.Sub(near, whole)), _number(1e-13).value)
        self._require(op.Or(is_power, is_clear), "rounding does not decide a logarithm")
        accuracy = _Accuracy.ROUNDED if accuracy else _Accuracy.INTEGER_PART
        return _Number(op.Where(is_power, whole, near), float, accuracy=accuracy)

    def _require_below(self, x: Any, limit: float) -> None:
        is_below = op.Less(_magnitude(x), _number(limit).value)
        self._require(is_below, "a number that is computed from sizes is not too large for ONNX")


def floored_quotient(a: Any, b: Any) -> Any:
    """Return Python's `a // b` on integers. ONNX's `Div` truncates, and its `Mod` is Python's."""
    rest = op.Mod(a, b)
    quotient = op.Div(a, b)
    is_above = op.Not(op.Equal(op.Sub(a, op.Mul(quotient, b)), rest))
    return op.Sub(quotient, op.CastLike(is_above, a))


def float_remainder(a: Any, b: Any) -> Any:
    """Return Python's `a % b` on floats."""
    rest = op.Mod(a, b, fmod=1)
    return op.Where(_has_other_sign(rest, b), op.Add(rest, b), rest)


def floored_float_quotient(a: Any, b: Any) -> Any:
    """Return Python's `a // b` on floats, which may not be the floor of the rounded `a / b`."""
    rest = op.Mod(a, b, fmod=1)
    quotient = op.Div(op.Sub(a, rest), b)
    return op.Round(op.Sub(quotient, op.CastLike(_has_other_sign(rest, b), a)))


def _has_other_sign(rest: Any, b: Any) -> Any:
    zero = op.CastLike(0, b)
    return op.And(op.Not(op.Equal(rest, zero)), op.Xor(op.Less(rest, zero), op.Less(b, zero)))


def _number(thing: Any) -> _Number:
    if isinstance(thing, _Number):
        return thing
    if type(thing) is int and abs(thing) >= 2**63:
        raise Untranslatable(f"the integer {thing} has more than 64 bits")
    return _Number(constant(thing), type(thing), abs(thing), fixed=thing)


def _is_polynomial(expr: Any) -> bool:
    def operation(name: str, kind: type, *operands: Any) -> bool:
        return kind is int and name in _RING and all(each is not False for each in operands)

    return bool(fold(expr, lambda _: True, operation))


def _is_whole(fixed: Any) -> bool:
    return type(fixed) is float and fixed.is_integer()


def _as_float(number: _Number) -> Any:
    return number.value if number.kind is float else cast(number.value, torch.float64)


def _extreme(name: str, a: Any, b: Any) -> Any:
    return op.Where(compared("gt" if name == "max" else "lt", b, a), b, a)


def _magnitude(x: Any) -> Any:
    """Return `abs(x)` without `Abs`, which onnxscript drops from any sum of sizes and constants."""
    return _extreme("max", x, op.Neg(x))


def _power(a: Any, b: Any) -> Any:
    """Call the C library's `pow`. Given a single exponent of 3, ONNX Runtime multiplies twice."""
    return op.Gather(op.Pow(op.Expand(a, [2]), op.Expand(b, [2])), 0)


_ON_FLOATS: dict[str, Callable[[Any, Any], Any]] = {
    "add": op.Add,
    "sub": op.Sub,
    "mul": op.Mul,
    "truediv": op.Div,
    "floordiv": floored_float_quotient,
    "mod": float_remainder,
    "pow": _power,
    "max": functools.partial(_extreme, "max"),
    "min": functools.partial(_extreme, "min"),
    "neg": lambda a, _: op.Neg(a),
    "abs": lambda a, _: _magnitude(a),
    "float": lambda a, _: a,
    "sqrt": lambda a, _: op.Sqrt(a),
}

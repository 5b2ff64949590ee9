"""Proxies for Python numbers that change between calls. They record the arithmetic done on them.

A proxy is no subclass of `float` or `int`, since C code would then read it unseen. Whatever cannot
be recorded *pins* a proxy: the recording then holds for its present value alone.
"""

import collections
import math
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch

from ostinato.ir import prims
from ostinato.ir.graph import Type, Value, substitute
from ostinato.ir.prims import Prim
from ostinato.patches import Assigned
from ostinato.record.hooks import Unhooked
from ostinato.record.sources import user_line
from ostinato.record.tape import Tape

FLOAT, INT, BOOL = Type.of(0.0), Type.of(0), Type.of(False)
FLOATS = (float, numpy.float64)

#: No sum of two integers below this overflows an int64. Every `Int` is checked for it.
INT_LIMIT = 2**62
# Below this an integer is exact as a float.
_EXACT_LIMIT = 2**53
# An operator may raise an error for a float beyond either: it is too large for int64, or float32.
_RANGES = (math.nextafter(2.0**63, 0), torch.finfo(torch.float32).max)

_REPEATED = (list, collections.deque, bytearray)

_ARITHMETIC: dict[str, Prim] = {
    "add": prims.add,
    "sub": prims.sub,
    "mul": prims.mul,
    "truediv": prims.div,
    "pow": prims.power,
    "floordiv": prims.floordiv,
    "mod": prims.mod,
}
_COMPARISONS: dict[str, tuple[Prim, bool]] = {  # and whether to swap the operands
    "eq": (prims.eq, False),
    "ne": (prims.ne, False),
    "lt": (prims.lt, False),
    "le": (prims.le, False),
    "gt": (prims.lt, True),
    "ge": (prims.le, True),
}
_NUMPY_NAMES = {
    **{"subtract": prims.sub, "multiply": prims.mul, "divide": prims.div, "power": prims.power},
    **{name: prims.PRIMS[name] for name in "add maximum minimum sqrt exp log sin cos tanh".split()},
}
_UFUNCS = {getattr(numpy, name): prim for name, prim in _NUMPY_NAMES.items()}


class _Override:
    """A `__torch_function__` that makes its holder pass neither for a tensor nor for a list."""

    def __get__(self, number: Any, kind: type) -> Any:
        is_size = type(number) is Int and number._tape.takes_loose_sizes
        if is_size or sys._getframe(1).f_code is torch.overrides.is_tensor_like.__code__:
            raise AttributeError("__torch_function__")
        return types.MethodType(_call_pinned, kind)


def _call_pinned(cls: type, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
    return func(*pin_all(args), **pin_all(kwargs or {}))


class ScalarProxy:
    """A real number together with its value in the graph. It passes for the real one."""

    __slots__ = ("__weakref__", "_real", "_tape", "_value")
    __array_priority__ = -1

    def __init__(self, tape: Tape, value: Value | None, real: Any, listed: bool = True) -> None:
        self._tape, self._real, self._value = tape, real, value
        if listed:
            tape.proxies.append(weakref.ref(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._real, name):  # Asking for what a number lacks depends on no value.
            return getattr(self._real, name)
        return getattr(pin(self), name)

    def __bool__(self) -> bool:
        return bool(compare("ne", self, 0))

    def __pos__(self) -> "ScalarProxy":
        return self

    def __neg__(self) -> Any:
        return unary(operator.neg, prims.neg, self)

    def __abs__(self) -> Any:
        return unary(abs, prims.absolute, self)

    def __trunc__(self) -> Any:
        return to_int(math.trunc, prims.trunc, self)

    def __floor__(self) -> Any:
        return to_int(math.floor, prims.floor, self)

    def __ceil__(self) -> Any:
        return to_int(math.ceil, prims.ceil, self)

    def __round__(self, digits: Any = None) -> Any:
        return to_int(round, prims.nearest, self) if digits is None else round(pin(self), digits)

    def __copy__(self) -> "ScalarProxy":
        return self

    def __deepcopy__(self, memo: Any) -> "ScalarProxy":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self._real), (pin(self),)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return numpy.array(pin(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        is_plain = method == "__call__" and not kwargs and ufunc in _UFUNCS
        if is_plain and any(type(real(arg)) in FLOATS for arg in args):
            return real_function(ufunc, _UFUNCS[ufunc], *args)
        return getattr(ufunc, method)(*pin_all(args), **kwargs)

    __torch_function__ = _Override()


class Float(ScalarProxy):
    """A proxy for a float."""

    __slots__ = ()


class Int(ScalarProxy):
    """A proxy for an integer."""

    __slots__ = ()

    def __index__(self) -> int:
        return operator.index(self._real if self._tape.tries_integers else pin(self))


_NUMBERS = (int, float, Float, Int)


def is_number(thing: Any) -> bool:
    return type(thing) is Float or type(thing) is Int


def real(thing: Any) -> Any:
    """Return the present number, without making the recording depend on it."""
    if is_number(thing):
        return thing._real
    return thing.node.hint if _is_size(thing) else thing


def _is_size(thing: Any) -> bool:
    """Return whether `thing` is a size of a symbolic run, which is a constant within each call."""
    return type(thing) in (torch.SymInt, torch.SymFloat) and hasattr(thing.node, "hint")


def value_of(thing: Any) -> Value | None:
    """Return the graph's value for a proxy that is not pinned, or None."""
    return thing._value if is_number(thing) and thing._tape.live else None


def operand(thing: Any) -> Any:
    """Return what a node takes for `thing`: its value in the graph, or else the real number."""
    return value_of(thing) or real(thing)


def unlisted(thing: Any) -> Any:
    """Return a copy of a proxy that may outlive the call, for holders that no user can see."""
    return type(thing)(thing._tape, thing._value, thing._real, False) if is_number(thing) else thing


def pin(thing: Any) -> Any:
    """Return the present number, and make the recording depend on its exact value."""
    if not is_number(thing):
        return thing
    tape = thing._tape
    if value := value_of(thing):
        thing._value = None
        with tape.working():
            require_equal(tape, value, int(thing._real) if type(thing) is Int else thing._real)
    return thing._real


def pin_all(tree: Any) -> Any:
    return substitute(tree, pin, ScalarProxy)


def require_equal(tape: Tape, value: Value, expected: Any) -> None:
    """Make the recording depend on `value` being `expected`, by a guard or by a check."""
    if value in tape.number_inputs:
        tape.pinned.setdefault(value, user_line())
        return
    for holds, result in tape.choices.get(value, ()):  # `is` can tell equal numbers apart.
        _require_outcome(tape, holds, result)
    what = f"a number that Python reads{prims.OUTCOME}{expected!r}"
    if expected != expected:
        tape.check(tape.prim(prims.ne, BOOL, value, value), what)
        return
    expected = float(expected) if value.type == FLOAT else expected
    tape.check(tape.prim(prims.eq, BOOL, value, expected), what)
    if value.type == FLOAT and expected == 0:
        sign = tape.prim(prims.div, FLOAT, 1.0, value)
        tape.check(tape.prim(prims.eq, BOOL, sign, math.copysign(math.inf, expected)), what)


def new_proxy(tape: Tape, value: Value, number: Any) -> Any:
    """Return a proxy of `number` for `value`. If there can be none, pin and return the number."""
    if type(number) in FLOATS:
        return Float(tape, value, number)
    if type(number) is int and _is_below(number, INT_LIMIT):
        _require_small(tape, tape.prim(prims.convert, FLOAT, value))
        return Int(tape, value, number)
    require_equal(tape, value, number)
    return number


def item(tape: Tape, tensor: Value, number: Any) -> Any:
    """Return what `item()` gives for a tensor of one element."""
    if isinstance(number, complex):
        tape.refuse("it reads a complex number out of a tensor")
        return number
    value = tape.prim(prims.convert, Type.of(number), tensor)
    if type(number) is int and tensor.type.dtype is torch.int64:  # It may be a seed, never used.
        return unbounded(tape, value, number)
    return new_proxy(tape, value, number)


def unbounded(tape: Tape, value: Value, number: int) -> Any:
    """Return a proxy for any 64-bit integer. Only arithmetic on it checks that it is small."""
    tape.unbounded.add(value)
    return Int(tape, value, number)


def _is_below(number: int, limit: int) -> bool:
    """Return whether `number`, as the nearest float, would pass `_require_small`."""
    return abs(number) < limit and abs(float(number)) < limit


def _require_small(tape: Tape, as_float: Value, limit: int = INT_LIMIT) -> None:
    size = tape.prim(prims.absolute, FLOAT, as_float)
    what = f"an integer stays below 2**{limit.bit_length() - 1}"
    tape.check(tape.prim(prims.lt, BOOL, size, float(limit)), what)


def _require_exact(tape: Tape, *things: Any) -> None:
    """Check that integers are exact as floats, since Python divides and compares them unrounded."""
    for thing in things:
        if type(thing) is Int and value_of(thing):
            _require_small(tape, _as(tape, FLOAT, thing), _EXACT_LIMIT)


def _are_exact(*things: Any) -> bool:
    return all(type(each) is not int or abs(each) < _EXACT_LIMIT for each in map(real, things))


def require_in_range(number: Any) -> None:
    """Require that a float fits each dtype that it fits now, before an operator converts it."""
    if type(number) is not Float or not (value := value_of(number)):
        return
    tape, size = number._tape, abs(number._real)
    if not math.isfinite(size):
        pin(number)
    elif limit := next((limit for limit in _RANGES if size <= limit), None):
        with tape.working():
            fits = tape.prim(prims.le, BOOL, tape.prim(prims.absolute, FLOAT, value), limit)
            tape.check(fits, f"an operator's number stays within {limit:.2g}")


def _require_finite(tape: Tape, value: Value) -> None:
    """Check that `value` is finite. Where it is not, Python raises or gives a complex number."""
    size = tape.prim(prims.absolute, FLOAT, value)
    tape.check(tape.prim(prims.lt, BOOL, size, math.inf), "a number stays finite")


def _tape_for(*things: Any) -> Tape | None:
    """Return the tape, if one of `things` varies and all are numbers that a graph can hold."""
    for thing in map(real, things):
        is_small_int = type(thing) in (int, bool) and _is_below(thing, INT_LIMIT)
        if type(thing) not in FLOATS and not is_small_int:
            return None
    tape: Tape | None = next((thing._tape for thing in things if value_of(thing)), None)
    for value in map(value_of, things):
        if tape and value in tape.unbounded:
            with tape.working():
                _require_small(tape, tape.prim(prims.convert, FLOAT, value))
    return tape


def _as(tape: Tape, type_: Type, thing: Any) -> Any:
    value = value_of(thing)
    if _is_size(thing):
        return torch.sym_float(thing) if type_ == FLOAT else thing
    if value is None:
        return (float if type_ == FLOAT else int)(real(thing))
    return value if value.type == type_ else tape.prim(prims.convert, type_, value)


def _attempt(function: Callable[..., Any], *things: Any) -> Any:
    """Return the real result. An error pins the operands, since the caller may catch it."""
    try:
        return function(*map(real, things))
    except (ArithmeticError, ValueError):
        pin_all(things)
        raise


def arithmetic(name: str, left: Any, right: Any) -> Any:
    """Record the binary operator `name`, or pin its operands if a graph's result could differ."""
    function, prim = getattr(operator, name), _ARITHMETIC[name]
    if name == "pow" and type(left) is Int and type(right) is int and right == 2:
        return arithmetic("mul", left, left)
    tape = _tape_for(left, right)
    if tape is None:
        return function(pin(left), pin(right))
    result = _attempt(function, left, right)
    of_integers = not any(type(real(side)) in FLOATS for side in (left, right))
    if type(result) is int:
        recordable = name != "pow" and _is_below(result, INT_LIMIT)
        recordable &= name != "mul" or abs(float(real(left)) * real(right)) < INT_LIMIT
    elif of_integers and not _are_exact(left, right):
        recordable = False
    else:
        recordable = type(result) in FLOATS and name not in ("floordiv", "mod")
        recordable &= name not in ("pow", "truediv") or abs(result) < math.inf
    if not recordable or (_is_size(right) and not right):  # Asking makes it an assumption.
        return function(pin(left), pin(right))
    if name == "pow" and of_integers:
        with Assigned(tape, decide=None):  # It is no branch, whose other side could be recorded.
            bool(right < 0)  # Only then is the power a float. Asking makes it a check.
    with tape.working():
        if name == "truediv" and of_integers:
            _require_exact(tape, left, right)
        type_ = INT if type(result) is int else FLOAT
        a, b = _as(tape, type_, left), _as(tape, type_, right)
        if name in ("truediv", "floordiv", "mod") and isinstance(b, Value):
            tape.check(tape.prim(prims.ne, BOOL, b, 0), "a divisor is not zero")
        if name == "mul" and type_ == INT:
            wide = _as(tape, FLOAT, left), _as(tape, FLOAT, right)
            _require_small(tape, tape.prim(prims.mul, FLOAT, *wide))
        value = tape.prim(prim, type_, a, b)
        if name == "pow":
            _require_finite(tape, value)
        result = new_proxy(tape, value, result)
    return result


def compare(name: str, left: Any, right: Any) -> Any:
    """Return the result of a comparison, and record a check that it comes out the same."""
    function = getattr(operator, name)
    tape = _tape_for(left, right)
    type_ = FLOAT if any(type(real(side)) in FLOATS for side in (left, right)) else INT
    if tape is None or (type_ is FLOAT and not _are_exact(left, right)):
        return function(pin(left), pin(right))
    result = function(real(left), real(right))
    if type(left) is Float and left._value in tape.number_inputs and not tape.decide:
        if not (value_of(right) or _is_size(right)):  # A guard can test it, with no graph.
            tape.comparisons[left._value, function, float(real(right))] = bool(result)
            return result
    with tape.working():
        if type_ == FLOAT:
            _require_exact(tape, left, right)
        holds = _comparison(tape, name, type_, left, right)
        if tape.decide:
            return tape.decide(holds, bool(result))
        _require_outcome(tape, holds, bool(result))
    return result


def _comparison(tape: Tape, name: str, type_: Type, left: Any, right: Any) -> Value:
    prim, swap = _COMPARISONS[name]
    sides = [_as(tape, type_, side) for side in ((right, left) if swap else (left, right))]
    return tape.prim(prim, BOOL, *sides)


def _require_outcome(tape: Tape, holds: Value, result: bool) -> None:
    holds = holds if result else tape.prim(prims.invert, BOOL, holds)
    tape.check(holds, f"a comparison of numbers{prims.OUTCOME}{result}")


def choose(name: str, left: Any, right: Any) -> Any:
    """Return a proxy for `left` if the comparison `name` holds, or else for `right`.

    Return None unless both have one type, since the result's type would need a check.
    """
    tape, kind = _tape_for(left, right), type(real(left))
    if tape is None or kind is not type(real(right)):
        return None
    result = bool(getattr(operator, name)(real(left), real(right)))
    with tape.working():
        holds = _comparison(tape, name, INT if kind is int else FLOAT, left, right)
        return select(tape, holds, result, left, right)
    return None


def select(tape: Tape, holds: Value, result: bool, left: Any, right: Any) -> Any:
    """Return a proxy for `left` where `holds`, which is now `result`, and else for `right`."""
    chosen = left if result else right
    type_, proxy = (INT, Int) if type(real(chosen)) is int else (FLOAT, Float)
    value = tape.prim(prims.where, type_, holds, *(_as(tape, type_, x) for x in (left, right)))
    tape.choices[value] = (*tape.choices.get(value_of(chosen), ()), (holds, result))
    return proxy(tape, value, real(chosen))


def unary(function: Callable[[Any], Any], prim: Prim, number: Any) -> Any:
    """Record a function that keeps its operand's type and never fails."""
    result = function(real(number) if _tape_for(number) else pin(number))
    if value := value_of(number):
        with number._tape.working():
            result = new_proxy(number._tape, number._tape.prim(prim, value.type, value), result)
    return result


def real_function(function: Callable[..., Any], prim: Prim, *things: Any) -> Any:
    """Record one of `math`'s functions on floats, or `float` itself."""
    tape = _tape_for(*things)
    if tape is None or not math.isfinite(result := _attempt(function, *things)):
        return function(*pin_all(things))
    with tape.working():
        value = tape.prim(prim, FLOAT, *(_as(tape, FLOAT, thing) for thing in things))
        if prim is not prims.convert:
            _require_finite(tape, value)
        result = Float(tape, value, result)
    return result


def to_int(function: Callable[[Any], Any], prim: Prim, number: Any) -> Any:
    if type(number) is Int and type(number._real) is not int:  # One of NumPy's, such as a seed.
        result = function(number._real)
        return Int(number._tape, value_of(number), result) if type(result) is int else number
    if type(number) is Int:
        return number
    result, value = _attempt(function, number), value_of(number)
    if value is None or abs(result) >= INT_LIMIT:
        return function(pin(number))
    tape = number._tape
    with tape.working():
        _require_small(tape, value)
        whole = tape.prim(prims.convert, INT, tape.prim(prim, FLOAT, value))
        result = Int(tape, whole, result)
    return result


def _method(handler: Callable[[str, Any, Any], Any], name: str, reflected: bool = False) -> Any:
    def method(self: ScalarProxy, other: Any, *modulus: Any) -> Any:
        if type(other) in _NUMBERS and not modulus:  # No code of the user's can run.
            with Unhooked():
                return handler(name, other, self) if reflected else handler(name, self, other)
        if modulus:
            return pow(*pin_all((other, self, *modulus) if reflected else (self, other, *modulus)))
        # Python asks the number before it repeats a sequence in place.
        if isinstance(other, torch.Tensor) or (name == "mul" and isinstance(other, _REPEATED)):
            return NotImplemented
        return handler(name, other, self) if reflected else handler(name, self, other)

    return method


def _pinned(name: str, left: Any, right: Any) -> Any:
    function = divmod if name == "divmod" else getattr(operator, f"__{name}__")
    return function(pin(left), pin(right))


def _pinning(function: Callable[..., Any]) -> Any:
    return lambda self, *args: function(pin(self), *args)


for _name in _COMPARISONS:
    setattr(ScalarProxy, f"__{_name}__", _method(compare, _name))
for _name in (*_ARITHMETIC, "divmod", "and", "or", "xor", "lshift", "rshift"):
    _handler = arithmetic if _name in _ARITHMETIC else _pinned
    setattr(ScalarProxy, f"__{_name}__", _method(_handler, _name))
    setattr(ScalarProxy, f"__r{_name}__", _method(_handler, _name, reflected=True))
for _function in (float, int, complex, hash, repr, str, format, operator.invert):
    setattr(ScalarProxy, f"__{_function.__name__}__", _pinning(_function))

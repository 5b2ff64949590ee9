"""Builds and evaluates expressions over sizes, which compute exactly what Python would.

Sums and products of integers are multiplied out, since no order changes them. Every other operation
is a term that nothing rewrites. An expression is an `int` at all sizes, a `float` or a `bool`, and
one with no symbols is a plain number.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from ostinato.ir.operations import OPERATIONS, result_kind
from ostinato.ir.terms import MAX_DEGREE, Term

Bindings = Mapping[str, Any]

#: What evaluating an expression raises at sizes for which it has no value.
UNDEFINED = (ArithmeticError, ValueError)


def is_symbolic(thing: Any) -> bool:
    return type(thing) is Term


def is_symbol(thing: Any) -> bool:
    """Return whether `thing` is a symbol alone."""
    return type(thing) is Term and not thing.name


def symbol(name: str) -> Term:
    return Term("", int, (name,))


def kind_of(thing: Any) -> type:
    """Return the type of an expression's or a number's value: `int`, `float` or `bool`."""
    return thing.kind if type(thing) is Term else type(thing)


def apply(name: str, *operands: Any) -> Any:
    """Return the expression for one of the `OPERATIONS` on expressions and numbers.

    Raises TypeError for operands of other types, and ValueError for a float that fails `can_hold`.
    """
    kind = result_kind(name, tuple(map(kind_of, operands)))
    function, first, last = OPERATIONS[name].function, operands[0], operands[-1]
    if not any(map(is_symbolic, operands)):
        return function(*operands)
    if not all(map(can_hold, operands)):
        raise ValueError("a number in it is not finite, or is a negative zero")
    if name == "round_to" and (kind_of(first), type(last)) != (float, int):
        raise TypeError("round_to takes a float and a fixed number of digits")
    if kind is int and name in ("add", "sub", "mul", "neg"):
        return function(*operands)
    if kind is int and name == "pow" and type(last) is int and 0 <= last <= MAX_DEGREE:
        return first**last
    if kind is bool and name in ("and", "or") and bool in map(type, operands):
        constant, other = (first, last) if type(first) is bool else (last, first)
        return other if constant == (name == "and") else constant
    if kind_of(first) is kind and name in ("float", "floor", "ceil", "trunc", "round"):
        return first
    if kind is float and name in ("max", "min"):
        operands = tuple(apply("float", operand) for operand in operands)
    elif kind is float and name not in ("neg", "abs", "round_to"):
        operands = _without_conversion(operands)
    return Term(name, kind, operands)


def _without_conversion(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Drop a `float(n)` that Python would apply anyway, since no other operand is an integer."""
    for at, operand in enumerate(operands):
        name, inner = parts(operand) if is_symbolic(operand) else ("", ())
        if name == "float" and int not in map(kind_of, operands):
            return (*operands[:at], *inner, *operands[at + 1 :])
    return operands


def can_hold(operand: Any) -> bool:
    """Return whether an expression can hold `operand`: no NaN, infinity or negative zero."""
    return type(operand) is not float or (math.isfinite(operand) and repr(operand) != "-0.0")


def parts(expr: Term) -> tuple[str, tuple[Any, ...]]:
    """Return the outermost operation and its operands, of which a sum or product may have many.

    A symbol has no operation, and its name is its operand.
    """
    return expr.name, expr.operands


def fold(expr: Any, leaf: Callable[[str], Any], operation: Callable[..., Any]) -> Any:
    """Reduce an expression bottom-up with `leaf(name)` and `operation(name, kind, *operands)`.

    `kind` is the type of the result, and constants come as plain numbers.
    """
    if not is_symbolic(expr):
        return expr
    name, operands = parts(expr)
    if not name:
        return leaf(*operands)
    step = functools.partial(operation, name, kind_of(expr))
    found = [fold(operand, leaf, operation) for operand in operands]
    return step(*found) if len(found) == 1 else functools.reduce(step, found)


def substitute(expr: Any, meanings: Bindings) -> Any:
    """Return `expr` with each symbol that `meanings` names replaced by its meaning."""
    return fold(
        expr,
        lambda name: meanings[name] if name in meanings else symbol(name),
        lambda name, _, *operands: apply(name, *operands),
    )


def evaluate(expr: Any, bindings: Bindings) -> Any:
    """Return the value of `expr`. The bindings may be of any type that has arithmetic."""
    return evaluator(expr)(bindings) if is_symbolic(expr) else expr


@functools.lru_cache(maxsize=4096, typed=True)
def evaluator(expr: Any) -> Callable[[Bindings], Any]:
    """Compile `expr` to a function of bindings."""
    return _as_function(fold(expr, operator.itemgetter, _composed))


def _as_function(part: Any) -> Callable[[Bindings], Any]:
    return part if callable(part) else lambda _: part


def _composed(name: str, kind: type, *operands: Any) -> Callable[[Bindings], Any]:
    function = OPERATIONS[name].function
    first, last = _as_function(operands[0]), _as_function(operands[-1])
    if len(operands) == 1:
        return lambda bindings: function(first(bindings))
    return lambda bindings: function(first(bindings), last(bindings))

"""Arithmetic on a symbolic run's symbols, done as Python does it.

Torch simplifies with real numbers, so it is trusted only with sums, products and extremes of
integers, and their division by a positive one. The result of any other operation is a new symbol
to torch, and its meaning is kept here.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch

from ostinato._torch import fake
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.expressions import (
    MAX_DEGREE,
    UNDEFINED,
    apply,
    can_hold,
    is_symbolic,
    kind_of,
    parts,
    plain,
    substitute,
    symbol,
)
from ostinato.ir.operations import OPERATIONS
from ostinato.record.scalars.symbolic import SYMBOLS

# A loop could build an expression of any length, or double it at each step.
_MAX_PARTS = 160
# Up to this power, no size overflows a float.
_SMALL_EXPONENT = 8

_OF_TORCH = {
    **{name: name.lower() for name in ("Add", "Mul", "Max", "Min", "Mod", "And", "Or", "Not")},
    **{"PythonMod": "mod", "FloorDiv": "floordiv", "CleanDiv": "floordiv"},
    **{"Equality": "eq", "Unequality": "ne", "LessThan": "le", "GreaterThan": "ge"},
    **{"StrictLessThan": "lt", "StrictGreaterThan": "gt"},
}
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: operation.function for name, operation in OPERATIONS.items()},
    **{name: getattr(operator, name) for name in ("pow", "lshift", "rshift")},
}


def pin(thing: Any) -> Any:
    """Return the value of a symbol, which becomes an assumption. Other things pass through."""
    return type(thing.node.hint)(thing) if type(thing) in SYMBOLS else thing


class Arithmetic:
    """The symbols of one symbolic run, and what each means.

    `require` is told each condition without which an operation would raise or mean another thing.
    """

    def __init__(self, judge: fake.Judge, require: Callable[[Any], None]) -> None:
        self.symbols = fake.Symbols(judge, self.compute)
        self._require = require
        #: For each of torch's symbols, an expression over the names of the sizes.
        self._meanings: dict[Any, Any] = {}
        self._sizes: dict[str, torch.SymInt] = {}
        self._results: dict[Any, Any] = {}
        self._translated = functools.cache(self._translate)

    def new(self, name: str, example: int) -> torch.SymInt:
        """Return a symbol for a size."""
        size = self._sizes[name] = self.symbols.new(name, example)
        self._meanings[size.node.expr] = symbol(name)
        return size

    def expression(self, thing: Any) -> Any:
        """Return what one of torch's symbols or expressions means; other things pass through.

        Raises ValueError if it has no exact form.
        """
        expr = thing.node.expr if type(thing) in SYMBOLS else thing
        return self._translated(expr) if is_symbolic(expr) else expr

    def solved(self, thing: Any) -> Any:
        """Return `expression(thing)` over just those sizes that no assumption has fixed or tied."""
        expr = self.expression(self.symbols.solved(thing))
        if not is_symbolic(expr):
            return expr
        sizes = {each: self._sizes[each.name] for each in expr.free_symbols}
        now = {each: self.expression(self.symbols.solved(size)) for each, size in sizes.items()}
        changed = {each.name: meaning for each, meaning in now.items() if meaning != each}
        return substitute(expr, changed) if changed else expr

    def _translate(self, expr: Any) -> Any:
        if expr in self._meanings:
            return self._meanings[expr]
        if expr is sympy.true or expr is sympy.false:
            return bool(expr)
        if expr.is_Integer or expr.is_Float:
            return plain(expr)
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return apply("pow", *map(self._translated, expr.args))
        name = _OF_TORCH.get(type(expr).__name__)
        if name is None:
            raise ValueError(f"{expr} has no exact form as a size")
        operands = list(map(self._translated, expr.args))
        if name == "not":
            return apply(name, *operands)
        return functools.reduce(functools.partial(apply, name), operands)

    def compute(self, name: str, *operands: Any) -> Any:
        """Return the result of a shift, or of one of the `OPERATIONS` that give a number.

        Where no expression can stand for it, the operands are pinned and Python computes it.
        """
        try:
            return self._symbolic(name, *operands)
        except UNDEFINED as error:
            reraise_interrupt(error)
        return _IN_PYTHON[name](*map(pin, operands))

    def _symbolic(self, name: str, *operands: Any) -> Any:
        first, last = operands[0], operands[-1]
        examples = list(map(fake.example_of, operands))
        if any(type(example) is float for example in examples):
            return self._opaque(name, *operands)
        if name in ("add", "sub", "mul"):
            return OPERATIONS[name].function(first, last)
        if name in ("floordiv", "mod"):
            if examples[-1] == 0:
                raise ZeroDivisionError
            self._require(apply("gt" if examples[-1] > 0 else "lt", self.expression(last), 0))
            return OPERATIONS[name].function(first, last)
        if name in ("lshift", "rshift"):
            if examples[-1] < 0:
                raise ValueError("a shift is negative")
            scale = self._symbolic("pow", 2, last)
            return self._symbolic("mul" if name == "lshift" else "floordiv", first, scale)
        if name == "round_to":
            return _rounded(first, pin(last))
        if name == "pow" and type(last) is int and 0 <= last <= MAX_DEGREE:
            return math.prod([first] * last)
        if name == "pow":  # A negative power of an integer is a float.
            self._require(apply("lt" if examples[-1] < 0 else "ge", self.expression(last), 0))
            first = self._opaque("float", first) if examples[-1] < 0 else first
            return self._opaque(name, first, last)
        return self._opaque(name, *operands)

    def _opaque(self, name: str, *operands: Any) -> Any:
        """Return a symbol of which torch knows only the example."""
        example = OPERATIONS[name].function(*map(fake.example_of, operands))
        given = list(map(self.expression, operands))
        expr = apply(name, *given)
        if not is_symbolic(expr):
            return expr
        if expr == given[0]:
            return operands[0]
        if expr not in self._results:
            if not can_hold(example or 0) or len([*sympy.preorder_traversal(expr)]) > _MAX_PARTS:
                raise ValueError("it is not finite, or is too long")
            for condition in _domain(name, given, expr):
                self._require(condition)
            result = self._results[expr] = self.symbols.opaque(example)
            self._meanings[result.node.expr] = expr
        return self._results[expr]


def _rounded(number: Any, digits: int) -> Any:
    """Return `round(number, digits)` for an integer: a tie goes to the even multiple."""
    if digits >= 0:
        return number
    step = 10**-digits
    return (number + step // 2 - 1 + number // step % 2) // step * step


def _domain(name: str, operands: list[Any], result: Any) -> Iterator[Any]:
    """Yield the conditions under which Python computes `result` and raises nothing."""
    first, last = _unconverted(operands[0]), _unconverted(operands[-1])
    if name in ("truediv", "floordiv", "mod"):
        yield apply("ne", last, 0)
    elif name in ("sqrt", "log2"):
        yield apply("ge" if name == "sqrt" else "gt", first, 0)
    elif name == "pow" and kind_of(first) is int and _is_small(last):
        if last % 1 or last < 0:
            yield apply("ne" if last % 1 == 0 else "gt" if last < 0 else "ge", first, 0)
    elif name in ("pow", "sinh", "cosh", "asin", "acos"):
        yield apply("isfinite", result)


def _is_small(exponent: Any) -> bool:
    return not is_symbolic(exponent) and abs(exponent) <= _SMALL_EXPONENT


def _unconverted(expr: Any) -> Any:
    name, operands = parts(expr) if is_symbolic(expr) else ("", ())
    return operands[0] if name == "float" else expr

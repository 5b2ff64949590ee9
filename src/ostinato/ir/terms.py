"""Sympy terms for the operations that sympy must not rewrite, since it computes with real numbers.

The first argument of each is the name of an operation, and the others are its operands.
"""

from typing import Any

import sympy
from sympy.core.symbol import Str


class Term(sympy.Expr):
    """An operation that sympy leaves as it is. Each subclass has one type of value."""

    is_commutative = True
    kind_of_value: type

    def _sympystr(self, printer: Any) -> str:
        return f"{self.args[0]}({', '.join(map(printer.doprint, self.args[1:]))})"


class IntTerm(Term):
    is_integer = True
    kind_of_value = int

    def _eval_is_nonnegative(self) -> bool | None:
        name, *operands = self.args
        signs = [operand.is_nonnegative for operand in operands]
        by_operation = {
            **dict.fromkeys(("floordiv", "min", "pow"), all(signs)),
            **dict.fromkeys(("abs", "bit_length"), True),
            "max": any(signs),
            "mod": signs[-1],
        }
        return by_operation.get(name.name) or None


class FloatTerm(Term):
    kind_of_value = float


class BoolTerm(Term):
    kind_of_value = bool


_CLASSES: dict[type, type] = {int: IntTerm, float: FloatTerm, bool: BoolTerm}


def term(name: str, kind: type, operands: tuple[Any, ...]) -> Term:
    return _CLASSES[kind](Str(name), *map(sympy.sympify, operands))

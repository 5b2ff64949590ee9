"""Carries a proxy through torch's C++ as a `SymFloat` or `SymInt`.

The proxy then reaches the dispatch mode as itself, in backward formulas too. C++ that needs its
value has to ask, which pins it.
"""

import operator
from typing import Any

import torch

from ostinato.record.scalars import numbers

SYMBOLS = (torch.SymFloat, torch.SymInt, torch.SymBool)


def symbol_for(number: Any) -> Any:
    numbers.require_in_range(number)
    if numbers.value_of(number) is None:
        return numbers.real(number)
    return (torch.SymInt if type(number) is numbers.Int else torch.SymFloat)(_Node(number))


def store(element: torch.Tensor, number: Any) -> None:
    """Write a number as `torch.tensor` does: one too large for a float's dtype becomes infinite."""
    if element.is_floating_point() or element.is_complex():
        wide = torch.zeros((), dtype=torch.float64, device="cpu")
        element.copy_(wide.fill_(symbol_for(number)))
    else:
        element.fill_(symbol_for(number))


def number_in(symbol: Any) -> Any:
    return symbol.node.number


class _Node:
    """The interface of `c10::SymNodeImpl`, over a proxy or a plain number."""

    def __init__(self, number: Any) -> None:
        self.number = numbers.unlisted(number)  # autograd saves symbols

    def is_int(self) -> bool:
        return type(numbers.real(self.number)) is int

    def is_float(self) -> bool:
        return type(numbers.real(self.number)) in numbers.FLOATS

    def is_bool(self) -> bool:
        return not self.is_int() and not self.is_float()

    def _yes(self) -> bool:
        return True

    def _no(self) -> bool:
        return False

    def _unknown(self) -> None:
        return None

    def _wrap(self, number: Any) -> "_Node":
        return _Node(number)

    def _pin(self, *_: Any) -> Any:
        return numbers.pin(self.number)

    def _truth(self, *_: Any) -> bool:
        return bool(self.number)

    def clone(self) -> "_Node":
        return self

    def neg(self) -> "_Node":
        return _Node(-self.number)

    def sym_not(self) -> "_Node":
        return _Node(not self.number)

    def sym_float(self) -> "_Node":
        return _Node(self.number * 1.0)

    def str(self) -> Any:
        return repr(numbers.real(self.number))

    has_hint = is_symbolic = _yes
    is_nested_int = is_constant = _no
    maybe_as_int = nested_int = constant_int = constant_bool = _unknown
    wrap_int = wrap_float = wrap_bool = _wrap
    guard_int = guard_float = int_ = _pin
    guard_bool = bool_ = expect_true = guard_size_oblivious = _truth
    guard_or_false = guard_or_true = statically_known_true = _truth


_BINARY = {name: name for name in ("add", "sub", "mul", "mod", "eq", "ne", "lt", "le", "gt", "ge")}
_BINARY |= {"float_truediv": "truediv", "int_truediv": "truediv", "truediv": "truediv"}
_BINARY |= {"int_floordiv": "floordiv", "floordiv": "floordiv", "float_pow": "pow", "pow": "pow"}
_BINARY |= {"sym_and": "and_", "sym_or": "or_"}


def _binary(function: Any) -> Any:
    return lambda self, other: _Node(function(self.number, other.number))


for _method, _operator in _BINARY.items():
    setattr(_Node, _method, _binary(getattr(operator, _operator)))

"""The tables of rules, and the decorators that fill them.

A rule takes an operator's arguments as the dispatcher gives them, with an `Expr` for each value,
and returns its results. Those are then cast, broadcast and laid out as the recorded ones were. It
may assume what eager checked from types alone, as the recorded call succeeded. It also serves the
operator's in-place and `out=` variants; one for a packet, such as `aten.add`, serves each overload.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ostinato.passes.expr import Expr, cast, common_dtype, default_float

aten = torch.ops.aten


@dataclass(frozen=True, slots=True)
class Rule:
    """A decomposition. Unless it `takes_empty`, a call with an empty operand stays a call."""

    function: Callable[..., Any]
    takes_empty: bool = False


Table = dict[Any, Rule]
F = TypeVar("F", bound=Callable[..., Any])

GENERAL: Table = {}
RANDOM: Table = {}
#: For operators that are faster whole, but have no forward-mode derivative in torch.
FORWARD_MODE: Table = {}
#: For calls on 16-bit floats, to which these come first.
HALVES: Table = {}


def decomposes(*ops: Any, table: Table = GENERAL, takes_empty: bool = False) -> Callable[[F], F]:
    """Register a function as the rule for `ops`."""

    def register(function: F) -> F:
        for op in ops:
            # A module is imported again if an interrupt stopped its first import.
            earlier = table[op].function if op in table else function
            assert _name(earlier) == _name(function), f"{op} has two rules"
            table[op] = Rule(function, takes_empty)
        return function

    return register


def _name(function: Any) -> tuple[Any, Any]:
    named = getattr(function, "func", function)
    return getattr(named, "__module__", None), getattr(named, "__qualname__", None)


def promoted(*args: Any, floats: bool = False) -> list[Any]:
    """Cast the arguments to their common dtype, a float one if `floats`. None stays None."""
    dtype = common_dtype([arg for arg in args if arg is not None])
    if floats and not dtype.is_floating_point:
        dtype = default_float()
    return [arg if arg is None else cast(arg, dtype) for arg in args]


def pointwise(*ops: Any, floats: bool = False) -> Callable[[F], F]:
    """Register a rule whose positional arguments arrive `promoted` to one dtype."""

    def register(function: F) -> F:
        @functools.wraps(function)
        def promoting(*args: Any, **kwargs: Any) -> Expr:
            return function(*promoted(*args, floats=floats), **kwargs)

        decomposes(*ops)(promoting)
        return function

    return register

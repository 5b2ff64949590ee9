"""The operations of expressions over sizes. Each means exactly what it does in Python."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

#: The limit on the bits of a power, which keeps a short text from asking for much memory.
MAX_POWER_BITS = 1024
#: The float functions of `math` that torch can also apply to a symbol.
ELEMENTARY = ("sqrt", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
#: For each comparison, the one that holds when it does not, and the one with its sides swapped.
OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
ROUNDINGS = ("floor", "ceil", "trunc", "round")

_TORCH_NUMBERS = (torch.SymInt, torch.SymFloat)


@dataclass(frozen=True, slots=True)
class Operation:
    """An operation on numbers. `function` also takes torch's symbols, for nested traces."""

    function: Callable[..., Any]
    arity: int
    #: The type of its result, or None if that is the widest among its operands.
    kind: type | None = None
    #: The types that its operands may have.
    takes: tuple[type, ...] = (int, float)


def _power(base: Any, exponent: Any) -> Any:
    """Return `base**exponent`. Raise if that is huge, or of another type than its operands."""
    if type(base) is int and type(exponent) is int:
        if exponent < 0:
            raise ValueError("a negative power of an integer is no integer")
        if (abs(base).bit_length() - 1) * exponent >= MAX_POWER_BITS:
            raise OverflowError("a power is too large")
    found = base**exponent
    if type(found) is complex:
        raise ValueError("a root of a negative number is complex")
    return found


def _or_symbolic(plain: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wrap `plain` so that it calls a torch symbol's method `name`, which keeps it symbolic."""

    def function(*operands: Any) -> Any:
        for at, operand in enumerate(operands):
            if type(operand) in _TORCH_NUMBERS:
                return getattr(operand, f"__sym_{name}__")(*operands[:at], *operands[at + 1 :])
        return plain(*operands)

    return function


OPERATIONS: dict[str, Operation] = {
    **{name: Operation(getattr(operator, name), 2) for name in ("add", "sub", "mul")},
    **{name: Operation(getattr(operator, name), 2) for name in ("floordiv", "mod")},
    "truediv": Operation(operator.truediv, 2, float),
    "pow": Operation(_power, 2),
    "max": Operation(_or_symbolic(max, "max"), 2),
    "min": Operation(_or_symbolic(min, "min"), 2),
    "neg": Operation(operator.neg, 1),
    "abs": Operation(abs, 1),
    "float": Operation(_or_symbolic(float, "float"), 1, float),
    **{name: Operation(getattr(math, name, round), 1, int) for name in ROUNDINGS},
    "round_to": Operation(round, 2, float),
    "bit_length": Operation(operator.methodcaller("bit_length"), 1, int, (int,)),
    **{name: Operation(_or_symbolic(getattr(math, name), name), 1, float) for name in ELEMENTARY},
    **{name: Operation(getattr(operator, name), 2, bool) for name in COMPARISONS},
    "isfinite": Operation(lambda x: abs(x) < math.inf, 1, bool),
    "and": Operation(operator.and_, 2, None, (int, bool)),
    "or": Operation(operator.or_, 2, None, (int, bool)),
    "xor": Operation(operator.xor, 2, None, (int,)),
    "not": Operation(operator.not_, 1, bool, (bool,)),
}


def result_kind(name: str, kinds: tuple[type, ...]) -> type:
    """Return the type of a result. Raise TypeError if the operation takes no such operands."""
    operation = OPERATIONS[name]
    fits = len(kinds) == operation.arity and all(kind in operation.takes for kind in kinds)
    if not fits or len({kind is bool for kind in kinds}) > 1:
        raise TypeError(f"{name} does not take {' and '.join(kind.__name__ for kind in kinds)}")
    return operation.kind or (float if float in kinds else kinds[0])

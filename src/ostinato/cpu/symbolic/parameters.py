"""Sizes and strides that a kernel reads at run time, from the int64 operand after its own.

That operand holds the number of tasks, and then each parameter.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ostinato.cpu.builder import Builder, Value, i64
from ostinato.cpu.loops.abi import operand
from ostinato.cpu.matmul.routine import Int
from ostinato.diagnostics import Source
from ostinato.ir.polynomial import Polynomial, typical

T = TypeVar("T")

# Code is tuned for sizes of at least this, which no generator takes for a special case.
_LEAST_TYPICAL = 64
_PLAIN = frozenset({int, bool, float, str, type(None)})


@dataclass(frozen=True, slots=True)
class Parameter:
    """A placeholder for the symbolic size at `index`, with the value to tune for."""

    index: int
    typical: int


class Loaded(Value):
    """A parameter's value. It equals no constant, so that no generator takes it for 0 or 1."""

    __slots__ = ()
    __hash__ = Value.__hash__

    def __eq__(self, other: object) -> Any:
        return self is other

    def __ne__(self, other: object) -> Any:
        return self is not other

    def __bool__(self) -> bool:
        return True


def mapped(tree: T, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> T:
    """Return nested containers and dataclasses with `change` applied to each part of this kind."""
    if type(tree) in _PLAIN or isinstance(tree, Source):
        return tree
    found: Any = tree
    if isinstance(tree, kind):
        found = change(tree)
    elif isinstance(tree, tuple | list):
        items = [mapped(item, kind, change) for item in tree]
        found = type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    elif isinstance(tree, dict):
        found = {key: mapped(item, kind, change) for key, item in tree.items()}
    elif names := _field_names(type(tree)):  # type: ignore[arg-type]
        found = type(tree)(*[mapped(getattr(tree, name), kind, change) for name in names])
    return found


@functools.cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(f.name for f in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()


def abstract(description: T) -> tuple[T, list[Polynomial]]:
    """Return the description with a `Parameter` for each polynomial, and those polynomials."""
    found: dict[int, tuple[Parameter, Polynomial]] = {}

    def parameter(size: Polynomial) -> Parameter:
        fresh = Parameter(len(found), max(typical(size), _LEAST_TYPICAL))
        return found.setdefault(id(size), (fresh, size))[0]

    return mapped(description, Polynomial, parameter), [size for _, size in found.values()]


def at_typical(description: T) -> T:
    return mapped(description, Parameter, lambda parameter: parameter.typical)


class Parameters:
    """Loads the parameters of a kernel that has `operands` operands of its own."""

    def __init__(self, b: Builder, operands: int) -> None:
        self._b, self._table = b, operand(b, operands, i64)
        self._loaded: dict[int, Loaded] = {}
        self.tasks = self._table[0]

    def within(self, description: T) -> T:
        """Return the description with each `Parameter` replaced by its loaded value."""
        return mapped(description, Parameter, self._load)

    def share(self, units: Int) -> tuple[Value, Value]:
        """Return the range, out of `units` units of work, that falls to this call's tasks."""
        _, begin, end, _ = self._b.args
        return begin * units // self.tasks, end * units // self.tasks

    def _load(self, parameter: Parameter) -> Loaded:
        if parameter.index not in self._loaded:
            value = self._table[1 + parameter.index]
            self._loaded[parameter.index] = Loaded(self._b, value.ir, value.type)
        return self._loaded[parameter.index]

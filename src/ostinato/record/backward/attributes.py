"""Rebuilds, for each replay, a custom Function's `ctx` or a checkpointed function."""

import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import autograd as private
from ostinato.diagnostics import Source, Unsupported
from ostinato.record.backward.applications import Applications
from ostinato.record.scalars import numbers
from ostinato.record.state.kinds import native_base

Maker = Callable[[Sequence[Any]], Any]

_CONSTANTS = (
    *(types.NoneType, types.EllipsisType, int, float, complex, str, bytes, range, enum.Enum),
    *(type, types.ModuleType, torch.dtype, torch.device, torch.layout, torch.memory_format),
    *private.OPERATOR_CONSTANTS,
)


class Copier:
    """Turns objects into makers, which rebuild them from the tensors and numbers that vary.

    Those tensors and numbers are the `parts`. `keep(thing)` says whether an object is the same one
    at every call.
    """

    advice = "Pass that object to the wrapped function, or make it outside."

    def __init__(self, name: str, keep: Callable[[Any], bool], source: Source | None) -> None:
        self.parts: list[Any] = []
        self._name, self._keep, self._source = name, keep, source
        self._copied: dict[int, Any] = {}

    def _maker(self, thing: Any) -> Maker:
        kind = type(thing)
        if isinstance(thing, Tensor | torch.SymInt | torch.SymFloat) or numbers.value_of(thing):
            self.parts.append(thing)
            return operator.itemgetter(len(self.parts) - 1)
        if numbers.is_number(thing):
            thing = numbers.real(thing)
            return lambda parts: thing
        if kind is tuple or kind is torch.Size or kind is frozenset:
            return self._built(lambda *items: kind(items), *thing)
        if isinstance(thing, tuple) and hasattr(kind, "_fields"):
            return self._built(kind, *thing)
        if kind is slice:
            return self._built(slice, thing.start, thing.stop, thing.step)
        if kind is types.MethodType:
            return self._built(kind, thing.__func__, thing.__self__)
        if isinstance(thing, _CONSTANTS) or self._keep(thing) or _is_global(thing):
            return lambda parts: thing
        if kind is types.FunctionType:
            return self._function(thing)
        if kind is types.CellType:
            return self._cell(thing)
        if kind is functools.partial:
            return self._built(_partial, thing.func, thing.args, tuple(thing.keywords.items()))
        return self._copy(thing)

    def _copy(self, thing: Any) -> Maker:
        kind = type(thing)
        if id(thing) in self._copied:
            raise self._unsupported(thing, "that the call makes and shares")
        self._copied[id(thing)] = thing
        if kind is list or kind is set:
            return self._built(lambda *items: kind(items), *thing)
        if kind is dict:
            return self._entries(thing)
        has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
        if native_base(kind) is object and hasattr(thing, "__dict__") and not has_slots:
            return self._built(functools.partial(_instance, kind), tuple(vars(thing).items()))
        raise self._unsupported(thing, "that the call makes")

    def _built(self, build: Callable[..., Any], *items: Any) -> Maker:
        makers = [self._maker(item) for item in items]
        return lambda parts: build(*[make(parts) for make in makers])

    def _entries(self, mapping: dict[Any, Any]) -> Maker:
        return self._built(dict, tuple(mapping.items()))

    def _function(self, function: types.FunctionType) -> Maker:
        if id(function) in self._copied:
            raise self._unsupported(function, "that refers to itself")
        self._copied[id(function)] = function
        cells = function.__closure__ or ()
        build = functools.partial(_closure, function.__code__, function.__globals__)
        keywords = tuple((function.__kwdefaults__ or {}).items())
        maker = self._built(build, cells, function.__defaults__, keywords)
        del self._copied[id(function)]
        return maker

    def _cell(self, cell: types.CellType) -> Maker:
        try:
            contents = cell.cell_contents
        except ValueError:
            return lambda parts: types.CellType()
        return self._built(types.CellType, contents)

    def _unsupported(self, thing: Any, why: str) -> Unsupported:
        reason = f"{self._name} keeps for its backward a {type(thing).__name__} {why}"
        return Unsupported(reason, self._source, self.advice)


class Attributes(Copier):
    """A copier whose `make(parts)` returns the attributes that a Function left on its `ctx`."""

    advice = "Keep only tensors, numbers and objects that outlive the call on ctx."

    def __init__(self, ctx: Any, keep: Callable[[Any], bool], source: Source | None) -> None:
        super().__init__(private.function_of(ctx).__name__, keep, source)
        self.make = self._entries(vars(ctx))
        for key in self._copied:
            # One reference is its holder's, one this table's, and one the argument.
            if sys.getrefcount(self._copied[key]) > 3:
                raise self._unsupported(self._copied[key], "that the call makes and shares")


class Checkpointed(Copier):
    """A copier whose `make([*parts, objects])` returns a checkpoint's function and arguments.

    `objects` has what the recipe's `slots` held at that call, so they need not stay the same ones.
    """

    def __init__(
        self, function: Any, args: Any, applications: Applications, source: Source | None
    ) -> None:
        super().__init__("a checkpoint", applications.keep, source)
        self.slots: list[int] = []
        self._slot_of = applications.slot_of
        self.make = self._maker((function, args))

    def _maker(self, thing: Any) -> Maker:
        slot = None if isinstance(thing, _CONSTANTS) else self._slot_of(thing)
        if slot is None:
            return super()._maker(thing)
        self.slots.append(slot)
        return lambda parts: parts[-1][slot]

    def _copy(self, thing: Any) -> Maker:
        """Copy a shared object once for each holder, which only a change to it could show."""
        maker = super()._copy(thing)
        del self._copied[id(thing)]
        return maker


def _is_global(thing: Any) -> bool:
    if type(thing) is types.BuiltinFunctionType:
        return thing.__self__ is None or isinstance(thing.__self__, types.ModuleType)
    return type(thing) is types.FunctionType and "<" not in thing.__code__.co_qualname


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **dict(keywords))


def _instance(kind: type, entries: Any) -> Any:
    instance: Any = object.__new__(kind)
    vars(instance).update(entries)
    return instance


def _closure(code: types.CodeType, scope: Any, cells: Any, defaults: Any, keywords: Any) -> Any:
    function = types.FunctionType(code, scope, None, defaults, cells)
    function.__kwdefaults__ = dict(keywords) or None
    return function

"""What a custom Function left on its `ctx`, as a way to make the same for another call."""

import enum
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import autograd as private
from ostinato.diagnostics import Source, Unsupported
from ostinato.record.scalars import numbers
from ostinato.record.state.kinds import native_base

Maker = Callable[[Sequence[Any]], Any]

_CONSTANTS = (
    *(types.NoneType, types.EllipsisType, int, float, complex, str, bytes, range, enum.Enum),
    *(type, types.ModuleType, torch.dtype, torch.device, torch.layout, torch.memory_format),
    *private.OPERATOR_CONSTANTS,
)
_ADVICE = "Keep only tensors, numbers and objects that outlive the call on ctx."


class Attributes:
    """`make(parts)` gives the attributes; `parts` are those tensors and numbers that vary."""

    def __init__(self, ctx: Any, keep: Callable[[Any], bool], source: Source | None) -> None:
        self.parts: list[Any] = []
        self._keep, self._source = keep, source
        self._name = private.function_of(ctx).__name__
        self._copied: dict[int, Any] = {}
        self.make = self._entries(vars(ctx))
        for key in self._copied:
            # One reference is its holder's, one this table's, and one the argument.
            if sys.getrefcount(self._copied[key]) > 3:
                raise self._unsupported(self._copied[key], "that the call makes and shares")

    def _maker(self, thing: Any) -> Maker:
        kind = type(thing)
        if isinstance(thing, Tensor | torch.SymInt | torch.SymFloat) or numbers.value_of(thing):
            self.parts.append(thing)
            return functools.partial(_part, len(self.parts) - 1)
        if numbers.is_number(thing):
            return functools.partial(_constant, numbers.real(thing))
        if kind is tuple or kind is torch.Size or kind is frozenset:
            return self._built(lambda *items: kind(items), *thing)
        if isinstance(thing, tuple) and hasattr(kind, "_fields"):
            return self._built(kind, *thing)
        if kind is slice:
            return self._built(slice, thing.start, thing.stop, thing.step)
        if kind is types.MethodType:
            return self._built(kind, thing.__func__, thing.__self__)
        if isinstance(thing, _CONSTANTS) or self._keep(thing) or _is_global(thing):
            return functools.partial(_constant, thing)
        if kind is types.FunctionType:
            return self._function(thing)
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
        if native_base(kind) is object and not hasattr(kind, "__slots__"):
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
        try:
            cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
        except ValueError:
            raise self._unsupported(function, "with an unset variable") from None
        build = functools.partial(_closure, function.__code__, function.__globals__)
        keywords = tuple((function.__kwdefaults__ or {}).items())
        maker = self._built(build, cells, function.__defaults__, keywords)
        del self._copied[id(function)]
        return maker

    def _unsupported(self, thing: Any, why: str) -> Unsupported:
        reason = f"{self._name} keeps for its backward a {type(thing).__name__} {why}"
        return Unsupported(reason, self._source, _ADVICE)


def _is_global(thing: Any) -> bool:
    if type(thing) is types.BuiltinFunctionType:
        return thing.__self__ is None or isinstance(thing.__self__, types.ModuleType)
    return type(thing) is types.FunctionType and "<" not in thing.__code__.co_qualname


def _part(index: int, parts: Sequence[Any]) -> Any:
    return parts[index]


def _constant(thing: Any, parts: Sequence[Any]) -> Any:
    return thing


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **dict(keywords))


def _instance(kind: type, entries: Any) -> Any:
    instance: Any = object.__new__(kind)
    vars(instance).update(entries)
    return instance


def _closure(code: types.CodeType, scope: Any, cells: Any, defaults: Any, keywords: Any) -> Any:
    function = types.FunctionType(code, scope, None, defaults, tuple(map(types.CellType, cells)))
    function.__kwdefaults__ = dict(keywords) or None
    return function

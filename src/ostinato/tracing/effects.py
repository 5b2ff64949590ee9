"""Finds the changes that a call makes to Python's state, none of which a trace repeats."""

import collections
import contextlib
import contextvars
import itertools
import logging
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
from torch import Tensor
from torch.profiler import record_function

from ostinato.diagnostics import Source
from ostinato.ir.evaluator import equals
from ostinato.record.sources import is_users, is_users_class
from ostinato.record.state.reachable import Scope, children_of, contents_of
from ostinato.tracing.notes import Finding
from ostinato.tracing.stores import CONTENTS, Stores

_MAX_OBJECTS, _MAX_DEPTH, _MAX_ARRAY_BYTES = 200_000, 8, 1 << 20
_ATOMS: tuple[type, ...] = (str, bytes, int, float, complex, type(None), numpy.generic)
_UNFOLLOWED: tuple[type, ...] = (*_ATOMS, types.CodeType, types.FrameType, logging.Logger, Tensor)
_ITERABLES: tuple[Any, ...] = ([], (), range(0), "", "é", {}, set())
_ITERATORS = {type(iter(each)) for each in _ITERABLES}
_LOST = "the program changes {}, which the trace will not do"


class Snapshot:
    """What each object that a function leads to holds, before a call of it."""

    def __init__(self, fn: Any) -> None:
        self._parents: dict[int, Any] = {id(fn): None}
        self._states = [(thing, _state(thing)) for thing in self._reach(fn)]

    def changes(self, varies: Callable[[Tensor], bool], stores: Stores) -> Iterator[Finding]:
        """Yield what the call has changed, at the line that is likeliest to have done it.

        An object that gives way to an equal one is no change, so a weight may be normalised anew
        at each call. A tensor is equal to no other if `varies` says that a call's inputs shape it.
        """
        lines = set()
        for thing, before in self._states:
            if before is not None and not _all_alike(before, now := _state(thing) or [], varies, 0):
                name = self._changed_name(thing, before, now, varies)
                what = f"`{name}`" if name else self._describe(thing)
                source = stores.lines.get(name) or stores.lines.get(id(thing))
                lines.add(source)
                yield source, _LOST.format(what)
        for source, key in stores.lasting(self._parents.__contains__):
            if source not in lines:
                yield source, _LOST.format("a container" if key is CONTENTS else f"`{key}`")

    def arrays_among(self, addresses: Mapping[int, Source | None]) -> Iterator[Finding]:
        """Yield the lines that made a constant of an array which others may change afterwards."""
        arrays = [
            t for t, _ in self._states if issubclass(type(t), numpy.ndarray) and t.flags.writeable
        ]
        bounds = [numpy.lib.array_utils.byte_bounds(array) for array in arrays if addresses]
        for address, source in addresses.items():
            if any(low <= address < high for low, high in bounds):
                yield source, "the trace will not see changes to a NumPy array that outlives a call"

    def _reach(self, root: Any) -> Iterator[Any]:
        pending = collections.deque([root])
        while pending and len(self._parents) < _MAX_OBJECTS:
            yield (thing := pending.popleft())
            for child in _children(thing):
                if id(child) not in self._parents and _is_followed(child):
                    self._parents[id(child)] = thing
                    pending.append(child)

    def _changed_name(self, thing: Any, before: list[Any], now: list[Any], varies: Any) -> str:
        """Return the variable or attribute that has changed, if `thing` holds such."""
        owner = self._parents[id(thing)]
        if type(thing) is types.CellType:
            code = self._parents[id(owner)].__code__ if type(owner) is tuple else None
            names = zip(owner, code.co_freevars) if code else ()
            return next((name for cell, name in names if cell is thing), "")
        is_namespace = type(thing) is Scope or isinstance(thing, type | types.ModuleType)
        if not is_namespace and _namespace(owner) is not thing:
            return ""
        old, new = (dict(zip(flat[::2], flat[1::2])) for flat in (before, now))
        changed = (k for k in old | new if not _alike(old.get(k, old), new.get(k, new), varies, 0))
        return str(next(changed, ""))

    def _describe(self, thing: Any) -> str:
        owner = self._parents[id(thing)]
        names = (k for k, v in owner.items() if v is thing) if type(owner) is dict else ()
        name = next((f" `{name}`" for name in names if type(name) is str), "")
        return f"{'the' if name else 'a'} {type(thing).__name__}{name}"


def _is_followed(thing: Any) -> bool:
    kind = type(thing)
    if issubclass(kind, types.ModuleType):
        return _is_users_namespace(thing)
    return not issubclass(kind, _UNFOLLOWED) and kind is not record_function  # It keeps a handle.


def _is_private(module: Any) -> bool:
    """Return whether a module's objects only count and cache, or change with each collection."""
    return f"{module}.".startswith(("ostinato.", "torch._", "weakref.", "_weakrefset."))


def _is_users_namespace(thing: Any) -> bool:
    if issubclass(type(thing), type):
        return is_users_class(thing) and not _is_private(thing.__module__)
    return is_users(thing) and not _is_private(thing.__name__)


def _children(thing: Any) -> list[Any]:
    kind = type(thing)
    if _is_users_namespace(thing):
        members = [value for name, value in vars(thing).items() if not name.startswith("__")]
        return [*members, *(children_of(thing) if issubclass(kind, type) else ())]
    if kind is not Scope and _is_private(kind.__module__):
        return [(_namespace(thing) or {}).get("__wrapped__")]
    if kind is types.GeneratorType:
        return [*(thing.gi_frame.f_locals.values() if thing.gi_frame else ())]
    return children_of(thing)


def _namespace(thing: Any) -> dict[str, Any] | None:
    with contextlib.suppress(AttributeError, TypeError):
        return object.__getattribute__(thing, "__dict__")
    return None


def _state(thing: Any) -> list[Any] | None:
    """Return what `thing` holds, flat; None if it has nothing of its own that can change."""
    kind = type(thing)
    if kind is Scope:
        return [x for k in sorted(thing.names & thing.scope.keys()) for x in (k, thing.scope[k])]
    if (found := contents_of(thing)) is not None:
        return found
    if _is_users_namespace(thing):
        return [x for pair in vars(thing).items() if not pair[0].startswith("__") for x in pair]
    if issubclass(kind, numpy.ndarray):
        step = max(thing.nbytes // _MAX_ARRAY_BYTES, 1)
        return [thing.shape, thing.flat[::step].tobytes()]
    if issubclass(kind, numpy.random.BitGenerator):
        return [thing.state]
    if kind is types.GeneratorType:
        frame = thing.gi_frame
        return [frame.f_lasti, *frame.f_locals.values()] if frame else []
    if kind is contextvars.ContextVar:
        return [thing.get(None)]
    if kind in _ITERATORS:
        return [operator.length_hint(thing)]
    if kind is itertools.count or kind is bytearray:
        return [repr(thing)]
    if _is_private(kind.__module__) or not any("__slots__" in vars(base) for base in kind.__mro__):
        return None
    members = (each for base in kind.__mro__[:-1] for each in vars(base).values())
    slots = [each for each in members if type(each) is types.MemberDescriptorType]
    return [_slot(each, thing) for each in slots if not each.__name__.startswith("__")]


def _slot(member: types.MemberDescriptorType, thing: Any) -> Any:
    """Return what a slot holds; the slot itself if it is empty."""
    try:
        return member.__get__(thing)
    except AttributeError:
        return member


def _all_alike(old: list[Any], new: list[Any], varies: Any, depth: int) -> bool:
    return len(old) == len(new) and all(_alike(a, b, varies, depth) for a, b in zip(old, new))


def _alike(old: Any, new: Any, varies: Callable[[Tensor], bool], depth: int) -> bool:
    kind = type(old)
    if old is new or kind is not type(new) or depth > _MAX_DEPTH:
        return old is new
    if issubclass(kind, _ATOMS):
        return equals(new, old)
    if issubclass(kind, Tensor):
        is_plain = not (varies(old) or varies(new) or old.is_nested or old.is_sparse)
        is_like = is_plain and (old.dtype, old.device) == (new.dtype, new.device)
        return is_like and (old.is_meta or old.equal(new))
    if kind is types.FunctionType:
        return old.__code__ is new.__code__
    parts = [_state(each) or _children(each) for each in (old, new)]
    if not any(parts):
        return kind.__repr__ is object.__repr__ or repr(old) == repr(new)
    return _all_alike(parts[0], parts[1], varies, depth + 1)

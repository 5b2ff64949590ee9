"""Finds, copies and refills the Python containers that a function can reach.

Unlike the walk, it follows the collector's references, and serves callers that make no guards.
"""

import collections
import contextlib
import functools
import gc
import itertools
import logging
import math
import queue
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ostinato.record.sources import Owner, is_users, is_users_class, owner_of
from ostinato.record.state.kinds import Sealed, Transparent

_MAX_OBJECTS = 200_000
_CONTAINERS = (dict, list, set, collections.deque)
#: C code keeps pointers into these containers, so refilling one would corrupt it.
_WITH_PRIVATE_CONTAINERS = (type(functools.cache(len)), queue.SimpleQueue, itertools.cycle)
_LEAVES = (
    *(str, bytes, int, float, type(None)),
    *(types.ModuleType, types.CodeType, types.FrameType, logging.Logger),
)


def visible_children(thing: Any) -> list[Any]:
    """Return the children of an object, but for any container that its C code points into."""
    is_closed = issubclass(type(thing), _WITH_PRIVATE_CONTAINERS)
    return [getattr(thing, "__dict__", None)] if is_closed else children_of(thing)


def reachable(
    root: Any,
    seen: set[int] | None = None,
    children: Callable[[Any], Iterable[Any]] = visible_children,
) -> Iterator[Any]:
    """Yield the objects that `root` leads to, nearest first.

    Given the ids of those `seen` earlier, it adds to them and has no limit.
    """
    limit = _MAX_OBJECTS if seen is None else math.inf
    seen, pending = set() if seen is None else seen, collections.deque([root])
    seen |= {id(root), id(sys.modules)}
    while pending and len(seen) < limit:
        yield (thing := pending.popleft())
        for child in children(thing):
            if id(child) not in seen and not issubclass(type(child), _LEAVES):
                seen.add(id(child))
                pending.append(child)


def named_by(code: types.CodeType, scope: dict[str, Any]) -> list[Any]:
    """Return the globals that some code names, also in the user's modules, and their scopes."""
    names, scopes, found = _names(code), [scope], []
    for scope in scopes:  # It grows, as for `config.calls`.
        values = [scope.get(name) for name in names]
        found += [Scope(scope, names), *values]
        modules = (vars(each) for each in values if is_users(each))
        scopes += [each for each in modules if not any(each is seen for seen in scopes)]
    return found


def children_of(thing: Any) -> list[Any]:
    kind = type(thing)
    if kind is Scope or issubclass(kind, Sealed):
        return []
    if issubclass(kind, Transparent):
        return kind._users_state(thing)
    if kind is types.FunctionType:
        own: list[Any] = [
            thing.__closure__,
            thing.__defaults__,
            thing.__kwdefaults__,
            thing.__dict__,
        ]
        if owner_of(thing.__code__.co_filename) is not Owner.USER:
            return own
        return own + named_by(thing.__code__, thing.__globals__)
    if issubclass(kind, type):
        members = [getattr(member, "__func__", member) for member in vars(thing).values()]
        functions = [member for member in members if type(member) is types.FunctionType]
        is_own = any(owner_of(f.__code__.co_filename) is Owner.USER for f in functions)
        return [*members, *thing.__bases__] if is_own or is_users_class(thing) else []
    with contextlib.suppress(AttributeError, TypeError):
        return [object.__getattribute__(thing, "__dict__"), *gc.get_referents(thing)]
    return gc.get_referents(thing)


@functools.cache
def _names(code: types.CodeType) -> frozenset[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*inner)


class Scope:
    """The globals that one function names."""

    def __init__(self, scope: dict[str, Any], names: frozenset[str]) -> None:
        self.scope, self.names = scope, names


def contents_of(thing: Any) -> list[Any] | None:
    """Return what a container holds, as a flat list, or None if it cannot be refilled."""
    kind = type(thing)
    if kind is Scope:
        return [x for name in thing.names & thing.scope.keys() for x in (name, thing.scope[name])]
    if kind is types.CellType:
        return gc.get_referents(thing)
    if issubclass(kind, dict):
        return [x for pair in _base(thing).items(thing) for x in pair]
    return list(_base(thing).__iter__(thing)) if issubclass(kind, _CONTAINERS) else None


def _base(container: Any) -> Any:
    kinds = (collections.OrderedDict, *_CONTAINERS)
    return next(kind for kind in kinds if issubclass(type(container), kind))


def holds(thing: Any, contents: list[Any]) -> bool:
    """Return whether a container holds these very objects."""
    now = contents_of(thing) or []
    return len(now) == len(contents) and all(a is b for a, b in zip(now, contents))


def refill(thing: Any, contents: list[Any]) -> None:
    """Make a container hold `contents` again."""
    if holds(thing, contents):
        return
    if type(thing) is Scope:
        for name in thing.names & thing.scope.keys() - set(contents[::2]):
            del thing.scope[name]
        thing.scope.update(zip(contents[::2], contents[1::2]))
    elif type(thing) is types.CellType:
        thing.cell_contents = contents[0] if contents else None
        if not contents:
            del thing.cell_contents
    else:
        base = _base(thing)
        base.clear(thing)
        if issubclass(base, dict):
            for key, value in zip(contents[::2], contents[1::2]):
                base.__setitem__(thing, key, value)
        else:
            (base.update if base is set else base.extend)(thing, contents)

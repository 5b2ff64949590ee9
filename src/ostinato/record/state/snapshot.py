"""Saves and restores the Python state that a walk reached."""

import functools
import logging
import operator
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ostinato.ir.evaluator import attribute
from ostinato.ir.recipe import ABSENT
from ostinato.record.scalars.proxies import tuple_like
from ostinato.record.state.changes import is_unchanged
from ostinato.record.state.kinds import Kind
from ostinato.record.state.tracked import TrackedObject, dict_base, elements, entries, list_base
from ostinato.record.state.walk import Walk

_IS_TUPLE = functools.partial(type.__subclasscheck__, tuple)


@dataclass(frozen=True)
class Snapshot:
    """What each container held, and each slot, cell or `.grad` that can be set."""

    contents: dict[TrackedObject, Any]
    members: dict[tuple[TrackedObject, Any], Any]

    @staticmethod
    def before(walk: Walk, swaps: Mapping[int, Any]) -> "Snapshot":
        """Return the state as the walk found it, with `swaps` made for things by their ids."""
        contents: dict[TrackedObject, Any] = {}
        for tracked in walk.all:
            held = tracked.contents
            if tracked.kind is Kind.DICT:
                if _may_hold(held.values(), swaps):
                    held = {key: within(value, swaps) for key, value in held.items()}
                contents[tracked] = held
            elif tracked.kind is Kind.LIST:
                contents[tracked] = [within(item, swaps) for item in held]
        members = {
            (tracked, key): within(member.thing, swaps)
            for tracked in walk.all
            for key, member in tracked.members.items()
        }
        return Snapshot(contents, members)

    @staticmethod
    def now(walk: Walk) -> "Snapshot":
        contents: dict[TrackedObject, Any] = {}
        for tracked in walk.all:
            if tracked.kind is Kind.DICT:
                contents[tracked] = dict(entries(tracked.thing))
            elif tracked.kind is Kind.LIST:
                contents[tracked] = elements(tracked.thing)
        members = {(t, key): attribute(t.thing, key) for t in walk.all for key in t.members}
        return Snapshot(contents, members)

    def restore(self) -> None:
        """Put the state back, even if an interrupt comes half-way."""
        try:
            self._restore()
        except BaseException:
            self._restore()
            raise

    def _restore(self) -> None:
        for tracked, contents in self.contents.items():
            if _is_registry(tracked):
                continue
            if tracked.kind is Kind.DICT:
                _refill_dict(tracked, contents)
            elif not _alike(contents, elements(tracked.thing)):
                base = list_base(tracked.thing)
                base.clear(tracked.thing)
                base.extend(tracked.thing, contents)
        for (tracked, key), member in self.members.items():
            holder = tracked.thing
            if not is_unchanged(member, attribute(holder, key)):
                key.__delete__(holder) if member is ABSENT else key.__set__(holder, member)


def within(thing: Any, swaps: Mapping[int, Any]) -> Any:
    """Return what `swaps` has for the id of `thing`, or a like tuple with its items swapped."""
    if not issubclass(type(thing), tuple):
        return swaps.get(id(thing), thing)
    items = [within(item, swaps) for item in elements(thing)]
    return thing if _alike(items, elements(thing)) else tuple_like(type(thing), items)


def _may_hold(things: Collection[Any], swaps: Mapping[int, Any]) -> bool:
    has_tuple = any(map(_IS_TUPLE, map(type, things)))
    return has_tuple or not swaps.keys().isdisjoint(map(id, things))


def _is_registry(tracked: TrackedObject | None) -> bool:
    """Return whether `tracked` is under `sys.modules` or the loggers, which are never undone."""
    while tracked:
        if tracked.thing is sys.modules or type(tracked.thing) is logging.Manager:
            return True
        tracked = tracked.parent
    return False


def _alike(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return _alike(a.keys(), b.keys()) and _alike(a.values(), b.values())
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _refill_dict(tracked: TrackedObject, contents: dict[Any, Any]) -> None:
    mapping, base = tracked.thing, dict_base(tracked.thing)
    now = dict(entries(mapping))
    if _alike(contents, now):
        return
    if not (
        tracked.is_globals or isinstance(tracked.owner, type) or _alike(list(contents), list(now))
    ):
        base.clear(mapping)  # The order of the keys matters too.
        now = {}
    for key, value in (dict.fromkeys(now, ABSENT) | contents).items():
        if now.get(key, ABSENT) is value or not tracked.call_may_write(key):
            continue
        if isinstance(tracked.owner, type):  # Its dict is behind a cache of lookups.
            place = tracked.owner, key
            type.__delattr__(*place) if value is ABSENT else type.__setattr__(*place, value)
        else:
            base.pop(mapping, key) if value is ABSENT else base.__setitem__(mapping, key, value)

"""Finds what a call has changed in the Python state that was walked before it."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ostinato.diagnostics import Unsupported
from ostinato.ir.evaluator import attribute, namespace
from ostinato.ir.recipe import ABSENT
from ostinato.record.state import iterators, kinds, obstacles
from ostinato.record.state.kinds import ATOM, DICT, LIST
from ostinato.record.state.tracked import TrackedObject, elements, entries, is_as_copied, list_base
from ostinato.record.state.walk import Walk


@dataclass(frozen=True)
class SetEntry:
    """A write to a key of a dict, which may hold an object's attributes. ABSENT removes the key."""

    holder: TrackedObject
    key: Any
    value: Any


@dataclass(frozen=True)
class SetMember:
    """A write to a slot, to a cell's contents or to a tensor's `.grad`."""

    holder: TrackedObject
    key: Any
    value: Any


@dataclass(frozen=True)
class Append:
    """An item added at the end of a list or a deque."""

    holder: TrackedObject
    value: Any


@dataclass(frozen=True)
class Clear:
    """The emptying of a container, which later changes fill again."""

    holder: TrackedObject


Change = SetEntry | SetMember | Append | Clear

_ONCE = "Make that change outside the function."


def find_changes(walk: Walk, appended: collections.Counter[int]) -> list[Change]:
    """Return the changes since the walk. Raise `Unsupported` if one cannot be repeated.

    `appended` counts, by id, the items that the call appended to each deque.
    """
    for tracked, state in walk.streams:
        read_state = kinds.stream_state(tracked.thing)
        if read_state and read_state(tracked.thing) != state:
            refusal = obstacles.draws(tracked.path).refusal
            raise walk.refusal(tracked, refusal.reason, refusal.advice)
    for tracked, position in walk.iterators.items():
        if iterators.position(tracked.thing) != position:
            raise _advanced(walk, tracked)
    changes: list[Change] = []
    for tracked in walk.all:
        if tracked.kind is ATOM:
            continue
        if type(tracked.thing) is not tracked.cls:
            raise walk.refusal(tracked, f"it changes the class of {tracked.path}", _ONCE)
        if tracked.tensor and tracked.thing.grad_fn not in (None, tracked.tensor.grad_fn):
            raise walk.refusal(
                tracked,
                f"it changes {tracked.path} in place, "
                "and with it that tensor's history in autograd",
                "Use the out-of-place operator, or make the change under torch.no_grad().",
            )
        if tracked.namespace and namespace(tracked.thing) is not tracked.namespace.thing:
            raise walk.refusal(
                tracked, f"it replaces the __dict__ of {tracked.path}", "Update that dict in place."
            )
        for probe, earlier in tracked.probes.items() if tracked.probes else ():
            if not is_unchanged(earlier.thing, probe(tracked.thing)):
                if hasattr(type(tracked.thing), "__next__"):
                    raise _advanced(walk, tracked)
                raise walk.refusal(
                    tracked,
                    f"it changes {tracked.path}, a {type(tracked.thing).__name__}",
                    "Keep that state in a tensor, a list, a dict or an attribute.",
                )
        for descriptor, member in tracked.members.items() if tracked.members else ():
            now = attribute(tracked.thing, descriptor)
            if not is_unchanged(member.shown, now):
                if descriptor is kinds.MRO:
                    raise walk.refusal(tracked, f"it changes the bases of {tracked.path}", _ONCE)
                changes.append(SetMember(tracked, descriptor, now))
        if tracked.kind is DICT and tracked is not walk.kwargs:
            if tracked.holds_proxy or not is_as_copied(tracked):
                changes += _dict_changes(tracked)
        elif tracked.kind is LIST:
            changes += _list_changes(walk, tracked, appended[id(tracked.thing)])
    return changes


def _advanced(walk: Walk, iterator: TrackedObject) -> Unsupported:
    refusal = obstacles.advances(iterator).refusal
    return walk.refusal(iterator, refusal.reason, refusal.advice)


def is_unchanged(before: Any, now: Any) -> bool:
    """Return whether `now` is `before`, or an equal value such as C makes afresh at each read."""
    if before is now:
        return True
    if type(before) is tuple and type(now) is tuple:
        return len(before) == len(now) and all(map(is_unchanged, before, now))
    return kinds.kind_of(before) is ATOM and kinds.is_same_atom(now, before)


def _dict_changes(tracked: TrackedObject) -> Iterator[Change]:
    before = tracked.contents | {key: child.shown for key, child in tracked.children.items()}
    now = dict(entries(tracked.thing))
    kept = [key for key in before if key in now]
    # Keys that are tensors cannot be compared with ==.
    if tracked.whole and tracked.owner is None and any(a is not b for a, b in zip(kept, now)):
        yield Clear(tracked)
        before = {}
    for key, value in (dict.fromkeys(before, ABSENT) | now).items():
        if before.get(key, ABSENT) is not value and tracked.call_may_write(key):
            yield SetEntry(tracked, key, value)


def _list_changes(walk: Walk, tracked: TrackedObject, appended: int) -> Iterator[Change]:
    before = list(tracked.contents)
    for at, child in tracked.children.items():
        before[at] = child.shown
    now = elements(tracked.thing)
    kept = len(before)
    if list_base(tracked.thing) is collections.deque and not tracked.whole and appended:
        kept = len(now) - appended
        before = before[max(len(before) - kept, 0) :]
    if not (0 <= kept <= len(now) and all(old is new for old, new in zip(before, now))):
        if not tracked.whole:
            raise walk.refusal(tracked, f"it changes {tracked.path} by more than appending to it")
        yield Clear(tracked)
        kept = 0
    yield from (Append(tracked, item) for item in now[kept:])

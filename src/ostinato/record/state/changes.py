"""What a call has changed in the Python state that was walked before it."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ostinato.ir.evaluator import attribute, namespace
from ostinato.ir.recipe import ABSENT
from ostinato.record.state import kinds
from ostinato.record.state.kinds import Kind
from ostinato.record.state.tracked import TrackedObject, elements, entries, list_base
from ostinato.record.state.walk import Walk


@dataclass(frozen=True)
class SetEntry:
    """A key of a dict, which may be an object's attributes. ABSENT removes it."""

    holder: TrackedObject
    key: Any
    value: Any


@dataclass(frozen=True)
class SetMember:
    """A slot, a cell's contents or a tensor's `.grad`."""

    holder: TrackedObject
    key: Any
    value: Any


@dataclass(frozen=True)
class Append:
    holder: TrackedObject
    value: Any


@dataclass(frozen=True)
class Clear:
    holder: TrackedObject


Change = SetEntry | SetMember | Append | Clear


def find_changes(walk: Walk, appended: collections.Counter[int]) -> list[Change]:
    """Raises `Unsupported` for a change that cannot be made again."""
    for seen, state in walk.streams:
        read_state = kinds.stream_state(seen.thing)
        if read_state and read_state(seen.thing) != state:
            raise walk.refusal(
                seen,
                f"it draws from {seen.path}, a generator that a replay would not move",
                "Draw with torch, or draw outside the function and pass the result in as a tensor.",
            )
    changes: list[Change] = []
    for seen in walk.all:
        if seen.tensor and seen.thing.grad_fn not in (None, seen.tensor.grad_fn):
            raise walk.refusal(
                seen,
                f"it changes {seen.path} in place, and with it that tensor's history in autograd",
                "Use the out-of-place operator, or make the change under torch.no_grad().",
            )
        if seen.namespace and namespace(seen.thing) is not seen.namespace.thing:
            raise walk.refusal(
                seen, f"it replaces the __dict__ of {seen.path}", "Update that dict in place."
            )
        for probe, earlier in seen.probes.items():
            if not is_unchanged(earlier.thing, probe(seen.thing)):
                raise walk.refusal(
                    seen,
                    f"it changes {seen.path}, a {type(seen.thing).__name__}",
                    "Keep that state in a tensor, a list, a dict or an attribute.",
                )
        for descriptor, member in seen.members.items():
            if not is_unchanged(member.shown, now := attribute(seen.thing, descriptor)):
                changes.append(SetMember(seen, descriptor, now))
        if seen.kind is Kind.DICT and seen is not walk.kwargs:
            changes += _dict_changes(seen)
        elif seen.kind is Kind.LIST:
            changes += _list_changes(walk, seen, appended[id(seen.thing)])
    return changes


def is_unchanged(before: Any, now: Any) -> bool:
    """For what C makes afresh at each read, an equal value is the same thing."""
    if before is now:
        return True
    if type(before) is tuple and type(now) is tuple:
        return len(before) == len(now) and all(map(is_unchanged, before, now))
    return kinds.kind_of(before) is Kind.ATOM and kinds.is_same_atom(now, before)


def _dict_changes(seen: TrackedObject) -> Iterator[Change]:
    before = seen.contents | {key: child.shown for key, child in seen.children.items()}
    now = dict(entries(seen.thing))
    kept = [key for key in before if key in now]
    # Keys that are tensors cannot be compared with ==.
    if seen.whole and seen.owner is None and any(a is not b for a, b in zip(kept, now)):
        yield Clear(seen)
        before = {}
    # Other threads and Python itself write to a module's globals; the call's own writes are named.
    is_scope = seen.owner is seen.thing or kinds.kind_of(seen.owner) is Kind.MODULE
    for key, value in (dict.fromkeys(before, ABSENT) | now).items():
        if before.get(key, ABSENT) is not value:
            if not is_scope or seen.whole or any(key in keys for keys in seen.watched):
                yield SetEntry(seen, key, value)


def _list_changes(walk: Walk, seen: TrackedObject, appended: int) -> Iterator[Change]:
    before = list(seen.contents)
    for at, child in seen.children.items():
        before[at] = child.shown
    now = elements(seen.thing)
    kept = len(before)
    if list_base(seen.thing) is collections.deque and not seen.whole and appended:
        kept = len(now) - appended
        before = before[max(len(before) - kept, 0) :]
    if not (0 <= kept <= len(now) and all(old is new for old, new in zip(before, now))):
        if not seen.whole:
            raise walk.refusal(seen, f"it changes {seen.path} by more than appending to it")
        yield Clear(seen)
        kept = 0
    yield from (Append(seen, item) for item in now[kept:])

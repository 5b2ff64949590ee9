"""Guards on which object is which, for calls in which type and contents do not say enough."""

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ostinato.ir import recipe as r
from ostinato.record.sources import Owner
from ostinato.record.state.guards import Guards
from ostinato.record.state.kinds import Kind
from ostinato.record.state.tracked import TrackedObject


@dataclass
class Identities:
    """What one call has asked about the identity of objects. Each set holds ids."""

    #: A library called `id` on these, to key tables that end with the call.
    keyed: set[int] = field(default_factory=set)
    #: The user's code has seen the addresses of these, and may do anything with them.
    addressed: set[int] = field(default_factory=set)
    #: `is` compared each of these with an object of the same type and contents.
    compared: set[int] = field(default_factory=set)

    def note_id(self, thing: Any, by: Owner) -> None:
        (self.addressed if by is Owner.USER else self.keyed).add(id(thing))

    def note_look_alikes(self, things: list[Any]) -> None:
        """Note that C code tests which of these strings and containers are the same object."""
        groups: dict[Any, list[Any]] = collections.defaultdict(list)
        for thing in things:
            if type(thing) in (str, bytes, tuple, list, dict):
                groups[type(thing), thing if type(thing) in (str, bytes) else len(thing)] += [thing]
        self.compared.update(id(each) for group in groups.values() if group[1:] for each in group)

    def guard(self, guards: Guards, constants: Iterable[Any]) -> list[TrackedObject]:
        """Guard that compared containers stay apart. Return what must stay the very same object.

        `constants` are the values that the call can read or leaves behind.
        """
        fixed = set(self.addressed)
        fixed |= self._maybe_named(guards, constants) if self.keyed else set()
        if not (fixed or self.compared):
            return []
        compared = [tracked for tracked in guards.slots if id(tracked.thing) in self.compared]
        mutable = [tracked for tracked in compared if tracked.kind in (Kind.LIST, Kind.DICT)]
        if len(mutable) > 1:
            guards.steps.append(r.Distinct(tuple(guards.slots[tracked] for tracked in mutable)))
        fixed |= {id(tracked.thing) for tracked in compared if tracked not in mutable}
        return [tracked for tracked in guards.slots if id(tracked.thing) in fixed]

    def _maybe_named(self, guards: Guards, constants: Iterable[Any]) -> set[int]:
        """Return the keyed objects whose ids, at a later call, could be among the constants.

        The id of a known object can only come to name another of its type, which is guarded.
        """
        if not (addresses := set(_addresses_in(constants))):
            return set()
        known = {id(tracked.thing): tracked for tracked in guards.slots}
        if not addresses <= known.keys():
            return self.keyed
        named = {type(known[address].thing) for address in addresses}
        keyed = [known[at] for at in self.keyed if at in known and named]
        return {id(each.thing) for each in keyed if type(each.thing) in named or not each.read}


def _addresses_in(values: Iterable[Any]) -> Iterator[int]:
    """Yield the integers in these constants that could be the ids of objects."""
    for value in values:
        if type(value) is int:
            if 2**32 < value < 2**57 and value % 8 == 0:
                yield value
        elif type(value) is tuple or type(value) is frozenset:
            yield from _addresses_in(value)

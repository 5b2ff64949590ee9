"""Guards on which object is which, for calls in which type and contents do not say enough."""

import collections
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

    def guard(self, guards: Guards, constants: list[Any]) -> list[TrackedObject]:
        """Guard that compared containers stay apart. Return what must stay the very same object.

        `constants` are the values that the call can read or leaves behind.
        """
        fixed = set(self.addressed)
        if self.keyed and any(map(_holds_an_address, constants)):
            fixed |= self.keyed
        compared = [tracked for tracked in guards.slots if id(tracked.thing) in self.compared]
        mutable = [tracked for tracked in compared if tracked.kind in (Kind.LIST, Kind.DICT)]
        if len(mutable) > 1:
            guards.steps.append(r.Distinct(tuple(guards.slots[tracked] for tracked in mutable)))
        fixed |= {id(tracked.thing) for tracked in compared if tracked not in mutable}
        return [tracked for tracked in guards.slots if id(tracked.thing) in fixed]


def _holds_an_address(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return any(map(_holds_an_address, value))
    return type(value) is int and value > 2**32 and value % 8 == 0

"""Notes where a traced program assigns to attributes, items and outer variables."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import numpy

from ostinato.diagnostics import Source
from ostinato.ir.graph import leaves
from ostinato.record.bytecode.instructions import variable_count
from ostinato.record.bytecode.sites import Action, Site, sites_in
from ostinato.record.bytecode.stack import Slots, reachable_in
from ostinato.record.sources import Owner, owner_of

#: How many operands each takes, of which the lowest is the value.
_OPERANDS = {"STORE_ATTR": 2, "STORE_SUBSCR": 3, "STORE_GLOBAL": 1, "STORE_DEREF": 1}
_PLAIN = (bool, int, float, str, type(None))
_CHANGES = frozenset("add append clear discard extend fill insert pop remove update".split())
#: The key of a change to a container as a whole.
CONTENTS = object()


@dataclass(frozen=True, slots=True)
class StoreSite(Site):
    """The site of an assignment."""

    opname: str
    name: str
    arg: int


@functools.lru_cache(maxsize=1 << 12)
def sites_and_stores_in(code: CodeType) -> Mapping[int, Site]:
    """Return the sites of `code` by their offsets, with one for each assignment."""
    sites, start, below = dict(sites_in(code)), None, variable_count(code)
    for step in reachable_in(code):
        top = below + step.depth
        start = step.offset if start is None else start  # Tracing stops at the first prefix.
        if count := _OPERANDS.get(step.opname):
            sites.pop(step.offset, None)
            names = step.opname, str(step.argval), step.arg or 0
            sites[start] = StoreSite(Action.ITEM, top - count, count, *names)
        if step.opname != "EXTENDED_ARG":
            start = None
    return sites


class Stores:
    """The assignments of one run, by which a lost effect gets its line."""

    def __init__(self) -> None:
        #: The last line that assigned to each name, and by id the last that used each container.
        self.lines: dict[str | int, Source] = {}
        # By the owner's id and the key: the line, if it is the only one and sets a plain value.
        self._plain: dict[tuple[int | None, Any], Source | None] = {}

    def visit(self, frame: FrameType, site: StoreSite) -> None:
        value, *rest = Slots(frame, site.first, site.count).values
        if site.opname == "STORE_SUBSCR":
            self.touch(frame, rest[0])
            if type(rest[1]) in _PLAIN:
                self._note(frame, id(rest[0]), rest[1], value)
            elif issubclass(type(rest[0]), numpy.ndarray):
                self._note(frame, id(rest[0]), CONTENTS, None)
        elif site.opname == "STORE_GLOBAL":
            self.assign(frame, None, site.name, value)
        else:
            (owner,) = rest or Slots(frame, site.arg, 1).values
            self.assign(frame, id(owner), site.name, value)

    def assign(self, frame: FrameType, owner: int | None, name: str, value: Any) -> None:
        """Note an assignment. `owner` is the id of an object or a cell, or None for a global."""
        if owner_of(frame.f_code.co_filename) >= Owner.LIBRARY:
            self.lines[name] = _line(frame)
            self._note(frame, owner, name, value)

    def touch(self, frame: FrameType, container: Any, method: str = "") -> None:
        """Note a use of `container`, through `method` if one is named."""
        if method in _CHANGES:
            self._note(frame, id(container), CONTENTS, None)
        if owner_of(frame.f_code.co_filename) >= Owner.LIBRARY:
            self.lines[id(container)] = _line(frame)

    def lasting(self, is_older: Callable[[int], bool]) -> Iterator[tuple[Source, Any]]:
        """Yield the line and the key of each plain value that the user's code leaves behind.

        It may be the value that was there, which no comparison shows. A place that is assigned
        twice has been put back, or else shows.
        """
        for (owner, key), source in self._plain.items():
            if source and (owner is None or is_older(owner)):
                yield source, key

    def _note(self, frame: FrameType, owner: int | None, key: Any, value: Any) -> None:
        is_users = owner_of(frame.f_code.co_filename) is Owner.USER
        parts = leaves(value) if issubclass(type(value), tuple) else [value]
        is_plain = is_users and all(type(part) in _PLAIN for part in parts)
        is_first = (owner, key) not in self._plain
        self._plain[owner, key] = _line(frame) if is_plain and is_first else None


def _line(frame: FrameType) -> Source:
    return Source(frame.f_code.co_filename, frame.f_lineno)

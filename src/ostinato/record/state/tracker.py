"""The steps of a walk: reach an object or a part of one, copy it, and queue a use of it."""

import collections
import types
from collections.abc import Callable
from typing import Any

from ostinato.diagnostics import Unsupported
from ostinato.ir.evaluator import attribute, items, namespace
from ostinato.record.bytecode.names import ESCAPES, Use
from ostinato.record.state import kinds
from ostinato.record.state.kinds import ATOM, DICT, INERT, LIST, TENSOR, TUPLE, Kind
from ostinato.record.state.spelling import Spelling
from ostinato.record.state.tracked import (
    NOTHING,
    TrackedObject,
    elements,
    entries,
    is_fixed,
    tensor_state,
)

MAX_OBJECTS = 200_000


class Tracker:
    """The objects that have been reached, and the uses that are yet to be applied to them."""

    def __init__(self, spelling: Spelling) -> None:
        self.spelling = spelling
        self.all: list[TrackedObject] = []
        self.by_id: dict[int, TrackedObject] = {}
        self.roots: dict[TrackedObject, None] = {}
        self.with_tensors: list[TrackedObject] = []
        self.streams: list[tuple[TrackedObject, Any]] = []
        #: Python's generators by their frames, which the profile hook sees if they advance.
        self.generators: dict[Any, TrackedObject] = {}
        self._pending: collections.deque[tuple[TrackedObject, Use]] = collections.deque()
        self._kinds: dict[type, Kind | None] = {}

    def instances_of(self, base: type) -> list[TrackedObject]:
        """Return the objects of a class. Most calls reach none, which takes no search."""
        classes = {cls for cls in self._kinds if issubclass(cls, base)}
        return [each for each in self.all if type(each.thing) in classes] if classes else []

    def kind_of(self, thing: Any) -> Kind:
        return self._kinds.get(type(thing)) or kinds.kind_of(thing)

    def release(self) -> None:
        """Let go of the program's objects, and break the cycles among the tracked ones."""
        for tracked in self.all:
            tracked.thing = tracked.contents = tracked.owner = tracked.tensor = None
            tracked.children = tracked.members = tracked.probes = NOTHING
            tracked.namespace, tracked.keys = None, ()

    def _use(self, tracked: TrackedObject, use: Use) -> None:
        if use.escapes or use.attrs or use.items or use.any_item or use.length:
            tracked.read = True
            if tracked.kind is not ATOM and use not in tracked.applied:
                tracked.applied += (use,)
                self._pending.append((tracked, use))

    def _root(self, thing: Any, label: str) -> TrackedObject:
        tracked = self._reach(thing, None, label)
        self.roots[tracked] = None
        return tracked

    def _reach(self, thing: Any, parent: TrackedObject | None, label: str) -> TrackedObject:
        if known := self.by_id.get(id(thing)):
            if parent and (known.kind is TENSOR or known.label.startswith(".keys()")):
                self.spelling.others.setdefault(known.route, []).append(parent.route + label)
            return known
        cls = type(thing)
        if not (kind := self._kinds.get(cls)):
            self._kinds[cls] = kinds.kind_of_each(cls)
            kind = kinds.kind_of(thing)
        tracked = TrackedObject(thing, kind, parent, label, self.spelling)
        self.all.append(tracked)
        if len(self.all) > MAX_OBJECTS:
            raise Unsupported(
                f"it can read more than {MAX_OBJECTS:,} Python objects, such as {tracked.path}",
                advice="Pass it the elements that it needs, rather than the whole collection.",
            )
        if kind is ATOM:
            return tracked
        if kind is TUPLE:  # Each place that holds one is guarded for itself.
            tracked.contents = items(thing)
            return tracked
        self.by_id[id(thing)] = tracked
        if cls is dict or cls is list:
            tracked.contents = thing.copy()
            return tracked
        if kind is DICT:
            tracked.contents = dict(entries(thing))
        elif kind is LIST:
            tracked.contents = elements(thing)
        elif kind is TENSOR:
            tracked.tensor = tensor_state(tracked)
            self.with_tensors += [tracked] if tracked.tensor else []
        elif cls is types.GeneratorType:
            self.generators[thing.gi_frame] = tracked
        elif kind is INERT and (state := kinds.stream_state(thing)):
            self.streams.append((tracked, state(thing)))
        tracked.fixed = is_fixed(tracked)
        return tracked

    def _member(self, tracked: TrackedObject, descriptor: Any, use: Use) -> None:
        if not (member := tracked.members.get(descriptor)):
            found = attribute(tracked.thing, descriptor)
            member = self._reach(found, tracked, f".{descriptor.__name__}")
            tracked.add_member(descriptor, member)
        self._use(member, use)

    def _probe(self, tracked: TrackedObject, probe: Callable[..., Any], use: Use = ESCAPES) -> None:
        if probe not in tracked.probes:
            found = self._reach(probe(tracked.thing), tracked, "()")
            tracked.probes = {**tracked.probes, probe: found}
        self._use(tracked.probes[probe], use)

    def _child(self, tracked: TrackedObject, key: Any, use: Use) -> None:
        children = tracked.children
        if not (child := children.get(key)):
            if not children:
                children = tracked.children = {}
            if not (label := tracked.step_to(key)):
                label = f"[<key {len(children)}>]"
                if known := self.by_id.get(id(key)):
                    self.spelling.keys[tracked.route + label] = known.route
            child = children[key] = self._reach(tracked.contents[key], tracked, label)
        self._use(child, use)

    def _namespace(self, tracked: TrackedObject) -> TrackedObject | None:
        if tracked.namespace is None and type(tracked.thing).__dictoffset__:
            tracked.namespace = self._reach(namespace(tracked.thing), tracked, "")
            tracked.namespace.owner = tracked.thing
        return tracked.namespace

    def _keys(self, tracked: TrackedObject, uses: dict[Any, Use]) -> None:
        if uses:
            tracked.watched += (uses,)
            for key in common_keys(uses, tracked.contents) if tracked.contents else ():
                self._child(tracked, key, uses[key])

    def _whole(self, tracked: TrackedObject, use: Use) -> None:
        contents, was_whole, tracked.whole = tracked.contents, tracked.whole, True
        if not contents:
            return
        is_dict = tracked.kind is DICT
        if is_dict and not was_whole:
            reach = self._reach
            tracked.keys = [reach(k, tracked, f".keys()[{n}]") for n, k in enumerate(contents)]
            for reached in tracked.keys:
                self._use(reached, ESCAPES)
        for key in contents if is_dict else range(len(contents)):
            self._child(tracked, key, use)


def common_keys(first: dict[Any, Any], second: dict[Any, Any]) -> list[Any]:
    """Return the keys that both have, in the order of the shorter."""
    few, many = (first, second) if len(first) <= len(second) else (second, first)
    return list(filter(many.__contains__, few))

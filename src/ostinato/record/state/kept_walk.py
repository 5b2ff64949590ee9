"""Keeps a recording's walk for the next call, which confirms it if it finds the same state.

To follow the links that a walk has found, and test each object as its guard would, is several times
quicker than to find them. The guards on that state then need not be made again either.
"""

from typing import Any

from torch import Tensor

from ostinato.interrupts import reraise_interrupt
from ostinato.ir.evaluator import attribute, items, namespace
from ostinato.ir.recipe import ABSENT
from ostinato.record.bytecode.names import ESCAPES
from ostinato.record.state import iterators, kinds
from ostinato.record.state.guards import Emitted
from ostinato.record.state.kinds import ATOM, DICT, LIST, TENSOR, TUPLE
from ostinato.record.state.tracked import (
    GRAD,
    TensorState,
    TrackedObject,
    elements,
    entries,
    tensor_state,
)
from ostinato.record.state.tracker import common_keys
from ostinato.record.state.walk import Walk

#: Holds the place of an object that has been let go of, until the next call gives another.
_VACANT = object()


class _Differs(Exception):
    """The state is not what the walk found."""


class KeptWalk:
    """A walk whose call has ended. It holds only the objects that guards hold too."""

    def __init__(self, walk: Walk, guards: Emitted) -> None:
        self._walk: Walk | None = walk
        self.guards = guards
        #: The keys of each namespace, and the values of each whole dict, in order.
        self._names: dict[TrackedObject, list[str]] = {}
        self._values: dict[TrackedObject, list[TrackedObject]] = {}
        self._lengths: dict[TrackedObject, int] = {}
        self._tensors: dict[TrackedObject, tuple[Any, ...]] = {}
        self._streams = [tracked for tracked, _ in walk.streams]
        self._generators = list(walk.generators.values())
        walk.by_id, walk.streams, walk.generators = {}, [], {}
        for tracked in walk.all:
            tracked.proxy, tracked.holds_proxy = None, False
            if tracked.kind is not ATOM:
                self._let_go(tracked, walk)

    def __del__(self) -> None:
        if self._walk:
            self._walk.release()

    def resume(self, fn: Any, args: Any, kwargs: Any) -> Walk | None:
        """Return the walk, now over this call's objects, if they would pass its guards."""
        walk = self._walk
        assert walk
        try:
            for tracked, thing in ((walk.args, args), (walk.kwargs, kwargs), (walk.callee, fn)):
                if thing is not tracked.thing:
                    self._arrive(tracked, thing)
            for tracked in walk.all:  # Each comes after the first that leads to it.
                if tracked.kind is not ATOM:
                    self._follow(tracked)
            self._note_positions(walk)
        except Exception as error:  # A new walk will meet any other error too, and explain it.
            reraise_interrupt(error)
            return None
        self._walk = None
        return walk

    def _note_positions(self, walk: Walk) -> None:
        """Note where each iterator and each generator, of either sort, now stands."""
        for tracked in self._streams:
            read_state: Any = kinds.stream_state(tracked.thing)
            walk.streams.append((tracked, read_state(tracked.thing)))
        walk.iterators = {each: iterators.position(each.thing) for each in walk.iterators}
        walk.generators = {each.thing.gi_frame: each for each in self._generators}
        if any(position is None for position in walk.iterators.values()):
            raise _Differs
        if any((each.thing.gi_frame is None) != each.fixed for each in self._generators):
            raise _Differs

    def _let_go(self, tracked: TrackedObject, walk: Walk) -> None:
        thing, contents = tracked.thing, tracked.contents
        if contents is not None:
            if tracked.whole or tracked.sized:
                self._lengths[tracked] = len(contents)
            if tracked.kind is DICT and contents:
                if tracked.whole:  # Its keys may be tensors.
                    self._values[tracked] = [tracked.children[key] for key in contents]
                    tracked.children = {}
                elif tracked.owner is not None:
                    self._names[tracked] = list(contents)
            tracked.contents = None
        elif state := tracked.tensor:
            self._tensors[tracked], tracked.tensor = _guarded_part(state, thing), None
        if tracked.owner is not thing:
            tracked.owner = None
        if tracked.fixed or thing is ABSENT or tracked in walk.roots:
            walk.by_id[id(thing)] = tracked
        elif not self._is_constant_tuple(tracked):
            tracked.thing = _VACANT

    def _is_constant_tuple(self, tracked: TrackedObject) -> bool:
        """Return whether this is a tuple that is guarded by identity, as a class's bases are."""
        is_unread = tracked.kind is TUPLE and not (tracked.read or tracked.whole)
        return is_unread and tracked in self.guards.slots

    def _arrive(self, tracked: TrackedObject, thing: Any) -> None:
        """Put `thing` in the place of a tracked object, which now holds something else."""
        walk, cls = self._walk, type(thing)
        assert walk
        if cls is not tracked.cls:
            raise _Differs
        if tracked.kind is ATOM:
            if not (tracked in self.guards.numbers or kinds.is_same_atom(thing, tracked.thing)):
                raise _Differs
        else:
            if tracked.thing is not _VACANT or id(thing) in walk.by_id:
                raise _Differs
            if cls is not dict and walk.kind_of(thing) is not tracked.kind:
                raise _Differs
            if tracked.kind is not TUPLE:
                walk.by_id[id(thing)] = tracked
        tracked.thing = thing

    def _follow(self, tracked: TrackedObject) -> None:
        """Copy an object, and go along each link that the walk found in it."""
        thing, kind = tracked.thing, tracked.kind
        if type(thing) is not tracked.cls:
            raise _Differs
        if kind is DICT:
            self._dict(tracked)
        elif kind is LIST or kind is TUPLE:
            tracked.contents = items(thing) if kind is TUPLE else elements(thing)
        elif kind is TENSOR:
            self._tensor(tracked)
        if (contents := tracked.contents) is not None:
            if (tracked.whole or tracked.sized) and len(contents) != self._lengths[tracked]:
                raise _Differs
            for key, child in tracked.children.items() if tracked.children else ():
                if contents[key] is not child.thing:
                    self._arrive(child, contents[key])
        if own := tracked.namespace:
            if (found := namespace(thing)) is not own.thing:
                self._arrive(own, found)
            own.owner = thing
        for descriptor, member in tracked.members.items() if tracked.members else ():
            if (found := attribute(thing, descriptor)) is not member.thing:
                self._arrive(member, found)
        for probe, earlier in tracked.probes.items() if tracked.probes else ():
            if (found := probe(thing)) is not earlier.thing:
                self._arrive(earlier, found)

    def _dict(self, tracked: TrackedObject) -> None:
        thing = tracked.thing
        contents = tracked.contents = thing.copy() if type(thing) is dict else dict(entries(thing))
        if not contents:
            return
        if tracked.whole:
            for key, earlier in zip(contents, tracked.keys, strict=True):
                if key is not earlier.thing:
                    self._arrive(earlier, key)
            tracked.children = dict(zip(contents, self._values[tracked]))
        elif self._names.get(tracked) != list(contents):
            if issubclass(type(tracked.owner), Tensor):  # Its present names decide what is watched.
                raise _Differs
            for uses in tracked.watched:
                if not all(key in tracked.children for key in common_keys(uses, contents)):
                    raise _Differs

    def _tensor(self, tracked: TrackedObject) -> None:
        tensor = tracked.thing
        state = tracked.tensor = tensor_state(tracked)
        if not state or _guarded_part(state, tensor) != self._tensors[tracked]:
            raise _Differs
        may_have_grad = tensor.is_leaf or tensor.retains_grad
        if ESCAPES in tracked.applied and may_have_grad != (GRAD in tracked.members):
            raise _Differs


def _guarded_part(state: TensorState, tensor: Tensor) -> tuple[Any, ...]:
    of_sparse = state.type.opaque and (tensor.layout, tensor.shape)
    return state.type, state.requires_grad, state.inference, of_sparse

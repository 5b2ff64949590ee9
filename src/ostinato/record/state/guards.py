"""Turns a walk into guards, which test at a later call that all it could read is unchanged."""

import collections
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass
from typing import Any

import torch

from ostinato.ir import recipe as r
from ostinato.record.state.changes import Change, SetEntry, SetMember
from ostinato.record.state.kinds import (
    ATOM,
    CLASS,
    DICT,
    MODULE,
    TUPLE,
    UNKNOWN,
    fingerprint,
    is_same_atom,
    kind_of,
)
from ostinato.record.state.tracked import TrackedObject, dict_base, elements, entries, list_base
from ostinato.record.state.walk import Walk

_CLOSURE = vars(types.FunctionType)["__closure__"]
_TENSOR: Any = torch.Tensor
_OF_SPARSE = (_TENSOR.layout, _TENSOR.shape, _TENSOR.dtype, _TENSOR.device)


class Guards:
    """The guard steps of a recipe under construction. `labels` has the route to each slot."""

    def __init__(self) -> None:
        self.steps: list[r.Step] = []
        self.labels: dict[r.Slot, str] = {r.ARGS: "args", r.KWARGS: "kwargs"}
        self.slots: dict[TrackedObject, r.Slot] = {}
        #: The objects to which more than one path leads.
        self.shared: set[TrackedObject] = set()
        self.count = 2

    def new_slot(self) -> r.Slot:
        self.count += 1
        return self.count - 1

    def load(self, label: str, make: Callable[[r.Slot], r.Step]) -> r.Slot:
        """Add the step that `make` builds for a new slot, and return that slot."""
        out = self.new_slot()
        self.labels[out] = label
        self.steps.append(make(out))
        return out

    def known(self, label: str, value: Any) -> r.Slot:
        out, self.count = self.count, self.count + 1
        self.labels[out] = label
        self.steps.append(r.Known(out, value))
        return out

    def apply(self, label: str, function: Callable[..., Any], *args: r.Slot) -> r.Slot:
        return self.load(label, lambda out: r.Apply(out, function, args))

    def require(self, label: str, function: Callable[..., Any], value: Any, *args: r.Slot) -> None:
        """Guard that `function(*args)` gives `value`."""
        self.require_value(self.apply(label, function, *args), value)

    def require_attribute(self, tracked: TrackedObject, descriptor: Any, value: Any) -> None:
        label = f"{tracked.route}.{descriptor.__name__}"
        out = self.load(label, lambda out: r.Attribute(out, self.slots[tracked], descriptor))
        self.require_value(out, value)

    def require_value(self, slot: r.Slot, value: Any) -> None:
        """Guard that the slot holds `value`, or something that cannot be told from it."""
        if value is None or type(value) is bool:
            self.steps.append(r.Is(slot, value))
        elif fingerprint(value) is None:
            self.steps.append(r.Equals(slot, value))
        else:
            if value == value:  # This check gives the better message.
                self.steps.append(r.Equals(slot, value))
            label = f"whether {self.labels[slot]} is exactly as it was"
            self.require(label, is_same_atom, True, slot, self.known("", value))


@dataclass(frozen=True)
class Emitted:
    """What `StateGuards` added to some guards, for a call that confirms them to use again."""

    #: The numbers that were given proxies, and all else that the steps depend on but the state.
    numbers: frozenset[TrackedObject]
    premises: Any
    steps: list[r.Step]
    labels: dict[r.Slot, str]
    slots: dict[TrackedObject, r.Slot]
    shared: set[TrackedObject]
    count: int


class StateGuards:
    """One breadth-first pass over a walk, in which `emit` adds a load and a guard for each object.

    `matters(tensor, descriptor)` says whether the call depended on a tensor's `.grad` or hooks.
    """

    def __init__(
        self,
        guards: Guards,
        walk: Walk,
        changes: list[Change],
        matters: Callable[[TrackedObject, Any], bool],
    ) -> None:
        self.guards, self.walk, self.matters = guards, walk, matters
        self.steps, self.slots = guards.steps, guards.slots
        self.changed = {change.holder for change in changes}
        self.replaced = {
            (change.holder, change.key)
            for change in changes
            if isinstance(change, SetEntry | SetMember)
        }
        self._constants: set[TrackedObject] = set()
        self._pending: collections.deque[TrackedObject] = collections.deque()
        self._watched: dict[tuple[int, ...], frozenset[Any]] = {}

    def emit(self, numbers: frozenset[TrackedObject], earlier: Emitted | None) -> Emitted:
        """Add the guards. `earlier` has those of the last call, if this one has kept its walk."""
        guards, start, premises = self.guards, len(self.steps), self._premises()
        if earlier and (earlier.numbers, earlier.premises) == (numbers, premises):
            guards.steps += earlier.steps
            guards.labels = earlier.labels | guards.labels
            guards.slots |= earlier.slots
            guards.shared, guards.count = earlier.shared, earlier.count
            return earlier
        self._emit()
        copies = dict(guards.labels), dict(self.slots), guards.shared
        return Emitted(numbers, premises, self.steps[start:], *copies, guards.count)

    def _premises(self) -> Any:
        matter = [
            self.matters(each, key) for each in self.walk.with_tensors for key in each.members
        ]
        # A key may be a tensor, which must not be held.
        places = {
            (holder, key if key in holder.members or kind_of(key) is ATOM else object())
            for holder, key in self.replaced
        }
        return self.guards.count, self.changed, places, matter

    def _emit(self) -> None:
        walk = self.walk
        self.slots.update({walk.args: r.ARGS, walk.kwargs: r.KWARGS})
        self._pending += (walk.args, walk.kwargs)
        self._settle()
        self._callee(walk.callee)
        self._settle()
        for root in walk.roots:
            self._constant(root)
            self._settle()
        self._distinct()

    def _settle(self) -> None:
        while self._pending:
            self._expand(self._pending.popleft())

    def _callee(self, callee: TrackedObject) -> None:
        """Guard what is called through a weak reference, for which another's can be swapped."""
        if callee.fixed or not type(callee.thing).__weakrefoffset__:
            self._constant(callee)
        else:
            reference = self.guards.known(callee.route, weakref.ref(callee.thing))
            self._arrive(callee, self.guards.apply(callee.route, operator.call, reference))

    def _constant(self, tracked: TrackedObject) -> None:
        """Guard an object that is the same one at every call."""
        if tracked in self._constants:
            return
        self._constants.add(tracked)
        if tracked in self.slots:
            self.steps.append(r.Is(self.slots[tracked], tracked.thing))
        elif tracked.read or _has_parts(tracked) or tracked in self.changed:
            self.slots[tracked] = self.guards.known(tracked.route, tracked.thing)
            if not tracked.fixed and type(tracked.thing) not in (dict, tuple, types.CellType):
                self._check_type(tracked, self.slots[tracked])
            if tracked.sized or _has_parts(tracked):
                self._pending.append(tracked)

    def _arrive(self, tracked: TrackedObject, slot: r.Slot, *place: Any) -> None:
        """Guard `tracked`, which a load has just put in `slot`. `place` is its holder and key."""
        self.guards.labels[slot] = tracked.route
        if type(tracked.thing) is str and tracked.read and tracked.parent:  # the most common
            self.slots[tracked] = slot
            self.steps.append(r.Equals(slot, tracked.thing))
            return
        is_unread = not (tracked.read or _has_parts(tracked) or tracked.proxy is not None)
        if is_unread and place in self.replaced:
            return
        if tracked.fixed or tracked in self.walk.roots or tracked.thing is r.ABSENT:
            self.steps.append(r.Is(slot, tracked.thing))
            self._constant(tracked)
        elif tracked in self.slots:
            self.guards.shared.add(tracked)
            if place and (step := place[0].step_to(place[1])):
                self.guards.labels[slot] = place[0].route + step
            self.steps.append(r.Same(slot, self.slots[tracked]))
        else:
            self.slots[tracked] = slot
            if tracked.kind is ATOM and tracked.proxy is None:
                self.guards.require_value(slot, tracked.thing)
            elif not is_unread:
                self._check_type(tracked, slot)
                self._pending.append(tracked)
            elif tracked.kind is TUPLE:  # The call may have stored this constant again.
                self.steps.append(r.Is(slot, tracked.thing))

    def _check_type(self, tracked: TrackedObject, slot: r.Slot) -> None:
        kind, state = type(tracked.thing), tracked.tensor
        if state and state.type.opaque:
            self._check_sparse(tracked, slot)
        elif state:
            flags = state.requires_grad, state.inference
            self.steps.append(r.TensorIs(slot, kind, state.type, *flags))
        else:
            self.steps.append(r.TypeIs(slot, kind))

    def _check_sparse(self, tracked: TrackedObject, slot: r.Slot) -> None:
        """Guard a sparse tensor's shape and kind. The graph checks what it learns of the parts."""
        guards, tensor, state = self.guards, tracked.thing, tracked.tensor
        assert state
        self.steps.append(r.TypeIs(slot, type(tensor)))
        for descriptor in _OF_SPARSE:
            guards.require_attribute(tracked, descriptor, descriptor.__get__(tensor))
        guards.require_attribute(tracked, _TENSOR.requires_grad, state.requires_grad)
        guards.require(
            f"{tracked.route}.is_inference()", _TENSOR.is_inference, state.inference, slot
        )

    def _expand(self, tracked: TrackedObject) -> None:
        of, own = self.slots[tracked], tracked.namespace
        if own and (own.whole or own.watched or own in self.changed):
            if tracked.kind in (CLASS, MODULE):
                self._constant(own)
            else:
                self.steps.append(r.Namespace(out := self.guards.new_slot(), of))
                self._arrive_at_namespace(own, out)
        for descriptor, member in tracked.members.items() if tracked.members else ():
            if descriptor is _CLOSURE and tracked in self._constants:
                for cell in member.children.values():
                    self._constant(cell)
            elif not tracked.tensor or self.matters(tracked, descriptor):
                if tracked.tensor and member.kind is UNKNOWN:
                    reason = f"{member.path} is nested or lazily conjugated"
                    raise self.walk.refusal(tracked, reason)
                out = self.guards.new_slot()
                self.steps.append(r.Attribute(out, of, descriptor))
                self._arrive(member, out, tracked, descriptor)
        for probe, found in tracked.probes.items() if tracked.probes else ():
            self._arrive(found, self.guards.apply("", probe, of))
        if tracked.sized and not tracked.whole:
            self.guards.require(f"len({tracked.route})", len, len(tracked.contents), of)
        if tracked.whole:
            self._whole(tracked, of)
        elif tracked.watched:
            keys, outs = tuple(tracked.children), self._new_slots(tracked.children)
            self.steps.append(r.Fields(outs, of, keys, self._watched_in(tracked)))
            self._children(tracked, keys, outs)

    def _arrive_at_namespace(self, own: TrackedObject, slot: r.Slot) -> None:
        self.guards.labels[slot] = own.route
        if own in self.slots:
            self.steps.append(r.Same(slot, self.slots[own]))
        else:
            self.slots[own] = slot
            self._pending.append(own)

    def _whole(self, tracked: TrackedObject, of: r.Slot) -> None:
        if tracked.kind is DICT and not tracked.contents:
            self.steps.append(r.Entries((), (), of))
            return
        outs = self._new_slots(tracked.contents)
        if tracked.kind is not DICT:
            if list_base(tracked.thing) is collections.deque:
                of = self.guards.apply(tracked.route, elements, of)
            self.steps.append(r.Items(outs, of))
            self._children(tracked, range(len(outs)), outs)
            return
        keys = self._new_slots(tracked.keys)
        if dict_base(tracked.thing) is dict or len(outs) < 2:
            self.steps.append(r.Entries(keys, outs, of))
        else:  # An OrderedDict keeps its order apart from the dict beneath.
            pairs = tuple(slot for pair in zip(keys, outs) for slot in pair)
            self.steps.append(
                r.Items(pairs, self.guards.apply(tracked.route, _keys_and_values, of))
            )
        for key, slot in zip(tracked.keys, keys):
            self._arrive(key, slot)
        self._children(tracked, tracked.contents, outs)

    def _children(self, parent: TrackedObject, keys: Iterable[Any], outs: Iterable[r.Slot]) -> None:
        for key, out in zip(keys, outs):
            self._arrive(parent.children[key], out, parent, key)

    def _new_slots(self, things: Sized) -> tuple[r.Slot, ...]:
        first = self.guards.count
        self.guards.count += len(things)
        return tuple(range(first, self.guards.count))

    def _watched_in(self, tracked: TrackedObject) -> frozenset[Any]:
        """Return the watched keys, as one set for all the objects that have the same uses."""
        key = tuple(map(id, tracked.watched))
        if key not in self._watched:
            self._watched[key] = frozenset().union(*tracked.watched)
        return self._watched[key]

    def _distinct(self) -> None:
        """Guard that objects which were two have not become one, as `is` or a write could tell."""
        written = {type(tracked.thing) for tracked in self.changed}
        by_type, kwargs = collections.defaultdict(list), self.walk.kwargs
        for tracked, slot in self.slots.items():
            if tracked.kind is ATOM or tracked.fixed or tracked.kind is TUPLE or tracked is kwargs:
                continue
            kind, contents = type(tracked.thing), tracked.contents
            is_bare = contents is not None and (not contents or tracked.owner is not None)
            if (tracked.read or _has_parts(tracked)) and (not is_bare or kind in written):
                by_type[kind].append((tracked, slot))
        for group in by_type.values():
            if len(group) > 1 and not all(tracked in self._constants for tracked, _ in group):
                self.steps.append(r.Distinct(tuple(slot for _, slot in group)))


def _has_parts(tracked: TrackedObject) -> bool:
    has_items = tracked.whole or tracked.watched
    return bool(has_items or tracked.namespace or tracked.members or tracked.probes)


def _keys_and_values(mapping: Any) -> list[Any]:
    return [part for entry in entries(mapping) for part in entry]

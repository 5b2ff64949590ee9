"""Builds a recording, with its graph, guards and effects, once the real call has returned."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import recording as private
from ostinato._torch.autograd import next_sequence_number
from ostinato._torch.generator import address
from ostinato._torch.tensor_abi import bump_versions
from ostinato.diagnostics import Unsupported
from ostinato.ir import recipe as r
from ostinato.ir.graph import Graph, Value
from ostinato.record import backward
from ostinato.record.autograd_run import guard_accumulators
from ostinato.record.backward.applications import Applications
from ostinato.record.frames import Frames
from ostinato.record.functions import Functions
from ostinato.record.recording import Recording
from ostinato.record.state import effects, overlaps, versions
from ostinato.record.state.abstract import guard_abstract_classes
from ostinato.record.state.changes import Change, SetMember, find_changes
from ostinato.record.state.decimals import guard_decimal_context
from ostinato.record.state.guards import Emitted, Guards, StateGuards
from ostinato.record.state.rebuild import Rebuilder
from ostinato.record.state.settings import Settings
from ostinato.record.state.sparse_updates import trim_sparse_updates
from ostinato.record.state.tracked import GRAD, TrackedObject
from ostinato.record.state.walk import Walk
from ostinato.record.state.warned import Warned

_TENSOR: Any = Tensor
_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_HISTORY = (_TENSOR.is_leaf, _TENSOR.retains_grad)
# A step of a guard takes a few nanoseconds, an operator a microsecond or more, and a call of a
# function in Python some tens of nanoseconds.
_FREE_STEPS, _STEPS_PER_OPERATOR, _STEPS_PER_EVENT = 2000, 500, 20


@dataclass
class Observations:
    """The parts of a recorder that learn about one call, from which its recording is built."""

    walk: Walk
    settings: Settings
    warned: Warned
    functions: Functions
    frames: Frames
    applications: Applications
    #: The graph's input for each number that was given a proxy.
    numbers: dict[TrackedObject, Value]
    #: The guards on the state in the last call, if this one has kept its walk.
    earlier: Emitted | None = None
    #: Objects that must be guarded by identity.
    kept: list[TrackedObject] = field(default_factory=list)
    #: Autograd's sequence number before the call, which tells the call's nodes from older ones.
    since: int = field(default_factory=next_sequence_number)


class RecordingBuilder:
    """Builds `recording` as it is constructed. Raises `Unsupported` if no replay would be exact."""

    def __init__(self, observed: Observations, result: Any) -> None:
        self.observed, self.operators = observed, observed.functions.operators
        walk = self.walk = observed.walk
        tape, memory, frames = self.operators.tape, self.operators.memory, observed.frames
        observed.settings.require_restored()
        found = find_changes(walk, frames.c_calls.appended)
        self.changes = list(_needed(found, frames.code_profile.dead_cells))
        frames.code_profile.shares_state |= bool(self.changes)
        changed = {id(change.holder.thing) for change in self.changes}
        self.operators.custom_ops.require_repeatable(tape.nodes, changed)
        overlaps.require_no_array_written(walk, memory)
        guards = self.guards = Guards()
        observed.settings.guard(guards, frames.c_calls.asked, tape.nodes)
        guard_abstract_classes(guards, walk)
        guard_decimal_context(guards, walk)
        on_state = StateGuards(guards, walk, self.changes, self._matters)
        self.emitted = on_state.emit(frozenset(observed.numbers), observed.earlier)

        build = self.build = Rebuilder(guards, self.operators, observed.numbers)
        effects.repeat_changes(build, walk, self.changes)
        observed.warned.repeat(guards, build)
        frames.seeding.repeat_on_devices(build)
        self.result = build.slot_for(result)
        bumped = effects.repeat_tensor_changes(build, walk)
        self.needs_gradients = any(getattr(real, "grad_fn", None) for _, _, real in build.outputs)
        if counters := observed.functions.counters_read:
            versions.keep_versions(build, walk, counters, self.needs_gradients)

        self.reals: dict[Value, Any] = dict(memory.inputs)
        self.reals |= {value: tracked.thing for tracked, value in observed.numbers.items()}
        slots = {value: self._slot_of(tensor) for value, tensor in memory.inputs.items()}
        slots |= {value: self._number_slot(tracked) for tracked, value in observed.numbers.items()}
        self._number_slots = {value: slots[value] for value in observed.numbers.values()}
        self._guard_comparisons()
        if not self.needs_gradients:
            trim_sparse_updates(build, slots)
        outputs = tuple(value for value, _, _ in build.outputs)
        if observed.numbers and not self.needs_gradients:  # The graph is then as with constants.
            used = {*outputs, *(value for node in tape.nodes for value in node.operands)}
            slots = {k: at for k, at in slots.items() if k in used or k not in self._number_slots}
        recorded = self.recorded = Graph(tuple(slots), tuple(tape.nodes), outputs)
        self._guard_tensors()
        guard_accumulators(guards, frames.backwards)
        observed.kept += frames.builtin_patches.identities.guard(guards, self._constants())
        self._require_cheap_guards()
        graph, self.slots = overlaps.separate(recorded, slots, memory, guards)

        bumps: tuple[int, ...] = ()
        if self.needs_gradients:
            self._require_differentiable(graph)
            places = {slot: at for at, slot in enumerate(slots.values())}
            bumps = tuple(places[slot] for slot in bumped)
        elif bumped:
            build.apply(bump_versions, *bumped)
        generators = tuple(self.operators.generators)
        self._require_known(generators)
        pins = {s.route: tape.pinned[v] for s, v in observed.numbers.items() if v in tape.pinned}
        self.recording = Recording(
            graph, self._recipe(), guards.labels, generators, bumps, pins, spelling=walk.spelling
        )

    def differentiate(self) -> None:
        """Add the backward pass, if gradients can flow out of the call."""
        if not self.needs_gradients:
            return
        observed, recording = self.observed, self.recording
        inputs = [self.reals[value] for value in self.recorded.inputs]
        outputs = [real for _, _, real in self.build.outputs]
        recording.derivative = backward.derive(
            self.operators,
            self.recorded,
            inputs,
            outputs,
            observed.since,
            observed.applications,
            changes_python=bool(self.changes),
        )
        self._guard_comparisons()
        recording.recipe = self._recipe()  # The backward pass may have added guards.

    def _recipe(self) -> r.Recipe:
        observed, guards = self.observed, self.guards
        pins: list[r.Step] = [
            r.Equals(guards.slots[tracked], tracked.thing)
            for tracked, value in observed.numbers.items()
            if value in self.operators.tape.pinned
        ]
        pins += [r.Is(guards.slots[s], s.thing) for s in observed.kept if s in guards.slots]
        return r.Recipe(
            guards.count,
            (*guards.steps, *pins),
            tuple(self.slots.values()),
            tuple(slot for _, slot, _ in self.build.outputs),
            tuple(self.build.steps),
            self.result,
        )

    def _constants(self) -> Iterator[Any]:
        """Yield the values that the call can read or leaves behind."""
        steps = (*self.guards.steps, *self.build.steps)
        yield from [step.value for step in steps if hasattr(step, "value")]
        yield from (tracked.thing for tracked in self.observed.numbers)

    def _matters(self, tracked: TrackedObject, descriptor: Any) -> bool:
        """Return whether the call depended on this tensor's `.grad`, or on its hooks."""
        observed, key = self.observed, id(tracked.thing)
        runs = observed.frames.backwards
        if descriptor is not GRAD:
            return bool(runs)
        accumulated = any(run.accumulates and key in run.leaves for run in runs)
        return accumulated or key in observed.functions.grads_touched

    def _slot_of(self, tensor: Tensor) -> r.Slot:
        tracked = self.walk.by_id[id(tensor)]
        if tracked not in self.guards.slots or not tracked.read:
            raise self.walk.refusal(
                tracked, f"it uses {tracked.path} in a way that cannot be guarded"
            )
        return self.guards.slots[tracked]

    def _number_slot(self, tracked: TrackedObject) -> r.Slot:
        slot = self.guards.slots[tracked]
        if type(tracked.thing) in (int, float):
            return slot
        return self.guards.apply(tracked.route, float, slot)

    def _guard_comparisons(self) -> None:
        guards, comparisons = self.guards, self.operators.tape.comparisons
        for (value, function, constant), outcome in comparisons.items():
            slot = self._number_slots[value]
            label = f"whether {guards.labels[slot]} {_SIGNS[function.__name__]} {constant:g}"
            guards.require(label, function, outcome, slot, guards.known("", constant))
        comparisons.clear()

    def _guard_tensors(self) -> None:
        """Guard what a tensor's type does not say, where the call has depended on it."""
        observed, guards = self.observed, self.guards
        placed = {id(self.operators.memory.inputs[value]) for value in self.operators.placed}
        for tracked in self.walk.with_tensors:
            if not (tracked.tensor and tracked.read) or (slot := guards.slots.get(tracked)) is None:
                continue
            tensor, asked = tracked.thing, id(tracked.thing) in observed.functions.histories_asked
            if id(tensor) in placed:
                label = f"{tracked.route}.storage_offset()"
                guards.require(label, Tensor.storage_offset, tracked.tensor.offset, slot)
            if asked:
                guards.require(f"the history of {tracked.route}", _history, _history(tensor), slot)
            elif observed.frames.backwards and tracked.tensor.requires_grad:
                for descriptor in _HISTORY[: 1 if tensor.is_leaf else 2]:
                    guards.require_attribute(tracked, descriptor, descriptor.__get__(tensor))

    def _require_cheap_guards(self) -> None:
        """Refuse a call that would take longer to check than to run."""
        observed, guards = self.observed, self.guards
        tensor_work = self.operators.tape.operators + len(self.operators.memory.inputs)
        affordable = _FREE_STEPS + _STEPS_PER_OPERATOR * tensor_work
        if len(guards.steps) > affordable + _STEPS_PER_EVENT * observed.frames.events:
            largest = max(self.walk.all, key=lambda tracked: len(tracked.children))
            raise self.walk.refusal(
                largest,
                f"checking all that it can read, such as the {len(largest.children):,} items of "
                f"{largest.path}, would take longer than running it",
                "Pass it the elements that it needs, rather than the whole collection.",
            )

    def _require_known(self, generators: tuple[torch.Generator, ...]) -> None:
        guarded = [each.thing for each in self.walk.instances_of(torch.Generator)]
        known = {*map(address, (torch.default_generator, *guarded))}
        if not known.issuperset(map(address, generators)):
            raise Unsupported(
                "it draws from a torch.Generator that it makes and does not seed",
                advice="Call its manual_seed(), or make it once, outside the function.",
            )

    def _require_differentiable(self, graph: Graph) -> None:
        if hooked := self.observed.frames.c_calls.hooked:
            raise Unsupported(
                "it puts a hook on a tensor that gradients will flow through after the call",
                hooked,
                "Register the hook outside the function, or call backward() inside it.",
            )
        if graph is not self.recorded:
            raise Unsupported("it writes to inputs that overlap, and its result needs gradients")


def _needed(changes: list[Change], dead_cells: Collection[int]) -> Iterator[Change]:
    """Yield the changes, but make no value for a cell that nothing will read.

    Such a cell is emptied, which frees its old value, unless the next call's guards expect one.
    """
    for change in changes:
        if not (isinstance(change, SetMember) and id(change.holder.thing) in dead_cells):
            yield change
        elif not (old := change.holder.members[change.key]).read and old.proxy is None:
            yield replace(change, value=r.ABSENT)


def _history(tensor: Tensor) -> tuple[Any, ...]:
    made_by = tensor.grad_fn and tensor.grad_fn.name()
    return made_by, tensor.retains_grad, private.is_view(tensor), tensor.is_shared()

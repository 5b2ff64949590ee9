"""Writes a recipe as a table for the walker."""

import array
import collections
import ctypes
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ostinato._torch import accumulators
from ostinato._torch.tensor_abi import bump_versions
from ostinato.diagnostics import Unsupported
from ostinato.ir import recipe as r
from ostinato.ir.evaluator import namespace
from ostinato.ir.graph import Type
from ostinato.ir.prims import Exit
from ostinato.runtime.capi import python
from ostinato.runtime.capi.tensors import spec
from ostinato.runtime.executable import Bridging, Executable
from ostinato.runtime.guards import dicts, members, shortcuts, spans, turns, walker
from ostinato.runtime.guards.rounds import Remembered, Round, into_rounds, loads, reads
from ostinato.runtime.guards.updates import Updates
from ostinato.runtime.guards.walker import Header
from ostinato.runtime.machine import Instruction, Table, address
from ostinato.runtime.plans import CpuExecutable, donations

_DESCRIPTOR_GET, _DESCRIPTOR_SET = 54, 55  # Py_tp_descr_get and Py_tp_descr_set
_type_slot = python.api("PyType_GetSlot", ctypes.c_void_p, ctypes.py_object, ctypes.c_int)


class GuardEncoder:
    """Encodes a recipe around an executable. After `__init__`, `table` is complete."""

    def __init__(
        self, recipe: r.Recipe, executable: Callable[..., Any], updates: Updates, sentinels: Any
    ) -> None:
        table = self._table = Table(Header.WORDS)
        table.slots(2)
        self._slots = {r.ARGS: walker.ARGS_SLOT, r.KWARGS: walker.KWARGS_SLOT}
        self._known: dict[r.Slot, Any] = {}
        self._tensors: dict[r.Slot, Type] = {}
        self._held = self._widest = 0
        self._member = functools.cache(members.find)
        self._absent: dict[Any, tuple[Any, ...]] = {}
        #: The steps in the order of the table, and the position at which each starts.
        self.steps: list[r.Step] = []
        self.starts = array.array("i")

        self._zero = table.words[Header.ZERO] = table.block([0])
        rounds = into_rounds([s for s in recipe.before if not self._fold(s)], set(self._known))
        self._needed = {recipe.result, *recipe.inputs}
        reloads = (step for each in updates.sums.values() for step in each.current)
        late = (*updates.rechecks, *recipe.after, *reloads)
        self._needed.update(slot for step in late for slot in reads(step))
        self._needed.update(place.holder for place in updates.places)
        self._needed.update(slot for each in rounds for s in each.others for slot in reads(s))
        for number, each in enumerate(rounds):
            self._remembered(each.remembered, rounds[number + 1 :])
            for step in each.others:
                self._step(step)
        self.table, self.guards_end = table, table.position
        self._take_turn(updates)
        inner = executable.forward if isinstance(executable, Bridging) else executable
        # A recheck exits after the run, which must then have changed nothing.
        self._run(recipe, executable, None if updates.rechecks else self._donors(recipe, inner))
        self._effects(recipe, updates, exited=table.keep(sentinels[1]))
        if isinstance(inner, Executable):
            self._recycle(recipe, inner)
        table.emit(walker.give, self._slots[recipe.result])

        for name, sentinel in zip((Header.MISS, Header.EXITED), sentinels):
            table.words[name] = table.keep(sentinel)
        table.words[Header.ABSENT] = table.keep(r.ABSENT)
        table.words[Header.ARGUMENTS] = table.slots(self._widest)
        table.words[Header.HELD] = table.slots(self._held)

    def _out(self, slot: r.Slot) -> int:
        """Return the place in the frame of a slot that a step is about to fill."""
        self._held += 1
        if (place := self._slots.get(slot)) is None:
            frame = self._table.frame
            place = self._slots[slot] = len(frame)
            frame.append(0)
        return place

    def _constant(self, slot: r.Slot, value: Any) -> None:
        self._known[slot] = value
        self._slots[slot] = self._table.constant(value)

    def _gathering(self, instruction: Instruction, *operands: int, of: Sequence[r.Slot]) -> None:
        self._widest = max(self._widest, len(of))
        self._table.emit(instruction, *operands, tail=[self._slots[slot] for slot in of])

    def _fold(self, step: r.Step) -> bool:
        """Load a step's result now if it is a constant, and return whether it was."""
        if type(step) is r.Known:
            self._constant(step.out, step.value)
            return True
        if type(step) is r.Namespace:
            # Unlike an instance, neither a class nor a module can be given another dict.
            if isinstance(self._known.get(step.of), (type, types.ModuleType)):
                self._constant(step.out, namespace(self._known[step.of]))
                return True
        return False

    def _remembered(self, units: Sequence[Remembered], later: Sequence[Round]) -> None:
        """Emit one round's remembered steps, each behind its watches."""
        if not units:
            return
        table, size = self._table, walker.WATCH_WORDS
        counts = [_watch_count(unit.step) for unit in units]
        firsts = list(itertools.accumulate((n * size for n in counts), initial=len(table.frame)))
        table.slots(sum(counts) * size + size)
        readers = collections.defaultdict(list)
        for unit, first in zip(units, firsts):
            for slot in unit.reads:
                readers[slot].append(first)

        def follow(slots: Iterable[r.Slot]) -> None:
            edges = []
            for slot in filter(readers.__contains__, slots):
                edges += [(self._slots[slot], table.slots(), at) for at in readers[slot]]
            if edges:
                table.emit(walker.follow, tail=edges)

        def start_watches(first: int, count: int) -> None:
            failing = array.array("q", (self._zero, 1, table.position))
            table.frame[first : first + count * size] = failing * count

        loaded = [slot for unit in units for slot in unit.loads]
        follow(sorted(readers.keys() - loaded - self._known.keys()))
        for unit, first, count in zip(units, firsts, counts):
            table.emit(walker.watch, first)
            start_watches(first, count)
            for step in (unit.step, *unit.checks):
                self._step(step)
            if not readers.keys().isdisjoint(unit.loads):
                follow(unit.loads)
            self._remember(unit.step, first)
        table.emit(walker.watch, firsts[-1])
        start_watches(firsts[-1], 1)

        looked_into = {s for each in later for unit in each.remembered for s in unit.reads}
        held = [slot for slot in loaded if slot in self._needed or slot in looked_into]
        table.emit(walker.hold, tail=[self._out(slot) for slot in held])

    def _remember(self, step: r.Step, first: int) -> None:
        """Emit what sets a step's watches once the step has passed."""
        emit, slots = self._table.emit, self._slots
        if type(step) is r.Entries or type(step) is r.Fields:
            emit(walker.remember, first, slots[step.of], tail=[dicts.TAG])
        elif type(step) is r.Namespace:
            emit(walker.remember_namespace, first, slots[step.of], slots[step.out])
        elif type(step) is r.TypeIs:
            emit(walker.remember, first, slots[step.of], tail=[python.TYPE])
        elif type(step) is r.Attribute and (member := self._member(step.descriptor)):
            emit(walker.remember, first, slots[step.of], tail=[python.TYPE, member.offset])
        elif type(step) is r.Items:
            emit(walker.remember_items, first, slots[step.of], len(step.outs))
        else:  # It reads no memory, so it watches a word that never changes.
            emit(walker.remember, first, self._table.constant(None), tail=[python.TYPE])

    def _step(self, step: Any) -> None:
        emit, slots, kind = self._table.emit, self._slots, type(step)
        self.steps.append(step)
        self.starts.append(len(self._table.words))
        if kind is r.Entries:
            outs = [
                (self._out(key), self._out(value)) for key, value in zip(step.keys, step.values)
            ]
            emit(walker.entries, slots[step.of], tail=outs)
        elif kind is r.Attribute:
            self._attribute(step)
        elif kind is r.Namespace:
            emit(walker.namespace, self._out(step.out), slots[step.of])
        elif kind is r.Fields:
            self._fields(step)
        elif kind is r.Items:
            emit(walker.items, slots[step.of], tail=[self._out(out) for out in step.outs])
        elif kind is r.Known:
            self._constant(step.out, step.value)
        elif kind is r.Apply:
            self._apply(step)
        elif kind is r.Pack:
            self._gathering(walker.pack, self._out(step.out), step.kind is list, of=step.items)
        else:
            self._check(step)

    def _check(self, step: Any) -> None:
        emit, keep, slots, kind = self._table.emit, self._table.keep, self._slots, type(step)
        if kind is r.Is:
            emit(walker.is_, slots[step.of], keep(step.value))
        elif kind is r.Equals and isinstance(step.value, float):
            bits = python.float_bits(step.value)
            emit(walker.float_is, slots[step.of], keep(type(step.value)), bits)
        elif kind is r.Equals:
            emit(walker.equals, slots[step.of], keep(step.value))
        elif kind is r.TypeIs:
            emit(walker.type_is, slots[step.of], keep(step.kind))
        elif kind is r.Same:
            emit(walker.same, slots[step.of], slots[step.other])
        elif kind is r.Distinct:
            self._spans(walker.distinct, [spans.Span(slots[s], 0, 1, True) for s in step.slots])
        elif kind is r.TensorIs:
            self._tensor(step)
        else:
            written = [self._span(slot, True) for slot in step.written]
            self._spans(walker.apart, written + [self._span(slot, False) for slot in step.read])

    def _attribute(self, step: r.Attribute) -> None:
        emit, keep, of = self._table.emit, self._table.keep, self._slots[step.of]
        if member := self._member(step.descriptor):
            place = keep(member.owner), member.offset, keep(member.if_null)
            emit(walker.member, self._out(step.out), of, *place)
        elif getter := _type_slot(type(step.descriptor), _DESCRIPTOR_GET):
            emit(walker.attribute, self._out(step.out), of, getter, keep(step.descriptor))
        else:
            raise Unsupported(f"it reads {step.descriptor!r}, which is no descriptor")

    def _fields(self, step: r.Fields) -> None:
        table, of = self._table, self._slots[step.of]
        alike = id(step.watched), *map(id, step.keys)  # Thousands of names may be watched.
        if (absent := self._absent.get(alike)) is None:
            absent = self._absent[alike] = tuple(step.watched.difference(step.keys))
        pairs = [(self._out(out), table.keep(key)) for out, key in zip(step.outs, step.keys)]
        table.emit(walker.fields, of, table.keep(step.watched), table.keep(absent), tail=pairs)

    def _apply(self, step: r.Apply) -> None:
        if step.function is bump_versions and all(arg in self._tensors for arg in step.args):
            self._table.emit(walker.bump_versions, tail=[self._slots[arg] for arg in step.args])
            self._constant(step.out, None)
        elif not step.args and (shortcut := shortcuts.find(step.function)):
            probe, answer = map(self._table.keep, (step.function, shortcut.answer))
            self._table.emit(walker.ask, self._out(step.out), probe, answer, tail=shortcut.readings)
        elif step.function is accumulators.are_hooked and set(step.args) <= self._tensors.keys():
            found, leaves = accumulators.offsets(), [self._slots[arg] for arg in step.args]
            self._table.emit(walker.unhooked, found.node, *found.hooks, tail=leaves)
            self._constant(step.out, False)
        elif descriptor := _assigned_by(step):
            setter = _type_slot(type(descriptor), _DESCRIPTOR_SET)
            operands = (self._slots[arg] for arg in step.args)
            self._table.emit(walker.assign, setter, self._table.keep(descriptor), *operands)
            self._constant(step.out, None)
        else:
            function = self._table.keep(step.function)
            self._gathering(walker.apply, self._out(step.out), function, of=step.args)

    def _tensor(self, step: r.TensorIs) -> None:
        table, type_ = self._table, step.type
        self._tensors[step.of] = type_
        unusual = type_.opaque or type_.number or type_.conj or type_.neg
        if unusual or not issubclass(step.kind, torch.Tensor):
            table.emit(walker.miss)
            return
        operands = table.keep(step.kind), table.block(spec(type_, step.inference, step.symbolic))
        table.emit(walker.tensor_is, self._slots[step.of], *operands, step.requires_grad)

    def _span(self, slot: r.Slot, written: bool) -> spans.Span:
        type_ = self._tensors[slot]
        itemsize = type_.dtype.itemsize
        if not isinstance(type_.extent, int):
            return spans.Span(self._slots[slot], -itemsize, 1, written)
        return spans.Span(self._slots[slot], itemsize, type_.extent * itemsize, written)

    def _spans(self, instruction: Instruction, found: list[spans.Span]) -> None:
        block = spans.block(found)
        self._table.keep(block)
        self._table.emit(instruction, address(block))

    def _take_turn(self, updates: Updates) -> None:
        keys = [(self._slots[slot], True, 0) for slot in updates.tensors]
        keys += [
            (self._slots[place.holder], False, _salt(place.name) + turns.COMMUTES * place.commutes)
            for place in updates.places
        ]
        if keys:
            commute = all(salt & turns.COMMUTES for _, _, salt in keys)
            kind = turns.Kind.SUMS if commute else turns.Kind.REPLAY
            self._table.emit(walker.take_turn, kind, tail=keys)

    def _effects(self, recipe: r.Recipe, updates: Updates, exited: int) -> None:
        emit = self._table.emit
        if updates.rechecks:
            emit(walker.fail_with, exited)
            for step in updates.rechecks:
                self._step(step)
            emit(walker.fail_with, 0)
        for step in recipe.after:
            if isinstance(step, r.Apply) and (found := updates.sums.get(step.out)):
                for load in found.current:
                    self._step(load)
                (current,) = loads(found.current[-1])
                operands = [self._slots[slot] for slot in (step.args[-1], found.old, current)]
                self._held += 1  # the difference
                emit(walker.rebase, self._out(current), *operands)
                step = replace(step, args=(*step.args[:-1], current))
            self._step(step)

    def _donors(self, recipe: r.Recipe, executable: Callable[..., Any]) -> int | None:
        """Offer the large gradients that outputs replace, if any. Return the slot of the tuple."""
        if not (isinstance(executable, Executable) and executable.plan):
            return None
        large = donations.large_outputs(executable.plan)
        offered = {
            n: [self._slots[s] for s in pair] for n, pair in _replaced(recipe).items() if n in large
        }
        if not offered:
            return None
        out, none = self._table.slots(), self._table.constant(None)
        numbers = range(len(executable.plan.outputs))
        items = [slot for n in numbers for slot in offered.get(n, (none, none))]
        self._held, self._widest = self._held + 1, max(self._widest, len(items))
        self._table.emit(walker.pack, out, False, tail=items)
        return out

    def _run(self, recipe: r.Recipe, executable: Any, donors: int | None) -> None:
        table, arguments = self._table, [self._slots[slot] for slot in recipe.inputs]
        ints = {s.of for s in recipe.before if isinstance(s, r.TypeIs) and s.kind is int}
        for slot in ints.intersection(recipe.inputs):
            table.emit(walker.fits, self._slots[slot])
        if type(executable) is CpuExecutable:
            self._require_agreement(recipe, executable)
            table.keep(executable.state)
            operands = executable.entry, executable.state[0], donors or table.constant(None)
            table.emit(walker.run_native, *operands, tail=arguments)
        else:
            if donors:
                executable, arguments = executable.call_with, [donors, *arguments]
            self._held += 2  # what it returns, and that as a tuple
            operands = table.slots(), table.keep(executable), table.keep(Exit)
            table.emit(walker.run_python, *operands, tail=arguments)
        self._widest = max(self._widest, len(arguments))
        table.add_tail([self._out(slot) for slot in recipe.outputs])

    def _recycle(self, recipe: r.Recipe, executable: Executable) -> None:
        """Let a gradient that an output replaces be that output next time, if nothing has it."""
        for number, (old, _) in _replaced(recipe).items():
            if not (executable.plan and (spare := executable.spare_for(number))):
                continue
            type_ = executable.plan.outputs[number].type
            small = 0 < type_.extent * type_.dtype.itemsize <= donations.LEAST_BYTES
            if small and not torch.is_inference_mode_enabled():
                block = self._table.block(spec(type_, inference=False))
                self._table.emit(walker.recycle, self._slots[old], block, spare)

    def _require_agreement(self, recipe: r.Recipe, executable: CpuExecutable) -> None:
        """Raise unless the guards are for the executable's types, which it will not check."""
        plan = executable.plan
        if (len(recipe.inputs), len(recipe.outputs)) != (len(plan.inputs), len(plan.outputs)):
            raise ValueError("the recipe and the executable have different inputs or outputs")
        for slot, given in zip(recipe.inputs, plan.inputs):
            unchecked = not (given.type.number or given.type.opaque)
            if unchecked and self._tensors.get(slot) != given.type:
                raise ValueError(f"the recipe does not guard input {given.index} as {given.type}")


def _replaced(recipe: r.Recipe) -> dict[int, tuple[r.Slot, r.Slot]]:
    """Return by an output's number the `.grad` of no more use that it replaces, and its owner."""
    loaded = {(s.of, s.descriptor): s.out for s in recipe.before if isinstance(s, r.Attribute)}
    outputs = {slot: number for number, slot in enumerate(recipe.outputs)}
    used = {recipe.result, *recipe.inputs, *(slot for s in recipe.after for slot in reads(s))}
    found = {}
    for step in recipe.after:
        if isinstance(step, r.Apply) and _assigned_by(step) is torch.Tensor.grad:
            old, number = loaded.get((step.args[0], torch.Tensor.grad)), outputs.get(step.args[1])
            if not (old is None or number is None or old in used):
                found[number] = old, step.args[0]
    return found


def _assigned_by(step: r.Apply) -> Any:
    """Return the builtin descriptor whose `__set__` a step calls, if it calls one."""
    descriptor = getattr(step.function, "__self__", None)
    is_of_c = type(descriptor) in (types.GetSetDescriptorType, types.MemberDescriptorType)
    is_set = is_of_c and len(step.args) == 2 and step.function.__name__ == "__set__"
    return descriptor if is_set else None


def _salt(name: Any) -> int:
    """Return an even number that tells a key of a dict from most others."""
    is_simple = type(name) is tuple and type(name[0]) in (str, int)
    return hash(name) % 2**60 * 2 if is_simple else 0


def _watch_count(step: r.Step) -> int:
    if isinstance(step, r.Items):
        return 3 + len(step.outs)
    return 2 if isinstance(step, (r.Namespace, r.Attribute)) else 1

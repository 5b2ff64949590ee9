"""Writes a recipe as a table for the walker."""

import collections
import ctypes
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ostinato._torch.runtime import bump_versions
from ostinato.cpu.capi import python
from ostinato.cpu.capi.tensors import spec
from ostinato.cpu.program import Program
from ostinato.cpu.program.machine import Instruction, Table, address
from ostinato.diagnostics import Unsupported
from ostinato.ir import recipe as r
from ostinato.ir.evaluator import namespace
from ostinato.ir.graph import Type
from ostinato.ir.prims import Exit
from ostinato.replay.native import dicts, spans, walker
from ostinato.replay.native.walker import Header

_IMMUTABLE_TYPE = 1 << 8
_IMMUTABLE_VALUES = frozenset(
    {types.NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device}
)
_DESCRIPTOR_GET = 54  # Py_tp_descr_get
_type_slot = python.api("PyType_GetSlot", ctypes.c_void_p, ctypes.py_object, ctypes.c_int)


class Assembler:
    """After `__init__`, `state` is the finished table."""

    def __init__(self, recipe: r.Recipe, program: Callable[..., Any], sentinels: Any) -> None:
        table = self._table = Table(Header.WORDS)
        table.slots(2)
        self._slots = {r.ARGS: walker.ARGS_SLOT, r.KWARGS: walker.KWARGS_SLOT}
        self._known: dict[r.Slot, Any] = {}
        self._tensors: dict[r.Slot, Type] = {}
        self._held = self._widest = 0

        steps, self._settled = _set_apart_settled_checks(recipe.before)
        self._needed = {recipe.result, *recipe.inputs}
        self._needed.update(slot for step in (*steps, *recipe.after) for slot in _reads(step))
        for step in steps:
            self._step(step)
        self._run(recipe, program)
        for step in recipe.after:
            self._step(step)
        table.emit(walker.give, self._slots[recipe.result])

        for name, sentinel in zip((Header.MISS, Header.EXITED), sentinels):
            table.words[name] = table.keep(sentinel)
        table.words[Header.ABSENT] = table.keep(r.ABSENT)
        table.words[Header.ARGUMENTS] = table.slots(self._widest)
        table.words[Header.HELD] = table.slots(self._held)
        self.state = table.finish()

    def _out(self, slot: r.Slot) -> int:
        """The place of a slot that a step is about to fill."""
        self._held += 1
        if slot not in self._slots:
            self._slots[slot] = self._table.slots()
        return self._slots[slot]

    def _constant(self, slot: r.Slot, value: Any) -> None:
        self._known[slot] = value
        self._slots[slot] = self._table.constant(value)

    def _gathering(self, instruction: Instruction, *operands: int, of: Sequence[r.Slot]) -> None:
        self._widest = max(self._widest, len(of))
        self._table.emit(instruction, *operands, tail=[self._slots[slot] for slot in of])

    def _step(self, step: r.Step) -> None:
        emit, keep, slots = self._table.emit, self._table.keep, self._slots
        match step:
            case r.Known():
                self._constant(step.out, step.value)
            case r.Attribute():
                getter = _type_slot(type(step.descriptor), _DESCRIPTOR_GET)
                if not getter:
                    raise Unsupported(f"it reads {step.descriptor!r}, which is no descriptor")
                out = self._out(step.out)
                emit(walker.attribute, out, slots[step.of], getter, keep(step.descriptor))
            case r.Namespace() if isinstance(self._known.get(step.of), type | types.ModuleType):
                # Unlike an instance, neither can be given another dict.
                self._constant(step.out, namespace(self._known[step.of]))
            case r.Namespace():
                emit(walker.namespace, self._out(step.out), slots[step.of])
            case r.Fields() | r.Entries():
                self._dict(step)
            case r.Items():
                emit(walker.items, slots[step.of], tail=[self._out(out) for out in step.outs])
            case r.Apply():
                self._apply(step)
            case r.Pack():
                self._gathering(walker.pack, self._out(step.out), step.kind is list, of=step.items)
            case _:
                self._check(step)

    def _check(self, step: r.Check) -> None:
        emit, keep, slots = self._table.emit, self._table.keep, self._slots
        match step:
            case r.Is():
                emit(walker.is_, slots[step.of], keep(step.value))
            case r.TypeIs():
                emit(walker.type_is, slots[step.of], keep(step.kind))
            case r.Equals() if isinstance(step.value, float):
                bits = python.float_bits(step.value)
                emit(walker.float_is, slots[step.of], keep(type(step.value)), bits)
            case r.Equals():
                emit(walker.equals, slots[step.of], keep(step.value))
            case r.Same():
                emit(walker.same, slots[step.of], slots[step.other])
            case r.Distinct():
                self._spans(walker.distinct, [spans.Span(slots[s], 0, 1, True) for s in step.slots])
            case r.TensorIs():
                self._tensor(step)
            case r.Apart():
                written = [self._span(slot, True) for slot in step.written]
                self._spans(walker.apart, written + [self._span(slot, False) for slot in step.read])

    def _dict(self, step: r.Fields | r.Entries) -> None:
        table, of, outs = self._table, self._slots[step.of], _loaded_by(step)
        places = {out: self._out(out) for out in outs}
        recall = None
        if dicts.has_tags() and (outs or isinstance(step, r.Fields)):
            needed = [(places[out], 0) for out in outs if out in self._needed]
            recall = table.emit(walker.recall, 0, of, 0, table.slots(), tail=needed)
        if isinstance(step, r.Fields):
            absent = tuple(step.watched.difference(step.keys))
            pairs = [(places[out], table.keep(key)) for out, key in zip(outs, step.keys)]
            table.emit(walker.fields, of, table.keep(step.watched), table.keep(absent), tail=pairs)
        else:
            pairs = [(places[key], places[value]) for key, value in zip(step.keys, step.values)]
            table.emit(walker.entries, of, tail=pairs)
        for out in outs:
            for check in self._settled.get(out, ()):
                self._check(check)
        if recall is not None:
            table.emit(walker.remember, recall)
            table.words[recall] = table.position

    def _apply(self, step: r.Apply) -> None:
        if step.function is bump_versions and all(arg in self._tensors for arg in step.args):
            self._table.emit(walker.bump_versions, tail=[self._slots[arg] for arg in step.args])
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
        operands = table.keep(step.kind), table.block(spec(type_, step.inference))
        table.emit(walker.tensor_is, self._slots[step.of], *operands, step.requires_grad)

    def _span(self, slot: r.Slot, written: bool) -> spans.Span:
        type_ = self._tensors[slot]
        itemsize = type_.dtype.itemsize
        return spans.Span(self._slots[slot], itemsize, type_.extent * itemsize, written)

    def _spans(self, instruction: Instruction, found: list[spans.Span]) -> None:
        block = spans.block(found)
        self._table.keep(block)
        self._table.emit(instruction, address(block))

    def _run(self, recipe: r.Recipe, program: Callable[..., Any]) -> None:
        table = self._table
        ints = {s.of for s in recipe.before if isinstance(s, r.TypeIs) and s.kind is int}
        for slot in ints.intersection(recipe.inputs):
            table.emit(walker.fits, self._slots[slot])
        if type(program) is Program:
            self._require_agreement(recipe, program)
            table.keep(program.state)
            self._gathering(walker.run_native, program.entry, program.state[0], of=recipe.inputs)
        else:
            self._held += 2  # what it returns, and that as a tuple
            operands = table.slots(), table.keep(program), table.keep(Exit)
            self._gathering(walker.run_python, *operands, of=recipe.inputs)
        table.add_tail([self._out(slot) for slot in recipe.outputs])

    def _require_agreement(self, recipe: r.Recipe, program: Program) -> None:
        """The program will take its tensors unchecked, so the guards must be for its types."""
        plan = program.plan
        if (len(recipe.inputs), len(recipe.outputs)) != (len(plan.inputs), len(plan.outputs)):
            raise ValueError("the recipe and the program have different inputs or outputs")
        for slot, given in zip(recipe.inputs, plan.inputs):
            unchecked = not (given.type.number or given.type.opaque)
            if unchecked and self._tensors.get(slot) != given.type:
                raise ValueError(f"the recipe does not guard input {given.index} as {given.type}")


def _loaded_by(step: r.Fields | r.Entries) -> tuple[r.Slot, ...]:
    return step.outs if isinstance(step, r.Fields) else (*step.keys, *step.values)


def _set_apart_settled_checks(
    steps: Sequence[r.Step],
) -> tuple[list[r.Step], dict[r.Slot, list[r.Check]]]:
    """The other steps; and by slot, the checks that hold while a dict holds the same objects."""
    others: list[r.Step] = []
    settled = collections.defaultdict(list)
    from_dicts: set[r.Slot] = set()
    for step in steps:
        if isinstance(step, r.Fields | r.Entries):
            from_dicts.update(_loaded_by(step))
        if _is_settled(step) and step.of in from_dicts:
            settled[step.of].append(step)
        else:
            others.append(step)
    return others, settled


def _is_settled(step: Any) -> bool:
    """Whether this is a check that an object which passes it once will always pass."""
    if isinstance(step, r.TypeIs):  # Other objects may be given another `__class__`.
        return bool(step.kind.__flags__ & _IMMUTABLE_TYPE) and step.kind is not types.ModuleType
    return isinstance(step, r.Is) or (isinstance(step, r.Equals) and _is_immutable(step.value))


def _is_immutable(value: Any) -> bool:
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(_is_immutable, value))
    return type(value) in _IMMUTABLE_VALUES


def _reads(step: r.Step) -> Iterator[r.Slot]:
    for name in ("of", "other"):
        if hasattr(step, name):
            yield getattr(step, name)
    for name in ("args", "items", "slots", "written", "read"):
        yield from getattr(step, name, ())

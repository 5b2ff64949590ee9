"""Writes a plan, whose kernels are compiled, as a table for the runner."""

import array
import ctypes
import inspect
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ostinato._torch.ambient import keeps_denormals
from ostinato._torch.generator import address as identity
from ostinato._torch.tensor_abi import WORD, is_aten, keys_above_calls, without_frame, word_at
from ostinato.cpu.kernels import Launch, Launches
from ostinato.cpu.target import MAX_THREADS
from ostinato.cpu.tracks import Tracks
from ostinato.diagnostics import Unsupported
from ostinato.ir.graph import Stream, Type, leaves
from ostinato.ir.polynomial import typical
from ostinato.plan.footprints import bytes_in
from ostinato.plan.steps import (
    ArenaSlice,
    Buffer,
    Call,
    Constant,
    Draw,
    Fresh,
    Input,
    Plan,
    Ref,
    Returned,
    Step,
    aligned,
)
from ostinato.runtime import threads
from ostinato.runtime.capi import python
from ostinato.runtime.capi.tensors import spec
from ostinato.runtime.machine import Instruction, Table, address
from ostinato.runtime.plans import donations, pauses, rewinding, runner
from ostinato.runtime.plans.arenas import Arena
from ostinato.runtime.plans.copies import private_copy, remake, retyped
from ostinato.runtime.plans.ranges import RangeEncoder
from ostinato.runtime.plans.runner import NUMBER_KINDS, Header
from ostinato.runtime.plans.sharing import TrackEncoder, spread_draw

#: Consecutive kernels whose operands have this many elements run without the GIL.
LONG_RUN = 1 << 18
_TIMESPEC_WORDS = 2
_SET_GRAD = inspect.getattr_static(torch.Tensor, "grad").__set__

Place = tuple[int, int]  # a slot that holds an address, and an offset in bytes


class PlanEncoder:
    """Encodes a plan. After `__init__`, `state` is the finished table.

    `starts` has the position of each step in the table. If `timed`, a run stores in `clock` the
    seconds and nanoseconds before and after each step.
    """

    def __init__(
        self,
        plan: Plan,
        launches: Launches,
        timed: bool = False,
        table: Table | None = None,
        arena: Arena | None = None,
        tracks: Tracks | None = None,
    ) -> None:
        self.tracks = tracks or Tracks()
        self.starts: list[int] = []
        self.spares: dict[Buffer, int] = {}
        self.clock = array.array("q", [0] * (_TIMESPEC_WORDS * (len(plan.steps) + 1) * timed))
        self._plan, self._launches = plan, launches
        self._table = table or Table(Header.WORDS)
        self._emit = self._table.emit
        self._arena = arena or Arena(max(plan.arena_bytes, self.tracks.arena_bytes))
        self._places: dict[Buffer, Place] = {}
        self._objects: dict[Buffer, int] = {}
        self._specs: dict[Type, int] = {}
        self._ranges = RangeEncoder(plan, self._table)
        self._owned = self._ranges.owned
        self._temporaries: list[int] = []
        self._widest = 0
        self._has_threads = threads.can_start()
        self._table.keep(threads.ledger)
        self._grad: bool | None = None
        #: By their identities: the logs of generators, and the states of those that can have none.
        self._logs: dict[int, int] = {}
        self._states: list[tuple[torch.Generator | Stream, int]] = []
        self._pauses = pauses.choose(plan)
        self._donations = donations.choose(plan, max(self._pauses.steps, default=0))
        self._located = 0  # the address of what a pause checks of the inputs
        self._zero = self._table.slots()
        self._base = self._arena_address(0)
        needs = (aligned(each.scratch) * _most_threads(each) for each in launches.values())
        self._scratch = self._arena_address(self._arena.reserve(max(needs, default=0)))
        runs = {} if timed or not self._has_threads else self.tracks.runs
        self._shared = TrackEncoder(runs, launches, self._table, self._arena)
        self.accounts = self._shared.accounts
        self._encode()
        self.words = self._table.words
        self.words[Header.INPUTS], self.words[Header.OUTPUTS] = len(plan.inputs), len(plan.outputs)
        self.words[Header.ARGUMENTS] = self._table.slots(self._widest)
        self._table.keep((self.clock, {launch.code for launch in launches.values()}))
        self.state = self._table.finish(self._arena.init_frame)

    def _encode(self) -> None:
        plan, table = self._plan, self._table
        self._bind_inputs()
        self._allocate_outputs()
        self._save_generators()
        copies = self._save_inputs()
        self._ranges.start()
        first_step = table.position
        if self._pauses.steps:
            self._emit(runner.pause, self._located)
        for is_call, run in itertools.groupby(plan.steps, lambda step: isinstance(step, Call)):
            (self._calls if is_call else self._kernels)(list(run))
        self._next_step()
        self._emit(runner.give, tail=self._outputs())
        self._emit(runner.stop, tail=self._owned)

        table.words[Header.ON_EXIT] = table.position
        for buffer, index in self._pauses.saved.items():
            skip = self._emit(runner.skip_unless_reached, 0, self.starts[index + 1])
            size = bytes_in(buffer)
            self._emit(runner.copy, *self._places[buffer], *copies[buffer], size)
            table.words[skip] = table.position
        for index, loop in reversed(plan.undo):
            skip = self._emit(runner.skip_unless_reached, 0, self.starts[index + 1])
            self._launch(loop)
            table.words[skip] = table.position
        skip = self._emit(runner.skip_unless_reached, 0, first_step)
        self._restore_generators()
        table.words[skip] = table.position
        self._emit(runner.stop, tail=self._owned)

    def _emit_each(self, instruction: Instruction, items: Sequence[Any]) -> None:
        if items:
            self._emit(instruction, tail=items)

    def _emit_gathering(self, instruction: Instruction, *operands: int, tail: list[Any]) -> None:
        self._widest = max(self._widest, len(tail))
        self._emit(instruction, *operands, tail=tail)

    def _next_step(self) -> None:
        if self.clock:
            offset = len(self.starts) * _TIMESPEC_WORDS * WORD
            self._emit(runner.read_clock, address(self.clock) + offset)
        self.starts.append(self._table.position)
        self._ranges.before(len(self.starts) - 1)
        if len(self.starts) - 1 in self._pauses.steps:
            self._emit(runner.pause, self._located)
        if self._donations and len(self.starts) - 1 == self._donations.step:
            items = [
                (number, self._objects[b], self._places[b][0], self._spec(b.type))
                for number, b in self._donations.outputs.items()
            ]
            self._emit(runner.take_donors, self._table.keep(_SET_GRAD), tail=items)

    # Memory

    def _arena_address(self, offset: int) -> int:
        slot = self._table.slots()
        self._arena.addresses[slot] = offset
        return slot

    def _place(self, ref: Ref) -> Place:
        buffer = ref.buffer
        if isinstance(buffer, ArenaSlice):
            return self._base, buffer.start + ref.byte_offset
        if isinstance(buffer, Constant):
            self._table.keep(buffer.tensor)
            return self._zero, buffer.tensor.data_ptr() + ref.byte_offset
        base, offset = self._places[buffer]
        return base, offset + ref.byte_offset

    def _new_base(self, buffer: Buffer) -> int:
        base = self._table.slots()
        self._places[buffer] = (base, 0)
        return base

    def _unbox(self, buffer: Input | Returned) -> None:
        place = self._places[buffer] = (self._base, self._arena.reserve(WORD))
        self._emit(runner.unbox, self._objects[buffer], NUMBER_KINDS[buffer.type.dtype], *place)

    def _spec(self, type_: Type) -> int:
        if type_ not in self._specs:
            self._specs[type_] = self._table.block(spec(type_))
        return self._specs[type_]

    # Objects

    def _own(self, count: int = 1) -> int:
        """Return the first of `count` new slots, whose objects are released when a run stops."""
        first = self._table.slots(count)
        self._owned += range(first, first + count)
        return first

    def _temporary(self) -> int:
        self._temporaries.append(self._own())
        return self._temporaries[-1]

    def _invoke(self, function: Any, *arguments: int, names: tuple[str, ...] = ()) -> int:
        """Emit a call of a Python callable, and return the slot of its result."""
        out, keep = self._temporary(), self._table.keep
        operands = (out, keep(function), len(arguments) - len(names), keep(names) if names else 0)
        self._emit_gathering(runner.call, *operands, tail=list(arguments))
        return out

    def _object(self, ref: Ref, distinct: bool = False) -> int:
        """Return a slot with `ref` as an object. If `distinct`, never the buffer's own tensor."""
        buffer, type_ = ref.buffer, ref.type
        if type_.number:
            out = self._temporary()
            self._emit(runner.box, out, NUMBER_KINDS[type_.dtype], *self._place(ref))
            return out
        if isinstance(buffer, ArenaSlice):
            if ref not in self._arena.tensors:
                self._arena.tensors[ref] = self._table.slots()
            return self._arena.tensors[ref]
        if isinstance(buffer, Constant):
            whole, whole_type = self._table.constant(buffer.tensor), Type.of(buffer.tensor)
        else:
            whole, whole_type = self._objects[buffer], buffer.type
        if whole_type.number:  # as a 0-dim tensor
            make = partial(torch.tensor, dtype=type_.dtype, device=type_.device)
            whole = self._invoke(make, whole)
        elif type_.opaque or (type_ == whole_type and not ref.offset and not distinct):
            return whole
        elif type_.dtype != whole_type.dtype:
            whole = self._invoke(partial(retyped, type_.dtype), whole)
        out = self._temporary()
        self._emit(runner.view, out, whole, self._spec(type_), ref.offset)
        return out

    def _argument(self, arg: Any, private: bool) -> int:
        if isinstance(arg, Ref):
            slot = self._object(arg)
            reused = not isinstance(arg.buffer, Input | Returned) and not arg.type.number
            return self._invoke(private_copy, slot) if private and reused else slot
        if type(arg) in (list, tuple) and any(isinstance(leaf, Ref) for leaf in leaves(arg)):
            items, out = [self._argument(item, private) for item in arg], self._temporary()
            self._emit_gathering(runner.pack, out, type(arg) is list, tail=items)
            return out
        return self._table.constant(arg)

    # Inputs, outputs and generators

    def _bind_inputs(self) -> None:
        plan = self._plan
        strided = [i for i in plan.inputs if not (i.type.number or i.type.opaque)]
        self._emit_each(runner.check_inputs, [(i.index, self._spec(i.type)) for i in strided])
        self._table.words[Header.START] = self._table.position
        if not keeps_denormals():  # Its constants have been flushed.
            self._emit(runner.require_flushing)
        self._emit_each(runner.prepare_writes, [i.index for i in plan.written if not i.type.opaque])
        located = [(i.index, self._new_base(i), i.type.dtype.itemsize) for i in strided]
        self._emit_each(runner.locate_inputs, located)
        if self._pauses.steps:
            checks = [(i.index, self._spec(i.type), self._places[i][0]) for i in strided]
            self._located = self._table.block([len(checks), *leaves(checks)])
        self._arena.slot = self._table.slots()
        place = self._table.keep(Arena.place)
        self._emit(runner.borrow_arena, self._own(), self._arena.slot, place)

        passed = (ref for step in plan.steps if isinstance(step, Call) for ref in step.refs)
        seen = {ref.buffer for ref in (*plan.outputs, *passed)}
        taken = [i for i in plan.inputs if i.type.number or i in seen]
        self._objects.update({i: self._own() for i in taken})
        self._emit_each(runner.take_inputs, [(i.index, self._objects[i]) for i in taken])
        for buffer in taken:
            if buffer.type.number:
                self._unbox(buffer)

    def _allocate_outputs(self) -> None:
        operands = (launch.operands for launch in self._launches.values())
        buffers = (ref.buffer for ref in itertools.chain(self._plan.outputs, *operands))
        fresh = dict.fromkeys(buffer for buffer in buffers if isinstance(buffer, Fresh))
        self._objects.update({buffer: self._own() for buffer in fresh})
        holders = {buffer: [None] for buffer in fresh}
        self._table.keep(holders)
        self.spares.update((b, word_at(id(holder) + python.ITEMS)) for b, holder in holders.items())
        items = [
            (self._objects[b], self._new_base(b), self._spec(b.type), self.spares[b]) for b in fresh
        ]
        self._emit_each(runner.allocate, items)

    def _outputs(self) -> list[int]:
        # Only the caller knows whether two values of one layout are one object, so none are.
        given, slots = set(), []
        for ref in self._plan.outputs:
            taken = isinstance(ref.buffer, Input) or self._objects.get(ref.buffer) in given
            slots.append(self._object(ref, distinct=taken))
            given.add(slots[-1])
        return slots

    def _save_inputs(self) -> dict[Input, Place]:
        copies = {}
        for buffer in self._pauses.saved:
            size = bytes_in(buffer)
            copies[buffer] = self._base, self._arena.reserve(size)
            self._emit(runner.copy, *copies[buffer], *self._places[buffer], size)
        return copies

    def _save_generators(self) -> None:
        found = {identity(g): g for step in self._plan.steps for g in _generators(step)}
        for key, generator in found.items():
            if words := rewinding.new_log(generator):
                log = self._logs[key] = self._table.slots(rewinding.LOG_WORDS)
                self._table.frame[log : log + len(words)] = array.array("q", words)
                self._table.keep(generator)
                self._emit(runner.save_draws, log)
            else:
                self._states.append((generator, self._invoke(generator.get_state)))
        calls = (step for step in self._plan.steps if isinstance(step, Call))
        for stream in dict.fromkeys(a for call in calls for a in call.args if type(a) is Stream):
            self._states.append((stream, self._invoke(stream.get_state)))
        self._temporaries.clear()

    def _restore_generators(self) -> None:
        for log in self._logs.values():
            self._emit(runner.restore_draws, log)
        for generator, state in self._states:
            self._invoke(generator.set_state, state)

    def _logs_of(self, step: Step) -> list[int]:
        return [self._logs[key] for key in map(identity, _generators(step)) if key in self._logs]

    # Steps

    def _kernels(self, steps: list[Step]) -> None:
        launches = [self._launches[part] for step in steps for part in self.tracks.parts(step)]
        elements = sum(typical(ref.type.numel) for launch in launches for ref in launch.operands)
        is_long = elements >= LONG_RUN or any(launch.spreads for launch in launches)
        if is_long:
            self._emit(runner.release_gil)
        for step in steps:
            self._next_step()
            self._shared.before(len(self.starts) - 1, skip=self._ranges.is_on)
            for part in self.tracks.parts(step):
                self._launch(part)
            self._shared.after(len(self.starts) - 1, self._place, self._logs_of)
        if is_long:
            self._emit(runner.take_gil)
        self._drop(range(len(self.starts) - len(steps), len(self.starts)))

    def _launch(self, step: Step) -> None:
        launch, instruction = self._launches[step], runner.launch
        operands = [launch.address, launch.tasks, self._scratch]
        if isinstance(step, Draw):
            instruction = runner.draw
            operands += self._logs_of(step)
            if launch.spreads and self._has_threads and threads.has_pool():
                instruction = spread_draw
                operands.append(ctypes.addressof(threads.ledger))
        elif launch.spreads and self._has_threads:
            instruction = runner.spread
            is_fixed = int(isinstance(launch.tasks, int))
            operands += [aligned(launch.scratch), ctypes.addressof(threads.ledger), is_fixed]
        places = [self._place(ref) for ref in launch.operands]
        self._emit_gathering(instruction, *operands, tail=places)

    def _calls(self, steps: list[Any]) -> None:
        if self._grad is None:
            self._emit(runner.go_below_autograd, keys_above_calls())
        for step in steps:
            self._next_step()
            self._call(step)
            self._drop([len(self.starts) - 1])

    def _call(self, step: Call) -> None:
        node = step.node
        if node.grad != self._grad:
            self._grad = node.grad
            self._emit(runner.set_grad_mode, node.grad)
        # Other code might keep an operand, and an opaque result might be made of one.
        private = not is_aten(node.op) or any(r and r.type.opaque for r in step.results)
        arguments = [self._argument(arg, private) for arg in (*step.args, *step.kwargs.values())]
        logs, habit = self._logs_of(step), rewinding.DRAWS if node.draws else rewinding.UNKNOWN
        for log in logs:
            self._emit(runner.before_drawing_call, log)
        returned = self._invoke(without_frame(node.op), *arguments, names=tuple(step.kwargs))
        for log in logs:
            self._emit(runner.after_drawing_call, habit, log)
        if not step.results:
            return
        first = self._own(len(step.results))
        self._emit(runner.unpack, first, len(step.results), returned)
        self._temporaries.remove(returned)
        for slot, result in enumerate(step.results, first):
            if result is None:
                self._temporaries.append(slot)
                continue
            self._objects[result] = slot
            if result.type.number:
                self._unbox(result)
            elif not result.type.opaque:
                otherwise = self._table.keep(partial(remake, result.type))
                base = self._new_base(result)
                self._emit(runner.adopt, slot, base, self._spec(result.type), otherwise)

    def _drop(self, steps: Sequence[int]) -> None:
        """Let go of the temporaries, and of the results that nothing needs after these steps."""
        released = (buffer for step in steps for buffer in self._plan.releases.get(step, ()))
        self._emit_each(runner.drop, self._temporaries + [self._objects[b] for b in released])
        self._temporaries.clear()


def _most_threads(launch: Launch) -> int:
    is_known = isinstance(launch.tasks, int)
    return min(launch.tasks, MAX_THREADS) if is_known else MAX_THREADS


def _generators(step: Step) -> list[torch.Generator]:
    """Return the generators that a step may advance. A custom operator may draw undeclared."""
    if not isinstance(step, Call):
        return [torch.default_generator] if isinstance(step, Draw) else []
    node = step.node
    if node.draws and any(r and r.type.device.type not in ("cpu", "meta") for r in step.results):
        raise Unsupported("it draws random numbers on another device", node.source)
    given = [a for a in (*step.args, *step.kwargs.values()) if isinstance(a, torch.Generator)]
    may_draw = node.draws or not is_aten(getattr(node.op, "op", node.op))
    return given or ([torch.default_generator] if may_draw else [])

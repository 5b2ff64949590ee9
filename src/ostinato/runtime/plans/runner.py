"""The instructions of a plan, and the native function that runs a table of them.

Memory is named by a slot that holds an address, and an offset in bytes. A slot that an instruction
fills with an object owns it, until `drop` or `stop`. Any failure goes on at the table's `ON_EXIT`.
"""

import enum
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from ostinato._torch.tensor_abi import layout
from ostinato.cpu import linker
from ostinato.cpu.builder import Builder, Module, Value, f64, i1, i8, i32, i64, ptr, void
from ostinato.runtime import threads
from ostinato.runtime.capi import python, tensors
from ostinato.runtime.capi.python import WORDS, at, known, read
from ostinato.runtime.machine import HEADER_WORDS, InstructionSet, Machine, table_of
from ostinato.runtime.plans import arenas, rewinding

DONE, EXITED, RAISED = range(3)
NUMBER_KINDS = {torch.float64: 0, torch.int64: 1, torch.bool: 2}
_EXCLUDE_KEYS = "_ZN3c104impl23ExcludeDispatchKeyGuardC1ENS_14DispatchKeySetE"
_STOP_EXCLUDING = "_ZN3c104impl23ExcludeDispatchKeyGuardD1Ev"
_GETTID = 186  # a system call
# In nanoseconds, the least and the most between two pauses. Between those it is this many times the
# wait for the GIL, so that a busy Python thread costs the run little.
_SOONEST, _LATEST, _WORK_PER_WAIT = 10_000_000, 200_000_000, 16


class Header(enum.IntEnum):
    """The first words of a plan's table."""

    INPUTS = HEADER_WORDS  # how many
    OUTPUTS = enum.auto()
    START = enum.auto()  # after the checks of the inputs, which follow the header
    ON_EXIT = enum.auto()
    LAST_EXIT = enum.auto()  # the position of the instruction that failed most recently
    ARGUMENTS = enum.auto()  # the first of enough slots for the operands of any instruction
    WORDS = enum.auto()


class Runner(Machine):
    """The machine that runs a plan."""

    def __init__(self, b: Builder) -> None:
        table, self.inputs, self.outputs, start, self.donors = b.args
        super().__init__(b, table, start, if_no_frame=RAISED)
        self.arguments = self.slots + table[Header.ARGUMENTS]
        self.status = b.variable(DONE)
        self.interrupted = b.variable(False)
        self.failed_at = b.variable(0)
        self.thread = b.variable(0)  # this thread's state, while the GIL is released
        self.error = b.stack(i64, 3)  # what is being raised, while the run is undone
        self.key_guard = b.stack(i64, 4)
        self.outer_grad = b.variable(-1, i8)  # the caller's grad mode, while below autograd
        self.keys = b.variable(0)  # those that are excluded there
        self.level = b.variable(-1)  # see `arenas`
        self.next_pause = b.variable(0)

    def fill(self, slot: Value, obj: Value) -> None:
        self.fail_if(obj == 0)
        self.slots[slot] = obj

    def release(self, slot: Value) -> None:
        obj = self.slots[slot]
        with self.b.when(obj != 0):
            self.slots[slot] = 0
            python.decref(obj)

    def operands(self) -> Value:
        """Return the addresses that a tail of `(base, offset)` names."""
        with self.each(2) as (i, base, offset):
            self.arguments[i] = self.slots[base] + offset
        return self.arguments

    def matches(self, obj: Value, spec: Value) -> Value:
        return self.b.call("matches", i8, obj, spec) != 0

    def go_below_autograd(self) -> None:
        self.outer_grad.value = _grad_mode(self.b)
        self.b.call(_EXCLUDE_KEYS, void, self.key_guard, self.keys.value)

    def return_to_callers_mode(self) -> None:
        with self.b.when(self.outer_grad.value >= 0):
            self.b.call(_STOP_EXCLUDING, void, self.key_guard)
            set_grad_mode.emit(self, self.outer_grad.value.to(i64))

    def run_handlers(self, inputs: Value) -> None:
        """Handle signals in the caller's mode. `inputs` is a tail of `(index, spec, base)`."""
        b, grad = self.b, _grad_mode(self.b)
        self.return_to_callers_mode()
        raised = b.call("PyErr_CheckSignals", i32) != 0
        with b.when(self.outer_grad.value >= 0):
            self.go_below_autograd()
            set_grad_mode.emit(self, grad.to(i64))
        self.interrupted.value = raised
        with b.loop(inputs[0]) as i:
            index, spec, base = (inputs[1 + 3 * i + k] for k in range(3))
            tensor, moved, stayed = self.inputs[index], b.label(), b.label()
            b.jump_if(~self.matches(tensor, spec), moved)
            itemsize = spec.to(WORDS)[tensors.Spec.ITEMSIZE]
            b.jump_if(tensors.data(tensor, itemsize) == self.slots[base], stayed)
            b.place(moved)
            # Its old memory may be gone, so the run fails as if at its start, and undoes nothing.
            self.current.value = self.table
            b.jump(self.failure)
            b.place(stayed)
        self.fail_if(raised)


def _grad_mode(b: Builder) -> Value:
    return b.call("aoti_torch_grad_mode_is_enabled", i8)


INSTRUCTIONS = InstructionSet()
instruction = INSTRUCTIONS.define

# Inputs and outputs


@instruction
def check_inputs(m: Runner) -> None:
    with m.each(2) as (_, index, spec):
        m.fail_if(~m.matches(m.inputs[index], spec))


@instruction
def require_flushing(m: Runner) -> None:
    m.fail_if(~threads.flushes_denormals(m.b))


@instruction
def prepare_writes(m: Runner) -> None:
    with m.each() as (_, index), m.b.when(tensors.is_lazy(m.inputs[index]), likely=False):
        m.fail_if(~tensors.materialise(m.inputs[index]))


@instruction
def locate_inputs(m: Runner) -> None:
    with m.each(3) as (_, index, base, itemsize):
        m.slots[base] = tensors.data(m.inputs[index], itemsize)


@instruction
def borrow_arena(m: Runner, out: Value, handle: Value, place: Value) -> None:
    """Take a level until `stop`, and fill the slots that point into its block."""
    b, taken, level = m.b, m.b.symbol(arenas.TAKEN).to(WORDS), m.b.variable(0)
    with b.while_(lambda: taken[level.value] != 0):
        level.value += 1
        m.fail_if(level.value == arenas.LEVELS)
    taken[level.value], m.level.value = sys.maxsize, level.value  # until its size is known
    placements, arena = (python.tuple_items(m.slots[handle])[k] for k in range(2))
    m.fill(out, key := b.call("PyLong_FromLong", i64, level.value))
    found = b.variable(b.call("PyDict_GetItemWithError", i64, placements, key))
    with b.branch(found.value != 0, likely=True) as (placed, unplaced):
        with placed:
            python.incref(found.value)
        with unplaced:
            found.value = python.call(place, arena, key)
    m.release(out)
    m.fill(out, found.value)
    words = python.as_int(python.tuple_items(found.value)[0]).to(WORDS)
    taken[level.value] = words[0]
    with b.loop(words[1]) as i:
        m.slots[words[2 + 2 * i]] = words[3 + 2 * i]


@instruction
def copy(m: Runner, to: Value, to_offset: Value, of: Value, offset: Value, size: Value) -> None:
    m.b.copy((m.slots[to] + to_offset).to(ptr), (m.slots[of] + offset).to(ptr), size)


@instruction
def take_inputs(m: Runner) -> None:
    with m.each(2) as (_, index, out):
        m.slots[out] = python.incref(m.inputs[index])


@instruction
def allocate(m: Runner) -> None:
    """Make each output, unless its `spare` points to an unshared tensor and not to None."""
    b = m.b
    with m.each(4) as (_, out, base, spec, spare):
        with b.branch(read(spare) == python.none(b)) as (new, used):
            with new:
                m.fill(out, tensors.empty(spec))
            with used:
                m.slots[out] = read(spare)
                at(spare).store(python.incref(python.none(b)))
        m.slots[base] = tensors.data(m.slots[out], 0)


@instruction
def take_donors(m: Runner, set_grad: Value) -> None:
    """Take each donor that will do from its owner, in place of an output that is untouched yet."""
    b, (count, words), had_gil = m.b, m.tail(4), m.thread.value == 0
    with b.when(m.donors != python.none(b)):
        take_gil.emit(m)
        with b.loop(count) as i:
            number, out, base, spec = (words[4 * i + k] for k in range(4))
            donor, owner = (python.tuple_items(m.donors)[2 * number + k] for k in range(2))
            # The caller holds it, and so does the tuple.
            with b.when(tensors.renew(donor, spec, holders=2, replacing=m.slots[out])):
                python.xdecref(python.call(set_grad, owner, python.none(b)))
                b.call("PyErr_Clear", void)  # It is too late to exit.
                m.release(out)
                m.slots[out], m.slots[base] = python.incref(donor), tensors.data(donor, 0)
                m.next_pause.value = sys.maxsize
        with b.when(~had_gil):
            release_gil.emit(m)


@instruction
def view(m: Runner, out: Value, tensor: Value, spec: Value, offset: Value) -> None:
    m.fill(out, tensors.view(m.slots[tensor], spec, offset))


@instruction
def give(m: Runner) -> None:
    with m.each() as (i, slot):
        m.outputs[i] = python.incref(m.slots[slot])


# Numbers


@instruction
def unbox(m: Runner, slot: Value, kind: Value, base: Value, offset: Value) -> None:
    b, number, cell = m.b, m.slots[slot], m.slots[base] + offset
    found = read(number, python.TYPE)
    with b.switch(kind) as case:
        with case(NUMBER_KINDS[torch.float64]):
            m.fail_if(found != known(b, "PyFloat_Type"))
            at(cell).store(read(number, python.FLOAT_BITS))
        with case(NUMBER_KINDS[torch.int64]):
            m.fail_if(found != known(b, "PyLong_Type"))
            value, fits = python.as_int64(number)
            m.fail_if(~fits)
            at(cell).store(value)
        with case():
            m.fail_if(found != known(b, "PyBool_Type"))
            at(cell, 0, i1).store(number == python.boolean(b.value(True)))


@instruction
def box(m: Runner, out: Value, kind: Value, base: Value, offset: Value) -> None:
    b, cell = m.b, m.slots[base] + offset
    with b.switch(kind) as case:
        with case(NUMBER_KINDS[torch.float64]):
            m.fill(out, b.call("PyFloat_FromDouble", i64, read(cell, 0, f64)))
        with case(NUMBER_KINDS[torch.int64]):
            m.fill(out, b.call("PyLong_FromLongLong", i64, read(cell)))
        with case():
            m.fill(out, python.incref(python.boolean(read(cell, 0, i1))))


# Kernels


@instruction
def launch(m: Runner, kernel: Value, tasks: Value, scratch: Value) -> None:
    m.fail_if(m.b.call(kernel, i32, m.operands(), 0, tasks, m.slots[scratch]) != 0)


@instruction
def spread(
    m: Runner,
    kernel: Value,
    tasks: Value,
    scratch: Value,
    each: Value,
    ledger: Value,
    is_fixed: Value,
) -> None:
    if threads.has_pool():
        operands, memory = m.operands(), m.slots[scratch]
        with m.b.branch(tasks == 1) as (alone, shared):
            with alone:
                m.fail_if(m.b.call(kernel, i32, operands, 0, tasks, memory) != 0)
            with shared:
                job = kernel, operands, tasks, memory, each
                m.fail_if(threads.spread(m.b, *job, at(ledger), is_fixed != 0))
    else:
        launch.emit(m, kernel, tasks, scratch)


@instruction
def release_gil(m: Runner) -> None:
    m.thread.value = m.b.call("PyEval_SaveThread", i64)


@instruction
def take_gil(m: Runner) -> None:
    with m.b.when(m.thread.value != 0):
        m.b.call("PyEval_RestoreThread", void, m.thread.value)
        m.thread.value = 0


@instruction
def read_clock(m: Runner, timespec: Value) -> None:
    m.b.call("clock_gettime", i32, m.b.value(time.CLOCK_MONOTONIC, i32), at(timespec))


@instruction
def pause(m: Runner, inputs: Value) -> None:
    """If it is time, let signal handlers run. The first pause only starts the clock."""
    b, now = m.b, threads.now(m.b)
    with b.when(m.next_pause.value == 0):
        m.next_pause.value = now + _SOONEST
    with b.when(now >= m.next_pause.value, likely=False):
        waited, had_gil = b.variable(0), m.thread.value == 0
        # Only the main thread handles signals, so no other takes the GIL for them.
        with b.when(had_gil | (b.call("syscall", i64, _GETTID).to(i32) == b.call("getpid", i32))):
            take_gil.emit(m)
            waited.value = threads.now(b) - now
            m.run_handlers(at(inputs))
            with b.when(~had_gil):
                release_gil.emit(m)
        interval = b.min(b.max(waited.value * _WORK_PER_WAIT, _SOONEST), _LATEST)
        m.next_pause.value = threads.now(b) + interval


# Draws. A `log` is the first of the slots in which `rewinding` keeps track of a generator.


@instruction
def save_draws(m: Runner, log: Value) -> None:
    rewinding.save(m.slots + log)


@instruction
def draw(m: Runner, kernel: Value, tasks: Value, scratch: Value, log: Value) -> None:
    operands = m.operands()
    with rewinding.drawing(m.slots + log):
        failed = m.b.call(kernel, i32, operands, 0, tasks, m.slots[scratch]) != 0
    m.fail_if(failed)


@instruction
def before_drawing_call(m: Runner, log: Value) -> None:
    rewinding.before_call(m.slots + log)


@instruction
def after_drawing_call(m: Runner, habit: Value, log: Value) -> None:
    """Log what a call drew. The instruction rewrites its `habit` with what it learns."""
    rewinding.after_call(m.slots + log, m.current.value + 1)


@instruction
def restore_draws(m: Runner, log: Value) -> None:
    rewinding.restore(m.slots + log)


# Calls


@instruction
def go_below_autograd(m: Runner, keys: Value) -> None:
    m.keys.value = keys
    m.go_below_autograd()


@instruction
def set_grad_mode(m: Runner, enabled: Value) -> None:
    m.b.call("aoti_torch_grad_mode_set_enabled", void, enabled)


@instruction
def pack(m: Runner, out: Value, is_list: Value) -> None:
    m.fill(out, python.pack(is_list != 0, m.arguments, m.gather(m.arguments)))


@instruction
def call(m: Runner, out: Value, function: Value, positional: Value, names: Value) -> None:
    m.gather(m.arguments)
    m.fill(out, python.vectorcall(function, m.arguments, positional, names))


@instruction
def unpack(m: Runner, first: Value, count: Value, tree: Value) -> None:
    """Replace nested lists and tuples with their `count` leaves."""
    found = m.b.call("flatten", i64, m.slots[tree], m.slots + first, 0, count, 0)
    m.release(tree)
    m.fail_if(found != count)


@instruction
def adopt(m: Runner, slot: Value, base: Value, spec: Value, remake: Value) -> None:
    """Make sure that a result has its recorded type, and memory that nothing else can reach."""
    b, found, adopted = m.b, m.slots[slot], m.b.label()
    with b.when((read(found, python.TYPE) == tensors.tensor_class(b)) & m.matches(found, spec)):
        b.jump_if(tensors.is_unshared(found) & ~tensors.is_lazy(found), adopted)
    m.fill(slot, python.call(remake, found))
    python.xdecref(found)
    m.fail_if(~m.matches(m.slots[slot], spec))
    b.place(adopted)
    m.slots[base] = tensors.data(m.slots[slot], spec.to(WORDS)[tensors.Spec.ITEMSIZE])


@instruction
def drop(m: Runner) -> None:
    with m.each() as (_, slot):
        m.release(slot)


# Ending


@instruction
def skip_unless_reached(m: Runner, otherwise: Value, position: Value) -> None:
    """Jump over an undo if the run failed before `position`."""
    with m.b.when(m.failed_at.value < position):
        m.go_to(otherwise)


@instruction
def stop(m: Runner) -> None:
    b = m.b
    drop.emit(m)
    m.return_to_callers_mode()
    with b.when(m.level.value >= 0):
        taken, needed = (
            b.symbol(s).to(WORDS) + m.level.value for s in (arenas.TAKEN, arenas.NEEDED)
        )
        needed[0], taken[0] = b.max(needed[0], taken[0]), 0
    with b.when(m.status.value != DONE, likely=False):
        m.table[Header.LAST_EXIT] = m.failed_at.value
        b.call("PyErr_Restore", void, m.error[0], m.error[1], m.error[2])
    m.leave(m.status.value)


def _define_run(module: Module) -> None:
    """Define `run`, which returns a status. With `DONE`, its outputs are new references."""
    with module.function("run", i64, [WORDS, WORDS, WORDS, i64, i64]) as b:
        m, walking = Runner(b), b.label()
        b.place(walking)
        m.walk(INSTRUCTIONS)
        b.place(m.failure)
        take_gil.emit(m)
        is_exit = b.variable(False)
        with b.when(~m.interrupted.value):
            is_exit.value = python.clear_failure(b)
        with b.branch(m.status.value == DONE) as (first, while_undoing):
            with first:
                m.status.value = b.select(is_exit.value, EXITED, RAISED)
                m.failed_at.value = m.position
                b.call("PyErr_Fetch", void, m.error, m.error + 1, m.error + 2)
                m.go_to(m.table[Header.ON_EXIT])
            with while_undoing:  # the cursor is past what failed, so the rest is still undone
                b.call("PyErr_Clear", void)
        b.jump(walking)


def _define_builtin(module: Module) -> None:
    """Define `run_checked(donors, *inputs)`, which returns the outputs or where it exited."""
    with module.function("run_checked", i64, [i64, WORDS, i64]) as b:
        state, given, count = b.args
        table = table_of(state)
        with b.when(count != 1 + table[Header.INPUTS]):
            python.raise_(b, "PyExc_TypeError", "a program got the wrong number of inputs")
            b.ret(0)
        outputs = b.call("PyList_New", i64, table[Header.OUTPUTS])
        with b.when(outputs == 0):
            b.ret(0)
        # Until it is filled, `gc.get_objects` must not find it.
        b.call("PyObject_GC_UnTrack", void, outputs)
        places = python.list_items(outputs)
        status = b.call("run", i64, table, given + 1, places, Header.WORDS.value, given[0])
        b.call("PyObject_GC_Track", void, outputs)
        with b.when(status == DONE):
            b.ret(outputs)
        python.xdecref(outputs)
        with b.when(status == RAISED):
            b.ret(0)
        b.ret(b.call("PyLong_FromLongLong", i64, table[Header.LAST_EXIT]))


def _generate(module: Module) -> None:
    threads.define_worker(module)
    for define in (tensors.define_matches, python.define_flatten, _define_run, _define_builtin):
        define(module)


def compile_glue(name: str, generate: linker.Generator) -> linker.Code:
    """Compile code that depends only on this interpreter and this torch."""
    python.verify()
    return linker.compile((name, sys.hexversion, str(torch.__version__), layout()), generate)


@functools.cache
def load() -> tuple[int, Callable[[tuple[Any, ...]], Any]]:
    """Compile the runner. Return the address of `run`, and what makes `run_checked` builtins."""
    code = compile_glue("program runner", _generate)
    return code.address("run"), python.builtin_maker(code, "run_checked", python.FASTCALL)

"""The instructions of a recipe, and the builtin that walks a table of them.

Slots borrow. Each object that is loaded also gets a reference on the frame's stack of held objects,
so nothing that Python code does meanwhile can free it; leaving pops that stack.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any

from ostinato.cpu.builder import Builder, Module, Value, i8, i64, void
from ostinato.cpu.capi import python, tensors
from ostinato.cpu.capi.python import WORDS, known, read
from ostinato.cpu.program import runner
from ostinato.cpu.program.machine import HEADER_WORDS, InstructionSet, Machine, table_of
from ostinato.replay.native import dicts, spans

ARGS_SLOT, KWARGS_SLOT = 1, 2


class Header(enum.IntEnum):
    MISS = HEADER_WORDS  # the sentinels
    EXITED = enum.auto()
    ABSENT = enum.auto()
    ARGUMENTS = enum.auto()  # the first of enough slots for the operands of any instruction
    HELD = enum.auto()  # the first of the slots of the stack
    WORDS = enum.auto()


class Walker(Machine):
    """A failure is a miss until the program starts, and an error from then on."""

    def __init__(self, b: Builder, table: Value) -> None:
        super().__init__(b, table, Header.WORDS.value, if_no_frame=0)
        self.arguments = self.slots + table[Header.ARGUMENTS]
        self.bottom = self.slots + table[Header.HELD]
        self.top = b.variable(self.bottom)
        self.started = b.variable(False)
        self.result = b.variable(0)
        self.end = b.label()

    def keep(self, out: Value, reference: Value) -> None:
        """Fill a slot with a new reference."""
        self.slots[out] = self.top.value[0] = reference
        self.top.value += 1

    def load(self, out: Value, obj: Value) -> None:
        self.keep(out, python.incref(obj))

    def fill(self, out: Value, reference: Value) -> None:
        self.fail_if(reference == 0)
        self.keep(out, reference)

    def give(self, obj: Value) -> None:
        self.result.value = python.incref(obj)
        self.b.jump(self.end)

    def dict_in(self, slot: Value) -> Value:
        self.fail_if(~python.has_flag(self.slots[slot], python.DICT_FLAG))
        return self.slots[slot]


INSTRUCTIONS = InstructionSet()
instruction = INSTRUCTIONS.define

# Loads


@instruction
def attribute(m: Walker, out: Value, of: Value, getter: Value, descriptor: Value) -> None:
    b, owner = m.b, m.slots[of]
    found = b.variable(b.call(getter, i64, descriptor, owner, read(owner, python.TYPE)))
    with b.when(found.value == 0, likely=False):
        errors = (read(known(b, name)) for name in ("PyExc_AttributeError", "PyExc_ValueError"))
        m.fail_if(~functools.reduce(Value.__or__, map(python.error_is, errors)))
        b.call("PyErr_Clear", void)
        found.value = python.incref(m.table[Header.ABSENT])
    m.keep(out, found.value)


@instruction
def namespace(m: Walker, out: Value, of: Value) -> None:
    m.fill(out, dicts.namespace(m.slots[of]))


@instruction
def fields(m: Walker, of: Value, watched: Value, absent: Value) -> None:
    b, table = m.b, m.dict_in(of)
    present = m.cursor.value[0]
    with m.each(2) as (_, out, key):
        found = dicts.lookup(table, key)
        m.fail_if(found == 0)
        m.load(out, found)
    with b.when(read(table, python.SIZE) != present):
        m.fail_if(b.call(dicts.HOLDS_NO_MORE, i8, table, present, watched, absent) == 0)


@instruction
def entries(m: Walker, of: Value) -> None:
    table = m.dict_in(of)
    m.fail_if(read(table, python.SIZE) != m.cursor.value[0])
    walk = dicts.Walk(table)
    with m.each(2) as (_, key, value):
        m.fail_if(~walk.advance())
        m.load(key, walk.key)
        m.load(value, walk.value)


@instruction
def items(m: Walker, of: Value) -> None:
    sequence = m.slots[of]
    m.fail_if(~python.has_flag(sequence, python.LIST_FLAG | python.TUPLE_FLAG))
    m.fail_if(read(sequence, python.SIZE) != m.cursor.value[0])
    found = python.items(sequence)
    with m.each() as (i, out):
        m.load(out, found[i])


@instruction
def apply(m: Walker, out: Value, function: Value) -> None:
    m.fill(out, python.vectorcall(function, m.arguments, m.gather(m.arguments)))


@instruction
def pack(m: Walker, out: Value, is_list: Value) -> None:
    m.fill(out, python.pack(is_list != 0, m.arguments, m.gather(m.arguments)))


# What was loaded from a dict, and found of it, holds for as long as the dict keeps its tag.


@instruction
def recall(m: Walker, end: Value, of: Value, tag: Value, seen: Value) -> None:
    """Load the tail's `(out, object)` and go to `end`, or note the dict's new tag in `seen`."""
    now = dicts.tag(m.slots[of])
    with m.b.branch(now == tag, likely=True) as (unchanged, changed):
        with unchanged:
            with m.each(2) as (_, out, obj):
                m.load(out, obj)
            m.go_to(end)
        with changed:
            m.slots[seen] = now
            m.tail(2)


@instruction
def remember(m: Walker, position: Value) -> None:
    """Update the `recall` whose operands are at `position`."""
    _, _, tag, seen, count, pairs = (m.table + position + i for i in range(6))
    tag[0] = m.slots[seen[0]]
    with m.b.loop(count[0]) as i:
        pairs[2 * i + 1] = m.slots[pairs[2 * i]]


# Checks


@instruction
def miss(m: Walker) -> None:
    m.b.jump(m.failure)


@instruction
def is_(m: Walker, of: Value, value: Value) -> None:
    m.fail_if(m.slots[of] != value)


@instruction
def same(m: Walker, of: Value, other: Value) -> None:
    m.fail_if(m.slots[of] != m.slots[other])


@instruction
def type_is(m: Walker, of: Value, kind: Value) -> None:
    m.fail_if(read(m.slots[of], python.TYPE) != kind)


@instruction
def float_is(m: Walker, of: Value, kind: Value, bits: Value) -> None:
    type_is.emit(m, of, kind)
    m.fail_if(read(m.slots[of], python.FLOAT_BITS) != bits)


@instruction
def equals(m: Walker, of: Value, value: Value) -> None:
    with m.b.when(m.slots[of] != value):
        type_is.emit(m, of, read(value, python.TYPE))
        m.fail_if(~python.equal(m.slots[of], value))


@instruction
def fits(m: Walker, of: Value) -> None:
    m.fail_if(~python.as_int64(m.slots[of])[1])


@instruction
def tensor_is(m: Walker, of: Value, kind: Value, spec: Value, requires_grad: Value) -> None:
    type_is.emit(m, of, kind)
    m.fail_if(~tensors.matches(m.slots[of], spec))
    m.fail_if(tensors.requires_grad(m.slots[of]) != (requires_grad != 0))


@instruction
def distinct(m: Walker, block: Value) -> None:
    m.fail_if(~spans.apart(block, lambda slot, _: m.slots[slot]))


@instruction
def apart(m: Walker, block: Value) -> None:
    m.fail_if(~spans.apart(block, lambda slot, itemsize: tensors.data(m.slots[slot], itemsize)))


# The program. Two tails follow: the slots of its inputs, and those of its outputs.


@instruction
def run_native(m: Walker, entry: Value, table: Value) -> None:
    b, program = m.b, table.to(WORDS)
    m.started.value = True
    m.gather(m.arguments)
    outputs = m.top.value
    status = b.call(entry, i64, program, m.arguments, outputs, program[runner.Header.START])
    m.fail_if(status == runner.RAISED)
    with b.when(status == runner.EXITED, likely=False):
        m.give(m.table[Header.EXITED])
    with m.each() as (i, out):
        m.keep(out, outputs[i])


@instruction
def run_python(m: Walker, out: Value, program: Value, exit_class: Value) -> None:
    b = m.b
    m.started.value = True
    returned = python.vectorcall(program, m.arguments, m.gather(m.arguments))
    with b.when(returned == 0), b.when(python.error_is(exit_class)):
        b.call("PyErr_Clear", void)
        m.give(m.table[Header.EXITED])
    m.fill(out, returned)
    m.fill(out, b.call("PySequence_Tuple", i64, returned))
    with b.when(read(m.slots[out], python.SIZE) != m.cursor.value[0]):
        python.raise_(b, "PyExc_TypeError", "a program gave the wrong number of outputs")
        b.jump(m.failure)
    outputs = python.tuple_items(m.slots[out])
    with m.each() as (i, slot):
        m.slots[slot] = outputs[i]


# Effects


@instruction
def bump_versions(m: Walker) -> None:
    with m.each() as (_, slot):
        tensors.bump_version(m.slots[slot])


@instruction
def give(m: Walker, slot: Value) -> None:
    m.give(m.slots[slot])


def _define_replay(module: Module) -> None:
    """`replay(args, kwargs)`."""
    with module.function("replay", i64, [i64, WORDS, i64]) as b:
        state, given, count = b.args
        misused = b.label()
        b.jump_if(count != 2, misused, likely=False)
        b.jump_if(~python.has_flag(given[0], python.TUPLE_FLAG), misused, likely=False)
        b.jump_if(~python.has_flag(given[1], python.DICT_FLAG), misused, likely=False)
        m = Walker(b, table_of(state))
        m.slots[ARGS_SLOT], m.slots[KWARGS_SLOT] = given[0], given[1]
        m.walk(INSTRUCTIONS)

        b.place(m.failure)
        with b.when(~m.started.value), b.when(python.clear_exception(b)):
            m.give(m.table[Header.MISS])

        b.place(m.end)
        with b.while_(lambda: m.top.value != m.bottom):
            m.top.value += -1
            python.decref(m.top.value[0])
        m.leave(m.result.value)

        b.place(misused)
        python.raise_(b, "PyExc_TypeError", "an entry takes a tuple and a dict")
        b.ret(0)


def _generate(module: Module) -> None:
    dicts.define_holds_no_more(module)
    spans.define_sweep(module)
    _define_replay(module)


@functools.cache
def load() -> Callable[[tuple[Any, ...]], Any]:
    """What makes a `replay` builtin of a finished table."""
    code = runner.compile_glue("recipe walker", _generate)
    return python.builtin_maker(code, "replay", python.FASTCALL)

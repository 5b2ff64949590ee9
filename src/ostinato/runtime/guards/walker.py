"""The instructions of a recipe, and the builtin that walks a table of them.

Slots borrow. Each object that is loaded also gets a reference on the frame's stack of held objects,
so nothing that Python code does meanwhile can free it; leaving pops that stack. Of what remembered
steps load (see `rounds`), only the objects that other steps use are held.
"""

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

from ostinato._torch.tensor_abi import WORD, layout
from ostinato.cpu.builder import Builder, Module, Operand, Value, i8, i32, i64, void
from ostinato.runtime.capi import python, tensors
from ostinato.runtime.capi.python import WORDS, known, read
from ostinato.runtime.guards import dicts, shortcuts, spans, turns
from ostinato.runtime.machine import HEADER_WORDS, InstructionSet, Machine, table_of
from ostinato.runtime.plans import runner

ARGS_SLOT, KWARGS_SLOT = 1, 2


class Header(enum.IntEnum):
    """The first words of a recipe's table."""

    MISS = HEADER_WORDS  # the sentinels
    EXITED = enum.auto()
    ABSENT = enum.auto()
    ZERO = enum.auto()  # the address of a word that is zero
    ARGUMENTS = enum.auto()  # the first of enough slots for the operands of any instruction
    HELD = enum.auto()  # the first of the slots of the stack
    REPLAYS = enum.auto()  # how many calls it has answered
    LAST_MISS = enum.auto()  # the position of the instruction that failed last
    WORDS = enum.auto()


class Walker(Machine):
    """The machine that runs a recipe. A failure is a miss, or once kernels start an error."""

    def __init__(self, b: Builder, table: Value) -> None:
        self.call, self.changes = turns.take_over(b), turns.changes(b)
        super().__init__(b, table, Header.WORDS.value, if_no_frame=0)
        self.arguments = self.slots + table[Header.ARGUMENTS]
        self.bottom = self.slots + table[Header.HELD]
        self.top = b.variable(self.bottom)
        #: The sentinel that a failure gives, or null if it is an error.
        self.outcome = b.variable(table[Header.MISS])
        self.result = b.variable(0)
        self.end = b.label()

    def keep(self, out: Value, reference: Value) -> None:
        """Fill a slot with a new reference."""
        self.slots[out] = self.top.value[0] = reference
        self.top.value += 1

    def load(self, out: Value, obj: Value) -> None:
        """Fill a slot with a borrowed object, and hold it."""
        self.keep(out, python.incref(obj))

    def fill(self, out: Value, reference: Value) -> None:
        """Fill a slot with the new reference that a call returned, or fail if that is null."""
        self.fail_if(reference == 0)
        self.keep(out, reference)

    def note(self, first: Value, number: Operand, address: Value) -> None:
        """Make one of a step's watches hold for the word that is at `address` now."""
        at = self.slots + first + number * WATCH_WORDS
        at[ADDRESS], at[EXPECTED] = address, read(address)

    def forget(self, watch: Value) -> None:
        """Make a watch fail, so that its step runs again."""
        watch[ADDRESS], watch[EXPECTED] = self.table[Header.ZERO], 1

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
        m.fail_if(~functools.reduce(operator.or_, map(python.error_is, errors)))
        b.call("PyErr_Clear", void)
        found.value = python.incref(m.table[Header.ABSENT])
    m.keep(out, found.value)


@instruction
def member(m: Walker, out: Value, of: Value, owner: Value, offset: Value, if_null: Value) -> None:
    m.fail_if(m.b.call("PyType_IsSubtype", i32, read(m.slots[of], python.TYPE), owner) == 0)
    found = read(m.slots[of], offset)
    m.load(out, m.b.select(found == 0, if_null, found))


@instruction
def namespace(m: Walker, out: Value, of: Value) -> None:
    # The dict may be made only now, which must not start the collector and with it finalisers.
    was_collecting = m.b.call("PyGC_Disable", i32)
    found = dicts.namespace(m.slots[of])
    with m.b.when(was_collecting != 0):
        m.b.call("PyGC_Enable", i32)
    m.fill(out, found)


@instruction
def fields(m: Walker, of: Value, watched: Value, absent: Value) -> None:
    b, table = m.b, m.dict_in(of)
    present = m.cursor.value[0]
    with m.each(2) as (_, out, key):
        found = b.call("PyDict_GetItemWithError", i64, table, key)
        m.fail_if(found == 0)
        m.load(out, found)
    with b.when(read(table, python.SIZE) != present):
        m.fail_if(b.call(dicts.HOLDS_NO_MORE, i8, table, present, watched, absent) == 0)


@instruction
def entries(m: Walker, of: Value) -> None:
    table = m.dict_in(of)
    m.fail_if(read(table, python.SIZE) != m.cursor.value[0])
    cursor = dicts.Cursor(table)
    with m.each(2) as (_, key, value):
        m.fail_if(~cursor.advance())
        m.load(key, cursor.key)
        m.load(value, cursor.value)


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
def ask(m: Walker, out: Value, probe: Value, answer: Value) -> None:
    """Load what a probe says, which is `answer` if the readings of its shortcut hold."""
    b, differences = m.b, m.b.variable(0)
    with m.each(len(shortcuts.Reading._fields)) as (_, function, *rest):
        *arguments, field, other_field, mask, expected = rest
        found = b.variable(arguments[0])
        with b.when(function != 0):
            found.value = b.call(function, i64, *arguments)
        with b.when(field != shortcuts.NO_FIELD):
            address = found.value
            found.value = read(address, field)
            with b.when(other_field != shortcuts.NO_FIELD):
                found.value ^= read(address, other_field)
        differences.value |= (found.value & mask) ^ expected
    with b.branch(differences.value == 0, likely=True) as (as_before, changed):
        with as_before:
            m.slots[out] = answer
        with changed:
            m.fill(out, python.call(probe))


@instruction
def pack(m: Walker, out: Value, is_list: Value) -> None:
    m.fill(out, python.pack(is_list != 0, m.arguments, m.gather(m.arguments)))


# Remembered steps. Each has *watches* in the frame: an address, the word that it held when the step
# last passed, and the position of the step. A watch that never holds ends each round.

ADDRESS, EXPECTED, POSITION, WATCH_WORDS = range(4)


@instruction
def watch(m: Walker, first: Value) -> None:
    """Go to the step of the next watch that fails. The watch fails until that step has passed."""
    at = m.b.variable(m.slots + first)
    with m.b.while_(lambda: read(at.value[ADDRESS]) == at.value[EXPECTED]):
        at.value += WATCH_WORDS
    m.forget(at.value)
    m.go_to(at.value[POSITION])


@instruction
def follow(m: Walker) -> None:
    """Forget each step whose slot now holds another object than when the step last ran."""
    with m.each(3) as (_, slot, last, first), m.b.when(m.slots[slot] != m.slots[last]):
        m.slots[last] = m.slots[slot]
        m.forget(m.slots + first)


@instruction
def hold(m: Walker) -> None:
    """Take references to what remembered steps loaded, for the steps that run at every call."""
    with m.each() as (_, slot):
        m.load(slot, m.slots[slot])


@instruction
def remember(m: Walker, first: Value, of: Value) -> None:
    """Watch the words at these offsets in an object."""
    with m.each() as (i, offset):
        m.note(first, i, m.slots[of] + offset)


@instruction
def remember_namespace(m: Walker, first: Value, of: Value, out: Value) -> None:
    place = python.dict_place(m.slots[of])
    # Where objects of one type differ in size, their dicts lie in different places.
    is_fixed = read(read(m.slots[of], python.TYPE), python.TYPE_ITEMSIZE) == 0
    with m.b.when(is_fixed & (place != 0)), m.b.when(read(place) == m.slots[out]):
        m.note(first, 0, m.slots[of] + python.TYPE)
        m.note(first, 1, place)


@instruction
def remember_items(m: Walker, first: Value, of: Value, count: Value) -> None:
    sequence = m.slots[of]
    found = python.address_of(python.items(sequence))
    m.note(first, 0, sequence + python.TYPE)
    m.note(first, 1, sequence + python.SIZE)
    m.note(first, 2, sequence + m.b.select(count > 0, python.ITEMS, python.SIZE))
    with m.b.loop(count) as i:
        m.note(first, i + 3, found + i * WORD)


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
    """Miss unless an `int` fits in 64 bits."""
    m.fail_if(~python.as_int64(m.slots[of])[1])


@instruction
def tensor_is(m: Walker, of: Value, kind: Value, spec: Value, requires_grad: Value) -> None:
    type_is.emit(m, of, kind)
    m.fail_if(~tensors.matches(m.slots[of], spec))
    m.fail_if(tensors.requires_grad(m.slots[of]) != (requires_grad != 0))


@instruction
def unhooked(m: Walker, node_offset: Value, before: Value, after: Value) -> None:
    """Miss if `accumulators.are_hooked`, which is only ever required to be false."""
    with m.each() as (_, slot):
        meta = read(read(m.slots[slot], layout().impl), layout().autograd)
        with m.b.when(meta != 0), m.b.when((node := read(meta, node_offset)) != 0):
            for hooks in (before, after):
                m.fail_if(read(node, hooks) != read(node, hooks + WORD))


@instruction
def distinct(m: Walker, block: Value) -> None:
    m.fail_if(~spans.apart(block, lambda slot, _: m.slots[slot]))


@instruction
def apart(m: Walker, block: Value) -> None:
    def locate(slot: Value, itemsize: Value) -> Value:
        return tensors.data(m.slots[slot], itemsize)

    m.fail_if(~spans.apart(block, locate, lambda slot: tensors.extent(m.slots[slot])))


# Other threads: see `updates`


@instruction
def take_turn(m: Walker, kind: Value) -> None:
    """Miss unless it is this call's turn at once. A key is an object, or a storage, plus a salt."""
    b, (count, words) = m.b, m.tail(3)
    with b.when(m.call != 0, likely=True):
        call = m.call.to(WORDS)
        m.fail_if(call[turns.VERDICT] == turns.Verdict.GAVE_UP.value)
        # A guard that is written in Python may have let a whole call of another thread go by.
        is_stale = (call[turns.TURN] == 0) & (turns.changes(b) != m.changes)
        keys = turns.join(call, kind, count)
        m.fail_if(keys == 0)
        with b.loop(count) as i:
            slot, is_tensor, salt = (words[3 * i + k] for k in range(3))
            key = b.variable(m.slots[slot])
            with b.when(is_tensor != 0):
                key.value = tensors.storage_of(key.value)
            keys.to(WORDS)[i] = key.value + salt
        verdict = turns.wait(call)
        b.jump_if(verdict == turns.Verdict.RAISED.value, m.end, likely=False)
        m.fail_if(verdict != turns.Verdict.GO.value)
        with b.when(is_stale, likely=False):
            call[turns.VERDICT] = turns.Verdict.WAITED.value
            b.jump(m.failure)


@instruction
def fail_with(m: Walker, outcome: Value) -> None:
    """Set the sentinel that a failure returns from now on. Null makes it an error."""
    m.outcome.value = outcome


@instruction
def rebase(m: Walker, out: Value, new: Value, old: Value, current: Value) -> None:
    """Load `current + (new - old)`, which is `new` unless another thread has changed the number."""
    b, new, old, current = m.b, m.slots[new], m.slots[old], m.slots[current]
    kinds = (read(current, python.TYPE) == known(b, f"Py{name}_Type") for name in ("Long", "Float"))
    with b.branch((current != old) & operator.or_(*kinds), likely=False) as (changed, unchanged):
        with changed, b.branch(python.equal(new, old)) as (by_nothing, by_something):
            with by_nothing:  # as when both are infinite
                m.load(out, current)
            with by_something:
                m.fill(out, b.call("PyNumber_Subtract", i64, new, old))
                m.fill(out, b.call("PyNumber_Add", i64, current, m.slots[out]))
        with unchanged:
            m.load(out, new)


# The executable. Two tails follow: the slots of its inputs, and those of its outputs.


@instruction
def run_native(m: Walker, entry: Value, table: Value, donors: Value) -> None:
    b, words = m.b, table.to(WORDS)
    m.outcome.value = 0
    m.gather(m.arguments)
    outputs = m.top.value
    start = words[runner.Header.START]
    status = b.call(entry, i64, words, m.arguments, outputs, start, m.slots[donors])
    m.fail_if(status == runner.RAISED)
    with b.when(status == runner.EXITED, likely=False):
        m.give(m.table[Header.EXITED])
    with m.each() as (i, out):
        m.keep(out, outputs[i])


@instruction
def run_python(m: Walker, out: Value, executable: Value, exit_class: Value) -> None:
    b = m.b
    m.outcome.value = 0
    returned = python.vectorcall(executable, m.arguments, m.gather(m.arguments))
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
def assign(m: Walker, setter: Value, descriptor: Value, of: Value, value: Value) -> None:
    m.fail_if(m.b.call(setter, i32, descriptor, m.slots[of], m.slots[value]) != 0)


@instruction
def recycle(m: Walker, old: Value, spec: Value, spare: Value) -> None:
    """Leave a tensor that this call's end would free for the executable's next run to fill."""
    b = m.b
    with b.when(read(spare) == python.none(b)), b.when(tensors.renew(m.slots[old], spec)):
        python.at(spare).store(python.incref(m.slots[old]))
        python.decref(python.none(b))


@instruction
def give(m: Walker, slot: Value) -> None:
    m.table[Header.REPLAYS] += 1
    m.give(m.slots[slot])


def _define_replay(module: Module) -> None:
    """Define `replay(args, kwargs)`, which returns the call's result or a sentinel."""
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
        with b.when(m.outcome.value != 0), b.when(python.clear_failure(b)):
            m.table[Header.LAST_MISS] = m.position
            m.give(m.outcome.value)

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
    turns.define(module)
    _define_replay(module)


@functools.cache
def load() -> Callable[[tuple[Any, ...]], Any]:
    """Compile the walker. Return what makes a `replay` builtin of a finished table."""
    code = runner.compile_glue("recipe walker", _generate)
    return python.builtin_maker(code, "replay", python.FASTCALL)

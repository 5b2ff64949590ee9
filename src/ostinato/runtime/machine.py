"""Table-driven native code: instructions are generated once, and run from tables of words.

An instruction is its number, its operands and, for some, a *tail*: a count and that many items.
Operands mostly name the *slots* of a frame, an array of words that no two running calls share.
"""

import array
import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ostinato._torch.tensor_abi import WORD
from ostinato.cpu.builder import Builder, Operand, Value
from ostinato.runtime.capi import python

# Each table starts with the address of a free frame, and a function that makes another.
_FREE_FRAME, _MAKE_FRAME, HEADER_WORDS = range(3)
_NEXT_FREE = 0  # a slot


@dataclass(frozen=True, slots=True)
class Instruction:
    """An instruction's number and count of operands. `emit(machine, *operands)` generates it."""

    number: int
    operands: int
    emit: Callable[..., None]


class InstructionSet(list[Instruction]):
    """The instructions of one machine, numbered in the order of their definition."""

    def define(self, emit: Callable[..., None]) -> Instruction:
        self.append(Instruction(len(self), len(inspect.signature(emit).parameters) - 1, emit))
        return self[-1]


class Machine:
    """Generates the function that walks a table. It starts with the GIL, and takes a frame."""

    def __init__(self, b: Builder, table: Value, start: Operand, if_no_frame: int) -> None:
        self.b = b
        self.table = table
        with b.when(table[_FREE_FRAME] == 0, likely=False):
            self._make_frame(if_no_frame)
        self.slots = table[_FREE_FRAME].to(python.WORDS)
        table[_FREE_FRAME] = self.slots[_NEXT_FREE]
        self.cursor = b.variable(table + start)
        self.current = b.variable(table)  # the instruction that is running
        self.failure = b.label()

    def _make_frame(self, if_failed: int) -> None:
        address = python.call(self.table[_MAKE_FRAME])
        with self.b.when(address == 0):
            self.b.ret(if_failed)
        frame = python.as_int(address)
        python.xdecref(address)
        self._free(frame.to(python.WORDS))

    def _free(self, frame: Value) -> None:
        frame[_NEXT_FREE] = self.table[_FREE_FRAME]
        self.table[_FREE_FRAME] = python.address_of(frame)

    def leave(self, result: Operand) -> None:
        """Free the frame, and return `result` from the generated function."""
        self._free(self.slots)
        self.b.ret(result)

    def walk(self, instructions: InstructionSet) -> None:
        """Run instructions until one of them jumps away."""
        with self.b.repeat():
            current = self.current.value = self.cursor.value
            with self.b.switch(current[0]) as case:
                for instruction in instructions:
                    with case(instruction.number):
                        operands = [current[1 + i] for i in range(instruction.operands)]
                        self.cursor.value = current + (1 + instruction.operands)
                        instruction.emit(self, *operands)
                with case():  # so that the switch needs no test of its range
                    self.b.unreachable()

    @property
    def position(self) -> Value:
        """The index in the table at which the running instruction starts."""
        return (python.address_of(self.current.value) - python.address_of(self.table)) // WORD

    def go_to(self, position: Value) -> None:
        self.cursor.value = self.table + position

    def fail_if(self, condition: Value) -> None:
        self.b.jump_if(condition, self.failure, likely=False)

    def tail(self, width: int = 1) -> tuple[Value, Value]:
        """Step over a tail whose items have `width` words. Return its count and its words."""
        count, words = self.cursor.value[0], self.cursor.value + 1
        self.cursor.value = words + count * width
        return count, words

    @contextlib.contextmanager
    def each(self, width: int = 1) -> Iterator[list[Value]]:
        """Loop over a tail, with each item's position and then its words."""
        count, words = self.tail(width)
        with self.b.loop(count) as i:
            item = words + i * width
            yield [i, *(item[k] for k in range(width))]

    def gather(self, destination: Value) -> Value:
        """Copy out the slots that a tail names, and return their count."""
        count, words = self.tail()
        with self.b.loop(count) as i:
            destination[i] = self.slots[words[i]]
        return count


class Table:
    """A table under construction, with its frame's template and the objects that it keeps alive."""

    def __init__(self, header_words: int = HEADER_WORDS) -> None:
        self.words = array.array("q", [0] * header_words)
        self.frame = array.array("q", [0])
        self.kept: list[Any] = []
        self._constants: dict[int, int] = {}
        self._blocks: dict[tuple[int, ...], int] = {}

    @property
    def position(self) -> int:
        return len(self.words)

    def emit(
        self, instruction: Instruction, *operands: int, tail: Sequence[Any] | None = None
    ) -> int:
        """Append an instruction, and return the position of its first operand."""
        assert len(operands) == instruction.operands
        first = len(self.words) + 1
        self.words.fromlist([instruction.number, *operands])
        if tail is not None:
            self.add_tail(tail)
        return first

    def add_tail(self, items: Sequence[Any]) -> None:
        """Append a tail, whose items are words or tuples of words."""
        nested = bool(items) and isinstance(items[0], tuple)
        self.words.append(len(items))
        self.words.extend(itertools.chain.from_iterable(items) if nested else items)

    def slots(self, count: int = 1) -> int:
        """Add `count` slots, which start as zero, and return the first."""
        self.frame.frombytes(bytes(WORD * count))
        return len(self.frame) - count

    def keep(self, obj: Any) -> int:
        """Keep an object alive as long as the table, and return its address."""
        self.kept.append(obj)
        return id(obj)

    def constant(self, obj: Any) -> int:
        """Return a slot that always holds `obj`."""
        if id(obj) not in self._constants:
            self._constants[id(obj)] = self.slots()
            self.frame[-1] = self.keep(obj)
        return self._constants[id(obj)]

    def block(self, words: Iterable[int]) -> int:
        """Return the address of a constant array of these words."""
        key = tuple(words)
        if key not in self._blocks:
            self.kept.append(array.array("q", key))
            self._blocks[key] = address(self.kept[-1])
        return self._blocks[key]

    def with_constant(self, old: Any, new: Any) -> "Table":
        """Return an unfinished copy, in which the slot of the constant `old`, if any, has `new`."""
        twin = Table()
        twin.words, twin.frame, twin.kept = self.words[:], self.frame[:], [self.kept]
        twin.words[_FREE_FRAME] = 0
        if (slot := self._constants.get(id(old))) is not None:
            twin.frame[slot], twin._constants[id(new)] = twin.keep(new), slot
        return twin

    def finish(
        self, init_frame: Callable[[array.array], Any] = lambda frame: None
    ) -> tuple[Any, ...]:
        """Return the table's address, then all that it keeps alive. No more may be emitted.

        `init_frame` fills in a new frame, and returns whatever must live as long as that frame.
        """
        template, frames = self.frame, []

        def make_frame() -> int:
            frame = template[:]
            frames.append((frame, init_frame(frame)))
            return address(frame)

        self.words[_MAKE_FRAME] = self.keep(make_frame)
        return (address(self.words), self.words, *self.kept)


def address(words: array.array) -> int:
    return words.buffer_info()[0]


def table_of(state: Value) -> Value:
    """Return the table of a builtin whose first argument is what `Table.finish` returned."""
    return python.as_int(python.tuple_items(state)[0]).to(python.WORDS)

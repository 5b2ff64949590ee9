"""Reads and replaces the operands on a running frame's value stack.

No hook of Python's gives a call's arguments, or says that a class or a Cython function is being
called at all. They lie on the frame's stack, at a depth that follows from the bytecode.
"""

import ctypes
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from ostinato.diagnostics import Unsupported
from ostinato.record.bytecode import opcodes

#: What an empty slot reads as. A call has one beside its callee, unless that is a method.
NULL: Any = object()

_WORD = ctypes.sizeof(ctypes.c_void_p)
# A frame object holds its caller, then the address of the interpreter's record of the frame.
_RECORD = object.__basicsize__ + _WORD
_MOST_HEADER_WORDS = 16
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})

_word_at = ctypes.c_size_t.from_address
_object_at = ctypes.py_object.from_address


@dataclass(frozen=True, slots=True)
class Position:
    """An instruction that can run, and how many values the stack holds before it."""

    instruction: dis.Instruction
    depth: int


@functools.lru_cache(maxsize=1 << 12)
def positions_in(code: CodeType) -> Sequence[Position]:
    """Return the reachable instructions of `code` in order, with depths as its compiler found."""
    instructions = opcodes.known_instructions(code)
    index = {instruction.offset: at for at, instruction in enumerate(instructions)}
    # Before Python 3.13, the value that first resumes a generator is pushed by no instruction.
    is_resumed = bool(code.co_flags & _RESUMABLE) and sys.version_info < (3, 13)
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    pending = [(index[h.target], h.depth + h.lasti + 1) for h in handlers] + [(0, int(is_resumed))]
    depths: dict[int, int] = {}
    while pending:
        at, depth = pending.pop()
        while at < len(instructions) and at not in depths:
            step = instructions[at]
            if not 0 <= depth <= code.co_stacksize:
                raise Unsupported(f"the stack of {code.co_qualname} is not as its bytecode says")
            depths[at] = depth
            if step.opcode in _JUMPS:
                pending.append((index[step.argval], depth + _effect(step, jump=True)))
            if step.opname in opcodes.ENDS_A_BLOCK:
                break
            at, depth = at + 1, depth + _effect(step, jump=False)
    return [Position(instructions[at], depths[at]) for at in sorted(depths)]


def _effect(instruction: dis.Instruction, jump: bool) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def variable_count(code: CodeType) -> int:
    """Return how many slots of a frame lie below its stack."""
    return len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)


class Slots:
    """Consecutive slots of a frame, counted from its first variable. All must be in use."""

    __slots__ = ("_first", "values")

    def __init__(self, frame: FrameType, first: int, count: int) -> None:
        self._first = start = _word_at(id(frame) + _RECORD).value + _header() + first * _WORD
        self.values = [
            _object_at(at).value if _word_at(at).value else NULL
            for at in range(start, start + count * _WORD, _WORD)
        ]

    def replace(self, index: int, value: Any) -> None:
        """Put `value` in the place of `values[index]`."""
        index %= len(self.values)
        old, self.values[index] = self.values[index], value
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        _word_at(self._first + index * _WORD).value = id(value)
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))

    def replace_each(self, change: Callable[[Any], Any]) -> None:
        """Put `change(value)` in the place of each value."""
        for at, value in enumerate(self.values):
            if (new := change(value)) is not value:
                self.replace(at, new)


def waiting_in(frame: FrameType) -> Slots:
    """Return the slots beneath the operands of the instruction that `frame` is running."""
    code = frame.f_code
    *_, now = (p for p in positions_in(code) if p.instruction.offset <= frame.f_lasti)
    left = now.depth + min(_effect(now.instruction, jump=False), 0) - 1
    return Slots(frame, variable_count(code), max(left, 0))


@functools.cache
def _header() -> int:
    """Return the bytes that come before a frame's variables, by looking for a known one."""

    def find(marker: object) -> int | None:
        start = _word_at(id(sys._getframe()) + _RECORD).value
        for offset in range(0, _MOST_HEADER_WORDS * _WORD, _WORD):
            if _word_at(start + offset).value == id(marker):
                return offset
        return None

    is_known = sys.implementation.name == "cpython" and sys.version_info < (3, 14)
    if not is_known or (found := find(object())) is None:
        raise Unsupported("this release of Python lays out its frames in an unknown way")
    return found

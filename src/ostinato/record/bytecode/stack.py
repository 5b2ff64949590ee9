"""Reads and replaces the operands on a running frame's value stack.

No hook of Python's gives a call's arguments, or says that a class or a Cython function is being
called at all. They lie on the frame's stack, at a depth that follows from the bytecode.
"""

import ctypes
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

from ostinato.diagnostics import Unsupported
from ostinato.record.bytecode import opcodes
from ostinato.record.bytecode.instructions import (
    JUMPS,
    Instruction,
    handlers_in,
    instructions_in,
    variable_count,
)

#: What an empty slot reads as. A call has one beside its callee, unless that is a method.
NULL: Any = object()

_WORD = ctypes.sizeof(ctypes.c_void_p)
# A frame object holds its caller, then the address of the interpreter's record of the frame.
_RECORD = object.__basicsize__ + _WORD
_MOST_HEADER_WORDS = 16
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_word_at = ctypes.c_size_t.from_address
# All of memory from its second word on, since ctypes will not index a null pointer.
_words = ctypes.cast(_WORD, ctypes.POINTER(ctypes.c_size_t))
_objects = ctypes.cast(_WORD, ctypes.POINTER(ctypes.py_object))


@functools.lru_cache(maxsize=32)
def reachable_in(code: CodeType) -> Sequence[Instruction]:
    """Return the instructions of `code` that can run, with their depths as its compiler found."""
    instructions = instructions_in(code)
    index = {instruction.offset: at for at, instruction in enumerate(instructions)}
    # Before Python 3.13, the value that first resumes a generator is pushed by no instruction.
    is_resumed = bool(code.co_flags & _RESUMABLE) and sys.version_info < (3, 13)
    pending = [(index[h.target], h.depth + h.lasti + 1) for h in handlers_in(code)]
    pending.append((0, int(is_resumed)))
    count, most, ends, effect = (
        len(index),
        code.co_stacksize,
        opcodes.ENDS_A_BLOCK,
        dis.stack_effect,
    )
    is_reached = [False] * count
    while pending:
        first, depth = pending.pop()
        for at in range(first, count):
            if is_reached[at]:
                break
            if not 0 <= depth <= most:
                raise Unsupported(f"the stack of {code.co_qualname} is not as its bytecode says")
            step = instructions[at]
            step.depth, is_reached[at] = depth, True
            if step.opcode in JUMPS:
                pending.append(
                    (index[step.argval], depth + effect(step.opcode, step.arg, jump=True))
                )
            if step.opname in ends:
                break
            depth += effect(step.opcode, step.arg, jump=False)
    return list(itertools.compress(instructions, is_reached))


class Slots:
    """Consecutive slots of a frame, counted from its first variable. All must be in use."""

    __slots__ = ("_first", "values")

    def __init__(self, frame: FrameType, first: int, count: int) -> None:
        record = _words[(id(frame) + _RECORD) // _WORD - 1]
        self._first = start = (record + _header()) // _WORD - 1 + first
        self.values: list[Any] = []
        for at in range(start, start + count):
            self.values.append(_objects[at] if _words[at] else NULL)

    def replace(self, index: int, value: Any) -> None:
        """Put `value` in the place of `values[index]`."""
        index %= len(self.values)
        old, self.values[index] = self.values[index], value
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        _words[self._first + index] = id(value)
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))

    def replace_each(self, change: Callable[[Any], Any]) -> None:
        """Put `change(value)` in the place of each value."""
        for at, value in enumerate(self.values):
            if (new := change(value)) is not value:
                self.replace(at, new)


def waiting_in(frame: FrameType) -> Slots:
    """Return the slots beneath the operands of the instruction that `frame` is running."""
    code = frame.f_code
    *_, now = (step for step in reachable_in(code) if step.offset <= frame.f_lasti)
    left = now.depth + min(dis.stack_effect(now.opcode, now.arg, jump=False), 0) - 1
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

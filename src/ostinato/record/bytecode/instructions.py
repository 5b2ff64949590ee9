"""Decodes bytecode into the little that the analyses need, several times faster than `dis`."""

import dis
import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ostinato.diagnostics import Source, Unsupported
from ostinato.record.bytecode import opcodes

#: The arguments of `BINARY_OP` for `+` and `+=`.
ADD, ADD_IN_PLACE = 0, 13
#: The arguments of `CALL_INTRINSIC_1` that print, and that run `import *`.
_IMPURE_INTRINSICS = (1, 2)

JUMPS = frozenset(dis.hasjrel)
_HAS_ARGUMENT = frozenset(getattr(dis, "hasarg", range(dis.HAVE_ARGUMENT, 256)))
#: How many low bits of the argument are flags, and not the index of the name.
_FLAG_BITS = {"LOAD_GLOBAL": 1, "LOAD_ATTR": int(sys.version_info >= (3, 12)), "LOAD_SUPER_ATTR": 2}


@dataclass(eq=False, slots=True)
class Instruction:
    """An instruction, with fields named as in `dis`.

    `argval` is its constant, its name or pair of names, or the offset to which it jumps.
    """

    opname: str
    opcode: int = 0
    offset: int = -1
    arg: int | None = None
    argval: Any = None
    is_jump_target: bool = False
    #: How many values the stack holds before it, once `stack.reachable_in` has found that.
    depth: int = -1


def _meaning(opcode: int, name: str) -> str:
    """Return what the opcode's argument stands for, or nothing if it has none."""
    if opcode not in _HAS_ARGUMENT:
        return ""
    if name.count("FAST") == 2:
        return "variables"
    if opcode in JUMPS:
        return "back" if "BACKWARD" in name else "forward"
    if opcode in dis.haslocal or opcode in dis.hasfree:
        return "variable"
    return "name" if opcode in dis.hasname else "constant" if opcode in dis.hasconst else "number"


_FORMS = [(name, _meaning(opcode, name)) for opcode, name in enumerate(dis.opname)]


# The analyses of one code object run together and keep their results, so few are worth keeping.
@functools.lru_cache(maxsize=32)
def instructions_in(code: CodeType) -> Sequence[Instruction]:
    """Return the instructions of `code`. Raise `Unsupported` if one is not on the allow-list."""
    words, names, constants, variables = code.co_code, code.co_names, code.co_consts, _slots(code)
    starts = [2 * at for at, opcode in enumerate(words[::2]) if opcode]  # A cache is all zeros.
    _require_known(code, starts)
    found, targets, prefix = [], set(), 0
    value: Any
    for offset, end in zip(starts, (*starts[1:], len(words))):
        name, meaning = _FORMS[opcode := words[offset]]
        if not meaning:
            found.append(Instruction(name, opcode, offset))
            continue
        arg, prefix = words[offset + 1] | prefix, 0
        if meaning == "number":
            value = arg
            if name == "EXTENDED_ARG":
                prefix = arg << 8
            elif name == "CALL_INTRINSIC_1" and arg in _IMPURE_INTRINSICS:
                raise _unknown(code, offset)
        elif meaning == "variable":
            value = variables[arg]
        elif meaning == "name":
            value = names[arg >> _FLAG_BITS.get(name, 0)]
        elif meaning == "constant":
            value = constants[arg]
        elif meaning == "variables":
            value = variables[arg >> 4], variables[arg & 15]
        else:
            targets.add(value := end - 2 * arg if meaning == "back" else end + 2 * arg)
        found.append(Instruction(name, opcode, offset, arg, value))
    for instruction in found if targets else ():
        if instruction.offset in targets:
            instruction.is_jump_target = True
    return found


def loads_method(instruction: Instruction) -> bool:
    """Return whether the instruction looks up an attribute in order to call it."""
    if instruction.opname == "LOAD_ATTR":
        return bool((instruction.arg or 0) & _FLAG_BITS["LOAD_ATTR"])
    return instruction.opname == "LOAD_METHOD"


def handlers_in(code: CodeType) -> Sequence[Any]:
    """Return the entries of the code's table of exception handlers."""
    if not code.co_exceptiontable:
        return ()
    return dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]


def variable_count(code: CodeType) -> int:
    """Return how many slots of a frame lie below its stack."""
    return len(_slots(code))


def _slots(code: CodeType) -> tuple[str, ...]:
    own = code.co_varnames
    return (*own, *[cell for cell in code.co_cellvars if cell not in own], *code.co_freevars)


def _require_known(code: CodeType, starts: list[int]) -> None:
    words = code.co_code
    if unknown := {op for op in set(words[::2]) if dis.opname[op] not in opcodes.KNOWN}:
        raise _unknown(code, next(offset for offset in starts if words[offset] in unknown))


def _unknown(code: CodeType, offset: int) -> Unsupported:
    name = dis.opname[code.co_code[offset]]
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return Unsupported(
        f"it runs the instruction {name}, whose effects the recorder does not know",
        Source(code.co_filename, line or code.co_firstlineno),
    )

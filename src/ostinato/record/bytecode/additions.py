"""Finds each `+=` whose target outlives the frame, since on a list it only appends."""

import dis
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType

from ostinato.record.bytecode.instructions import ADD_IN_PLACE, Instruction
from ostinato.record.bytecode.stack import reachable_in
from ostinato.record.sources import Owner, owner_of

#: The name of the attribute that stands for `+=` in a `Use`. No code can name it.
ADDS_TO = "+="
_ADDITION = bytes([dis.opmap["BINARY_OP"], ADD_IN_PLACE])

#: For each kind of target, the instructions that load it and those that store it again.
_TARGETS = (
    (["LOAD_GLOBAL"], ["STORE_GLOBAL"]),
    (["LOAD_DEREF"], ["STORE_DEREF"]),
    (["COPY", "LOAD_ATTR"], ["SWAP", "STORE_ATTR"]),
    (["COPY", "COPY", "BINARY_SUBSCR"], ["SWAP", "SWAP", "STORE_SUBSCR"]),
)


@dataclass(frozen=True, slots=True)
class Addition:
    """One `+=`, by the offsets of its instructions."""

    #: The instruction that leaves the target's value on the stack.
    load: int
    #: Those that copy its holder and any key, to keep them for the store.
    copies: tuple[int, ...]


def is_addition(instruction: Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and instruction.arg == ADD_IN_PLACE


def additions_in(code: CodeType) -> Sequence[Addition]:
    """Return the additions to globals, cells, attributes and items.

    Torch's code has none, since the recorder does not see its operands.
    """
    if _ADDITION not in code.co_code or owner_of(code.co_filename) is Owner.TORCH:
        return ()
    steps = [step for step in reachable_in(code) if step.opname != "EXTENDED_ARG"]
    found = (_addition(steps, at) for at, step in enumerate(steps) if is_addition(step))
    return list(filter(None, found))


def _addition(steps: Sequence[Instruction], at: int) -> Addition | None:
    start = at
    while start and steps[start].depth > steps[at].depth - 2:
        start -= 1
        if steps[start].opname.startswith(("RETURN", "RAISE", "RERAISE")):
            return None  # The compiler has copied the statement's end into each branch.
    for loading, storing in _TARGETS:
        loads = steps[start : start + len(loading)]
        stores = steps[at + 1 : at + 1 + len(storing)]
        is_alike = [each.opname for each in (*loads, *stores)] == [*loading, *storing]
        if is_alike and loads[-1].argval == stores[-1].argval:
            return Addition(loads[-1].offset, tuple(each.offset for each in loads[:-1]))
    return None

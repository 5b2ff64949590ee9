"""Finds each *message*: an f-string that goes only into a local variable, and may never be read."""

import itertools
from collections.abc import Iterator, Sequence

from ostinato.record.bytecode.instructions import ADD, ADD_IN_PLACE, JUMPS, Instruction

_SHOW_VARIABLES = frozenset({"locals", "vars", "eval", "exec"})
_FORMATS = frozenset({"FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC"})
_HAS_SPEC = 4  # in the argument of `FORMAT_VALUE`


def fields_in(steps: Sequence[Instruction]) -> Iterator[tuple[int, range, str]]:
    """Yield the offset of each field of a message, some slots of the stack, and the variable.

    The last slot holds the field's value. The others hold what the text is joined to.
    """
    for at, step in enumerate(steps):
        if step.opname not in _FORMATS:
            continue
        has_spec = step.opname == "FORMAT_WITH_SPEC" or bool((step.arg or 0) & _HAS_SPEC)
        spec = steps[at - 1]
        # Of all specs, only that of a character raises for some numbers and not for others.
        is_constant = spec.opname == "LOAD_CONST" and not step.is_jump_target
        if has_spec and (not is_constant or "c" in repr(spec.argval)):
            continue
        if found := _destination(steps[at + 1 :]):
            yield step.offset, range(found[0], step.depth - has_spec), found[1]


def _destination(later: Sequence[Instruction]) -> tuple[int, str] | None:
    """Follow the text on top of the stack. Return its last slot and its variable, if it has one."""
    depth = later[0].depth
    for step, then in itertools.pairwise(later):
        is_on_top = step.depth == depth
        if step.opcode in JUMPS or step.opname.startswith(("RETURN", "RAISE", "RERAISE")):
            return None
        if then.depth > depth or step.opname in ("EXTENDED_ARG", "NOP"):
            continue
        if is_on_top and step.opname == "STORE_FAST":
            return depth - 1, step.argval
        is_appended = is_on_top and step.opname == "BINARY_OP" and step.arg in (ADD, ADD_IN_PLACE)
        if not (is_appended or step.opname == "BUILD_STRING"):
            return None
        depth = then.depth
    return None


def may_read(step: Instruction, variables: set[str]) -> bool:
    """Return whether the instruction loads one of these variables, or a built-in that shows all."""
    if "LOAD_FAST" not in step.opname:
        return type(step.argval) is str and step.argval in _SHOW_VARIABLES
    return not variables.isdisjoint(step.argval if type(step.argval) is tuple else [step.argval])

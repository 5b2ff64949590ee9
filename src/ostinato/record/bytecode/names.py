"""What a code object can do with each thing that it names, read from its bytecode.

This interprets nothing. It follows straight runs such as `self.log["loss"].append`, and wherever a
run ends in anything that it does not know, the object *escapes*: any code may then have it.

Any step of a run may itself run code, such as a property, and so lead to any object that has
escaped. Each attribute that a run names is therefore also a *loose* use, which applies to all of
those. Only two kinds of step are proved narrower: the first on a parameter, whose class is seen as
its frame starts, and one inside a library's module (`CodeProfile.loosen_globals`).
"""

import functools
import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from ostinato.record.bytecode import opcodes
from ostinato.record.bytecode.additions import ADDS_TO, additions_in
from ostinato.record.bytecode.instructions import Instruction, instructions_in, loads_method
from ostinato.record.bytecode.stores import loads_after_stores


class Use:
    """The ways in which one object is used, and in turn what is taken from it."""

    __slots__ = ("any_item", "attrs", "escapes", "items", "length")

    def __init__(
        self,
        attrs: dict[str, "Use"] | None = None,
        items: dict[Any, "Use"] | None = None,
        escapes: bool = False,
    ) -> None:
        self.attrs = {} if attrs is None else attrs
        self.items = {} if items is None else items
        self.any_item: Use | None = None
        self.escapes = escapes
        #: Whether it is given to `len`.
        self.length = False

    def attr(self, name: str) -> "Use":
        return self.attrs.get(name) or self.attrs.setdefault(name, Use())

    def item(self, key: Any) -> "Use":
        return self.items.get(key) or self.items.setdefault(key, Use())

    def each_item(self) -> "Use":
        self.any_item = self.any_item or Use()
        return self.any_item

    def steps(self) -> list["Use"]:
        """Return the uses of what is taken from the object."""
        found = [*self.attrs.values(), *self.items.values()]
        return [*found, self.any_item] if self.any_item else found

    def absorb(self, other: "Use") -> bool:
        """Add the uses of `other`. Return whether any was new."""
        grew = other.escapes > self.escapes or other.length > self.length
        if grew:
            self.escapes |= other.escapes
            self.length |= other.length
        if other.attrs:
            grew |= _absorb_each(self.attrs, other.attrs)
        if other.items:
            grew |= _absorb_each(self.items, other.items)
        if other.any_item:
            grew |= self.any_item is None
            grew |= self.each_item().absorb(other.any_item)
        return grew

    def absorb_every_step(self, other: "Use") -> None:
        """Add each attribute that `other` names, at any depth, as one of this object's own."""
        _absorb_each(self.attrs, other.attrs)
        for step in other.steps():
            if step.attrs or step.items or step.any_item:
                self.absorb_every_step(step)


def _absorb_each(mine: dict[Any, Use], theirs: dict[Any, Use]) -> bool:
    grew = False
    for key, use in theirs.items():
        if key not in mine:
            mine[key], grew = Use(), True
        grew |= mine[key].absorb(use)
    return grew


ESCAPES = Use(escapes=True)


@dataclass(eq=False, slots=True)
class Names:
    """The uses in one code object. `scope`, `cells` and `params` hold them as items, by name."""

    scope: Use = field(default_factory=Use)
    cells: Use = field(default_factory=Use)
    params: Use = field(default_factory=Use)
    #: Uses of what may be any object that has escaped. Those in `scope` are not yet among them.
    loose: Use = field(default_factory=Use)
    #: (module, level) of each import statement.
    imports: list[tuple[str, int]] = field(default_factory=list)
    #: The parameters whose every use `params` has.
    plain_params: set[str] = field(default_factory=set)
    #: Global names, and their attributes as in `math.cos`, that are only ever called.
    called: set[str] = field(default_factory=set)
    #: The global names and the attributes that the code assigns or deletes.
    stored: set[str] = field(default_factory=set)
    #: The attributes that the code deletes, or that class patterns ask for. It can depend on their
    #: absence though no error is raised.
    tested: set[str] = field(default_factory=set)


# Through these, C code reads every attribute that an object holds.
_COPIES_STATE = {"__reduce_ex__", "__reduce__", "__getstate__"}
_SEES_VARIABLES = {"super", "locals", "vars", "_getframe", "currentframe"}

_NAMING = frozenset().union(
    *(opcodes.LOADS_GLOBAL, opcodes.LOADS_CELL, opcodes.LOADS_LOCAL, opcodes.LOADS_ATTRIBUTE),
    *(opcodes.STORES_GLOBAL, opcodes.STORES_CELL, opcodes.STORES_ATTRIBUTE),
    *(opcodes.FINDS_ATTRIBUTE, opcodes.NAME_OTHERWISE),
)
_STORES_LOCAL = frozenset(name for name in opcodes.KNOWN if "STORE_FAST" in name)
_NAMES_LOCAL = frozenset(name for name in opcodes.KNOWN if "FAST" in name)
_BARRIER = Instruction("BARRIER")
# No run is followed further ahead than this.
_AHEAD = 3

Instructions = Sequence[Instruction]


@functools.lru_cache(maxsize=1 << 14)
def names_in(code: CodeType) -> Names:
    """Return the uses in `code`. Raise `Unsupported` if it has an unknown instruction."""
    names, instructions = Names(), _instructions(code)
    fixed = _fixed_parameters(code, instructions)
    not_called: set[str] = set()
    unknown = Use()  # of locals and the results of expressions
    reloads = loads_after_stores(code)
    at = 0
    for first, start in enumerate(instructions):
        if start.opname not in _NAMING or first < at:
            continue
        at, op, name = first, start.opname, start.argval
        if op in opcodes.LOADS_GLOBAL:
            path, is_call = _global_path(instructions, at)
            (names.called if is_call else not_called).add(path)
            if path != name:
                not_called.add(name)
            if start.offset not in reloads:
                at = _follow(instructions, at + 1, names.scope.item(name))
        elif op in opcodes.LOADS_CELL and start.offset not in reloads:
            at = _follow(instructions, at + 1, names.cells.item(name))
        elif op in opcodes.LOADS_LOCAL and name in fixed:
            at = _follow(instructions, at + 1, names.params.item(name))
        elif op in opcodes.LOADS_ATTRIBUTE:
            at = _follow(instructions, at + 1, unknown.attr(name))
        elif op not in opcodes.LOADS_LOCAL:
            _single(instructions, at, names)
    names.called -= not_called
    if _SEES_VARIABLES.isdisjoint(code.co_names):
        otherwise = [
            i
            for i, after in itertools.pairwise(instructions)
            if i.opname in _NAMES_LOCAL
            and (i.opname not in opcodes.LOADS_LOCAL or after.opname == "BINARY_SUBSCR")
        ]
        names.plain_params = fixed - {*code.co_cellvars, *_variables(otherwise)}
    later = (step for parameter in names.params.steps() for step in parameter.steps())
    for use in (unknown, names.cells, *later):
        names.loose.absorb_every_step(use)
    _indirect(code, names)
    return names


def _instructions(code: CodeType) -> Instructions:
    """Return the instructions without padding, and with a barrier before each jump target.

    The target of a `+=` is loaded as it would be for `target.append`.
    """
    found, additions = [], additions_in(code)
    targets = {addition.load for addition in additions}
    copies = {offset for addition in additions for offset in addition.copies}
    padding = opcodes.PADDING
    for instruction in instructions_in(code):
        if instruction.is_jump_target:
            found.append(_BARRIER)
        if instruction.opname not in padding and instruction.offset not in copies:
            found.append(instruction)
        if instruction.offset in targets:
            found.append(Instruction("LOAD_ATTR", argval=ADDS_TO))
    return found + [_BARRIER] * _AHEAD


def _fixed_parameters(code: CodeType, instructions: Instructions) -> set[str]:
    stores = [instruction for instruction in instructions if instruction.opname in _STORES_LOCAL]
    return set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - _variables(stores)


def _variables(instructions: Instructions) -> set[str]:
    named = [each.argval for each in instructions]
    return {name for each in named for name in (each if type(each) is tuple else (each,))}


def _global_path(instructions: Instructions, at: int) -> tuple[str, bool]:
    """Return the global that is loaded at `at`, with its first attribute, and if that is called."""
    run = [instructions[at]]
    while (after := instructions[at + len(run)]).opname in opcodes.LOADS_ATTRIBUTE:
        run.append(after)
    has_empty_slot = run[0].opname == "LOAD_GLOBAL" and (run[0].arg or 0) & 1
    # From Python 3.13 the empty slot follows the callee, and so can only be that callee's.
    is_callee = has_empty_slot or (after.opname == "PUSH_NULL" and sys.version_info >= (3, 13))
    path = f"{run[0].argval}.{run[1].argval}" if run[1:] else run[0].argval
    return path, len(run) <= 2 and bool(is_callee or loads_method(run[-1]))


def _follow(instructions: Instructions, at: int, use: Use) -> int:
    """Follow the run that starts at `at` from the object just loaded. Return where it ends."""
    before = instructions[at - 2] if at >= 2 else None
    if instructions[at - 1].opname in opcodes.LOADS_ATTRIBUTE:
        before = None  # That is what the attribute was taken from.
    while True:
        step, then = instructions[at], instructions[at + 1]
        op = step.opname
        if op in opcodes.LOADS_ATTRIBUTE:
            if step.argval == "get" and _is_one_key(instructions[at + 1 : at + 4]):
                use.item(then.argval).escapes = True
                return at + 2
            use, at = use.attr(step.argval), at + 1
        elif then.opname == "BINARY_SUBSCR" and _is_text(step):
            use, at = use.item(step.argval), at + 2
        elif then.opname == "BINARY_SUBSCR" and (op == "LOAD_CONST" or op in opcodes.LOADS_LOCAL):
            use.each_item().escapes |= op != "LOAD_CONST" and _may_slice(instructions[at + 2])
            use, at = use.each_item(), at + 2
        elif op == "CONTAINS_OP" and before and _is_text(before):
            use.item(before.argval)
            return at
        elif op in ("PRECALL", "CALL") and step.arg == 1 and _calls_len(before):
            use.length = True
            return at
        else:
            use.escapes = True
            return at


def _is_one_key(ahead: Instructions) -> bool:
    """Return whether the arguments here are a constant key, and at most a constant default."""
    key, second, third = ahead
    end = third if second.opname == "LOAD_CONST" else second
    return end.opname in opcodes.CALLS and _is_text(key)


def _calls_len(instruction: Instruction | None) -> bool:
    if instruction is None or instruction.opname != "LOAD_GLOBAL":
        return False
    return instruction.argval == "len" and bool((instruction.arg or 0) & 1)


def _may_slice(after: Instruction) -> bool:
    """Return whether a variable index may be a slice, which gives a new list and not an item."""
    return not (after.opname in opcodes.LOADS_ATTRIBUTE and after.argval in ("append", ADDS_TO))


def _is_text(instruction: Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)


def _single(instructions: Instructions, at: int, names: Names) -> None:
    """Note an instruction that starts no run.

    A store counts as a shallow read: storing what is already there leaves no trace to replay.
    """
    op, name = instructions[at].opname, instructions[at].argval
    if op in opcodes.FINDS_ATTRIBUTE:
        names.loose.attr(name).escapes = True
    elif op in opcodes.STORES_ATTRIBUTE:
        names.loose.attr(name)
        names.stored.add(name)
        if op == "DELETE_ATTR":
            names.tested.add(name)
    elif op in opcodes.STORES_GLOBAL:
        names.scope.item(name)
        names.stored.add(name)
    elif op in opcodes.STORES_CELL:
        names.cells.item(name)
    elif op == "MATCH_CLASS":  # The walk adds the names of positional patterns.
        for attribute in ("__match_args__", *instructions[at - 1].argval):
            names.loose.attr(attribute).escapes = True
        names.tested.update(instructions[at - 1].argval)
    elif op == "IMPORT_NAME":
        level = instructions[at - 2].argval
        names.imports.append((name, level if isinstance(level, int) else 0))


def _indirect(code: CodeType, names: Names) -> None:
    """Add the uses that belong to nested functions, or that happen inside C."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and constant.co_freevars:
            for name, use in names_in(constant).cells.items.items():
                names.cells.item(name).absorb(use)
    if "get" in code.co_names:  # `_follow` takes it for a dict's, which it need not be.
        names.loose.attr("get").escapes = True
    if not _COPIES_STATE.isdisjoint(code.co_names):
        names.loose.attr("__dict__").escapes = True

"""What a code object can do with each thing that it names, read from its bytecode.

This interprets nothing. It follows straight runs such as `self.log["loss"].append`, and wherever a
run ends in anything that it does not know, the object *escapes*: any code may then have it.
"""

import dis
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from ostinato.ir.graph import leaves


@dataclass(eq=False, slots=True)
class Use:
    """The ways in which one object is used, and in turn what is taken from it."""

    attrs: dict[str, "Use"] = field(default_factory=dict)
    items: dict[Any, "Use"] = field(default_factory=dict)
    any_item: "Use | None" = None
    escapes: bool = False

    def attr(self, name: str) -> "Use":
        return self.attrs.get(name) or self.attrs.setdefault(name, Use())

    def item(self, key: Any) -> "Use":
        return self.items.get(key) or self.items.setdefault(key, Use())

    def each_item(self) -> "Use":
        self.any_item = self.any_item or Use()
        return self.any_item

    def absorb(self, other: "Use") -> bool:
        """Add the uses of `other`; say whether any was new."""
        grew = other.escapes and not self.escapes
        self.escapes |= other.escapes
        for mine, theirs in ((self.attrs, other.attrs), (self.items, other.items)):
            for key, use in theirs.items():
                if key not in mine:
                    mine[key], grew = Use(), True
                grew |= mine[key].absorb(use)
        if other.any_item:
            grew |= self.any_item is None
            grew |= self.each_item().absorb(other.any_item)
        return grew


ESCAPES = Use(escapes=True)


@dataclass(eq=False, slots=True)
class Names:
    """Uses by where their object comes from. `scope`, `cells` and `params` hold them as items."""

    scope: Use = field(default_factory=Use)
    cells: Use = field(default_factory=Use)
    params: Use = field(default_factory=Use)
    #: Uses of locals and of the results of expressions, which may be any object that escaped.
    loose: Use = field(default_factory=Use)
    #: (module, level) of each import statement.
    imports: list[tuple[str, int]] = field(default_factory=list)
    #: The parameters whose every use `params` has.
    plain_params: set[str] = field(default_factory=set)
    #: Global names that are only ever called.
    called: set[str] = field(default_factory=set)


_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELLS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_LOCALS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"}
_ATTRS = {"LOAD_ATTR", "LOAD_METHOD"}
_CALLS = {"PRECALL", "CALL"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_PADDING = {"EXTENDED_ARG", "NOP", "CACHE"}
_NAMES_AN_ATTRIBUTE = _ATTRS | {"STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"}

# Through these, C code reads attributes whose names no bytecode shows.
_READS_EVERYTHING = {"attrgetter", "methodcaller", "__reduce_ex__", "__getstate__", "MATCH_CLASS"}
_SEES_VARIABLES = {"super", "locals", "vars", "_getframe", "currentframe", "__getattribute__"}
FORMAT_FIELD = re.compile(r"\.([A-Za-z_]\w*)[^{}]*\}")

Instructions = Sequence[dis.Instruction]


@functools.lru_cache(maxsize=1 << 14)
def names_in(code: CodeType) -> Names:
    names, instructions = Names(), _instructions(code)
    fixed = _fixed_parameters(code, instructions)
    not_called: set[str] = set()
    at = 0
    while at < len(instructions):
        start = instructions[at]
        op, name = start.opname, start.argval
        if op in _GLOBALS:
            is_call = op == "LOAD_GLOBAL" and (start.arg or 0) & 1
            (names.called if is_call else not_called).add(name)
            at = _follow(instructions, at + 1, names.scope.item(name))
        elif op in _CELLS:  # The cell may be one that this very call has made.
            _follow(instructions, at + 1, names.loose)
            at = _follow(instructions, at + 1, names.cells.item(name))
        elif op in _LOCALS and name in fixed:
            at = _follow(instructions, at + 1, names.params.item(name))
        elif op in _ATTRS:
            at = _follow(instructions, at + 1, names.loose.attr(name))
        else:
            _single(instructions, at, names)
            at += 1
    names.called -= not_called
    if _SEES_VARIABLES.isdisjoint(code.co_names):
        otherwise = [
            i.argval for i in instructions if "FAST" in i.opname and i.opname not in _LOCALS
        ]
        names.plain_params = fixed - {*code.co_cellvars, *leaves(otherwise)}
    _indirect(code, instructions, names)
    return names


def _instructions(code: CodeType) -> Instructions:
    """Without padding; an instruction that a jump can reach comes after a `None`-like barrier."""
    found = []
    for instruction in dis.get_instructions(code):
        if instruction.is_jump_target:
            found.append(instruction._replace(opname="BARRIER"))
        if instruction.opname not in _PADDING:
            found.append(instruction)
    return found


def _fixed_parameters(code: CodeType, instructions: Instructions) -> set[str]:
    fixed = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for instruction in instructions:
        if "STORE_FAST" in instruction.opname:
            stored = instruction.argval
            fixed -= set(stored) if isinstance(stored, tuple) else {stored}
    return fixed


def _follow(instructions: Instructions, at: int, use: Use) -> int:
    """Follow the run that starts at `at` from the object just loaded; give where it ends."""
    before = instructions[at - 2] if at >= 2 else None
    while True:
        ahead = instructions[at : at + 4]
        ops = [_operation(instruction) for instruction in ahead] + [""] * 4
        keyed = ops[1] in _CONSTANTS and isinstance(ahead[1].argval, str)
        if ops[0] in _ATTRS and ahead[0].argval == "get" and keyed and _ends_call(ops[2:]):
            use.item(ahead[1].argval).escapes = True
            return at + 2
        if ops[0] in _ATTRS:
            use, at = use.attr(ahead[0].argval), at + 1
        elif (
            ops[0] in _CONSTANTS and ops[1] == "BINARY_SUBSCR" and isinstance(ahead[0].argval, str)
        ):
            use, at = use.item(ahead[0].argval), at + 2
        elif ops[0] in _CONSTANTS | _LOCALS and ops[1] == "BINARY_SUBSCR":
            use.each_item().escapes |= ops[0] in _LOCALS and _may_slice(ahead, ops)
            use, at = use.each_item(), at + 2
        elif ops[0] == "CONTAINS_OP" and before and _is_text(before):
            use.item(before.argval)
            return at
        else:
            use.escapes = True
            return at


def _operation(instruction: dis.Instruction) -> str:
    is_subscript = instruction.opname == "BINARY_OP" and instruction.argrepr == "[]"
    return "BINARY_SUBSCR" if is_subscript else instruction.opname


def _ends_call(ops: list[str]) -> bool:
    return ops[0] in _CALLS or (ops[0] in _CONSTANTS and ops[1] in _CALLS)


def _may_slice(ahead: Instructions, ops: list[str]) -> bool:
    """A variable index may be a slice, whose result is a new list and not one item."""
    return not (ops[2] in _ATTRS and ahead[2].argval == "append")


def _is_text(instruction: dis.Instruction) -> bool:
    return instruction.opname in _CONSTANTS and isinstance(instruction.argval, str)


def _single(instructions: Instructions, at: int, names: Names) -> None:
    """A store counts as a shallow read: storing what is already there leaves no trace to replay."""
    op, name = instructions[at].opname, instructions[at].argval
    if op in _NAMES_AN_ATTRIBUTE:
        names.loose.attr(name).escapes |= op not in ("STORE_ATTR", "DELETE_ATTR")
    elif op in ("STORE_GLOBAL", "DELETE_GLOBAL"):
        names.scope.item(name)
    elif op in ("STORE_DEREF", "DELETE_DEREF"):
        names.cells.item(name)
    elif op == "IMPORT_NAME":
        level = instructions[at - 2].argval
        names.imports.append((name, level if isinstance(level, int) else 0))


def _indirect(code: CodeType, instructions: Instructions, names: Names) -> None:
    """Uses that belong to nested functions, or that happen inside C."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for name, use in names_in(constant).cells.items.items():
                names.cells.item(name).absorb(use)
        elif isinstance(constant, str) and "format" in code.co_names:
            for name in FORMAT_FIELD.findall(constant):
                names.loose.attr(name).escapes = True
    if "get" in code.co_names:  # `_follow` takes it for a dict's, which it need not be.
        names.loose.attr("get").escapes = True
    if _READS_EVERYTHING & {*code.co_names, *(i.opname for i in instructions)}:
        names.loose.attr("__dict__").escapes = True
    if "__getattribute__" in code.co_names and code.co_argcount:
        names.params.item(code.co_varnames[0]).attr("__dict__").escapes = True

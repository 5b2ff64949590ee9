"""Keeps a size symbolic in text that a symbolic run builds but never reads.

Code often prepares a message in a variable, for a warning that it then does not give. So where an
f-string goes straight into a local variable, its sizes are fixed only once that variable is read.
"""

import dis
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

from ostinato._torch import fake
from ostinato.record.bytecode.sites import Action, Site
from ostinato.record.bytecode.stack import Position, Slots, positions_in, variable_count
from ostinato.record.scalars.symbolic import SYMBOLS
from ostinato.record.sizes.arithmetic import pin

_SEES_VARIABLES = frozenset({"locals", "vars", "eval", "exec"})
_FORMATS = frozenset(dis.opmap[name] for name in {"FORMAT_VALUE", "FORMAT_SIMPLE"} & {*dis.opmap})
_HAS_SPEC = 4
_LOADS = ("LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")
_LEAVES_THE_LINE = ("JUMP", "SWAP", "COPY", "FOR_ITER", "SEND", "YIELD", "RETURN", "RAISE")


@dataclass(frozen=True, slots=True)
class TextSite(Site):
    """With no slots, a read of `variables`. Else a value that is formatted into one of them.

    That value is the last slot. If there are several, the text is added to the first.
    """

    variables: tuple[str, ...] = ()


class UnreadText:
    """The symbols that have gone into each variable's text, and are not yet fixed."""

    def __init__(self, codes: Iterable[CodeType]) -> None:
        """`codes` are all that the call runs."""
        self._is_exposed = any("f_locals" in code.co_names for code in codes)
        self._symbols: dict[tuple[CodeType, str], list[Any]] = {}

    def sites_in(self, code: CodeType) -> Mapping[int, Site]:
        return {} if self._is_exposed else _text_sites(code)

    def visit(self, frame: FrameType, site: TextSite) -> None:
        if not site.count:
            for name in site.variables:
                for symbol in self._symbols.pop((frame.f_code, name), ()):
                    pin(symbol)
            return
        slots = Slots(frame, site.first, site.count)
        shown: Any = slots.values[-1]
        is_shape = type(shown) in (torch.Size, tuple)
        symbols = [each for each in (shown if is_shape else [shown]) if type(each) in SYMBOLS]
        if symbols and (site.count == 1 or type(slots.values[0]) is str):
            self._symbols.setdefault((frame.f_code, site.variables[0]), []).extend(symbols)
            example = fake.example_of
            slots.replace(-1, type(shown)(map(example, shown)) if is_shape else example(shown))


@functools.lru_cache(maxsize=1 << 12)
def _text_sites(code: CodeType) -> Mapping[int, Site]:
    if _FORMATS.isdisjoint(code.co_code[::2]) or not _SEES_VARIABLES.isdisjoint(code.co_names):
        return {}
    steps: list[Position] = []
    offsets: list[list[int]] = [[]]  # A long argument's first byte is where tracing stops.
    for position in positions_in(code):
        offsets[-1].append(position.instruction.offset)
        if position.instruction.opname != "EXTENDED_ARG":
            steps.append(position)
            offsets.append([])
    sites: dict[int, TextSite] = {}
    for at, step in enumerate(steps):
        is_plain = (
            step.instruction.opcode in _FORMATS and not (step.instruction.arg or 0) & _HAS_SPEC
        )
        if is_plain and (found := _destination(steps[at:])):
            name, depth = found
            first, count = variable_count(code) + depth - 1, step.depth - depth + 1
            sites |= dict.fromkeys(offsets[at], TextSite(Action.TEXT, first, count, (name,)))
    written = {site.variables[0] for site in sites.values()}
    for at, step in enumerate(steps):
        if "LOAD_FAST" in step.instruction.opname and written & {*_names(step)}:
            sites |= dict.fromkeys(offsets[at], TextSite(Action.TEXT, 0, 0, _names(step)))
    return sites


def _destination(steps: Sequence[Position]) -> tuple[str, int] | None:
    """Return the variable that alone receives the text of `steps[0]`, if one does.

    The number is the stack's depth at what the text is added to, or else at the text.
    """
    depth = first = steps[0].depth
    for step, after in itertools.pairwise(steps[1:]):
        instruction, name = step.instruction, step.instruction.opname
        if step.depth == depth and name.startswith("STORE_FAST"):
            return _names(step)[0], first
        is_addition = name == "BINARY_OP" and instruction.argrepr in ("+", "+=")
        if name == "BUILD_STRING":
            depth = min(depth, after.depth)
        elif is_addition and step.depth == depth and first == steps[0].depth:
            depth = first = after.depth
        elif any(word in name for word in _LEAVES_THE_LINE) or (
            not name.startswith(_LOADS) and min(step.depth, after.depth) <= depth
        ):
            return None
    return None


def _names(step: Position) -> tuple[str, ...]:
    names = step.instruction.argval
    return names if isinstance(names, tuple) else (names,)

"""Records every branch of a function that only computes a float from numbers.

A schedule with a warm-up is such a function. A check on its branch would cost the whole step a
second compile when the warm-up ends. The function has no effects, so a copy runs down each path.
"""

import builtins
import functools
import inspect
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any

from ostinato.diagnostics import Unsupported
from ostinato.interrupts import reraise_interrupt
from ostinato.ir import prims
from ostinato.ir.graph import Value
from ostinato.patches import Assigned
from ostinato.record.builtin_patches import ON_NUMBERS
from ostinato.record.bytecode.instructions import variable_count
from ostinato.record.bytecode.sites import Action, Site
from ostinato.record.bytecode.stack import Slots, reachable_in
from ostinato.record.scalars import numbers
from ostinato.record.tape import Tape

_MAX_PATHS = 8
_PURE = frozenset(map(id, (abs, float, int, max, min, math, *ON_NUMBERS)))
_UNUSUAL = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
# None of these loops, or stores outside the frame. `RETURN_CONST` has no operand to replace.
_INSTRUCTIONS = (
    *("RESUME", "NOP", "COPY", "SWAP", "POP_TOP", "PUSH_NULL", "PRECALL", "RETURN_VALUE"),
    *("LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"),
    *("STORE_FAST", "BINARY_OP", "COMPARE_OP", "UNARY_", "TO_BOOL", "POP_JUMP_", "JUMP_"),
)


class Branches:
    """Gives the result of each such call as one proxy, which chooses among its paths."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        #: The frame that is running with no checks on its comparisons, and its result.
        self.frame: types.FrameType | None = None
        self._result: Any = None
        self._paths = 0

    def begin(self, frame: types.FrameType) -> None:
        """Record the paths of a starting frame, unless one of them fails or pins a number."""
        tape = self._tape
        if self.frame or not (copy := _copy_of(frame)):
            return
        start, pinned, self._paths = len(tape.nodes), dict(tape.pinned), 0
        try:
            result = self._explore(copy, ())
        except Exception as error:
            reraise_interrupt(error)
            result = None
        checks = (node.args[1] for node in tape.nodes[start:] if node.op is prims.check)
        has_pinned = len(tape.pinned) > len(pinned) or any(prims.OUTCOME in x for x in checks)
        if result is None or has_pinned or self._paths == 1:
            del tape.nodes[start:]
            for value in tape.pinned.keys() - pinned.keys():
                del tape.pinned[value]
        else:
            self.frame, self._result, tape.decide = frame, result, lambda _, outcome: outcome

    def returns(self, frame: types.FrameType, site: Site) -> None:
        """Put the proxy in the place of what the frame is about to return."""
        if frame is self.frame:
            Slots(frame, site.first, site.count).replace(0, self._result)
            self.frame = self._result = self._tape.decide = None

    def abandon(self) -> None:
        """Refuse the call, since the frame has ended without its result."""
        self.frame = self._result = self._tape.decide = None
        raise Unsupported("an exception interrupts a computation on numbers")

    def _explore(self, copy: Any, forced: Sequence[bool]) -> Any:
        """Return the result on every path whose first comparisons come out as `forced`."""
        taken: list[tuple[Value, bool]] = []

        def decide(holds: Value, outcome: bool) -> bool:
            taken.append((holds, forced[len(taken)] if len(taken) < len(forced) else outcome))
            return taken[-1][1]

        self._paths += 1
        with Assigned(self._tape, decide=decide):
            result = copy()
        if type(numbers.real(result)) is not float or self._paths > _MAX_PATHS:
            raise ValueError("it gives no float, or has too many paths")
        for at in reversed(range(len(forced), len(taken))):
            holds, outcome = taken[at]
            other = self._explore(copy, [*(each for _, each in taken[:at]), not outcome])
            sides = (result, other) if outcome else (other, result)
            result = numbers.select(self._tape, holds, outcome, *sides)
        return result


@functools.lru_cache(maxsize=1 << 12)
def returns_in(code: types.CodeType) -> Mapping[int, Site]:
    """Return the sites at which `code` returns, if it branches and might only compute."""
    if code.co_name.startswith("__"):  # C takes the result of a special method.
        return {}
    steps = reachable_in(code)
    names = {step.opname for step in steps}
    is_plain = all(
        (name.startswith(_INSTRUCTIONS) or name == "CALL") and "BACKWARD" not in name
        for name in names
    )
    if not is_plain or code.co_flags & _UNUSUAL or not any("_IF_" in name for name in names):
        return {}
    if any(name.startswith("_") and not name.isupper() for name in code.co_names):
        return {}  # Such attributes lead out of numbers and `math`.
    return {
        each.offset: Site(Action.RETURN, variable_count(code) + each.depth - 1, 1)
        for each in steps
        if each.opname == "RETURN_VALUE"
    }


def _copy_of(frame: types.FrameType) -> Any:
    """Return a copy of the frame's call, if it can reach only numbers, and one of them changes."""
    code, variables = frame.f_code, dict(frame.f_locals)
    if not all(map(_is_pure, variables.values())) or not variables.keys() >= {*code.co_freevars}:
        return None
    names = {step.argval for step in reachable_in(code) if step.opname == "LOAD_GLOBAL"}
    scope = {name: frame.f_globals.get(name, frame.f_builtins.get(name)) for name in names}
    given = [*variables.values(), *scope.values()]
    if not (all(map(_is_pure, given)) and any(map(numbers.value_of, given))):
        return None
    # A path that pins a number must not pin the call's own proxy.
    variables, scope = ({k: numbers.unlisted(v) for k, v in d.items()} for d in (variables, scope))
    cells = tuple(types.CellType(variables.pop(name)) for name in code.co_freevars)
    function = types.FunctionType(code, scope | {"__builtins__": builtins}, closure=cells)
    args = [variables.pop(name) for name in code.co_varnames[: code.co_argcount]]
    return functools.partial(function, *args, **variables)


def _is_pure(thing: Any) -> bool:
    plain = numbers.real(thing) if numbers.is_number(thing) else thing
    return type(plain) in (int, float, bool) or id(thing) in _PURE

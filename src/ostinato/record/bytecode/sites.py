"""Finds the instructions whose operands the recorder must see, and stops at each as it runs."""

import dis
import enum
import functools
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from ostinato.diagnostics import Unsupported
from ostinato.record.bytecode import messages
from ostinato.record.bytecode.additions import is_addition
from ostinato.record.bytecode.instructions import JUMPS, instructions_in, variable_count
from ostinato.record.bytecode.stack import reachable_in


class Action(enum.Enum):
    """What an instruction does with its operands, which are listed from the lowest."""

    CALL = enum.auto()  # the callee and its arguments, with an empty slot among the first two
    UNPACKED_CALL = enum.auto()  # likewise, with the arguments in a sequence and a dict
    ITEM = enum.auto()  # a container and a key
    CONTAINS = enum.auto()  # a key and a container
    ITERATE = enum.auto()  # a container
    ENTER = enum.auto()  # a context manager
    IDENTITY = enum.auto()  # the two sides of `is`
    CALLER = enum.auto()  # a frame, whose `f_back` is read
    CONVERT = enum.auto()  # what a method such as `__float__` returns to C
    RETURN = enum.auto()  # the result of a function that only computes on numbers
    COMPUTE = enum.auto()  # the operands of arithmetic or of a comparison
    TEST = enum.auto()  # what a branch depends on
    ADD = enum.auto()  # the two sides of `+=`, above the owner of the left if that is an attribute
    FORMAT = enum.auto()  # the value of a field of a message, above the text that comes before it
    MESSAGE = enum.auto()  # nothing: the variable of a message is about to be read
    VARIABLES = enum.auto()  # nothing: any variable of any frame may be about to be read


@dataclass(frozen=True, slots=True)
class Site:
    """An action on `count` slots of the frame, starting at `first`."""

    action: Action
    first: int
    count: int


_FIXED = {
    **dict.fromkeys(("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR"), (Action.ITEM, 2)),
    **dict.fromkeys(("GET_ITER", "LIST_EXTEND", "DICT_UPDATE", "DICT_MERGE"), (Action.ITERATE, 1)),
    "CONTAINS_OP": (Action.CONTAINS, 2),
    "BEFORE_WITH": (Action.ENTER, 1),
    "IS_OP": (Action.IDENTITY, 2),
}
_COMPUTING = {
    **dict.fromkeys(("BINARY_OP", "COMPARE_OP"), (Action.COMPUTE, 2)),
    **dict.fromkeys(("UNARY_NEGATIVE", "UNARY_INVERT"), (Action.COMPUTE, 1)),
    **dict.fromkeys(("BINARY_SLICE", "STORE_SLICE"), (Action.COMPUTE, 3)),
}
_TESTS = [name for name in dis.opmap if "IF_TRUE" in name or "IF_FALSE" in name]
_COMPUTING |= dict.fromkeys(["TO_BOOL"] if "TO_BOOL" in dis.opmap else _TESTS, (Action.TEST, 1))
#: From Python 3.13, this bit of a comparison's argument turns its result into a `bool`.
_TO_BOOL = 16 * ("TO_BOOL" in dis.opmap)
_CONVERSIONS = ("__float__", "__int__", "__index__", "__complex__", "__hash__")
_CALL = "PRECALL" if sys.version_info < (3, 12) else "CALL"

Visitor = Callable[[FrameType, Site], None]
#: A function that is told of each exception that a watched frame meets.
Listener = Callable[[BaseException], None]

#: A trace function that does nothing, in C. Frames are chosen one by one, through their own.
IDLE: Any = (0).__init__  # type: ignore[misc]


@functools.lru_cache(maxsize=1 << 12)
def sites_in(code: CodeType, with_arithmetic: bool = False) -> Mapping[int, Site]:
    """Return the sites of `code` by their offsets. Only a survey needs arithmetic and branches."""
    sites: dict[int, Site] = {}
    fixed = _FIXED | _COMPUTING if with_arithmetic else _FIXED
    steps, below = reachable_in(code), variable_count(code)
    found = list(messages.fields_in(steps))
    fields, variables = {at: slots for at, slots, _ in found}, {name for *_, name in found}
    wanted = {*fixed, _CALL, "CALL_KW", "CALL_FUNCTION_EX", "RETURN_VALUE", "BINARY_OP"}
    may_be_any = found or "f_back" in code.co_names or "f_locals" in _texts_in(code)
    for at, step in enumerate(steps):
        name = step.opname
        if not (name in wanted or may_be_any) or name == "EXTENDED_ARG":
            continue
        arg, top = step.arg or 0, below + step.depth
        site = None
        if name in (_CALL, "CALL_KW"):
            site = Site(Action.CALL, top - (name == "CALL_KW") - arg - 2, arg + 2)
        elif name == "CALL_FUNCTION_EX":
            site = Site(Action.UNPACKED_CALL, top - 3 - (arg & 1), 3 + (arg & 1))
        elif name == "LOAD_ATTR" and step.argval == "f_back":
            site = Site(Action.CALLER, top - 1, 1)
        elif name == "RETURN_VALUE" and code.co_name in _CONVERSIONS:
            site = Site(Action.CONVERT, top - 1, 1)
        elif with_arithmetic and name == "COMPARE_OP" and arg & _TO_BOOL:
            site = Site(Action.TEST, top - 2, 2)
        elif is_addition(step) and not with_arithmetic:
            later = (each.opname for each in steps[at + 1 : at + 8])
            store = next((each for each in later if each.startswith("STORE")), "")
            count = 3 if store == "STORE_ATTR" else 2
            site = None if "FAST" in store else Site(Action.ADD, top - count, count)
        elif name in fixed:
            action, count = fixed[name]
            site = Site(action, top - count, count)
        elif slots := fields.get(step.offset):
            site = Site(Action.FORMAT, below + slots.start, len(slots))
        elif variables and messages.may_read(step, variables):
            site = Site(Action.MESSAGE, 0, 0)
        elif type(step.argval) is str and step.argval == "f_locals":
            site = Site(Action.VARIABLES, 0, 0)
        if site:
            sites[step.offset] = site
            # A long argument's first byte is where tracing stops.
            while at and steps[at := at - 1].opname == "EXTENDED_ARG":
                sites[steps[at].offset] = site
    return sites


def _texts_in(code: CodeType) -> list[str]:
    texts = [constant for constant in code.co_consts if type(constant) is str]
    return [*texts, *code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars]


@functools.lru_cache(maxsize=1 << 8)
def is_assertion(code: CodeType, offset: int) -> bool:
    """Return whether the test at `offset` leads straight to a `raise`, one way or the other."""
    ends = [
        step
        for step in instructions_in(code)
        if step.opcode in JUMPS or step.opname.startswith(("RETURN", "RAISE", "RERAISE"))
    ]
    jump = next(step for step in ends if step.offset >= offset)
    ways = (jump.offset + 1, jump.argval) if jump.opcode in JUMPS else ()
    return any(next(s for s in ends if s.offset >= way).opname == "RAISE_VARARGS" for way in ways)


class _TraceFunction:
    """Stops at sites through `sys.settrace`. A debugger or coverage tool keeps its events."""

    def __init__(self, visit: Visitor, raised: Listener) -> None:
        self._visit, self._raised = visit, raised
        self._earlier: Any = sys.gettrace()
        self._hook: Any = self._pass_on if self._earlier else IDLE
        self._is_on = self._is_lost = False
        self._unwound: set[int] = set()

    def start(self) -> None:
        self._is_on = True
        sys.settrace(self._hook)

    def stop(self) -> bool:
        """Stop tracing. Return whether every site was visited since the start."""
        if self._is_on:
            self._is_lost |= sys.gettrace() is not self._hook
            if not self._is_lost or sys.gettrace() is None:
                sys.settrace(self._earlier)
            self._is_on = False
        return not self._is_lost

    def watch(self, frame: FrameType, sites: Mapping[int, Site]) -> None:
        """Visit the sites of a frame that is starting or resuming."""
        theirs = frame.f_trace if self._earlier else None
        theirs = getattr(theirs, "theirs", theirs)
        wants_opcodes = theirs is not None and frame.f_trace_opcodes

        def alone(frame: FrameType, event: str, arg: Any) -> None:
            if event == "opcode":
                if frame.f_lasti in sites and self._is_on:
                    self._visit(frame, sites[frame.f_lasti])
            elif event == "exception" and self._is_on:
                self._unwound.add(id(frame))
                self._raised(arg[1])

        frame.f_trace = _shared(alone, theirs, wants_opcodes) if theirs else alone
        frame.f_trace_opcodes = wants_opcodes or bool(sites)
        frame.f_trace_lines &= theirs is not None

    def is_intact(self, frame: FrameType) -> bool:
        """Return whether no exception has emptied the frame's stack, so its depth is known."""
        is_watched = frame.f_trace is not None and frame.f_trace_opcodes
        return self._is_on and is_watched and id(frame) not in self._unwound

    def _pass_on(self, frame: FrameType, event: str, arg: Any) -> Any:
        found = self._earlier(frame, event, arg)
        if self._is_on and sys.gettrace() is self._earlier:  # One in C installs itself again.
            sys.settrace(self._hook)
        return found


def _shared(ours: Any, theirs: Any, wants_opcodes: bool) -> Any:
    """Return a frame's trace function that also serves another tool's."""

    def shared(frame: FrameType, event: str, arg: Any) -> None:
        ours(frame, event, arg)
        if event != "opcode" or wants_opcodes:
            theirs(frame, event, arg)

    shared.theirs = theirs  # type: ignore[attr-defined]
    return shared


class _Monitor:
    """Stops at sites through `sys.monitoring`, which leaves other tools alone."""

    def __init__(self, visit: Visitor, raised: Listener) -> None:
        self._visit, self._raised, self._thread = visit, raised, threading.get_ident()
        self._api: Any = getattr(sys, "monitoring")  # noqa: B009
        self._watched: dict[int, tuple[CodeType, Mapping[int, Site]]] = {}
        self._is_on = False
        self._unwound: set[int] = set()

    def start(self) -> None:
        api, self._tool, self._is_on = self._api, self._claim_tool(), True
        api.register_callback(self._tool, api.events.INSTRUCTION, self._instruction)
        api.register_callback(self._tool, api.events.RAISE, self._raise)
        api.set_events(self._tool, api.events.RAISE)

    def stop(self) -> bool:
        """Stop tracing. Return whether every site was visited since the start."""
        if self._is_on:
            for code, _ in self._watched.values():
                self._api.set_local_events(self._tool, code, 0)
            self._api.set_events(self._tool, 0)
            for event in (self._api.events.INSTRUCTION, self._api.events.RAISE):
                self._api.register_callback(self._tool, event, None)
            self._api.free_tool_id(self._tool)
            self._is_on = False
        return True

    def watch(self, frame: FrameType, sites: Mapping[int, Site]) -> None:
        """Visit the sites of a frame that is starting or resuming."""
        if id(code := frame.f_code) not in self._watched and self._is_on:
            self._watched[id(code)] = code, sites
            self._api.set_local_events(self._tool, code, self._api.events.INSTRUCTION)

    def is_intact(self, frame: FrameType) -> bool:
        """Return whether no exception has emptied the frame's stack, so its depth is known."""
        return self._is_on and id(frame.f_code) in self._watched and id(frame) not in self._unwound

    def _instruction(self, code: CodeType, offset: int) -> Any:
        _, sites = self._watched.get(id(code), (code, None))
        if sites is not None and offset not in sites:
            return self._api.DISABLE
        if sites is not None and threading.get_ident() == self._thread:
            self._visit(sys._getframe(1), sites[offset])
        return None

    def _raise(self, code: CodeType, offset: int, error: BaseException) -> None:
        if id(code) in self._watched and threading.get_ident() == self._thread:
            self._unwound.add(id(sys._getframe(1)))
            self._raised(error)

    def _claim_tool(self) -> int:
        for tool in (4, 3, 5, 1, 0):  # The first two are set aside for no kind of tool.
            if self._api.get_tool(tool) is None:
                self._api.use_tool_id(tool, "ostinato")
                return tool
        raise Unsupported("other tools have taken every id of sys.monitoring")


SiteTracer = _TraceFunction if sys.version_info < (3, 12) else _Monitor

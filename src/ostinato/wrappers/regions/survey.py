"""Watches a stretch of a running program, to count its operators and find what blocks a replay.

A survey only looks: it sets no mode of torch's and replaces no value, so it can begin and end
anywhere. What it misses costs speed alone, since the recorder judges every region afterwards.
"""

import dis
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any

import numpy
import torch

from ostinato._torch import allowed
from ostinato._torch.autograd import next_sequence_number
from ostinato._torch.modules import CALL_OF_A_MODULE
from ostinato._torch.ops import runs_an_operator
from ostinato._torch.recording import RUN_BACKWARD
from ostinato.diagnostics import Refusal, Source, Unsupported, refusal_for
from ostinato.patches import Assigned
from ostinato.record.bytecode.sites import Action, Site, SiteTracer, is_assertion, sites_in
from ostinato.record.bytecode.stack import NULL, Slots
from ostinato.record.frames import is_watched
from ostinato.record.heap import AroundCollections
from ostinato.record.hooks import is_import
from ostinato.record.sources import Owner, owner_of
from ostinato.record.state import calls, kinds, obstacles
from ostinato.wrappers.regions import arrays
from ostinato.wrappers.regions.source import Key, key_of
from ostinato.wrappers.regions.syntax import Span
from ostinato.wrappers.regions.tallies import TOO_LONG, Tallies, Tally, span_for

#: A survey ends after this many events, which take about a third of a second.
MAX_EVENTS = 150_000
#: It also ends after this many replays, since it is then watching code that is planned already.
_MAX_REPLAYS = 40

#: A function of the user's that runs fewer operators than this is left to its caller's region.
_LEAST_CALLBACK = 16

_USES_ARRAY = Refusal("it works on a NumPy array", advice="Keep that data in tensors.", warns=False)
_ADVANCES = Refusal("it takes the next item of a generator or a loader", warns=False)
_DRAWS = obstacles.draws().refusal
_HANDS_OVER = Refusal("it hands a tensor's memory to NumPy", advice=obstacles.MOVE_IT)
#: The recorder allows these where it can see their operands.
_SEEN_THROUGH = (id, vars, dir, globals, warnings.warn)
#: The instruction at which a generator starts. Python 3.13 can add a flag to its argument.
_FIRST_RESUME = [bytes([dis.opmap["RESUME"], flag]) for flag in (0, 4)]
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Spans(dict[int, Span | None]):
    """The span of the instruction at each offset, made when it is first asked for."""

    def __init__(self, code: CodeType) -> None:
        self._positions = list(code.co_positions())

    def __missing__(self, offset: int) -> Span | None:
        return self.setdefault(offset, span_for(self._positions[offset // 2]))


@dataclass(slots=True)
class _Code:
    """What the survey knows of one code object, which it holds so that the id stays taken."""

    code: CodeType
    key: Key
    owner: Owner
    is_watched: bool
    opcodes: bytes
    spans: _Spans
    sites: Mapping[int, Site]
    #: Why the recorder would not enter it.
    refusal: Refusal | None


@dataclass(slots=True)
class _Running:
    """A frame, the place where it is, and the survey's counts when it got there."""

    frame: FrameType
    code: _Code
    operators_at_start: int
    tracing: tuple[Any, bool, bool]
    span: Span | None = None
    tally: Tally | None = None
    since: tuple[int, ...] = ()
    #: Whether the place is a branch on a tensor's value, whose way is yet to be seen.
    is_branching: bool = False


class Survey:
    """Adds to `tallies` what this thread does, until the outermost of its frames returns."""

    def __init__(
        self,
        tallies: Tallies,
        is_over: Callable[["Survey", Span], bool] = lambda survey, span: False,
        when_over: Callable[[], None] = lambda: None,
        replayed: Callable[[FrameType, Any], Any] = lambda frame, result: None,
    ) -> None:
        """`is_over` is asked at each site of the outermost frame.

        `replayed` is told of each return from our own code. It gives the region that has replayed.
        """
        self._tallies, self._is_over, self._when_over = tallies, is_over, when_over
        self._replayed = replayed
        self.operators = self.events = 0
        self._torch_events = self._backwards = self._replays = self._blockers = 0
        #: How often the user's own code has met a blocker.
        self.blocked_user = 0
        self._blocker = TOO_LONG
        #: The user's lines that hold a blocker, or call a library that does.
        self.lines: dict[Source, Refusal] = {}
        self._entered: list[Key] = []
        self._ways: list[tuple[Tally, int]] = []
        self._stack: list[_Running] = []
        self._generators: set[int] = set()
        self._codes: dict[int, _Code] = {}
        self._verdicts: dict[Any, tuple[int, int, Refusal | None]] = {}
        self._skipped: FrameType | None = None
        # A finaliser would pass for a blocker of whichever line it happened to interrupt.
        self._is_collecting = False
        self._collections = AroundCollections(lambda: Assigned(self, _is_collecting=True))
        self._tracer = SiteTracer(self._site, lambda error: None)

    def start(self, frames: list[FrameType]) -> bool:
        """Begin in these running frames, the outermost first. A profiler in use prevents that."""
        if sys.getprofile() is not None:
            return False
        # From Python 3.12, a first hook that came later would lose the sites under a debugger.
        sys.setprofile(lambda *_: None)
        try:
            self._safely(self._begin, frames)
        finally:
            sys.setprofile(self._hook if self._stack else None)
        return bool(self._stack)

    @property
    def is_running(self) -> bool:
        """Whether it is still watching. Its own thread must ask."""
        if self._stack and sys.getprofile() != self._hook:
            self.stop()
        return bool(self._stack)

    @property
    def keys(self) -> set[Key]:
        """The functions that it has seen."""
        return {known.key for known in self._codes.values()}

    def stop(self) -> None:
        """Take the hooks off. The calls that have not yet returned count only if they are long."""
        if sys.getprofile() == self._hook:
            sys.setprofile(None)
        self._tracer.stop()
        self._collections.remove()
        stack, self._stack, self._skipped = self._stack, [], None
        for running in stack:
            _untrace(running)
            if running.tally and self._is_long(running):
                running.tally.blocker = running.tally.blocker or TOO_LONG
                self._leave(running)
            elif running.tally:
                running.tally.forget_visit()
        if stack:
            self._when_over()

    def _is_long(self, running: _Running) -> bool:
        events, replays = self.events - running.since[4], self._replays - running.since[5]
        return events > MAX_EVENTS // 2 or replays > _MAX_REPLAYS // 2

    def _begin(self, frames: list[FrameType]) -> None:
        self._tracer.start()
        self._collections.install()
        for frame in frames:
            if self._stack:
                self._move(self._stack[-1], is_visit=False)
            self._push(frame)

    def _safely(self, action: Callable[..., None], *args: Any) -> None:
        """Run a part of the survey, which ends it if it fails."""
        try:
            action(*args)
        except BaseException as error:
            self.stop()
            if not isinstance(error, Exception):
                raise
            refusal_for(error, "a survey")

    def _hook(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "c_return" or event == "c_exception":
            return
        self.events += 1
        if self.events > MAX_EVENTS:
            self.stop()
        elif self._skipped is None or (frame is self._skipped and event == "return"):
            self._safely(self._event, frame, event, arg)

    def _event(self, frame: FrameType, event: str, arg: Any) -> None:
        top = self._stack[-1]
        self._torch_events += top.code.owner is Owner.TORCH
        if self._skipped:
            self._skipped = None
            if region := self._replayed(frame, arg):
                self.operators += region.work.operators
                self._torch_events += 1
                self._backwards += region.work.backwards
                self._replays += 1
                if self._replays > _MAX_REPLAYS:
                    self.stop()
        elif event == "call":
            self._move(top, is_visit=False)
            is_ours = owner_of(frame.f_code.co_filename) is Owner.OSTINATO
            if is_ours or self._is_collecting or is_import(frame.f_code):
                self._skipped = frame
            else:
                self._push(frame)
        elif frame is not top.frame:
            # Our own code is returning, or the top frame was doing so when the survey began.
            if len(self._stack) > 1 and frame is self._stack[-2].frame:
                self._stack.pop()
                self._event(frame, event, arg)
        elif event == "c_call":
            self._move(top, is_visit=False)
            if top.code.is_watched and frame.f_code is not RUN_BACKWARD:
                self._c_call(arg)
        else:
            if top.is_branching:
                self._move(top, is_visit=False)
            self._leave(top)
            if len(self._stack) == 1:
                self.stop()
            elif self._stack.pop().code.code.co_flags & _RESUMABLE:
                _untrace(top)

    def _push(self, frame: FrameType) -> None:
        known = self._codes.get(id(frame.f_code)) or self._meet(frame.f_code)
        tracing = frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes
        self._stack.append(_Running(frame, known, self.operators, tracing))
        self._backwards += known.code is RUN_BACKWARD
        if known.refusal:
            self._block(known.refusal)
        if known.code.co_flags & _RESUMABLE and self._is_older(frame):
            self._block(_ADVANCES)
        if known.owner > Owner.TORCH:
            self._entered.append(known.key)
        if known.sites:
            self._tracer.watch(frame, known.sites)

    def _is_older(self, frame: FrameType) -> bool:
        """Return whether a callee is resuming a generator that began before the survey."""
        if frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2] in _FIRST_RESUME:
            self._generators.add(id(frame))
        between = (running.code.code.co_flags for running in self._stack[1:])
        return id(frame) not in self._generators and any(not f & _RESUMABLE for f in between)

    def _meet(self, code: CodeType) -> _Code:
        if known := self._tallies.codes.get(id(code)):
            return self._codes.setdefault(id(code), known)
        owner, spans = owner_of(code.co_filename), _Spans(code)
        found = sites_in(code, with_arithmetic=True) if owner > Owner.PYTHON else {}
        sites = {offset: site for offset, site in found.items() if spans[offset]}
        refusal = _refusal_by(allowed.refuse_frame, code) if owner is Owner.TORCH else None
        known = _Code(
            code, key_of(code), owner, is_watched(code), code.co_code, spans, sites, refusal
        )
        self._tallies.codes[id(code)] = self._codes[id(code)] = known
        return known

    def _counts(self) -> tuple[int, ...]:
        return (
            self.operators, self._torch_events, next_sequence_number(), self._backwards,
            self.events, self._replays, self._blockers, len(self._entered), len(self._ways),
        )  # fmt: skip

    def _move(self, running: _Running, is_visit: bool) -> None:
        """Follow a frame to the instruction that it has reached."""
        span = running.code.spans[running.frame.f_lasti]
        if running.is_branching and running.tally:
            running.is_branching = False
            running.tally.ways.add(running.frame.f_lasti)
            self._ways.append((running.tally, running.frame.f_lasti))
        if is_visit or span != running.span:
            now = self._counts()
            self._settle(running, now)
            running.span, running.since = span, now
            running.tally = span and self._tallies.at(running.code.key, span)
            if running.tally:
                running.tally.visit(running.code.opcodes[running.frame.f_lasti])

    def _settle(self, running: _Running, now: tuple[int, ...]) -> None:
        """Add to a frame's present place what has been counted since it got there."""
        if tally := running.tally:
            since = running.since
            tally.events += now[4] - since[4] + 1
            if now[:4] != since[:4]:
                tally.operators += now[0] - since[0]
                tally.most = max(tally.most, now[0] - since[0])
                tally.torch_events += now[1] - since[1]
                tally.nodes += now[2] - since[2]
                tally.backwards += now[3] - since[3]
                tally.replays += now[5] - since[5]
            if now[6] != since[6] and not (tally.blocker and tally.blocker.warns):
                tally.blocker = self._blocker
            if ways := self._ways[since[8] :]:
                tally.paths.add(hash(tuple((id(branch), way) for branch, way in ways)))
                tally.is_mixed |= any(len(branch.ways) > 1 for branch, _ in ways)
            if now[7] != since[7] and tally.visits < 8:
                tally.callees.update(self._entered[since[7] :])

    def _leave(self, running: _Running) -> None:
        self._settle(running, self._counts())
        running.tally, key = None, running.code.key
        if (ran := self.operators - running.operators_at_start) > self._tallies.operators[key]:
            self._tallies.operators[key] = ran
        if running.code.owner is Owner.USER and ran >= _LEAST_CALLBACK:
            self._note_callback()

    def _note_callback(self) -> None:
        """Mark the places in libraries that have led to the innermost frame."""
        for caller in reversed(self._stack[:-1]):
            if caller.code.owner is Owner.USER or caller.code.code is CALL_OF_A_MODULE:
                return
            if caller.tally:
                caller.tally.calls_back = True

    def _block(self, refusal: Refusal) -> None:
        self._blockers, self._blocker = self._blockers + 1, refusal
        if refusal.warns:
            self.blocked_user += self._stack[-1].code.owner is Owner.USER
            users = (r.frame for r in reversed(self._stack) if r.code.owner is Owner.USER)
            if frame := next(users, None):
                self.lines.setdefault(Source(frame.f_code.co_filename, frame.f_lineno), refusal)

    def _c_call(self, function: Any) -> None:
        owner = function.__self__
        is_method = function.__module__ is None and not issubclass(type(owner), type)
        key = (type(owner), function.__qualname__) if is_method else function
        if key not in self._verdicts:
            self._verdicts[key] = _verdict(function)
        is_torchs, operators, refusal = self._verdicts[key]
        self._torch_events += is_torchs
        self.operators += operators
        if refusal:
            self._block(refusal)

    def _site(self, frame: FrameType, site: Site) -> None:
        if self._skipped is None and self._stack and frame is self._stack[-1].frame:
            self.events += 1
            self._safely(self._visit, frame, site)

    def _visit(self, frame: FrameType, site: Site) -> None:
        top, action = self._stack[-1], site.action
        self._move(top, is_visit=True)
        assert top.span and top.tally
        if self.events > MAX_EVENTS or (top is self._stack[0] and self._is_over(self, top.span)):
            self.stop()
        elif action is Action.ITERATE:
            top.tally.entries += 1
        elif action is Action.TEST:
            operands = Slots(frame, site.first, site.count).values
            is_on_tensor = any(type(each) in arrays.TENSORS for each in operands)
            top.is_branching = is_on_tensor and not is_assertion(frame.f_code, frame.f_lasti)
        elif action is Action.COMPUTE or action is Action.ITEM:
            self._operation(top, Slots(frame, site.first, site.count).values, action)
        elif action is Action.CALL and top.code.owner > Owner.TORCH:
            values = Slots(frame, site.first, site.count).values
            self._call(top, *(value for value in values if value is not NULL))

    def _operation(self, top: _Running, operands: list[Any], action: Action) -> None:
        is_tensors = any(issubclass(type(each), torch.Tensor) for each in operands)
        self.operators += is_tensors
        self._torch_events += is_tensors
        if action is Action.ITEM and type(operands[1]) is tuple:
            operands = [operands[0], *operands[1]]
        if numpy.ndarray in map(type, operands):
            self._uses_array(top, action is Action.ITEM and type(operands[0]) in arrays.TENSORS)

    def _call(self, top: _Running, callee: Any, *args: Any) -> None:
        """Look at a call that the profile hook will not hear of, or that is given an array."""
        if type(callee) is not BuiltinFunctionType and calls.is_in_c(callee):
            function, given = calls.innermost(callee, list(args))
            owners = (getattr(function, "__self__", None), *given[:1])
            if calls.home_of(function) == "numpy" and any(map(kinds.stream_state, owners)):
                return self._block(_DRAWS)
        if numpy.ndarray in map(type, args) and calls.is_in_c(callee) and callee is not isinstance:
            self._uses_array(top, arrays.is_converter(callee))

    def _uses_array(self, top: _Running, converts: bool) -> None:
        """Note work on an array. A conversion blocks only the callers of its own function."""
        assert top.tally
        self._block(_USES_ARRAY)
        if converts:
            top.tally.converts = True
            top.since = (*top.since[:6], self._blockers, *top.since[7:])


def _verdict(function: Any) -> tuple[int, int, Refusal | None]:
    """Return whether a C function is torch's, whether it is an operator, and why it blocks."""
    is_torchs = calls.home_of(function) == "torch"
    if is_torchs and function.__name__ == "numpy":
        return True, False, _HANDS_OVER
    if is_torchs and (refusal := _refusal_by(allowed.refuse_call, function)):
        return True, False, refusal
    if function in _SEEN_THROUGH or function.__name__ in (*calls.REFLECTS, "manual_seed"):
        return False, False, None
    if not calls.is_harmless(function):
        return is_torchs, False, obstacles.impure_call(function).refusal
    if kinds.stream_state(function.__self__):
        return False, False, _DRAWS
    return is_torchs, is_torchs and runs_an_operator(function), None


def _refusal_by(judge: Callable[[Any], None], subject: Any) -> Refusal | None:
    try:
        judge(subject)
    except Unsupported as error:
        return error.refusal
    return None


def _untrace(running: _Running) -> None:
    """Leave a frame that will go on running as a debugger would expect to find it."""
    frame = running.frame
    frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = running.tracing

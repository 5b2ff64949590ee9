"""Finds the loops that a library owns, by looking at the stack after so many calls of modules.

No gated code leads to such a loop, so its function is given gated code in place of its own. That
serves from its next call. If the loop is still running at the next look, the function that it
calls is gated in its turn.
"""

import dis
import gc
import logging
import os
import sys
import traceback
from types import CodeType, FrameType, FunctionType
from typing import Any

from ostinato._torch.modules import CALL_OF_A_MODULE, read_at_each_call
from ostinato.diagnostics import refusal_for
from ostinato.record.sources import Owner, owner_of
from ostinato.record.state.kinds import Sealed
from ostinato.replay.recording_lock import is_being_recorded
from ostinato.wrappers.regions.program import BACKWARD_JUMPS, Regions
from ostinato.wrappers.regions.tallies import span_at

#: The eager calls of modules between two looks. It doubles after each look that finds nothing new.
_FIRST_INTERVAL = 256

_log = logging.getLogger("ostinato")


class Sampler(Sealed):
    """Gates the functions in whose loops modules keep running eagerly."""

    def __init__(self, regions: Regions) -> None:
        self._regions, self._process = regions, os.getpid()
        self._left = self._interval = _FIRST_INTERVAL
        self._replaced: dict[FunctionType, tuple[CodeType, CodeType]] = {}
        self._tried: set[CodeType] = set()
        self._last_place: list[Any] = []
        #: The script's globals. The frames above its own are those of what launched it.
        self.scope: dict[str, Any] | None = None

    def start(self) -> None:
        read_at_each_call(self)

    def stop(self) -> None:
        """Stop looking, and give each function its own code back."""
        read_at_each_call(None)
        while self._replaced:
            function, (own, gated) = self._replaced.popitem()
            if function.__code__ is gated:
                function.__code__ = own

    def __get__(self, module: Any, owner: Any = None) -> None:
        """Count a call of a module, and look at the stack if that is due."""
        if module is None or is_being_recorded():
            return
        self._left -= 1
        if self._left < 0 and not self._regions.is_surveying:
            try:
                is_new = os.getpid() == self._process and self._look()
            except Exception as error:
                is_new = False
                refusal_for(error, "the search for loops")
            self._left = self._interval = _FIRST_INTERVAL if is_new else 2 * self._interval

    def _look(self) -> bool:
        """Gate the functions that the present stack calls for. Return whether there were any."""
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]
        del frames[: next((at for at, f in enumerate(frames) if f.f_globals is self.scope), 0)]
        if any(map(_is_a_miss, frames)) or self._wake(frames):
            return False
        first = next(at for at, frame in enumerate(frames) if frame.f_code is CALL_OF_A_MODULE)
        # A module's own loops are left to a region around its call, unless that call is very long.
        place = [self._place_of(frame) for frame in frames[:first]]
        depth = len(frames) if place == self._last_place else first
        self._last_place = place
        wanted: list[FrameType] = []
        is_stuck = False
        for at, frame in enumerate(frames):
            code = frame.f_code
            is_layers = is_stuck and code.co_name == "forward"
            if owner_of(code.co_filename) <= (Owner.PYTHON if is_layers else Owner.TORCH):
                continue
            if self._regions.unit_running(code):
                is_stuck = False
            elif code in self._tried:
                is_stuck |= _is_in_a_loop(frame)
            elif is_stuck or (at < depth and _is_in_a_loop(frame)):
                wanted.append(frame)
                is_stuck = False
        self._replace({frame.f_code: frame.f_globals for frame in wanted})
        return bool(wanted)

    def _wake(self, frames: list[FrameType]) -> bool:
        """Tell the innermost hot block of gated code, and return whether there is one."""
        for frame in reversed(frames):
            unit = self._regions.unit_running(frame.f_code)
            span = unit and span_at(frame.f_code, frame.f_lasti)
            if unit and span and unit.wake_at(span):
                return True
        return False

    def _place_of(self, frame: FrameType) -> tuple[CodeType, int, int]:
        unit = self._regions.unit_running(frame.f_code)
        return frame.f_code, frame.f_lasti, sum(map(unit.runs, unit.gating.blocks)) if unit else 0

    def _replace(self, scopes: dict[CodeType, dict[str, Any]]) -> None:
        self._tried.update(scopes)
        for function in gc.get_referrers(*scopes) if scopes else ():
            if type(function) is FunctionType and (own := function.__code__) in scopes:
                if gated := self._regions.shared(own, scopes[own]):
                    _log.info("gated %s, which a library calls", own.co_qualname)
                    function.__code__, self._replaced[function] = gated, (own, gated)


def _is_a_miss(frame: FrameType) -> bool:
    """Return whether a frame is that of a cache, whose module may not yet be imported."""
    code = frame.f_code
    return code.co_qualname == "Cache.miss" and owner_of(code.co_filename) is Owner.OSTINATO


def _is_in_a_loop(frame: FrameType) -> bool:
    jumps = (each for each in dis.get_instructions(frame.f_code) if each.opcode in BACKWARD_JUMPS)
    return any(jump.argval <= frame.f_lasti < jump.offset for jump in jumps)

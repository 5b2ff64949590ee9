"""The frontend of a region's cache. It brings in the compiler, so only a hot region imports it."""

import sys
import traceback
from dataclasses import replace
from typing import Any

from ostinato.diagnostics import Refusal
from ostinato.record.guarded_recorder import GuardedRecorder
from ostinato.record.recording import Outcome
from ostinato.record.sources import Owner, owner_of
from ostinato.record.state.spelling import Spelling
from ostinato.record.tape import Meter
from ostinato.replay import policy, recording_lock
from ostinato.replay.cache import Cache
from ostinato.replay.control import this_thread
from ostinato.replay.frontend import Wanted
from ostinato.wrappers.frontend import JitFrontend
from ostinato.wrappers.regions.planner import Failure
from ostinato.wrappers.regions.region import DECLINED, Region, run
from ostinato.wrappers.regions.source import Key, key_of
from ostinato.wrappers.regions.syntax import Span
from ostinato.wrappers.regions.tallies import span_at
from ostinato.wrappers.regions.tracebacks import drop_recorder_frames

_SELDOM = Refusal("calls like it are too few to compile", warns=False)
_SURVEYED = Refusal("it was being surveyed", warns=False)
_OVER_BUDGET = Refusal("the regions had spent their budget", warns=False)


def cache_for(region: Region) -> Cache:
    name = f"{region.unit.name}, from line {region.source.line}"
    cache = Cache(_Frontend(region), policy.REGION, name, None)
    cache.stats.seconds = region.unit.regions.seconds
    return cache


class _Frontend(JitFrontend):
    """Records a region's calls. An eager call is declined, so that it runs in its own frame."""

    is_public = False

    def __init__(self, region: Region) -> None:
        super().__init__(run, region.unit.regions.control)
        self._region, self.fn = region, region.decline
        self._code_profile.spelling = Spelling(("<region>", *region.cut.arrays), is_region=True)
        self._stack: list[tuple[Key, Span]] = []

    def refused(self, refusal: Refusal) -> None:
        self._region.reported(refusal)

    def obstacle(self) -> Refusal | None:
        region, regions = self._region, self._region.unit.regions
        refusal = _SURVEYED if regions.is_surveying else super().obstacle()
        if (
            not refusal
            and region.is_compiled
            and not (this_thread.is_warming or region.is_often_missed())
        ):
            refusal = _SELDOM
        if not refusal and not regions.account.admits(region):
            refusal = _OVER_BUDGET
        # A light region that cannot afford to settle is better cut than left to miss.
        if not (refusal is _OVER_BUDGET and regions.account.is_light(region)):
            region.excused += bool(refusal) or recording_lock.current.lock.locked()
        return refusal and replace(refusal, warns=False)

    def record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: Wanted, meter: Meter
    ) -> Outcome:
        region, function = self._region, args[0]
        if block := region.unbound_in(function):
            refusal = Refusal("it can meet a variable that is not yet bound", warns=False)
            region.refused(Failure(refusal, stack=((key_of(region.code), block),)))
            return Outcome(DECLINED, refusal=refusal)
        self._code_profile.dead_cells = {id(function.__closure__[at]) for at in region.dead}
        self._stack = []
        with region.invocation_of(function) as running:
            try:
                outcome = super().record(args, kwargs, wanted, meter)
            except BaseException as error:
                drop_recorder_frames(error)
                raise
        if outcome.refusal:
            stack = tuple(self._stack)
            region.refused(
                Failure(outcome.refusal, stack, running.rare_taken, running.needs_arrays)
            )
        return outcome

    def _new_recorder(self) -> GuardedRecorder:
        recorder = super()._new_recorder()
        recorder.tape.when_stopped.append(self._note_stack)
        return recorder

    def _note_stack(self) -> None:
        """Note where each frame is, out to the region's own, if the call is still running."""
        stack = []
        for frame, _ in traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            if owner_of(code.co_filename) is not Owner.OSTINATO:
                if span := span_at(code, frame.f_lasti):
                    stack.append((key_of(code), span))
                if code is self._region.code:
                    self._stack = stack[::-1] if span else []
                    return

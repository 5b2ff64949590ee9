"""The frontend of `jit` that runs the eager calls of a function in regions."""

import collections
import functools
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from ostinato.diagnostics import Refusal, Source
from ostinato.record.guarded_recorder import GuardedRecorder
from ostinato.record.hooks import PythonHooks
from ostinato.record.recording import Outcome
from ostinato.record.sources import Owner, owner_of
from ostinato.record.tape import Meter
from ostinato.replay import policy
from ostinato.replay.call_stats import Seconds
from ostinato.replay.control import Control
from ostinato.replay.frontend import Wanted
from ostinato.replay.recording_lock import is_being_recorded
from ostinato.wrappers.frontend import JitFrontend

if TYPE_CHECKING:
    from ostinato.wrappers.regions.program import Regions
    from ostinato.wrappers.regions.survey import Survey

#: A module's other methods are gated once they have been looked up this often.
_HOT_METHOD = 4
#: A call that meets blockers this often has them in a loop, and is not tried whole again soon.
_REPEATED = 16
#: Gates take time, so after this many calls with no replay they are left until the next refusal.
_TRIAL = 1_000
_LISTED = 12
_IN_REGIONS = "The rest of it replays in regions where it can; explain() shows them."


class _Gated(functools.partial[Any]):
    """Calls a function's gated copy, and otherwise passes for the function, also under `==`."""

    __wrapped__: Any

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ is (other.__wrapped__ if type(other) is _Gated else other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


class SplittingFrontend(JitFrontend):
    """Records whole calls. Once that has been refused, eager calls go to a gated copy."""

    def __init__(self, fn: Callable[..., Any], control: Control) -> None:
        super().__init__(fn, control)
        self._refusals: list[Refusal] = []
        self._survey: Survey | None = None
        self._listed: set[Source | None] = set()
        self._calls, self._replays = itertools.count(1), 0
        self._lookups: collections.Counter[Any] = collections.Counter()
        #: Kept, since a `WeakMethod` needs its function to live.
        self._gated: dict[FunctionType, _Gated] = {}

    @functools.cached_property
    def regions(self) -> "Regions":
        from ostinato.wrappers.regions.program import Regions

        return Regions(policy.WRAPPED, self.control)

    @property
    def region_replays(self) -> int:
        return self.regions.replays if "regions" in vars(self) else 0

    @property
    def _may_have_regions(self) -> bool:
        return "regions" in vars(self) or not self.control.is_closed

    def region_caches(self) -> list[Any]:
        return self.regions.caches if "regions" in vars(self) else []

    def region_seconds(self) -> Seconds:
        return self.regions.seconds if "regions" in vars(self) else Seconds()

    def split(self) -> Any:
        from ostinato.wrappers.regions.summary import summarise

        return summarise(self.regions) if "regions" in vars(self) else None

    def method(self, method: MethodType) -> Any:
        """Return what to call for a method of the wrapped module, other than its `forward`."""
        if is_being_recorded() or not self._may_have_regions:
            return method
        function = method.__func__
        self._lookups[function] += 1
        if self._lookups[function] < _HOT_METHOD or type(function) is not FunctionType:
            return method
        if (copy := self.regions.gated(function)) is function:
            return method
        gated = self._gated.get(function)
        if gated is None or _parts(gated.func) != _parts(copy):
            gated = self._gated[function] = _Gated(copy)
            functools.update_wrapper(gated, function, updated=())
        return MethodType(gated, method.__self__)

    def refused(self, refusal: Refusal) -> Refusal | None:
        """Turn to regions. Return what to warn of: the refusal, with the other lines that block."""
        self.fn = MethodType(type(self)._in_regions, weakref.proxy(self))  # not a cycle
        self._refusals[:] = [refusal]
        if refusal.source in self._listed:
            return None
        lines = dict(self._survey.lines) if self._survey else {}
        lines = {
            line: why for line, why in lines.items() if line not in (refusal.source, *self._listed)
        }
        self._listed |= {refusal.source, *lines}
        rows = [f"  {line}\n    {why.reason}" for line, why in list(lines.items())[:_LISTED]]
        rows += [f"  and {len(lines) - _LISTED} more"] * (len(lines) > _LISTED)
        heading = "These lines stay Python too:" * bool(rows)
        parts = (refusal.advice, heading, *rows, "" if self.obstacle() else _IN_REGIONS)
        return replace(refusal, advice="\n".join(filter(None, parts)))

    def record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: Wanted, meter: Meter
    ) -> Outcome:
        self._survey = None
        try:
            outcome = super().record(args, kwargs, wanted, meter)
        finally:
            if self._survey:
                self._survey.stop()
        is_in_a_loop = self._survey and self._survey.blocked_user >= _REPEATED
        return replace(outcome, is_too_long=True) if is_in_a_loop else outcome

    def _new_recorder(self) -> GuardedRecorder:
        recorder = super()._new_recorder()
        if not self._listed:
            recorder.when_left = self._survey_the_rest
        return recorder

    def _survey_the_rest(self) -> None:
        """Look for more blockers in what is left of a refused call, so that one warning has all."""
        from ostinato.wrappers.regions.survey import Survey
        from ostinato.wrappers.regions.tallies import Tallies

        frames = []
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code is PythonHooks.run.__code__:
                break
            if owner_of(frame.f_code.co_filename) is not Owner.OSTINATO:
                frames.append(frame)
        self._survey = Survey(Tallies())
        self._survey.start(frames[::-1])

    def _in_regions(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_being_recorded() or self.obstacle() or not self._may_have_regions:
            return self._recorded(*args, **kwargs)
        regions = self.regions
        if not next(self._calls) % _TRIAL:
            replays, self._replays = self._replays, regions.replays
            if replays == self._replays and not self.control.is_closed:  # No refusal would come.
                self.fn = self._recorded
        if self._refusals and not self.control.is_closed and (tallies := regions.tallies).places:
            refusal = self._refusals.pop()
            if not tallies.shows_a_cause:  # A region would only fail as the whole call has.
                regions.replan(tallies.block_line(refusal))
        return regions.gated(self._recorded)(*args, **kwargs)


def _parts(function: Any) -> tuple[int, ...]:
    """Return the ids of what can be replaced in a function, and changes what a call does."""
    return id(function.__code__), id(function.__defaults__), id(function.__kwdefaults__)

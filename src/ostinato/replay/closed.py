"""Answers the calls that miss while a wrapper may neither record nor compile."""

import math
from collections.abc import Hashable
from typing import Any

from ostinato.diagnostics import Refusal, Source
from ostinato.ir import recipe as r
from ostinato.record.recording import Recording
from ostinato.replay.call_stats import CallStats, Tally
from ostinato.replay.control import this_thread
from ostinato.replay.entry import Entry
from ostinato.replay.forks import outcomes
from ostinato.replay.frontend import Frontend

_COMPILING = Refusal("a recording was being compiled in the background", warns=False)
_INSIDE = Refusal("the wrapper that called it was sealed or compiling", warns=False)
_ADVICE = "Give warm_up() an example of such a call."
_MAX_REMEMBERED = 1024


class Closed:
    """Runs calls eagerly, and counts them by reason.

    That must cost little beside the shortest call. So a reason comes from the place at which native
    code stopped, and is put into words once.
    """

    def __init__(self, frontend: Frontend, stats: CallStats) -> None:
        self._frontend, self._stats, self._control = frontend, stats, frontend.control
        self._tallies: dict[Hashable, Tally] = {}

    def answer(
        self, args: Any, kwargs: Any, entries: list[Entry], exited: list[Entry], strict: bool
    ) -> Any:
        """Return the result of a call that none of the `entries` has taken."""
        if not self._control.is_sealed:
            self._stats.count_eager(_INSIDE if this_thread.depth else _COMPILING)
        elif strict:
            self._stats.report(self._reason(entries, exited), strict, self._frontend.refused)
        else:
            key: tuple[Any, ...] = ()
            for entry in exited:
                key += entry.serial, entry.executables[0].last_exit_place
            for entry in () if exited else entries:
                key += entry.serial, ~entry.guarded.last_miss
            (self._tallies.get(key) or self._tally(key, entries, exited)).calls += 1
        try:
            this_thread.depth += 1
            return self._frontend.fn(*args, **kwargs)
        finally:
            this_thread.depth -= 1

    def forget(self) -> None:
        self._tallies.clear()

    def _tally(self, key: Hashable, entries: list[Entry], exited: list[Entry]) -> Tally:
        if len(self._tallies) >= _MAX_REMEMBERED:
            self.forget()
        tally = self._tallies[key] = self._stats.refusals.tally(self._reason(entries, exited))
        return tally

    def _reason(self, entries: list[Entry], exited: list[Entry]) -> Refusal:
        """Return why the entry that got furthest did not take the call."""
        source, earlier = None, self._stats.last_refusal
        if exited:
            _, why, source = max(map(_exit, exited), key=lambda found: found[0])
        elif closest := max(entries, key=lambda entry: entry.guarded.last_miss, default=None):
            why = _miss(closest.recording, closest.guarded.failed_step)
        elif earlier and earlier.warns:
            return earlier
        else:
            why = "nothing was compiled before that"
        return self._stats.located(Refusal(f"it is sealed, and {why}", source, _ADVICE, False))


def _exit(entry: Entry) -> tuple[float, str, Source | None]:
    """Return how many branches an entry had passed when it last exited, why it did, and where."""
    exit_ = entry.executables[0].last_exit
    if not (exit_ and exit_.sources):
        return math.inf, str(exit_ or "a replay exited"), None
    line = entry.failing_line()
    lines = [source for (source, _), _ in outcomes(entry.recording.graph)]
    if line in lines:
        return lines.index(line), "no recording takes this side of a branch", line
    return math.inf, "a check on values failed", line


def _miss(recording: Recording, step: Any) -> str:
    """Say what a guard tests. No value is named, so that the reasons stay few."""
    if type(step) is r.Apply and step.function in (recording.sizer, recording.prober):
        return f"no recording serves these sizes of {recording.path(step.out)}"
    if type(step) is r.TensorIs:
        return f"no recording takes the sizes, strides, dtype or flags of {recording.path(step.of)}"
    if type(step) in (r.Distinct, r.Apart):
        return "some objects are shared in a way that no recording met"
    slot = getattr(step, "of", getattr(step, "out", None))
    if slot in recording.labels:
        return f"{recording.path(slot)} is not as any recording found it"
    return "no recording takes the call"

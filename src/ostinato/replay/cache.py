"""The entries of one function, and what happens to a call that none of them takes."""

import collections
import functools
import logging
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ostinato import config
from ostinato._torch.tracing import in_a_trace
from ostinato.diagnostics import Refusal, Source, refusal_for
from ostinato.locks import new_lock
from ostinato.record.heap import without_collections
from ostinato.record.recording import Outcome, Recording
from ostinato.replay import recording_lock
from ostinato.replay.backoff import MAX_REFUSALS, Backoff
from ostinato.replay.call_stats import CallStats
from ostinato.replay.entry import Entry
from ostinato.replay.frontend import Frontend, NewInputs
from ostinato.replay.misses import Miss, find_miss
from ostinato.replay.policy import Policy
from ostinato.runtime.guards import Dispatcher

#: The most recordings that wait for a second one to agree, and the most operators in them all.
MAX_CANDIDATES, MAX_CANDIDATE_OPERATORS = 64, 400_000
_MAX_SIGHTINGS = 4096
_BUSY = Refusal("another thread was being recorded", warns=False)
_NEW = Refusal("its inputs had sizes or strides that it had not yet met", warns=False)

#: Each is given every new cache, which is how `ostinato run` finds them.
observers: list[Callable[["Cache"], None]] = []

_log = logging.getLogger("ostinato")


class Missed(NamedTuple):
    """A call that no entry took, with the entries that exited."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    exited: list[Entry]


class Cache:
    """Answers the calls of one function: by a replay, by recording, or eagerly.

    Calls go to `dispatcher`, which tries the entries in native code and then comes to `miss`.
    """

    def __init__(
        self,
        frontend: Frontend,
        policy: Policy,
        name: str,
        source: Source | None,
        strict: bool = False,
    ) -> None:
        self.frontend, self.policy, self.strict = frontend, policy, strict
        self.stats = CallStats(name, source)
        self._is_native = not config.is_disabled()
        self.dispatcher = Dispatcher(self.miss, name, self._is_native)
        self.entries: list[Entry] = self.dispatcher.entries
        self._looks_up = frontend.knows_graphs
        self._candidates: list[Recording] = []
        self._sightings: collections.Counter[Hashable] = collections.Counter()
        # Misses and exits back off separately, so that a rare eager branch does not stop new
        # sizes from compiling.
        self._after_misses, self._after_exits = Backoff(), Backoff()
        self._replays_seen = self._recorded_entries = 0
        self._lock = new_lock()
        for observer in observers:
            observer(self)
        if not self._is_native:
            self.disable(Refusal("OSTINATO_DISABLE is set"))

    @property
    def replays(self) -> int:
        return self.dispatcher.replays

    @property
    def refusals(self) -> collections.Counter[Refusal]:
        """How many calls have run eagerly for each reason."""
        self._count_backed_off()
        return self.stats.refusals

    @functools.cached_property
    def try_replay(self) -> Dispatcher:
        """A dispatcher over the same entries that returns `Missed` where none takes the call."""
        return Dispatcher(Missed, self.stats.name, self._is_native, self.dispatcher)

    def disable(self, refusal: Refusal) -> None:
        """Run every call that misses eagerly from now on, with no warning and no error."""
        self.strict = self._looks_up = False
        self._stop_recording(refusal)

    def give_up(self, refusal: Refusal) -> None:
        """Run every call that misses eagerly from now on, and say why."""
        self._looks_up = False
        self._report(self._stop_recording(refusal))

    def miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], exited: list[Entry]) -> Any:
        """Answer a call that no entry has taken. `exited` has those whose guards it passed."""
        backoff, found = self._after_misses, None
        if exited:
            self._note_exits(exited)
            backoff = self._after_exits
            if not self.policy.records_exits and not backoff.calls_left:
                why = self.stats.last_miss or "a check failed"
                return self._eagerly(Refusal(f"a replay exited: {why}", warns=False), args, kwargs)
        elif self._looks_up:
            found = self.frontend.lookup(args)
            if isinstance(found, Recording):
                return self._replay_known(found, args, kwargs)
            if isinstance(found, Refusal):
                return self._eagerly(found, args, kwargs)
        if not self.strict and (backoff.calls_left > 0 or backoff.extend()):
            backoff.calls_left -= 1
            backoff.uncounted += 1
            self.stats.eager_calls += 1
            return self.frontend.fn(*args, **kwargs)
        if is_being_recorded():
            return self.frontend.fn(*args, **kwargs)
        if refusal := (backoff.reason if backoff.calls_left > 0 else self.frontend.obstacle()):
            return self._eagerly(refusal, args, kwargs)
        if isinstance(found, NewInputs) and not self._has_recurred(found):
            return self._eagerly(_NEW, args, kwargs)
        current = recording_lock.current
        if not current.lock.acquire(blocking=False):
            return self._eagerly(_BUSY, args, kwargs)
        began = time.perf_counter()
        try:
            current.thread = threading.get_ident()
            return self._record(args, kwargs, backoff)
        finally:
            current.thread = current.recorder = None
            current.lock.release()
            backoff.wasted_seconds += time.perf_counter() - began if backoff.fruitless else 0

    def _eagerly(self, refusal: Refusal, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_being_recorded():
            if refusal.warns:
                self._report(refusal := self.stats.located(refusal))
            self.stats.count_eager(refusal)
        return self.frontend.fn(*args, **kwargs)

    def _has_recurred(self, inputs: NewInputs) -> bool:
        if len(self._sightings) > _MAX_SIGHTINGS:
            self._sightings.clear()
        self._sightings[inputs.key] += 1
        return self._sightings[inputs.key] >= self.policy.sightings or not self.entries

    def _replay_known(self, recording: Recording, args: Any, kwargs: Any) -> Any:
        """Add an entry for a recording that took no run to make, and replay the call with it."""
        with self._lock:
            if not any(each.recording is recording for each in self.entries):
                if refusal := self._add(recording):
                    self.give_up(refusal)
                    return self.miss(args, kwargs, [])
        result = self.try_replay(*args, **kwargs)
        if type(result) is not Missed:
            return result
        if result.exited:
            return self.miss(*result)
        refusal = Refusal("native code cannot read one of its tensors", warns=False)
        return self._eagerly(refusal, args, kwargs)

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any], backoff: Backoff) -> Any:
        if self.entries and backoff is self._after_misses:
            misses = [find_miss(entry.recording, args, kwargs) for entry in self.entries[:4]]
            if closest := max(filter(None, misses), key=lambda m: m.progress, default=None):
                self.stats.count_miss(str(closest))
        backoff.fruitless += 1
        # Only the last recording before a backoff needs to say why it differs from the one before.
        previous = self._candidates[-1] if self._candidates and backoff.is_due else None
        miss = find_miss(previous, args, kwargs) if previous else None
        try:
            outcome = self.frontend.record(args, kwargs, self._is_wanted)
        except BaseException:
            self.stats.count_eager(Refusal("it raised an exception"))
            if not self.policy.retries:  # A backoff would be final, and the fault is the call's.
                backoff.fruitless -= 1
            elif backoff.is_due and not self.strict:
                self._report(self._back_off(backoff, Refusal("it keeps raising exceptions")))
            raise
        if outcome.refusal:
            self._refused(backoff, self.stats.located(outcome.refusal), outcome)
            return outcome.result
        self.stats.recordings += 1
        if outcome.recording:
            backoff.refusals = 0
        if outcome.recording and outcome.wanted:
            self._compile(outcome.recording, backoff)
        else:
            self._keep_waiting(outcome.recording, previous, miss, backoff)
        return outcome.result

    def _is_wanted(self, recording: Recording) -> bool:
        """Return whether the recording should be compiled."""
        if not self.policy.confirms:
            return True
        if any(entry.recording.key == recording.key for entry in self.entries):
            return False
        return any(candidate.key == recording.key for candidate in self._candidates)

    def _keep_waiting(
        self, new: Recording | None, old: Recording | None, miss: Miss | None, backoff: Backoff
    ) -> None:
        if new:
            self._candidates.append(new)
            while len(self._candidates) > MAX_CANDIDATES or self._holds_too_much():
                del self._candidates[0]
        if backoff.is_due:
            refusal = Refusal("it runs new code at every call")
            if old and new:
                refusal = self.frontend.why_unsettled(old, new, miss)
            self._report(self._back_off(backoff, refusal))

    def _holds_too_much(self) -> bool:
        return sum(len(c.graph.nodes) for c in self._candidates[1:]) > MAX_CANDIDATE_OPERATORS

    def _compile(self, recording: Recording, backoff: Backoff) -> None:
        if refusal := self._add(recording):
            self._report(self._back_off(backoff, refusal))
            return
        self._candidates = [c for c in self._candidates if c.key != recording.key]
        backoff.reset()
        self._recorded_entries += 1
        if self._recorded_entries >= (limit := self.policy.max_compiles):
            reason = f"it has reached the limit of {limit} compiled recordings"
            advice = "Pad inputs to a few sizes, and pass what changes as a tensor."
            refusal = Refusal(f"{reason} ({self.stats.last_miss})", advice=advice)
            refusal = self._stop_recording(refusal)
            if not self.strict:
                self._report(refusal)

    def _add(self, recording: Recording) -> Refusal | None:
        """Make an entry of the recording, or return why that fails."""
        same = (entry for entry in self.entries if entry.recording.graph is recording.graph)
        compiled = next((entry.executables[0] for entry in same), None)
        stats, began = self.stats, time.perf_counter()
        try:
            with without_collections():
                self.entries.insert(0, Entry(recording, stats.count_recompile, compiled))
        except Exception as error:
            return refusal_for(error)
        if compiled is None:
            stats.compiles += 1
            stats.compile_seconds += time.perf_counter() - began
            _log.info("compiled %s in %.2f s", stats.name, time.perf_counter() - began)
        # Entries that share a graph cost no compile, so they need a limit of their own.
        del self.entries[2 * self.policy.max_compiles :]
        return None

    def _refused(self, backoff: Backoff, refusal: Refusal, outcome: Outcome) -> None:
        """Count a refused recording, and back off after a few.

        A library's first call often logs or sets itself up, so only its second gives a warning.
        """
        self.stats.count_eager(refusal)
        # Another try at a call that is too long would cost as much again.
        is_final = outcome.is_too_long or not self.policy.retries
        backoff.refusals = MAX_REFUSALS if is_final else backoff.refusals + 1
        if backoff.is_refused_too_often:
            self._back_off(backoff, refusal)
        if outcome.refused_user or backoff.refusals > 1:
            self._report(refusal)

    def _note_exits(self, exited: list[Entry]) -> None:
        policy, stats = self.policy, self.stats
        if self.replays != self._replays_seen:
            self._replays_seen = self.replays
            for entry in self.entries:
                entry.exits = 0
        stats.exits += 1
        for entry in exited:
            entry.exits += 1
            if exit_ := entry.executables[0].last_exit:
                stats.count_miss(str(exit_))
            is_useless = policy.records_exits and entry.exits >= policy.max_exits
            if (is_useless or entry.refusal) and entry in self.entries:
                self.entries.remove(entry)
            if entry.refusal:
                self.give_up(entry.refusal)
        if not policy.records_exits and stats.exits >= max(policy.max_exits, self.replays):
            self.entries.clear()
            reason = "the values or the sizes that it reads from tensors keep changing"
            self.give_up(Refusal(f"{reason} ({stats.last_miss})" if stats.last_miss else reason))

    def _back_off(self, backoff: Backoff, refusal: Refusal, forever: bool = False) -> Refusal:
        self._count_backed_off()  # The calls of the last backoff go under its own reason.
        located = self.stats.last_refusal = self.stats.located(refusal)
        if not (forever or self.policy.retries):
            forever, self._looks_up = True, False
        backoff.begin(located, forever)
        return located

    def _stop_recording(self, refusal: Refusal) -> Refusal:
        self._back_off(self._after_exits, refusal, forever=True)
        return self._back_off(self._after_misses, refusal, forever=True)

    def _count_backed_off(self) -> None:
        """Move the calls that backoffs have counted, which is quicker, into the statistics."""
        for backoff in (self._after_misses, self._after_exits):
            if backoff.uncounted:
                self.stats.refusals[backoff.reason] += backoff.uncounted
                backoff.uncounted = 0

    def _report(self, refusal: Refusal) -> None:
        self.stats.report(refusal, self.strict)


def is_being_recorded() -> bool:
    """Return whether this thread is inside a recording or a trace, which a call is then part of."""
    return bool(recording_lock.enclosing_recorder() or in_a_trace())

"""What happens when no compiled recording takes a call: record it, compile, or run it eagerly."""

import collections
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from ostinato._torch.tracing import in_a_trace
from ostinato.diagnostics import Refusal, Source, Unsupported
from ostinato.interrupts import reraise_interrupt
from ostinato.record import threads
from ostinato.record.guarded_recorder import GuardedRecorder, Outcome
from ostinato.record.heap import without_collections, without_full_collections
from ostinato.record.recording import Recording
from ostinato.record.state.code_profile import CodeProfile
from ostinato.record.state.settings import ambient_refusal
from ostinato.replay.backoff import REFUSALS, Backoff
from ostinato.replay.call_stats import CallStats
from ostinato.replay.entry import Entry
from ostinato.replay.misses import Miss, find_miss, unsettled
from ostinato.replay.size_tracker import SizeTracker

MAX_ENTRIES = 64
#: Recordings that wait for a second one to agree, and the operators that they may hold in all.
MAX_CANDIDATES, MAX_CANDIDATE_OPERATORS = 64, 400_000
#: A program that exits this often with no replay in between only wastes time.
MAX_EXITS = 16

_log = logging.getLogger("ostinato")


class _Turn:
    """One call is recorded at a time, since a recording puts shadows into shared globals."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread: int | None = None
        self.recorder: GuardedRecorder | None = None


_turn = _Turn()


def _after_fork() -> None:
    if _turn.thread != threading.get_ident():
        _turn.__init__()  # type: ignore[misc]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def enclosing_recorder() -> GuardedRecorder | None:
    """The recording that this thread is inside, if any."""
    return _turn.recorder if _turn.thread == threading.get_ident() else None


class Cache(CallStats):
    """`entries` and `replays` belong to the native dispatcher that calls `miss`."""

    entries: list[Entry]
    replays: Callable[[], int]

    def __init__(
        self, fn: Callable[..., Any], name: str, source: Source | None, strict: bool
    ) -> None:
        super().__init__(name, source, strict)
        self.fn = fn
        self.resizing = SizeTracker()
        self._code_profile = CodeProfile()
        self._candidates: list[Recording] = []
        # Apart, so that a branch that prints now and then does not keep a new size from compiling.
        self._with_misses, self._with_exits = Backoff(), Backoff()
        self._replays_seen = 0

    @property
    def reasons(self) -> collections.Counter[Refusal]:
        """How many calls have run eagerly for each reason."""
        for backoff in (self._with_misses, self._with_exits):
            if backoff.rested:
                self._reasons[backoff.reason] += backoff.rested
                backoff.rested = 0
        return self._reasons

    def miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], exited: list[Entry]) -> Any:
        backoff = self._with_misses
        if exited:
            self._note_exits(exited)
            backoff = self._with_exits
        if not self.strict and (backoff.calls_left > 0 or backoff.rests_on()):
            backoff.calls_left -= 1
            backoff.rested += 1
            self.eager_calls += 1
            return self.fn(*args, **kwargs)
        if enclosing_recorder() or in_a_trace():
            return self.fn(*args, **kwargs)
        if refusal := (backoff.reason if backoff.calls_left > 0 else ambient_refusal()):
            self._count(refusal)
            self._report(refusal)
        elif _turn.lock.acquire(blocking=False):
            recorder, began = None, time.perf_counter()
            try:
                recorder = _turn.recorder = GuardedRecorder(self._code_profile)
                _turn.thread = threading.get_ident()
                return self._record(recorder, args, kwargs, backoff)
            finally:
                try:
                    if recorder:
                        recorder.undo()
                finally:
                    _turn.thread = _turn.recorder = None
                    _turn.lock.release()
                if recorder:
                    recorder.close()
                backoff.wasted_seconds += time.perf_counter() - began if backoff.fruitless else 0
        else:
            self._count(Refusal("another thread was being recorded"))
        self.eager_calls += 1
        return self.fn(*args, **kwargs)

    def disable(self, refusal: Refusal) -> None:
        self.strict = False
        self._stop_recording(refusal)

    def _record(self, recorder: GuardedRecorder, args: Any, kwargs: Any, backoff: Backoff) -> Any:
        if self.entries and backoff is self._with_misses:
            misses = [find_miss(entry.recording, args, kwargs) for entry in self.entries[:4]]
            if closest := max(filter(None, misses), key=lambda m: m.progress, default=None):
                self._missed(str(closest))
        backoff.fruitless += 1
        # Only the last recording before a rest needs to say why it differs from the one before.
        previous = self._candidates[-1] if self._candidates and backoff.is_spent else None
        miss = find_miss(previous, args, kwargs) if previous else None
        try:
            outcome = recorder.run(self.fn, args, kwargs, self._has_twin)
        except BaseException:
            self.eager_calls += 1
            self._count(Refusal("it raised an exception"))
            if backoff.is_spent and not self.strict:
                self._report(self._rest(backoff, Refusal("it keeps raising exceptions")))
            raise
        if outcome.refusal:
            if recorder.tape.is_too_long:  # Another try would cost as much again.
                backoff.refusals = REFUSALS
            self._refused(backoff, self._located(outcome.refusal), outcome.refused_user)
            return outcome.result
        self.recordings += 1
        with without_full_collections():
            general = self.resizing.generalised(recorder, outcome.recording, self.fn)
        if general:
            outcome = Outcome(outcome.result, general, wanted=True)
        threads.resume()
        if outcome.recording:
            backoff.refusals = 0
        if outcome.recording and outcome.wanted:
            self._compile(outcome.recording, backoff)
        else:
            self._keep_waiting(outcome.recording, previous, miss, backoff)
        return outcome.result

    def _recompiled(self) -> None:
        self.compiles += 1

    def _has_twin(self, recording: Recording) -> bool:
        """First calls differ from later ones, so only what has happened twice is compiled."""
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
        if backoff.is_spent:
            refusal = Refusal("it runs new code at every call")
            if old and new:
                refusal = self.resizing.explained(unsettled(old, new, miss, self._code_profile))
            self._report(self._rest(backoff, refusal))

    def _holds_too_much(self) -> bool:
        return sum(len(c.graph.nodes) for c in self._candidates[1:]) > MAX_CANDIDATE_OPERATORS

    def _compile(self, recording: Recording, backoff: Backoff) -> None:
        began = time.perf_counter()
        try:
            with without_collections():
                entry = Entry(recording, self._recompiled)
        except Unsupported as error:
            reraise_interrupt(error)
            refusal = error.refusal
        except Exception as error:
            reraise_interrupt(error)
            _log.debug("compiling %s failed", self.name, exc_info=True)
            advice = "Please report this as a bug."
            refusal = Refusal(f"the compiler failed with {error!r}", advice=advice)
        else:
            self.entries.insert(0, entry)
            self._candidates = [c for c in self._candidates if c.key != recording.key]
            backoff.renew()
            self.compiles += 1
            self.compile_seconds += time.perf_counter() - began
            _log.info("compiled %s in %.2f s", self.name, time.perf_counter() - began)
            if self.compiles >= MAX_ENTRIES:
                refusal = self._stop_recording(self._too_many())
                if not self.strict:
                    self._report(refusal)
            return
        self._report(self._rest(backoff, refusal))

    def _too_many(self) -> Refusal:
        return Refusal(
            f"it has reached the limit of {MAX_ENTRIES} compiled recordings ({self.last_miss})",
            advice="Pad inputs to a few sizes, and pass what changes as a tensor.",
        )

    def _refused(self, backoff: Backoff, refusal: Refusal, by_user: bool) -> None:
        """A library's first call often logs or sets itself up, which says nothing of later ones."""
        self.eager_calls += 1
        self._count(refusal)
        backoff.refusals += 1
        if backoff.is_refused_too_often:
            self._rest(backoff, refusal)
        if by_user or backoff.refusals > 1:
            self._report(refusal)

    def _rest(self, backoff: Backoff, refusal: Refusal, forever: bool = False) -> Refusal:
        self._reasons = self.reasons  # The calls of the last rest are counted under its own reason.
        located = self.last_refusal = self._located(refusal)
        backoff.rest(located, forever)
        return located

    def _stop_recording(self, refusal: Refusal) -> Refusal:
        self._rest(self._with_exits, refusal, forever=True)
        return self._rest(self._with_misses, refusal, forever=True)

    def _note_exits(self, exited: list[Entry]) -> None:
        if self.replays() != self._replays_seen:
            self._replays_seen = self.replays()
            for entry in self.entries:
                entry.exits = 0
        for entry in exited:
            entry.exits += 1
            if exit_ := entry.programs and getattr(entry.programs[0], "last_exit", None):
                self._missed(str(exit_))
            if (entry.exits >= MAX_EXITS or entry.refusal) and entry in self.entries:
                self.entries.remove(entry)
            if entry.refusal:
                self._report(self._stop_recording(entry.refusal))

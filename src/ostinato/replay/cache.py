"""What happens when no compiled recording takes a call: record it, compile, or run it eagerly."""

import collections
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

from ostinato._torch.tracing import in_a_trace
from ostinato.diagnostics import EagerWarning, Refusal, ReplayError, Source, Unsupported
from ostinato.record.experience import Experience
from ostinato.record.heap import without_collections
from ostinato.record.recording import Recording
from ostinato.record.session import Outcome, Session
from ostinato.record.settings import ambient_refusal
from ostinato.replay.entry import Entry
from ostinato.replay.misses import Miss, find_miss, unsettled
from ostinato.replay.resizing import Resizing

MAX_ENTRIES = 64
#: Recordings that wait for a second one to agree, and the operators that they may hold in all.
MAX_CANDIDATES, MAX_CANDIDATE_OPERATORS = 64, 400_000
#: After this many recordings in a row that lead to nothing, or this many refusals, it rests.
PATIENCE, REFUSALS = 12, 3
#: The first rest, in calls. Each is twice the last, so that recording costs a vanishing share.
FIRST_REST = 1000
#: A rest also lasts at least this many times as long as the recordings that led to it.
REST_RATIO = 30
#: A program that exits this often with no replay in between only wastes time.
MAX_EXITS = 16
_MAX_REASONS = 32

_log = logging.getLogger("ostinato")


class _Turn:
    """One call is recorded at a time, since a recording puts shadows into shared globals."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread: int | None = None
        self.session: Session | None = None


_turn = _Turn()


def _after_fork() -> None:
    if _turn.thread != threading.get_ident():
        _turn.__init__()  # type: ignore[misc]


os.register_at_fork(after_in_child=_after_fork)


def enclosing_session() -> Session | None:
    """The recording that this thread is inside, if any."""
    return _turn.session if _turn.thread == threading.get_ident() else None


class Cache:
    """`entries` and `replays` belong to the native dispatcher that calls `miss`."""

    entries: list[Entry]
    replays: Callable[[], int]

    def __init__(
        self, fn: Callable[..., Any], name: str, source: Source | None, strict: bool
    ) -> None:
        self.fn, self.name, self.source, self.strict = fn, name, source, strict
        self.recordings = self.eager_calls = self.compiles = 0
        self.compile_seconds = 0.0
        self.last_miss: str | None = None
        #: How many calls have missed for each reason.
        self.misses: collections.Counter[str] = collections.Counter()
        self.last_refusal: Refusal | None = None
        self._reasons: collections.Counter[Refusal] = collections.Counter()
        self.resizing = Resizing()
        self._experience = Experience()
        self._candidates: list[Recording] = []
        self._warned: set[Any] = set()
        self._fruitless = self._refusals = self._replays_seen = 0
        self._rest, self._next_rest = 0.0, FIRST_REST
        self._resting_for, self._rested = Refusal(""), 0
        self._wasted_seconds = self._rest_ends = 0.0

    @property
    def reasons(self) -> collections.Counter[Refusal]:
        """How many calls have run eagerly for each reason."""
        if self._rested:
            self._reasons[self._resting_for] += self._rested
            self._rested = 0
        return self._reasons

    def miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], exited: list[Entry]) -> Any:
        if exited:
            self._note_exits(exited)
        if not self.strict and (self._rest > 0 or self._rests_on()):
            self._rest -= 1
            self._rested += 1
            self.eager_calls += 1
            return self.fn(*args, **kwargs)
        if enclosing_session() or in_a_trace():
            return self.fn(*args, **kwargs)
        if refusal := (self._resting_for if self._rest > 0 else ambient_refusal()):
            self._report(refusal)
        elif _turn.lock.acquire(blocking=False):
            session, began = None, time.perf_counter()
            try:
                session = _turn.session = Session(self._experience)
                _turn.thread = threading.get_ident()
                return self._record(session, args, kwargs, exited)
            finally:
                _turn.thread = _turn.session = None
                _turn.lock.release()
                if session:
                    session.close()
                self._wasted_seconds += time.perf_counter() - began if self._fruitless else 0
        else:
            self._count(Refusal("another thread was being recorded"))
        self.eager_calls += 1
        return self.fn(*args, **kwargs)

    def disable(self, refusal: Refusal) -> None:
        self.strict = False
        self._start_rest(refusal, forever=True)

    def _record(self, session: Session, args: Any, kwargs: Any, exited: list[Entry]) -> Any:
        if self.entries and not exited:
            misses = [find_miss(entry.recording, args, kwargs) for entry in self.entries[:4]]
            if closest := max(filter(None, misses), key=lambda m: m.progress, default=None):
                self._missed(str(closest))
        # Only the last recording before a rest needs to say why it differs from the one before.
        previous = self._candidates[-1] if self._candidates else None
        is_last = self._fruitless + 1 >= PATIENCE
        miss = find_miss(previous, args, kwargs) if previous and is_last else None
        self._fruitless += 1
        try:
            outcome = session.run(self.fn, args, kwargs, self._has_twin)
        except BaseException:
            self.eager_calls += 1
            self._count(Refusal("it raised an exception"))
            if is_last:
                self._start_rest(Refusal("it kept raising exceptions", self.source))
            raise
        if outcome.refusal:
            self._refused(outcome.refusal, outcome.refused_user)
        else:
            self.recordings += 1
            if general := self.resizing.generalised(session, outcome.recording, self.fn):
                outcome = Outcome(outcome.result, general, wanted=True)
            self._accept(outcome, previous, miss)
        return outcome.result

    def _recompiled(self) -> None:
        self.compiles += 1

    def _has_twin(self, recording: Recording) -> bool:
        """First calls differ from later ones, so only what has happened twice is compiled."""
        if any(entry.recording.key == recording.key for entry in self.entries):
            return False
        return any(candidate.key == recording.key for candidate in self._candidates)

    def _accept(self, outcome: Outcome, previous: Recording | None, miss: Miss | None) -> None:
        recording = outcome.recording
        self._refusals = 0 if recording else self._refusals
        if recording and outcome.wanted:
            self._compile(recording)
            return
        if recording:
            self._candidates.append(recording)
            while len(self._candidates) > MAX_CANDIDATES or self._holds_too_much():
                del self._candidates[0]
        if self._fruitless >= PATIENCE:
            refusal = Refusal("it runs new code at every call")
            if previous and recording:
                refusal = unsettled(previous, recording, miss, self._experience)
                refusal = self.resizing.explained(refusal)
            self._start_rest(refusal)
            self._report(self._resting_for, count=False)

    def _holds_too_much(self) -> bool:
        return sum(len(c.graph.nodes) for c in self._candidates[1:]) > MAX_CANDIDATE_OPERATORS

    def _compile(self, recording: Recording) -> None:
        began = time.perf_counter()
        try:
            with without_collections():
                entry = Entry(recording, self._recompiled)
        except Unsupported as error:
            refusal = error.refusal
        except Exception as error:
            _log.debug("compiling %s failed", self.name, exc_info=True)
            refusal = Refusal(
                f"the compiler failed with {error!r}", None, "Please report this as a bug."
            )
        else:
            self.entries.insert(0, entry)
            self._candidates = [c for c in self._candidates if c.key != recording.key]
            self._fruitless, self._next_rest, self._wasted_seconds = 0, FIRST_REST, 0.0
            self.compiles += 1
            self.compile_seconds += time.perf_counter() - began
            _log.info("compiled %s in %.2f s", self.name, time.perf_counter() - began)
            if self.compiles >= MAX_ENTRIES:
                self._start_rest(self._too_many(), forever=True)
                if not self.strict:
                    self._report(self._resting_for, count=False)
            return
        self._start_rest(refusal)
        self._report(self._resting_for, count=False)

    def _too_many(self) -> Refusal:
        return Refusal(
            f"it has reached the limit of {MAX_ENTRIES} compiled recordings ({self.last_miss})",
            advice="Pad inputs to a few sizes, and pass what changes as a tensor.",
        )

    def _refused(self, refusal: Refusal, by_user: bool) -> None:
        """A library's first call often logs or sets itself up, which says nothing of later ones."""
        self.eager_calls += 1
        self._refusals += 1
        refusal = self._located(refusal)
        if self._refusals >= REFUSALS or self._fruitless >= PATIENCE:
            self._start_rest(refusal)
        if by_user or self._refusals > 1 or self._rest:
            self._report(refusal)
        else:
            self._count(refusal)

    def _start_rest(self, refusal: Refusal, forever: bool = False) -> None:
        self._reasons = self.reasons  # The calls of the last rest are counted under its own reason.
        self._resting_for = self.last_refusal = self._located(refusal)
        self._rest_ends = time.perf_counter() + REST_RATIO * self._wasted_seconds
        self._wasted_seconds = 0.0
        self._rest = float("inf") if forever else self._next_rest
        self._next_rest *= 2
        # After the rest there is time for a recording to be made twice, and for little more.
        self._fruitless, self._refusals = PATIENCE - 4, REFUSALS - 1

    def _rests_on(self) -> bool:
        if time.perf_counter() < self._rest_ends:
            self._rest = FIRST_REST
        return self._rest > 0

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
                self._start_rest(entry.refusal, forever=True)
                self._report(self._resting_for, count=False)

    def _located(self, refusal: Refusal) -> Refusal:
        return Refusal(refusal.reason, refusal.source or self.source, refusal.advice)

    def _missed(self, why: str) -> None:
        if why not in self.misses:
            _log.info("%s missed a guard: %s", self.name, why)
        self.last_miss = why
        if why in self.misses or len(self.misses) < _MAX_REASONS:
            self.misses[why] += 1

    def _count(self, refusal: Refusal) -> None:
        if refusal not in self.reasons:
            _log.info("%s ran eagerly: %s (%s)", self.name, refusal.reason, refusal.source)
        self.last_refusal = refusal
        if refusal in self.reasons or len(self.reasons) < _MAX_REASONS:
            self.reasons[refusal] += 1

    def _report(self, refusal: Refusal, count: bool = True) -> None:
        """Raise under `strict`; otherwise warn, once for each line."""
        if count:
            self._count(refusal)
        message = refusal.message(self.name)
        if self.strict:
            raise ReplayError(message.replace("runs", "would run", 1))
        if refusal.source not in self._warned and len(self._warned) < _MAX_REASONS:
            self._warned.add(refusal.source)
            where = refusal.source or Source("<unknown>", 0)
            warnings.warn_explicit(message, EagerWarning, where.file, where.line)

"""The entries of one function, and what happens to a call that none of them takes."""

import collections
import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ostinato import config, workers
from ostinato.cuda.devices import holds_cuda
from ostinato.diagnostics import Refusal, Source, observers
from ostinato.locks import new_lock
from ostinato.patches import Assigned
from ostinato.record.recording import Outcome, Recording
from ostinato.record.tape import Meter
from ostinato.replay import budget, recording_lock
from ostinato.replay.backoff import STRETCH, Backoff
from ostinato.replay.call_stats import CallStats
from ostinato.replay.closed import Closed
from ostinato.replay.control import this_thread
from ostinato.replay.entry import Entry, make_entry, pays_to_follow
from ostinato.replay.forks import Forks
from ostinato.replay.frontend import Frontend, NewInputs
from ostinato.replay.misses import Miss, costly_guards, find_miss, forking, over_budget
from ostinato.replay.policy import Policy
from ostinato.replay.recording_lock import is_being_recorded
from ostinato.runtime.guards import Dispatcher

#: The most recordings that wait for a second one to agree, and the most operators in them all.
MAX_CANDIDATES, MAX_CANDIDATE_OPERATORS = 64, 400_000
_MAX_SIGHTINGS = 4096
# With more than these waiting, calls are of many kinds, and two that agreed did so by chance.
_FEW_CANDIDATES = 8
# Two exits at a matrix within so many replays cost more than calls of LAPACK would in them all.
_LAPACK_WINDOW = 64
_SEALED = Refusal("it is sealed", warns=False)
_BUSY = Refusal("another thread was being recorded", warns=False)
_NEW = Refusal("its inputs had sizes or strides that it had not yet met", warns=False)
_RARE = Refusal("calls of its kind were too rare to repay a recording", warns=False)
_DEAR_EXITS = Refusal("a replay exited too late for a second one to gain anything", warns=False)


class Missed(NamedTuple):
    """A call that no entry took, with the entries that exited."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    exited: list[Entry]


class Cache:
    """Answers the calls of one function: by a replay, by recording, or eagerly.

    Calls go to a `dispatcher`, which tries the entries in native code and then comes to `miss`.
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
        self.stats, self.control = CallStats(name, source), frontend.control
        self._closed = Closed(frontend, self.stats)
        #: The compile that has gone to the background, and what is to be done with its entry.
        self._pending: tuple[workers.Job[Entry | Refusal], Recording, Backoff] | None = None
        self._is_native = not config.is_disabled()
        #: A dispatcher that returns `Missed` where no entry takes the call.
        self.try_replay = Dispatcher(Missed, name, self._is_native)
        self.entries: list[Entry] = self.try_replay.entries
        self._looks_up = frontend.knows_graphs
        self._candidates: list[Recording] = []
        self._sightings: collections.Counter[Hashable] = collections.Counter()
        # Misses and exits back off separately, so that a rare eager branch does not stop new
        # sizes from compiling.
        self._after_misses, self._after_exits = Backoff(policy), Backoff(policy)
        self.account, self._forks = budget.Account(policy.first_allowance), Forks()
        self._replays_seen = self._recorded_entries = 0
        #: The count of replays at the last exit at a matrix, and whether those are too frequent.
        self._last_singular, self._calls_lapack = -math.inf, False
        self._lock = new_lock()
        for observer in observers if frontend.is_public else ():
            observer(self)
        if not self._is_native:
            self.disable(Refusal("OSTINATO_DISABLE is set"))

    @property
    def replays(self) -> int:
        return self.try_replay.replays

    @property
    def backed_off(self) -> Refusal | None:
        """Why calls that miss, or calls that exit, are running eagerly for the time being."""
        return self._after_misses.reason or self._after_exits.reason

    @property
    def stopped(self) -> Refusal | None:
        """Why no call that misses will be compiled, if that is so."""
        if self._after_misses.is_final:
            return self._after_misses.reason
        return _SEALED if self.control.is_sealed else None

    @property
    def has_pending(self) -> bool:
        """Whether a compile has gone to the background, and no call has yet taken in its entry."""
        return bool(self._pending)

    @property
    def _is_frugal(self) -> bool:
        """Whether the budget applies to this call."""
        return not (self.strict or this_thread.is_warming)

    def dispatcher(self) -> Dispatcher:
        """Return a new dispatcher. The caller keeps it, since the cache would then be a cycle."""
        return Dispatcher(self.miss, self.stats.name, self._is_native, self.try_replay)

    def disable(self, refusal: Refusal) -> None:
        """Run every call that misses eagerly from now on, with no warning and no error."""
        self.strict = self._looks_up = False
        self._stop_recording(refusal)

    def give_up(self, refusal: Refusal) -> None:
        """Run every call that misses eagerly from now on, and say why."""
        self._looks_up = False
        self._report(self._stop_recording(refusal))

    def resume(self) -> None:
        """End any back-off that is not final."""
        self._after_misses.end()
        self._after_exits.end()

    def collect(self) -> bool:
        """Take in the entry that the background has made, and return whether there was one."""
        with self._lock:
            if not ((pending := self._pending) and pending[0].is_done):
                return False
            self._pending = None
        job, recording, backoff = pending
        if not job.was_stopped:
            self._take_in(job.result(), recording, backoff)
        return True

    def seal(self) -> None:
        """Neither record nor compile until the control is unsealed."""
        self.control.is_sealed = True
        self._candidates = []
        self._closed.forget()

    def miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], exited: list[Entry]) -> Any:
        """Answer a call that no entry has taken. `exited` has those whose guards it passed."""
        if (self.control.is_closed or self._pending) and not is_being_recorded():
            if not (self._pending and self.collect()):
                return self._closed.answer(args, kwargs, self.entries, exited, self.strict)
            result = self.try_replay(*args, **kwargs)
            return self.miss(*result) if type(result) is Missed else result
        backoff, found = self._after_misses, None
        if exited:
            self._note_exits(exited)
            backoff = self._after_exits
            if not self.policy.records_exits and not backoff.reason:
                why = self.stats.last_miss or "a check failed"
                return self._eagerly(Refusal(f"a replay exited: {why}", warns=False), args, kwargs)
        elif self._looks_up:
            found = self.frontend.lookup(args)
            if isinstance(found, Recording):
                return self._replay_known(found, args, kwargs)
            if isinstance(found, Refusal):
                return self._eagerly(found, args, kwargs)
        if not self.strict and (backoff.calls_left > 0 or self._goes_on(backoff, args, kwargs)):
            backoff.calls_left -= 1
            backoff.uncredited += 1
            backoff.tally.calls += 1
            return self.frontend.fn(*args, **kwargs)
        if is_being_recorded():
            return self.frontend.fn(*args, **kwargs)
        if refusal := backoff.reason or self.frontend.obstacle():
            return self._eagerly(refusal, args, kwargs)
        if isinstance(found, NewInputs) and not self._has_recurred(found):
            return self._eagerly(_NEW, args, kwargs)
        if not self.strict and exited and not pays_to_follow(exited):
            return self._eagerly(_DEAR_EXITS, args, kwargs)
        self._settle()
        if self._is_frugal and self.account.passes_over():
            return self._eagerly(_RARE, args, kwargs)
        if self._is_frugal and (refusal := self._unaffordable(args, kwargs, exited)):
            return self._eagerly(self._back_off(backoff, refusal, length=0), args, kwargs)
        this_thread.efforts += 1
        if (result := self._from_siblings(args, kwargs, backoff)) is not Missed:
            return result
        current = recording_lock.current
        if not current.lock.acquire(blocking=False):
            return self._eagerly(_BUSY, args, kwargs)
        try:
            current.thread = threading.get_ident()
            return self._record(args, kwargs, backoff)
        finally:
            current.thread = current.recorder = None
            current.lock.release()

    def _from_siblings(self, args: Any, kwargs: Any, backoff: Backoff) -> Any:
        """Answer a call that another wrapper's entry stands for. Otherwise return `Missed`."""
        if not (siblings := self.frontend.siblings):
            return Missed
        found = siblings.recognise(args, kwargs, backoff.fruitless)
        for entry in found.due:
            self._insert(entry)
            if type(result := self.try_replay(*args, **kwargs)) is not Missed:
                siblings.adopt(entry)
                self.stats.adopted += 1
                self.stats.count_program(was_cached=True)
                if not self.account.call.eager:
                    self.account.call = budget.Work(entry.work + entry.saves)
                backoff.reset()
                return result
            self._drop(entry)
        if not found.is_familiar:
            return Missed
        backoff.fruitless += 1
        self.stats.recordings += 1
        with Assigned(recording_lock.this_thread, is_recognised=True):
            return self.frontend.fn(*args, **kwargs)

    def _goes_on(self, backoff: Backoff, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether the back-off has another stretch, once the last is accounted for."""
        if not backoff.reason:
            return False
        self._settle()
        if backoff is self._after_misses and not self._looks_up:
            self._review_guards(args, kwargs)
        return backoff.extend(self.account.debt > 0)

    def _settle(self) -> None:
        """Credit the calls since the last time."""
        for backoff in (self._after_misses, self._after_exits):
            calls, backoff.uncredited = backoff.uncredited, 0
            self.account.ran_eagerly(calls)
        if replays := self.replays - self._replays_seen:
            self._replays_seen += replays
            entries = self.entries[:]
            self.account.replayed(replays, sum(entry.take_savings() for entry in entries))
            for entry in entries:
                entry.exits = 0
        if not self.account.debt:
            self._forks.in_loops = 0

    def _unaffordable(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], exited: list[Entry]
    ) -> Refusal | None:
        """Return why this call is not worth recording, if it is not."""
        account, forks = self.account, self._forks
        is_scattered = bool(self.entries) and len(self._candidates) > _FEW_CANDIDATES
        if account.room(max(forks.in_loops, 2 * is_scattered)) > 0:
            return None
        if forks.in_loops > 1:
            return forking(forks.source)
        if exited:
            return forking(exited[0].failing_line())
        if len(self._candidates) > 1:
            old, new = self._candidates[-2:]
            miss = find_miss(new, args, kwargs) or find_miss(old, args, kwargs)
            return self.frontend.why_unsettled(old, new, miss)
        miss = self._closest_miss(args, kwargs)
        if not miss and self.stats.last_refusal and self.stats.last_refusal.warns:
            return self.stats.last_refusal
        return over_budget(str(miss) if miss else None)

    def _closest_miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Miss | None:
        misses = [find_miss(entry.recording, args, kwargs) for entry in self.entries[:4]]
        return max(filter(None, misses), key=lambda miss: miss.progress, default=None)

    def _review_guards(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Charge for the guards that a stretch of calls missed, and drop entries that lose."""
        account, entries = self.account, self.entries[:]
        for entry in entries:
            if entry.miss_work is None:
                miss = find_miss(entry.recording, args, kwargs)
                entry.miss_work = budget.GUARD * miss.progress if miss else 0.0
        each_call = sum(entry.miss_work or 0.0 for entry in entries)
        account.lose(STRETCH * each_call)
        affordable = budget.EAGER_SHARE * account.call.eager + budget.FREE_MISS
        if account.is_losing and each_call > affordable:
            refusal = costly_guards(self._closest_miss(args, kwargs))
            while each_call > affordable and entries:  # The last was replayed longest ago.
                each_call -= entries[-1].miss_work or 0.0
                self._drop(entries.pop())
            account.loss = 0.0
            self._report(self._back_off(self._after_misses, refusal))

    def _drop(self, entry: Entry) -> None:
        with contextlib.suppress(ValueError):  # Another thread has dropped it.
            self.entries.remove(entry)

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
                this_thread.efforts += 1
                if isinstance(made := self._maker(recording)(), Refusal):
                    self.give_up(made)
                    return self.miss(args, kwargs, [])
                self._insert(made)
        result = self.try_replay(*args, **kwargs)
        if type(result) is not Missed:
            return result
        if result.exited:
            return self.miss(*result)
        refusal = Refusal("native code cannot read one of its tensors", warns=False)
        return self._eagerly(refusal, args, kwargs)

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any], backoff: Backoff) -> Any:
        if backoff is self._after_misses and (closest := self._closest_miss(args, kwargs)):
            self.stats.count_miss(closest)
        backoff.fruitless += 1
        # Only the last recording before a backoff needs to say why it differs from the one before.
        previous = self._candidates[-1] if self._candidates and backoff.is_due else None
        miss = find_miss(previous, args, kwargs) if previous else None
        limit = self.policy.max_operators
        meter = Meter(limit) if self.strict else self.account.meter(limit)
        began = time.perf_counter()
        try:
            outcome = self.frontend.record(args, kwargs, self._is_wanted, meter)
        except BaseException:
            self.account.recorded(meter, is_whole=False)
            self.stats.count_eager(Refusal("it raised an exception"))
            if not self.policy.retries:  # A backoff would be final, and the fault is the call's.
                backoff.fruitless -= 1
            elif backoff.is_due and not self.strict:
                self._report(self._back_off(backoff, Refusal("it keeps raising exceptions")))
            raise
        finally:
            self.stats.seconds.recording += time.perf_counter() - began
        self.account.recorded(meter, is_whole=not outcome.refusal)
        if outcome.refusal:
            self._refused(backoff, self.stats.located(outcome.refusal), outcome)
            return outcome.result
        self.stats.recordings += 1
        if outcome.recording:
            backoff.refusals = 0
            self._forks.note(outcome.recording.graph)
        if outcome.recording and outcome.wanted:
            self._compile(outcome.recording, backoff)
        else:
            self._keep_waiting(outcome.recording, previous, miss, backoff)
        return outcome.result

    def _is_wanted(self, recording: Recording) -> bool:
        """Return whether the recording should be compiled."""
        if not self.policy.confirms:
            return True
        if any(entry.recording.agrees_with(recording) for entry in self.entries):
            return False
        return any(candidate.agrees_with(recording) for candidate in self._candidates)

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
        make = self._maker(recording, self.account.call)
        if self.control.defers and not holds_cuda(recording.graph):
            self._pending = self.control.defer(make), recording, backoff
        else:
            self._take_in(make(), recording, backoff)

    def _take_in(self, added: Entry | Refusal, recording: Recording, backoff: Backoff) -> None:
        if isinstance(added, Refusal):
            self.account.debt += budget.compile_work(recording, 0)
            self._report(self._back_off(backoff, added))
            return
        self._insert(added)
        self.account.compiled(recording, added.steps)
        self._candidates = [c for c in self._candidates if not c.agrees_with(recording)]
        if self.frontend.siblings:
            self.frontend.siblings.offer(added, backoff.fruitless)
        backoff.reset()
        self._recorded_entries += 1
        if self._recorded_entries >= (limit := self.policy.max_compiles):
            reason = f"it has reached the limit of {limit} compiled recordings"
            advice = "Pad inputs to a few sizes, and pass what changes as a tensor."
            refusal = Refusal(f"{reason} ({self.stats.last_miss})", advice=advice)
            refusal = self._stop_recording(refusal)
            if not self.strict:
                self._report(refusal)

    def _maker(
        self, recording: Recording, work: budget.Work | None = None
    ) -> Callable[[], Entry | Refusal]:
        alike = (entry for entry in self.entries if entry.calls_lapack == self._calls_lapack)
        twin = next((entry for entry in alike if entry.recording.graph is recording.graph), None)
        return functools.partial(make_entry, recording, self.stats, twin, work, self._calls_lapack)

    def _insert(self, entry: Entry) -> None:
        entry.late.add(self.control)
        self.entries.insert(0, entry)
        # Entries that share a graph cost no compile, so they need a limit of their own.
        del self.entries[2 * self.policy.max_compiles :]

    def _refused(self, backoff: Backoff, refusal: Refusal, outcome: Outcome) -> None:
        """Count a refused recording, and back off after a few.

        A library's first call often logs or sets itself up, so only its second gives a warning.
        """
        self.stats.count_eager(refusal)
        # Another try at a call that is too long would cost as much again.
        is_final = outcome.is_too_long or not self.policy.retries
        backoff.refusals = self.policy.max_refusals if is_final else backoff.refusals + 1
        if backoff.is_refused_too_often:
            self._back_off(backoff, refusal)
        if outcome.refused_user or backoff.refusals > 1 or backoff.reason:
            self._report(refusal)

    def _note_exits(self, exited: list[Entry]) -> None:
        policy, stats, account = self.policy, self.stats, self.account
        self._settle()
        stats.exits += 1
        account.lose(budget.EXIT)
        for entry in exited:
            entry.exits += not this_thread.is_warming
            if exit_ := entry.executables[0].last_exit:
                stats.count_miss(str(exit_))
                if exit_.needs_lapack and not entry.calls_lapack:
                    self._note_singular(entry)
            account.lose(entry.exit_work(exit_))
            if entry.refusal or (policy.records_exits and entry.exits >= policy.max_exits):
                self._drop(entry)
            if entry.refusal:
                self.give_up(entry.refusal)
        if policy.records_exits and account.is_losing and self._is_frugal:
            for entry in exited:
                self._drop(entry)
            account.loss, refusal = 0.0, forking(exited[0].failing_line())
            self._back_off(self._after_exits, refusal)
            self._report(self._back_off(self._after_misses, refusal))
        if not policy.records_exits and stats.exits >= max(policy.max_exits, self.replays):
            self.entries.clear()
            reason = "the values or the sizes that it reads from tensors keep changing"
            self.give_up(Refusal(f"{reason} ({stats.last_miss})" if stats.last_miss else reason))

    def _note_singular(self, entry: Entry) -> None:
        """Drop an entry that often exits at a matrix. Those made from then on call LAPACK."""
        is_frequent = self.replays - self._last_singular < _LAPACK_WINDOW
        self._last_singular = self.replays
        if is_frequent or this_thread.is_warming:
            self._calls_lapack = True
            self._drop(entry)

    def _back_off(self, backoff: Backoff, refusal: Refusal, length: float | None = None) -> Refusal:
        """Begin a back-off, which lasts until the debt is repaid and `length` calls have passed."""
        located = self.stats.last_refusal = self.stats.located(refusal)
        if length is None and not self.policy.retries:
            length, self._looks_up = math.inf, False
        backoff.tally = self.stats.refusals.tally(located)
        backoff.begin(located, length)
        self.account.write_off()
        for entry in self.entries:
            entry.miss_work = None
        return located

    def _stop_recording(self, refusal: Refusal) -> Refusal:
        self._back_off(self._after_exits, refusal, math.inf)
        return self._back_off(self._after_misses, refusal, math.inf)

    def _report(self, refusal: Refusal) -> None:
        self.stats.report(refusal, self.strict, self.frontend.refused)

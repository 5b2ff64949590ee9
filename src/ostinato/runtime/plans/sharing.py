"""Gives a second thread half of a long draw, or a track for as long as that is faster than one.

A run's steps are in the plan's table too, in order, for the calls that have one thread. Some
calls go that way to be timed. What two threads gain or lose against that time goes into a ledger of
the run's own. A stall says that the machine is busy, so it goes into the process's ledger too, and
spares every other run the same lesson. The kernels are the same either way, and so are the results.
"""

import array
import ctypes
import enum
import sys
import time
from collections.abc import Callable, Mapping

from ostinato._torch.generator import STATE_BYTES
from ostinato._torch.tensor_abi import WORD
from ostinato.cpu.builder import Builder, Value, i32, i64, ptr, void
from ostinato.cpu.kernels import Launches
from ostinato.cpu.tracks import GAP, TRACKS, Run
from ostinato.plan.steps import Ref, Step
from ostinato.runtime import threads
from ostinato.runtime.capi.python import WORDS, address_of, at, known
from ostinato.runtime.machine import Table, address
from ostinato.runtime.plans import rewinding
from ostinato.runtime.plans.arenas import Arena
from ostinato.runtime.plans.runner import Runner, instruction

_FOLLOW = "follow"
#: Of every `PERIOD` calls, the first `TIMED` run on one thread, and the fastest of those counts.
PERIOD, TIMED = 256, 3
# Two threads must gain one part in this many, as one is timed while the other still spins.
_MARGIN = 16
# In nanoseconds: the gains that a run can save up, and what it may cost to wake a thread.
_MOST_CREDIT, _WAKING = 10_000_000, 200_000
# A loss of more nanoseconds than this is a stall: a thread had no core.
_STALL = 1_000_000
_BACKOFF_PER_TRIAL = 32
_SPINS_PER_YIELD = 1 << 10
_LINE = 16  # words, as processors fetch cache lines in pairs
_STOPPED = sys.maxsize  # the progress of a track that has failed

_Place = Callable[[Ref], tuple[int, int]]
_Logs = Callable[[Step], list[int]]


class Account(enum.IntEnum):
    """The words in which a run keeps its times. They follow those of a ledger."""

    CALLS = threads.LEDGER_WORDS
    SHARED = enum.auto()  # how many of the calls have used two threads
    ALONE = enum.auto()  # the nanoseconds that one thread takes
    WORDS = enum.auto()


class _Team(enum.IntEnum):
    """The words that a call shares with its threads. Then each track's progress has a line."""

    SLOTS = 0
    TRACKS = enum.auto()
    FLAGS = enum.auto()
    FAILED = enum.auto()  # the position of a job
    DECLINED = enum.auto()


class _Job(enum.IntEnum):
    """The words of a job. A `(slot, offset)` for each operand follows them."""

    AWAITS = 0
    REPORTS = enum.auto()  # its number, if the other track awaits it
    POSITION = enum.auto()  # of its launch in the plan's table
    KERNEL = enum.auto()
    TASKS = enum.auto()
    LOG = enum.auto()  # for a draw
    OPERANDS = enum.auto()
    WORDS = enum.auto()


@instruction
def share(m: Runner, end: Value, words: Value, began: Value, skip: Value, shared: Value) -> None:
    """Run tracks and go to `end`, unless this call is for one thread or the slot `skip` is set.

    `words` holds the run's account and then its tracks, and `shared` the process's ledger.
    """
    b, account, ledger, alone = m.b, at(words), at(shared), m.b.label()
    m.slots[began] = 0
    if threads.has_pool():
        most = b.min(threads.count(b), ledger[threads.LIMIT])
        b.jump_if((m.slots[skip] != 0) | (most < TRACKS), alone)
        now, call = threads.now(b, time.CLOCK_MONOTONIC), account[Account.CALLS] % PERIOD
        account[Account.CALLS] += 1
        with b.when(call < TIMED):
            account[Account.ALONE] = b.select(call == 0, sys.maxsize // 4, account[Account.ALONE])
            m.slots[began] = now
            b.jump(alone)
        b.jump_if(now < b.max(account[threads.BACKOFF_UNTIL], ledger[threads.BACKOFF_UNTIL]), alone)
        team = b.stack(i64, _LINE * (1 + TRACKS))
        fields = address_of(m.slots), address_of(account + Account.WORDS), threads.float_flags(b)
        team[_Team.SLOTS], team[_Team.TRACKS], team[_Team.FLAGS] = fields
        team[_Team.FAILED] = team[_Team.DECLINED] = 0
        for track in range(TRACKS):
            team[_LINE * (1 + track)] = 0
        follow = _define_follow(b)
        m.fail_if(threads.fork(b, TRACKS, follow, team))
        b.jump_if(team[_Team.DECLINED] != 0, alone)
        with b.when(team[_Team.FAILED] != 0, likely=False):
            m.current.value = m.table + team[_Team.FAILED]
            b.jump(m.failure)
        account[Account.SHARED] += 1
        _settle(account, ledger, now)
        m.go_to(end)
    b.place(alone)


def _settle(account: Value, ledger: Value, began: Value) -> None:
    """Enter what two threads have gained, and back off if that leaves a debt.

    After a back-off the other thread is asleep and its cache is cold, so it gets some credit for a
    trial. That counts as lost already, which makes the back-off longer.
    """
    b = account.b
    alone = b.min(account[Account.ALONE], threads.MOST_CREDIT)
    ended = threads.now(b, time.CLOCK_MONOTONIC)
    gain = alone - alone // _MARGIN - (ended - began)
    with b.when((gain > 0) | (gain < -_STALL)):
        threads.settle(ledger, gain, ended)
    threads.settle(account, gain, ended)
    account[threads.BALANCE] = b.min(account[threads.BALANCE], _MOST_CREDIT)
    with b.when(account[threads.BALANCE] == 0):
        trial = account[threads.BALANCE] = b.max(alone, 0) + _WAKING
        pause = b.max(account[threads.BACKOFF_UNTIL] - began, 0)
        account[threads.BACKOFF_UNTIL] += pause + trial * _BACKOFF_PER_TRIAL


@instruction
def note_time(m: Runner, words: Value, began: Value) -> None:
    """Note how long one thread has taken over a run, if it was being timed."""
    b, account = m.b, at(words)
    with b.when(m.slots[began] != 0):
        spent = threads.now(b, time.CLOCK_MONOTONIC) - m.slots[began]
        account[Account.ALONE] = b.min(account[Account.ALONE], spent)


@instruction
def spread_draw(
    m: Runner, kernel: Value, tasks: Value, scratch: Value, log: Value, ledger: Value
) -> None:
    """Share a draw's tasks. The first finds a copy of the generator's state in its scratch."""
    b, operands, memory = m.b, m.operands(), m.slots[scratch]
    failed = b.value(True)
    if threads.has_pool():
        with rewinding.drawing(m.slots + log) as state:
            b.copy(memory.to(ptr), state, STATE_BYTES)
            job = kernel, operands, tasks, memory, b.value(0)
            failed = threads.spread(b, *job, at(ledger), b.value(True))
    m.fail_if(failed)


def _define_follow(caller: Builder) -> Value:
    """Define the function in which a thread follows its track, and return its address."""
    with caller.module.function(_FOLLOW, void, [i64, i64, WORDS], export=False) as b:
        track, last, team = b.args
        with b.when(last - track != 1):  # The pool has given only one thread.
            team[_Team.DECLINED] = 1
            b.ret()
        slots, header = at(team[_Team.SLOTS]), at(at(team[_Team.TRACKS])[track])
        own, other = (team + _LINE * (1 + each) for each in (track, 1 - track))
        operands, scratch = at(slots[header[1]]), slots[header[2]]
        cursor, seen, end = b.variable(header + 3), b.variable(0), b.label()
        with threads.using_flags(team[_Team.FLAGS]):
            with b.loop(header[0]):
                job = cursor.value
                with b.when(seen.value < job[_Job.AWAITS]):
                    seen.value = _wait(other, job[_Job.AWAITS])
                    b.jump_if(seen.value == _STOPPED, end, likely=False)
                places = job + _Job.WORDS
                with b.loop(job[_Job.OPERANDS]) as i:
                    operands[i] = slots[places[2 * i]] + places[2 * i + 1]
                cursor.value = places + 2 * job[_Job.OPERANDS]
                with b.when(_launch(b, job, slots, operands, scratch) != 0, likely=False):
                    team[_Team.FAILED] = job[_Job.POSITION]
                    _report(own, b.value(_STOPPED))
                    b.jump(end)
                with b.when(job[_Job.REPORTS] != 0):
                    _report(own, job[_Job.REPORTS])
            b.place(end)
    return known(caller, _FOLLOW)


def _launch(b: Builder, job: Value, slots: Value, operands: Value, scratch: Value) -> Value:
    status, arguments = b.variable(0, i32), (operands, 0, job[_Job.TASKS], scratch)
    with b.branch(job[_Job.LOG] == 0, likely=True) as (plain, draw):
        with plain:
            status.value = b.call(job[_Job.KERNEL], i32, *arguments)
        with draw, rewinding.drawing(slots + job[_Job.LOG]):
            status.value = b.call(job[_Job.KERNEL], i32, *arguments)
    return status.value


def _report(progress: Value, count: Value) -> None:
    progress.b.emit(f"store atomic {count.typed}, {progress.to(ptr).typed} release, align 8")


def _wait(progress: Value, count: Value) -> Value:
    """Return a track's progress once it has reached `count`. That track may need this very core."""
    b = progress.b
    found, spins = b.variable(0), b.variable(0)
    with b.repeat() as reached:
        found.value = b.compute(f"load atomic i64, {progress.to(ptr).typed} acquire, align 8", i64)
        b.jump_if(found.value >= count, reached)
        b.call("llvm.x86.sse2.pause", void)
        spins.value += 1
        with b.when(spins.value % _SPINS_PER_YIELD == 0, likely=False):
            b.call("sched_yield", i32)
    return found.value


class TrackEncoder:
    """Writes the instructions and the tracks for the `runs` of a plan, around their steps."""

    def __init__(
        self, runs: Mapping[int, Run], launches: Launches, table: Table, arena: Arena
    ) -> None:
        self._runs, self._launches, self._table, self._arena = runs, launches, table, arena
        #: The words of each run's account.
        self.accounts: list[array.array] = []
        self._open: tuple[Run, int] | None = None  # a run, and where its `share` has its operands
        self._positions: dict[int, int] = {}
        if runs:
            used = [launches[j.step] for run in runs.values() for t in run.tracks for j in t.jobs]
            operands = max(len(each.operands) for each in used) * WORD
            scratch = max(each.scratch for each in used)
            self._memory = [
                [self._reserve(operands), self._reserve(scratch)] for _ in range(TRACKS)
            ]
            self._moved = self._reserve(max(run.size for run in runs.values()))
            self._began = table.slots()

    def before(self, index: int, skip: int) -> None:
        """Emit what precedes a step's launch. While the slot `skip` is set, one thread runs it."""
        if run := self._runs.get(index):
            ledger = ctypes.addressof(threads.ledger)
            self._open = run, self._table.emit(share, 0, 0, self._began, skip, ledger)
        self._positions[index] = self._table.position

    def after(self, index: int, place: _Place, logs_of: _Logs) -> None:
        """Emit what follows a step's launch."""
        if self._open and index == self._open[0].steps[-1]:
            (run, operands), table = self._open, self._table
            tracks = [self._track(run, number, place, logs_of) for number in range(TRACKS)]
            self.accounts.append(words := array.array("q", [0] * Account.WORDS))
            words.extend(map(address, tracks))
            table.keep((words, tracks))
            table.emit(note_time, address(words), self._began)
            table.words[operands], table.words[operands + 1] = table.position, address(words)

    def _reserve(self, size: int) -> int:
        slot = self._table.slots()
        self._arena.addresses[slot] = self._arena.reserve(size + GAP)
        return slot

    def _track(self, run: Run, number: int, place: _Place, logs_of: _Logs) -> array.array:
        """Return the count of a track's jobs, the slots of its memory, and then the jobs."""
        track, awaited = run.tracks[number], set(run.tracks[1 - number].awaits)
        words = array.array("q", [len(track.jobs), *self._memory[number]])
        for count, (job, awaits) in enumerate(zip(track.jobs, track.awaits), 1):
            launch = self._launches[job.step]
            (log,) = logs_of(job.step) or [0]
            words.extend((awaits, count if count in awaited else 0, self._positions[job.index]))
            words.extend((launch.address, launch.tasks, log, len(launch.operands)))
            for ref in launch.operands:
                if ref.buffer in track.moved:
                    words.extend((self._moved, track.moved[ref.buffer] + ref.byte_offset))
                else:
                    words.extend(place(ref))
        return words

"""Deals a run of small kernels out to two threads. Each thread follows its own *track* of jobs.

No one of these kernels would repay waking a thread. But the threads start once for the whole run,
and then wait for each other only where one needs what the other has done. Memory moves slowly
between cores, so the choice weighs where each operand lies as much as which thread is free.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ostinato.cpu import target
from ostinato.cpu.builder import f32
from ostinato.cpu.sharing import work_of
from ostinato.plan import arena
from ostinato.plan.footprints import footprints
from ostinato.plan.jobs import Job, Piece, link
from ostinato.plan.splitting import Halves, choose_halves
from ostinato.plan.steps import ALIGNMENT, ArenaSlice, Buffer, Call, Draw, Plan, aligned

TRACKS = 2
# In cycles: to start and join the threads, to hear from the other, and to launch a kernel.
_FORK, _SIGNAL, _LAUNCH = 8_000, 800, 60
# A byte moves when it is read after the other core has written it, or written after any use there.
_CYCLES_PER_MOVED_BYTE = 0.3
# A draw needs nothing but the one before it, so it starts this early and keeps no track waiting.
_DRAW_LEAD = 50_000
# A larger step has tasks for all the threads. A run does not pause, so a long one ends at a pause.
_LARGEST_STEP, _LONGEST_RUN = 400_000, 10_000_000
# A step with this share of a run's work would leave the tracks uneven.
_HEAVY = 0.06
# Two tracks must be expected to take at most this share of the time of one.
_WORTHWHILE = 0.85
_MOST_BYTES = 8 << 20
#: The bytes between two threads' memory, so that neither prefetches the other's.
GAP = 4 << 10


@dataclass(frozen=True, slots=True)
class Track:
    """One thread's `jobs`, each with how many of the other's it `awaits`.

    The plan's arena reuses memory at once, which would make each track wait for the other. So the
    slices that only the run uses are `moved`, to these offsets in memory of the run's own.
    """

    jobs: list[Job]
    awaits: list[int]
    moved: dict[Buffer, int]


@dataclass(frozen=True, slots=True)
class Run:
    """The `steps` of a plan on two `tracks`, whose moved slices take `size` bytes."""

    steps: range
    tracks: list[Track]
    size: int


@dataclass(frozen=True, slots=True)
class Tracks:
    """A plan's runs by their first steps. A step in `halves` runs so on one thread too."""

    runs: dict[int, Run] = field(default_factory=dict)
    halves: Halves = field(default_factory=dict)

    def parts(self, step: Any) -> Sequence[Any]:
        return self.halves.get(step) or (step,)

    @property
    def arena_bytes(self) -> int:
        """How far into the arena the halves reach. Partial sums lie beyond the plan's slices."""
        buffers = (ref.buffer for parts in self.halves.values() for ref in parts[-1].refs)
        return max((b.start + b.size for b in buffers if isinstance(b, ArenaSlice)), default=0)


def choose(plan: Plan, pauses: Collection[int], breaks: Collection[int]) -> Tracks:
    """Return the tracks of a plan of fixed sizes. No run holds one of `breaks` but as its first."""
    chosen, tracks = target.current(), Tracks()
    speed = chosen.lanes(f32) / 8
    cycles = [0 if isinstance(step, Call) else work_of(step) / speed for step in plan.steps]
    small = sum(each for each in cycles if each <= _LARGEST_STEP)
    if chosen.cores < TRACKS or 2 * small < sum(cycles) or plan.last_exit is None:
        return tracks
    spans = _spans(plan)
    for steps in _runs(plan, cycles, pauses, breaks):
        alone = sum(cycles[index] + _LAUNCH for index in steps)
        best, least = None, _WORTHWHILE * alone - _FORK
        if least < alone / TRACKS:
            continue
        kernels: list[Any] = [plan.steps[index] for index in steps]
        used = {ref.buffer for step in kernels for ref in step.refs}
        fixed = {buffer for buffer in used if not all(at in steps for at in spans[buffer])}
        heavy = {plan.steps[index] for index in steps if cycles[index] > _HEAVY * alone}
        cut = choose_halves(kernels, heavy, aligned(plan.arena_bytes))
        for halves in [{}, cut] if cut else [{}]:
            jobs = [job for at in steps for job in _jobs(plan.steps[at], at, halves)]
            link(jobs, fixed, plan.last_exit)
            dealer = _Dealer(jobs, speed)
            # Halves cost a call on one thread a little too.
            time = dealer.time + _LAUNCH * len(halves)
            if time < least and (run := _laid_out(steps, dealer.tracks, fixed)).size <= _MOST_BYTES:
                best, least = (run, halves), time
        if best:
            tracks.runs[steps.start] = best[0]
            tracks.halves.update(best[1])
    return tracks


def _runs(
    plan: Plan, cycles: Sequence[float], pauses: Collection[int], breaks: Collection[int]
) -> Iterator[range]:
    """Yield the stretches of small kernels that an exit need not undo."""
    undone = {index for index, _ in plan.undo}
    start, length = 0, 0.0
    for index, step in enumerate(plan.steps):
        is_left_out = isinstance(step, Call) or index in undone or cycles[index] > _LARGEST_STEP
        if is_left_out or index in breaks or (length > _LONGEST_RUN and index in pauses):
            yield range(start, index)
            start, length = index + is_left_out, 0
        length += cycles[index]
    yield range(start, len(plan.steps))


def _spans(plan: Plan) -> dict[Buffer, tuple[int, int]]:
    """Return the first and last step that use each buffer. Outputs and undoing come after all."""
    at_end = [*plan.outputs, *(ref for _, loop in plan.undo for ref in loop.refs)]
    found: dict[Buffer, tuple[int, int]] = {}
    for index, refs in enumerate([*(step.refs for step in plan.steps), at_end]):
        for ref in refs:
            found[ref.buffer] = found.get(ref.buffer, (index,))[0], index
    return found


def _jobs(step: Any, index: int, halves: Halves) -> list[Job]:
    parts: Any = zip((0, 1, None), halves[step]) if step in halves else [(None, step)]
    return [Job(part, index, half, footprints(part)) for half, part in parts]


class _Dealer:
    """Takes the most urgent jobs first, and puts each on the track where it ends soonest.

    A half goes on the track of its number. All this is done twice, as a call finds its inputs in
    the cache where the call before left them.
    """

    def __init__(self, jobs: Sequence[Job], speed: float) -> None:
        self._cycles = {job: work_of(job.step) / speed + _LAUNCH for job in jobs}
        urgency = dict.fromkeys(jobs, 0.0)
        for job in reversed(jobs):
            urgency[job] += self._cycles[job] + _DRAW_LEAD * isinstance(job.step, Draw)
            for needed in job.needs:
                urgency[needed] = max(urgency[needed], urgency[job])
        self._holders: dict[Piece, int] = {}  # a bit for each track whose cache has the piece
        self._ends: dict[Job, tuple[float, int]] = {}
        for _ in range(2):
            self._deal(sorted(jobs, key=urgency.__getitem__, reverse=True))

    def _deal(self, jobs: Sequence[Job]) -> None:
        self.tracks: list[list[Job]] = [[] for _ in range(TRACKS)]
        free, holders = [0.0] * TRACKS, self._holders
        for job in jobs:
            choices = range(TRACKS) if job.half is None else [job.half]
            end, track = self._ends[job] = min((self._end(job, n, free[n]), n) for n in choices)
            free[track], bit = end, 1 << track
            self.tracks[track].append(job)
            for piece in job.touches.keys() & holders.keys():
                holders[piece] |= bit
            holders.update(dict.fromkeys(job.writes, bit))
        self.time = max(free)

    def _end(self, job: Job, track: int, start: float) -> float:
        for end, other in map(self._ends.__getitem__, job.needs):
            if other != track and end + _SIGNAL > start:
                start = end + _SIGNAL
        moved, own = 0, 1 << track
        for piece, size in job.touches.items():
            holders = self._holders.get(piece, own)
            if holders != own and (piece in job.writes or not holders & own):
                moved += size
        return start + self._cycles[job] + (moved and _SIGNAL + _CYCLES_PER_MOVED_BYTE * moved)


class _Use(NamedTuple):
    """The bytes of a slice that a track touches, and the first and last of its jobs to do so."""

    start: int
    stop: int
    first: int
    last: int


def _laid_out(steps: range, dealt: Sequence[list[Job]], fixed: set[Buffer]) -> Run:
    """Return the run. Memory that one track has to itself is reused as that track goes on."""
    uses = [_uses(jobs, fixed) for jobs in dealt]
    common, size = {}, 0
    for buffer, one in uses[0].items():
        if (other := uses[1].get(buffer)) and one.start < other.stop and other.start < one.stop:
            common[buffer], size = size, size + aligned(max(one.stop, other.stop))
    tracks = []
    for jobs, others, used in zip(dealt, dealt[::-1], uses):
        starts = {
            b: use.start // ALIGNMENT * ALIGNMENT for b, use in used.items() if b not in common
        }
        blocks = {b: arena.Block(used[b].stop - at, *used[b][2:]) for b, at in starts.items()}
        slices, more = arena.pack(blocks)
        own = {buffer: size + GAP + slices[buffer].start - at for buffer, at in starts.items()}
        size += GAP + more
        numbers = {job: number for number, job in enumerate(others, 1)}
        awaits = [max((numbers.get(each, 0) for each in job.needs), default=0) for job in jobs]
        tracks.append(Track(jobs, awaits, own | common))
    return Run(steps, tracks, size)


def _uses(jobs: Sequence[Job], fixed: set[Buffer]) -> dict[Buffer, _Use]:
    found: dict[Buffer, _Use] = {}
    for number, job in enumerate(jobs):
        for buffer, start, stop, _, _ in job.footprints:
            if isinstance(buffer, ArenaSlice) and buffer not in fixed:
                low, high, first, _ = found.get(buffer, (start, stop, number, number))
                found[buffer] = _Use(min(low, start), max(high, stop), first, number)
    return found

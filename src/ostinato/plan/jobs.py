"""Finds which of a plan's kernels must wait for which, so that the others can run side by side."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ostinato.ir.immutable import immutable
from ostinato.plan.footprints import Footprint, can_fail
from ostinato.plan.steps import ArenaSlice, Buffer, Constant, Input, Matmul, Product

# Accesses that overlap in more ways than this, on average, are taken to touch all of their buffer.
_MOST_PIECES_PER_ACCESS = 8


@immutable(eq=False)
class Piece:
    """Bytes of a buffer between one end of an access and the next end of any."""

    buffer: Buffer
    start: int
    stop: int


@dataclass(eq=False, slots=True)
class Job:
    """The step at `index` of a plan, or its `half` 0 or 1, with the memory that it touches."""

    step: Any
    index: int
    half: int | None
    footprints: list[Footprint]
    #: The bytes that it touches in each piece, the pieces that it writes, and the jobs before it.
    touches: dict[Piece, int] = field(default_factory=dict)
    writes: set[Piece] = field(default_factory=set)
    needs: set["Job"] = field(default_factory=set)


def link(jobs: Sequence[Job], fixed: set[Buffer], last_exit: int) -> None:
    """Fill in what the jobs need, given in the plan's order. Any order that heeds that is right.

    Slices of the arena are taken to lie apart, except for the `fixed` ones.
    """
    pieces = _cut_into_pieces(jobs)
    writers: dict[Piece, Job] = {}
    readers: dict[Piece, list[Job]] = defaultdict(list)
    placed: dict[ArenaSlice, None] = {}
    for job in jobs:
        for buffer in (footprint.buffer for footprint in job.footprints):
            if buffer in fixed and isinstance(buffer, ArenaSlice) and buffer not in placed:
                dead = [piece for old in placed if _overlap(old, buffer) for piece in pieces[old]]
                for piece in pieces[buffer]:
                    readers[piece] += [user for each in dead for user in readers[each]]
                placed[buffer] = None
        job.needs.update(writers[piece] for piece in job.touches if piece in writers)
        for piece in job.writes:
            job.needs.update(readers.pop(piece, ()))
            writers[piece] = job
        for piece in job.touches:  # A writer counts too.
            readers[piece].append(job)
    _order_exits(jobs, last_exit)


def _cut_into_pieces(jobs: Iterable[Job]) -> dict[Buffer, list[Piece]]:
    """Note the pieces that each job touches, and return those of each buffer."""
    accesses: dict[Buffer, list[tuple[Job, Footprint]]] = defaultdict(list)
    for job in jobs:
        for footprint in job.footprints:
            if not isinstance(footprint.buffer, Constant):
                accesses[footprint.buffer].append((job, footprint))
    pieces = {}
    for buffer, found in accesses.items():
        ends = sorted({end for _, each in found for end in (each.start, each.stop)})
        spans = [
            range(bisect.bisect_left(ends, f.start), bisect.bisect_left(ends, f.stop))
            for _, f in found
        ]
        if sum(map(len, spans)) > _MOST_PIECES_PER_ACCESS * len(found):
            ends, spans = [ends[0], ends[-1]], [range(1)] * len(found)
        own = pieces[buffer] = [Piece(buffer, *pair) for pair in itertools.pairwise(ends)]
        for (job, (_, start, stop, size, writes)), span in zip(found, spans):
            for piece in own[span.start : span.stop]:
                length = piece.stop - piece.start
                touched = job.touches.get(piece, 0) + min(size * length // (stop - start), size)
                job.touches[piece] = min(touched, length)
                if writes:
                    job.writes.add(piece)
    return pieces


def _overlap(one: ArenaSlice, other: ArenaSlice) -> bool:
    return one.start < other.start + other.size and other.start < one.start + one.size


def _order_exits(jobs: Sequence[Job], last_exit: int) -> None:
    """Keep checks and draws in the plan's order, and writes to inputs after all that can exit.

    Only loops and matrix products are known to need no earlier check in order to be safe.
    """
    latest: Job | None = None
    for job in jobs:
        fails = can_fail(job.step)
        is_special = isinstance(job.step, Product) and type(job.step.form) is not Matmul
        if latest and (fails or is_special):
            job.needs.add(latest)
        if fails and job.index <= last_exit:
            latest = job
        elif latest and any(isinstance(piece.buffer, Input) for piece in job.writes):
            job.needs.add(latest)

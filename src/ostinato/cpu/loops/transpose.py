"""Transposes a few short rows through scratch memory, so that each lane can work on its own row.

That spares a short row its half-empty vectors and the sums across its lanes. In scratch memory,
element `i` of each row is in the `i`-th vector.
"""

from collections.abc import Callable

from ostinato.cpu.builder import Builder, Value, void
from ostinato.cpu.shuffles import across, transposed

# Shuffles within this many bytes are the cheap ones, so rows move in runs of that length.
RUN_BYTES = 16

Move = Callable[[list[Value], Value, int], None]


def move_rows(move: Move, rows: Value, pitch: int, count: int, length: int, scratch: Value) -> None:
    """Move `count` rows of `length` adjacent elements, at least a run, in or out of `scratch`."""
    run = RUN_BYTES // rows.pointee.bytes

    def write(b: Builder) -> None:
        first, pitch, length, scratch = b.args
        offsets = [row * pitch for row in range(count)]
        with b.loop(0, length, run) as planned:
            at = b.min(planned, length - run)  # the last run overlaps the one before it
            move([first + at + offset for offset in offsets], scratch + at * count, run)

    name = f"transpose.{move.__name__}.{rows.pointee}.{count}"
    rows.b.routine(name, write, void, rows, pitch, length, scratch)


def to_scratch(rows: list[Value], scratch: Value, run: int) -> None:
    for i, vector in enumerate(across(rows, 0, run)):
        scratch.store(vector, i * len(rows))


def from_scratch(rows: list[Value], scratch: Value, run: int) -> None:
    count = len(rows)
    vectors = transposed([scratch.load(i * count, count) for i in range(run)])
    for number, row in enumerate(rows):
        start = number // run * run
        row.store(vectors[number % run].shuffle(range(start, start + run)))

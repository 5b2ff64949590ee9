"""Fetches the memory that a product needs next, evenly through the multiplications before it.

The driver lists that memory in a table, and the tiles take a few entries at each turn of their
loop. A burst of prefetches would stall them, and the processor's own stop at every page.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ostinato.cpu.builder import Builder, Value, i64, ptr, void
from ostinato.cpu.matmul.routine import Int

LINE_BYTES = 64
_ENTRY_BYTES = 2 * LINE_BYTES
_MOST_ENTRIES = 4096
_TOGETHER = 4  # entries that one store writes
_FRACTION_BITS = 24
# The words before a table's entries: how many it has, how many tiles have taken, and how many rows
# of sums are left to share the rest.
_COUNT, _TAKEN, _ROWS, _ENTRIES = range(4)


class Region(NamedTuple):
    """Rows of `run` adjacent elements, `pitch` apart. They need not lie in valid memory."""

    start: Value
    rows: Int
    pitch: Int
    run: Int


def table_of(b: Builder, regions: Sequence[Region]) -> Value | None:
    """Return a table of the addresses in `regions`, in order."""
    if not regions:
        return None
    table = b.stack(i64, _ENTRIES + _MOST_ENTRIES + _TOGETHER)
    table[_COUNT] = table[_TAKEN] = 0
    for start, rows, pitch, run in regions:
        size = start.pointee.bytes
        b.routine(
            "prefetch.append", _append, void, table, start.to(i64), rows, pitch * size, run * size
        )
    return table


def _append(b: Builder) -> None:
    table, start, rows, pitch, run = b.args
    count, steps = b.variable(table[_COUNT]), b.iota(_TOGETHER) * _ENTRY_BYTES
    with b.loop(rows) as row:
        here = start + row * pitch
        first = here & -LINE_BYTES
        wanted = (here + run - first + (_ENTRY_BYTES - 1)) >> (_ENTRY_BYTES.bit_length() - 1)
        entries, there = (
            b.min(wanted, _MOST_ENTRIES - count.value),
            table + (_ENTRIES + count.value),
        )
        with b.loop(0, entries, _TOGETHER) as n:
            there.store(steps + (first + n * _ENTRY_BYTES), n)
        count.value += entries
    table[_COUNT] = count.value


def share_among(table: Value | None, rows: Int) -> None:
    """Note that tiles with so many rows in all are about to fetch what a table lists."""
    if table is not None:
        table[_ROWS] = rows


class Cursor:
    """Takes the part of a table that falls to so many `rows`, to fetch it in so many `turns`."""

    def __init__(self, table: Value, rows: Value, turns: Value) -> None:
        b = self._b = table.b
        rows, taken = b.select(turns > 0, b.min(rows, table[_ROWS]), 0), table[_TAKEN]
        count = (table[_COUNT] - taken) * rows // b.max(table[_ROWS], 1)
        table[_TAKEN], table[_ROWS] = taken + count, table[_ROWS] - rows
        self._entries, self._position = table + (_ENTRIES + taken), b.variable(0)
        self._each = (count + b.max(turns - 1, 0)) // b.max(turns, 1)
        self._step = (count << _FRACTION_BITS) // b.max(turns * self._each, 1)

    def turn(self) -> None:
        """Emit one turn's prefetches, which go no further than the second cache."""
        with self._b.loop(self._each):
            address = self._entries[self._position.value >> _FRACTION_BITS].to(ptr)
            for within in range(0, _ENTRY_BYTES, LINE_BYTES):
                address.prefetch(within, level=2)
            self._position.value += self._step

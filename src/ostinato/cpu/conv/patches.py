"""Cuts results of a symbolic height and width into patches, for which scratch memory has room.

A patch is a *band* of rows by a *strip* of columns. A fixed width is never cut.
"""

import contextlib
from collections.abc import Iterator

from ostinato.cpu.builder import Builder
from ostinato.cpu.matmul.routine import Blocks, Extent, Int, SymbolicBlocks, is_one


def strips_of(width: Int, limit: int, unit: int) -> Blocks:
    is_fixed = isinstance(width, int)
    return Blocks(width, width) if is_fixed else SymbolicBlocks.level(width, limit, unit)


@contextlib.contextmanager
def runs(
    b: Builder, rows: Extent, columns: Extent, strips: Blocks, most: int
) -> Iterator[tuple[Int, Int, Extent]]:
    """Emit a loop over the runs of a patch of at most `most` results that are adjacent in an image.

    Give each run's start in the dense patch, its distance from the patch's corner, and its length.
    """
    if not (rows.varies or columns.varies):
        yield 0, 0, rows * columns
    elif is_one(strips.count):
        yield 0, 0, Extent.up_to(rows.length * columns.length, most)
    else:
        together = b.select(b.value(strips.count) == 1, b.value(rows.length), 1)
        with b.loop(0, rows.length, together) as row:
            length = Extent.up_to(together * columns.length, most)
            yield row * columns.length, row * strips.total, length

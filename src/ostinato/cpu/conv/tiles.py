"""Register tiles that read an image where it lies, through tables of offsets.

Element `(i, k)` of the left operand is at `rows[i] + depths[k]`. With the pixels' offsets as rows
and the taps' as depths, that is the unfolded image. The other way round, it is its transpose.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ostinato.cpu.builder import Builder, Type, Value, Variable, i64, pointer, ptr
from ostinato.cpu.matmul.routine import Extent, Int, Routine, ceil_div, opaque
from ostinato.cpu.matmul.tiles import CHAINS, LINE_BYTES, Sums
from ostinato.cpu.target import Target

_MAX_ROWS = 8  # each takes a general register
_UNROLLED = 4


class Unfolded(NamedTuple):
    """An image, and the tables of offsets along the rows and the depth of a product."""

    start: Value
    rows: Value
    depths: Value

    def lines(self, count: int, first: Int = 0) -> list[Value]:
        return [opaque(self.start + (self.rows + first)[row]) for row in range(count)]


class Packed(NamedTuple):
    """`count` panels, `apart` apart, each with a tile's columns side by side at every depth."""

    start: Value
    count: Int
    apart: Int


class Following(NamedTuple):
    """Memory to prefetch: `size` elements from `start` for each panel, the next `apart` on."""

    start: Value
    size: Int
    apart: Int


@dataclass(frozen=True)
class _Row(Routine):
    """Multiplies one row of tiles of `rows` by `columns` sums.

    Each tile prefetches its part of some matrices that are shaped as the sums. A table holds the
    address and the pitch of each.
    """

    element: Type
    rows: int
    columns: int

    def define(self, b: Builder) -> None:
        left, right, out = Unfolded(*b.args[:3]), Packed(*b.args[3:6]), Sums(*b.args[6:9])
        depth, ahead, step, apart, streams, table = b.args[9:]
        lanes = b.target.lanes(self.element)
        lines = left.lines(self.rows)
        with b.loop(right.count) as panel:
            with b.loop(streams) as n:
                start = table[2 * n].to(pointer(self.element)) + panel * self.columns
                fetch(Sums(start, table[2 * n + 1]), self.rows, self.columns)
            packed = right.start + panel * right.apart, self.columns, self.columns
            totals = sums(lines, left.depths, depth, *packed, (ahead + panel * apart, step))
            corner = out.start + panel * self.columns
            places = [
                (corner + (row * out.pitch + n * lanes), total)
                for row in range(self.rows)
                for n, total in enumerate(totals[row])
            ]
            with b.when(out.add):
                for place, total in places:
                    total.value += place.load(0, lanes)
            for place, total in places:
                place.store(total.value)


def fetch(matrix: Sums, rows: int, columns: int) -> None:
    """Prefetch a tile of a matrix."""
    at = matrix.start
    for _ in range(rows):
        for within in range(0, columns, LINE_BYTES // at.pointee.bytes):
            at.prefetch(within)
        at += matrix.pitch


def sums(
    lines: Sequence[Value],
    depths: Value | None,
    depth: Int,
    panel: Value,
    width: int,
    columns: int,
    ahead: tuple[Value, Int] | None,
) -> list[list[Variable]]:
    """Return each line's vectors of sums, by the first `columns` of a panel that is `width` wide.

    With no table of `depths`, they are adjacent. `ahead` is an address to prefetch from, and the
    bytes that it moves each time.
    """
    b, element = panel.b, panel.pointee
    lanes = b.target.lanes(element)
    starts = range(0, columns, lanes)
    totals = [[b.variable(0, element.vector(lanes)) for _ in starts] for _ in lines]
    there, wanted = b.variable(panel), b.variable(ahead[0].to(ptr) if ahead else 0)

    def advance(first: Value, count: int) -> None:
        for k in range(count):
            offset = first + k if depths is None else (depths + first)[k]
            vectors = [there.value.load(k * width + at, lanes) for at in starts]
            for start, row in zip(lines, totals):
                factor = start[offset].splat(lanes)
                for total, other in zip(row, vectors):
                    total.value = b.fma(factor, other, total.value)
        there.value += count * width

    whole = depth & -_UNROLLED
    with b.loop(0, whole, _UNROLLED) as k:
        advance(k, _UNROLLED)
        for _ in range(_prefetches(element, width) if ahead else 0):
            wanted.value.prefetch()
            wanted.value += ahead[1] if ahead else 0
    if isinstance(depth, Value) or whole < depth:
        with b.loop(whole, depth) as k:
            advance(k, 1)
    return totals


def _prefetches(element: Type, columns: int) -> int:
    """Return how many prefetches an unrolled step makes: one for each four lines that it reads."""
    return ceil_div(_UNROLLED * columns * element.bytes, 4 * LINE_BYTES)


@dataclass(frozen=True, slots=True)
class Tiles:
    """Tiles of `columns` sums across and at most `rows` down."""

    element: Type
    rows: int
    columns: int

    @staticmethod
    def covering(target: Target, element: Type, columns: int) -> "Tiles":
        """Return the tiles that cover `columns` soonest, given that the last is padded."""
        lanes = target.lanes(element)

        def filling_registers(vectors: int) -> Tiles:
            rows = min(_MAX_ROWS, (target.registers - vectors - 1) // vectors)
            return Tiles(element, rows, vectors * lanes)

        def cost(tiles: Tiles) -> float:
            vectors = tiles.columns // lanes
            slowest = max(tiles.rows * vectors, tiles.rows + vectors + 1, CHAINS)
            return ceil_div(columns, tiles.columns) * slowest / tiles.rows

        widths = (2, 3, 1) if target.registers <= 16 else (4, 3, 2, 1)
        return min(map(filling_registers, widths), key=cost)

    def multiply(
        self,
        rows: Extent,
        depth: Int,
        left: Unfolded,
        right: Packed,
        out: Sums,
        finish: Callable[[Value, Value, Value], None] | None = None,
        reuses: bool = False,
        following: Following | None = None,
        streams: Sequence[Sums] = (),
    ) -> None:
        """Emit a product, with `finish(first row, height, sums)` after each row of tiles.

        If `reuses`, each has its sums at the start of `out`. Their heights differ by at most one,
        since a very low tile would wait for its own sums.
        """
        b = left.start.b
        count = ceil_div(rows.length, self.rows)
        low, higher = rows.length // count, rows.length % count
        following = following or Following(right.start, 0, 0)
        share, step = self.shared(b, following, count, depth)
        table = b.stack(i64, 2 * len(streams) + 1)
        with b.loop(count) as tile:
            first, height = tile * low + b.min(tile, higher), (tile < higher).to(i64) + low
            for n, stream in enumerate(streams):
                table[2 * n] = (stream.start + first * stream.pitch).to(i64)
                table[2 * n + 1] = stream.pitch
            own = out if reuses else out._replace(start=out.start + first * out.pitch)
            operands = *left._replace(rows=left.rows + first), *right, *own, depth
            hints = following.start + tile * share, step, following.apart, len(streams), table
            with b.switch(height) as case:
                for each in self._heights(rows):
                    with case(each):
                        _Row(self.element, each, self.columns)(b, *operands, *hints)
            if finish:
                finish(first, height, own.start)

    def height(self, rows: Extent) -> int:
        """Return the one height that covers `rows` soonest, if the last tile steps back."""
        most = max(rows.choices)
        heights = range(min(self.rows, *rows.choices), 0, -1)
        return min(heights[:2], key=lambda h: ceil_div(most, h) * (h + 0.5))

    def shared(self, b: Builder, following: Following, count: Int, depth: Int) -> tuple[Int, Int]:
        """Return the elements that each of `count` rows of tiles prefetches, and its step."""
        share = following.size // count
        steps = b.max(depth // _UNROLLED, 1) * _prefetches(self.element, self.columns)
        return share, (share * self.element.bytes + steps - 1) // steps

    def _heights(self, rows: Extent) -> list[int]:
        counts = [(length, ceil_div(length, self.rows)) for length in rows.choices]
        return sorted({h for n, count in counts for h in (n // count, ceil_div(n, count))})

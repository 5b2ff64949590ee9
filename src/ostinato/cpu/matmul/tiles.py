"""The innermost loops of a product: register tiles of sums, and grids of such tiles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ostinato.cpu.builder import Builder, Type, Value, Variable, i64, pointer, ptr
from ostinato.cpu.matmul.routine import Extent, Int, Routine, ceil_div, opaque

SHUFFLE_BITS = 128  # shuffles within this many bits are the cheap ones
LINE_BYTES = 64
CHAINS = 8  # independent sums that hide the latency of a multiply-add


class Panels(NamedTuple):
    """An operand as lines (rows of the left, columns of the right) that run along the depth.

    The steps lead to the next line in a tile, to the next depth, and to the next tile.
    """

    start: Value
    line: Int
    depth: Int
    tile: Int

    def skip(self, tiles: Int) -> "Panels":
        return self._replace(start=self.start + tiles * self.tile)


class Sums(NamedTuple):
    """Rows of adjacent results, `pitch` apart. They are overwritten, or added to if `add`."""

    start: Value
    pitch: Int
    add: Int = False


class Ahead(NamedTuple):
    """Memory to prefetch while multiplying: from `start`, `tile` bytes on for each row of tiles.

    Within a row the address moves `step` bytes for each depth of each tile.
    """

    start: Value
    tile: Int = 0
    step: Int = 0

    def skip(self, tiles: Int) -> "Ahead":
        return self._replace(start=self.start.to(ptr) + tiles * self.tile)


class Streams(NamedTuple):
    """Matrices shaped as the sums, of which each tile prefetches its part while it multiplies.

    `table` holds the address and the pitch of each.
    """

    count: Int
    table: Value

    @staticmethod
    def of(b: Builder, matrices: Sequence[Sums]) -> "Streams":
        if not matrices:
            return Streams(0, b.value(0, pointer(i64)))
        table = b.stack(i64, 2 * len(matrices))
        for n, matrix in enumerate(matrices):
            table[2 * n], table[2 * n + 1] = matrix.start.to(i64), matrix.pitch
        return Streams(len(matrices), table)


@dataclass(frozen=True)
class Tile(Routine):
    """Multiplies a grid of tiles of `rows` by `columns` sums, and touches nothing outside them."""

    element: Type
    rows: int
    columns: int

    def define(self, b: Builder) -> None:
        row_tiles, column_tiles, depth = b.args[:3]
        left, right = Panels(*b.args[3:7]), Panels(*b.args[7:11])
        out, wanted, streams = Sums(*b.args[11:14]), Ahead(*b.args[14:17]), Streams(*b.args[17:])
        with b.loop(row_tiles) as i:
            ahead = b.variable(wanted.skip(i).start)
            with b.loop(column_tiles) as j:
                self._fetch(b, streams, i * self.rows, j * self.columns)
                found = self.sums(b, left.skip(i), right.skip(j), depth, ahead, wanted.step)
                corner = out.start + i * (self.rows * out.pitch) + j * self.columns
                _store(b, found, out._replace(start=corner))

    def _fetch(self, b: Builder, streams: Streams, row: Value, column: Value) -> None:
        with b.loop(streams.count) as n:
            start, pitch = streams.table[2 * n].to(pointer(self.element)), streams.table[2 * n + 1]
            at = start + (row * pitch + column)
            for _ in range(self.rows):
                for within in range(0, self.columns, LINE_BYTES // self.element.bytes):
                    at.prefetch(within)
                at += pitch

    def sums(
        self, b: Builder, left: Panels, right: Panels, depth: Value, ahead: Variable, step: Value
    ) -> list[dict[int, Value]]:
        """Return, for each row of one tile, vectors of its sums by their first column."""
        raise NotImplementedError


@dataclass(frozen=True)
class Outer(Tile):
    """A tile of outer products: an element of the left times a vector of adjacent columns."""

    def sums(
        self, b: Builder, left: Panels, right: Panels, depth: Value, ahead: Variable, step: Value
    ) -> list[dict[int, Value]]:
        lanes = min(self.columns, b.target.lanes(self.element))
        # A ragged last vector overlaps the one before it.
        starts = [min(start, self.columns - lanes) for start in range(0, self.columns, lanes)]
        ways = outer_ways(self.rows * len(starts))
        vector = self.element.vector(lanes)
        chains = [
            [[b.variable(0, vector) for _ in starts] for _ in range(self.rows)] for _ in range(ways)
        ]
        offsets = [row * left.line for row in range(self.rows)]
        x, y = b.variable(left.start), b.variable(right.start)

        def advance(chain: list[list[Variable]]) -> None:
            here, there = x.value, y.value
            vectors = [there.load(start, lanes) for start in starts]
            for offset, row in zip(offsets, chain):
                factor = here[offset].splat(lanes)
                for total, other in zip(row, vectors):
                    total.value = b.fma(factor, other, total.value)
            x.value, y.value = opaque(here + left.depth), there + right.depth

        with b.loop(depth >> (ways.bit_length() - 1)):
            for chain in chains:
                advance(chain)
            ahead.value.prefetch()
            ahead.value += step
        if ways > 1:
            with b.loop(depth & (ways - 1)):
                advance(chains[0])
        return [
            {start: _total(parts) for start, *parts in zip(starts, *rows)} for rows in zip(*chains)
        ]


def outer_ways(vectors: int) -> int:
    """Return how many separate sums a tile of so many vectors needs in order to hide latency."""
    return 4 if vectors <= CHAINS // 4 else 2 if vectors <= CHAINS // 2 else 1


@dataclass(frozen=True)
class Inner(Tile):
    """A tile that sums inner products, for operands that are both adjacent along the depth."""

    ways: int = 1

    def sums(
        self, b: Builder, left: Panels, right: Panels, depth: Value, ahead: Variable, step: Value
    ) -> list[dict[int, Value]]:
        lanes = b.target.lanes(self.element) * self.ways
        rows = [left.start + row * left.line for row in range(self.rows)]
        columns = [right.start + column * right.line for column in range(self.columns)]
        totals = [[b.variable(0, self.element.vector(lanes)) for _ in columns] for _ in rows]

        def advance(at: Value, mask: Value | None) -> None:
            factors = [row.load(at, lanes, mask) for row in rows]
            for column, line in zip(columns, zip(*totals)):
                other = column.load(at, lanes, mask)
                for factor, total in zip(factors, line):
                    total.value = b.fma(factor, other, total.value)

        whole = depth & -lanes
        with b.loop(0, whole, lanes) as at:
            advance(at, None)
        with b.when(whole < depth):
            integer = self.element.integer
            advance(whole, b.iota(lanes, integer) < (depth - whole).to(integer))
        return [{0: _sum_each([total.value for total in row])} for row in totals]


def _total(parts: list[Variable]) -> Value:
    return sum((part.value for part in parts[1:]), parts[0].value)


def _sum_each(vectors: list[Value]) -> Value:
    """Return a vector of each vector's sum. Pairs merge, so that no addition is half empty."""
    count, lanes = len(vectors), vectors[0].type.lanes
    span = 1  # lane `i` of a vector holds a part of the sum of its member `i % span`
    while span < count:
        kept = [i if i & span == 0 else lanes + i for i in range(lanes)]
        crossed = [i + span if i & span == 0 else lanes + i - span for i in range(lanes)]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [x.shuffle(kept, y) + x.shuffle(crossed, y) for x, y in pairs]
        span *= 2
    (vector,) = vectors
    if count == 1:
        return vector.sum()
    while lanes > span:
        lanes //= 2
        vector = vector.shuffle(range(lanes)) + vector.shuffle(range(lanes, 2 * lanes))
    return vector.shuffle(range(count))


def _store(b: Builder, found: list[dict[int, Value]], out: Sums) -> None:
    places = []
    for row, vectors in enumerate(found):
        line = out.start + row * out.pitch
        places += [(line + start, b.variable(vector)) for start, vector in vectors.items()]
    with b.when(out.add):
        for place, total in places:
            total.value += place.load(0, total.type.lanes)
    for place, total in places:
        place.store(total.value)


@dataclass(frozen=True, slots=True)
class Tiling:
    """The whole tile with which a block of sums is covered; ragged edges get smaller ones."""

    element: Type
    rows: int
    columns: int
    inner_ways: int = 0  # nonzero for `Inner` tiles

    def multiply(
        self,
        b: Builder,
        extents: tuple[Extent, Extent],
        depth: Int,
        left: Panels,
        right: Panels,
        out: Sums,
        ahead: Ahead | None = None,
        streams: Sequence[Sums] = (),
    ) -> None:
        """Emit the product of a block, into `out`. Only whole tiles prefetch `streams`."""
        ahead = ahead or Ahead(left.start)
        for i, row_tiles, rows in extents[0].tiles(self.rows):
            for j, column_tiles, columns in extents[1].tiles(self.columns):
                corner = out.start + (i * (self.rows * out.pitch) + j * self.columns)
                operands = (*left.skip(i), *right.skip(j), *out._replace(start=corner))
                whole = (rows, columns) == (self.rows, self.columns)
                hints = *ahead.skip(i), *Streams.of(b, streams if whole else ())
                self._tile(rows, columns)(b, row_tiles, column_tiles, depth, *operands, *hints)

    def multiply_in_strips(
        self,
        b: Builder,
        extents: tuple[Extent, Extent],
        depth: Int,
        left: Panels,
        right: Panels,
        out: Sums,
    ) -> None:
        """Emit `multiply` with tiles of three heights, if the rows would need one of every height.

        The rows of `left` must lie evenly apart.
        """
        if len({rows % self.rows for rows in extents[0].choices}) < self.rows:
            return self.multiply(b, extents, depth, left, right, out)
        left_over = extents[0].length
        for height in dict.fromkeys((self.rows, min(self.rows, 2), 1)):
            covered = left_over // height * height
            part = Extent(covered, frozenset([height])), extents[1]
            strip = left._replace(tile=height * left.line)
            replace(self, rows=height).multiply(b, part, depth, strip, right, out)
            left = left._replace(start=left.start + covered * left.line)
            out = out._replace(start=out.start + covered * out.pitch)
            left_over -= covered

    def next_tile(self, left: Panels, columns: int) -> Ahead:
        """Return a hint to prefetch each dense tile of the left while the one before is in use."""
        size = self.element.bytes
        step = ceil_div(self.rows * size, ceil_div(columns, self.columns))
        return Ahead(left.skip(1).start, left.tile * size, step)

    def _tile(self, rows: int, columns: int) -> Tile:
        if self.inner_ways:
            return Inner(self.element, rows, columns, self.inner_ways)
        return Outer(self.element, rows, columns)

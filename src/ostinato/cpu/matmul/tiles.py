"""The innermost loops of a product: register tiles of sums, and grids of such tiles."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ostinato.cpu.builder import Builder, Type, Value, Variable
from ostinato.cpu.matmul.prefetch import LINE_BYTES, Cursor, share_among
from ostinato.cpu.matmul.routine import Extent, Int, Routine, ceil_div, opaque

SHUFFLE_BITS = 128  # shuffles within this many bits are the cheap ones
CHAINS = 8  # independent sums that hide the latency of a multiply-add
_TURN = 4  # depths that a prefetching tile takes at a time
_SHORT = 6  # tiles
_LEAD = 8  # depths by which a tile asks for the right operand before it reads it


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


@dataclass(frozen=True)
class Tile(Routine):
    """Multiplies a grid of tiles of `rows` by `columns` sums, and touches nothing outside them.

    One that `prefetches` takes a table of what to fetch meanwhile.
    """

    element: Type
    rows: int
    columns: int
    prefetches: bool

    def define(self, b: Builder) -> None:
        row_tiles, column_tiles, depth = b.args[:3]
        left, right, out = Panels(*b.args[3:7]), Panels(*b.args[7:11]), Sums(*b.args[11:14])
        cursor = None
        if self.prefetches:
            turns = row_tiles * column_tiles * (depth // self.turn(b))
            cursor = Cursor(b.args[14], row_tiles * self.rows, turns)
        with b.loop(row_tiles) as i, b.loop(column_tiles) as j:
            found = self.sums(b, left.skip(i), right.skip(j), depth, cursor)
            corner = out.start + i * (self.rows * out.pitch) + j * self.columns
            _store(b, found, out._replace(start=corner))

    def turn(self, b: Builder) -> int:
        """Return how many depths one turn of the loop takes."""
        raise NotImplementedError

    def sums(
        self, b: Builder, left: Panels, right: Panels, depth: Value, cursor: Cursor | None
    ) -> list[dict[int, Value]]:
        """Return, for each row of one tile, vectors of its sums by their first column."""
        raise NotImplementedError


@dataclass(frozen=True)
class Outer(Tile):
    """A tile of outer products: an element of the left times a vector of adjacent columns.

    `steps` lead to the next depth of the left and of the right, or are 0 if given at run time.
    """

    steps: tuple[int, int] = (0, 0)

    def turn(self, b: Builder) -> int:
        vectors = self.rows * ceil_div(self.columns, b.target.lanes(self.element))
        return _TURN if self.prefetches else outer_ways(vectors)

    def sums(
        self, b: Builder, left: Panels, right: Panels, depth: Value, cursor: Cursor | None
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

        across, down = self.steps[0] or left.depth, self.steps[1] or right.depth
        # Vectors as long as a line drain the second cache faster than the processor foresees.
        leads = starts if self.steps[1] and lanes * self.element.bytes == LINE_BYTES else []

        def advance(count: int) -> None:
            here, there = x.value, y.value
            for k in range(count):
                vectors = [there.load(start, lanes) for start in starts]
                for start in leads:
                    there.prefetch(start + _LEAD * down)
                for offset, row in zip(offsets, chains[k % ways]):
                    factor = here[offset].splat(lanes)
                    for total, other in zip(row, vectors):
                        total.value = b.fma(factor, other, total.value)
                here, there = here + across, there + down
                if k == count - 1 or not self.steps[0]:
                    here = opaque(here)
            x.value, y.value = here, there

        turn = self.turn(b)
        with b.loop(depth >> (turn.bit_length() - 1)):
            if cursor:  # If it came last, LLVM would sink the arithmetic past it, and spill.
                cursor.turn()
            advance(turn)
        if turn > 1:
            with b.loop(depth & (turn - 1)):
                advance(1)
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

    def turn(self, b: Builder) -> int:
        return b.target.lanes(self.element) * self.ways

    def sums(
        self, b: Builder, left: Panels, right: Panels, depth: Value, cursor: Cursor | None
    ) -> list[dict[int, Value]]:
        lanes = self.turn(b)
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
            if cursor:
                cursor.turn()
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
        ahead: Value | None = None,
    ) -> None:
        """Emit the product of a block, into `out`, and meanwhile prefetch the table `ahead`."""
        share_among(ahead, extents[0].length)
        self._cover(b, extents, depth, (left, right, out), ahead)

    def _cover(
        self,
        b: Builder,
        extents: tuple[Extent, Extent],
        depth: Int,
        operands: tuple[Panels, Panels, Sums],
        ahead: Value | None,
    ) -> None:
        (left, right, out), widest = operands, min(self.columns, *extents[1].choices)
        # Tiles that prefetch are more code, which a ragged edge repays only in a short block.
        lowest = 1 if max(extents[0].choices) < _SHORT * self.rows else self.rows
        for i, row_tiles, rows in extents[0].tiles(self.rows):
            for j, column_tiles, columns in extents[1].tiles(self.columns):
                corner = out.start + (i * (self.rows * out.pitch) + j * self.columns)
                matrices = *left.skip(i), *right.skip(j), *out._replace(start=corner)
                prefetches = ahead is not None and columns >= widest and rows >= lowest
                tile = self._tile(rows, columns, prefetches, left, right)
                tile(b, row_tiles, column_tiles, depth, *matrices, *[ahead] * prefetches)

    def multiply_in_strips(
        self,
        b: Builder,
        extents: tuple[Extent, Extent],
        depth: Int,
        left: Panels,
        right: Panels,
        out: Sums,
        ahead: Value | None = None,
    ) -> None:
        """Emit `multiply` with tiles of three heights, if the rows would need one of every height.

        The rows of `left` must lie evenly apart.
        """
        if len({rows % self.rows for rows in extents[0].choices}) < self.rows:
            return self.multiply(b, extents, depth, left, right, out, ahead)
        left_over = extents[0].length
        share_among(ahead, left_over)
        for height in dict.fromkeys((self.rows, min(self.rows, 2), 1)):
            covered = left_over // height * height
            part = Extent(covered, frozenset([height])), extents[1]
            strip = left._replace(tile=height * left.line)
            replace(self, rows=height)._cover(b, part, depth, (strip, right, out), ahead)
            left = left._replace(start=left.start + covered * left.line)
            out = out._replace(start=out.start + covered * out.pitch)
            left_over -= covered

    def _tile(self, rows: int, columns: int, prefetches: bool, left: Panels, right: Panels) -> Tile:
        shape = self.element, rows, columns, prefetches
        if self.inner_ways:
            return Inner(*shape, self.inner_ways)

        def known(step: Int, *usual: int) -> int:
            return step if prefetches and isinstance(step, int) and step in usual else 0

        return Outer(*shape, (known(left.depth, 1, self.rows), known(right.depth, self.columns)))

"""A matrix product any of whose sizes and strides may be parameters, on the usual tiles.

The right operand is always packed, and the sums always pass through scratch memory.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ostinato.cpu.builder import DTYPES, Module, Value
from ostinato.cpu.loops import Epilogue, Piece
from ostinato.cpu.matmul import costs, packing
from ostinato.cpu.matmul.frame import Frame, kernel, offset
from ostinato.cpu.matmul.routine import Blocks, Extent, Int, ceil_div, each, round_up
from ostinato.cpu.matmul.schedule import Side, sides
from ostinato.cpu.matmul.tiles import Panels, Sums, Tiling
from ostinato.cpu.symbolic.parameters import Parameters, at_typical
from ostinato.plan.steps import Matmul

# The most rows, columns and depths of a block, with which its parts stay in the second cache.
_ROWS, _COLUMNS, _DEPTH = 96, 128, 512
# Cycles to move a vector: as it lies, or transposed.
_COPYING, _TRANSPOSING = 1.5, 4


@dataclass(frozen=True, slots=True)
class _Varying:
    """`Blocks` along an axis whose length is known only at run time."""

    total: Value
    size: int
    largest: int

    @property
    def count(self) -> Value:
        return ceil_div(self.total, self.size)

    def start(self, index: Int) -> Int:
        return index * self.size

    def extent(self, index: Int) -> Extent:
        length = self.total.b.min(self.total - self.start(index), self.size)
        return Extent(length, frozenset(range(1, self.size + 1)))


def _blocks(total: Int, limit: int, unit: int, least: int) -> Blocks | _Varying:
    if isinstance(total, int):
        return Blocks.even(total, limit, unit, least)
    size = round_up(limit, unit)
    return _Varying(total, size, size)


def generate(module: Module, form: Matmul, epilogue: Epilogue) -> list[Piece]:
    element = DTYPES[form.dtype]
    swapped = _is_swapped(at_typical(form), epilogue.preferred, module.target.lanes(element))
    with kernel(module, "product", element) as frame:
        parameters = Parameters(frame.b, epilogue.operand_count)
        form, epilogue = parameters.within((form, epilogue))
        left, right = sides(form)[:: -1 if swapped else 1]
        _Product(frame, form, left, right, epilogue).emit(parameters)
    return [frame.piece]


def _is_swapped(form: Matmul, preferred: int, lanes: int) -> bool:
    def cost(left: Side, right: Side) -> float:
        vectors = ceil_div(right.lines, lanes)
        moving = _COPYING if right.adjacent else _TRANSPOSING
        packed = vectors * form.k * moving * ceil_div(left.lines, _ROWS)
        transposed = vectors * left.lines * _TRANSPOSING * (right.dim != preferred)
        return vectors * left.lines * form.k / 2 + packed + transposed

    first, second = sides(form)
    return cost(second, first) < cost(first, second)


class _Product:
    def __init__(self, frame: Frame, form: Matmul, left: Side, right: Side, epilogue: Epilogue):
        self.frame, self.b, self.form = frame, frame.b, form
        self.left, self.right, self.epilogue = left, right, epilogue
        lanes = frame.lanes
        # Each remainder of a varying width is a routine of its own, so such tiles are narrow.
        width = right.lines if isinstance(right.lines, int) else 2 * lanes
        self.tiling = tiling = costs.widest_tiling(frame.b.target, frame.element, width)
        self.rows = _blocks(left.lines, _ROWS, math.lcm(tiling.rows, lanes), lanes)
        self.columns = _blocks(right.lines, _COLUMNS, tiling.columns, lanes)
        self.depths = _blocks(form.k, _DEPTH if left.depth == 1 else _DEPTH // 2, lanes, lanes)

    def emit(self, parameters: Parameters) -> None:
        b, frame, tiling = self.b, self.frame, self.tiling
        rows, columns, depths = self.rows, self.columns, self.depths
        self.finish = self.epilogue.bind(b)
        step = tiling.columns * depths.largest + frame.lanes
        memory = frame.allocate(ceil_div(columns.largest, tiling.columns) * step)
        packed = Panels(memory, 1, tiling.columns, step)
        pitch = round_up(columns.largest, frame.lanes)
        sums = Sums(frame.allocate(rows.largest * pitch), pitch)
        counts = [*self.form.batch, columns.count, rows.count]
        last_packed = b.variable(-1)
        with b.loop(*parameters.share(math.prod(counts))) as unit:
            *batch, block, strip = _unravel(unit, counts)
            row, column = rows.start(strip), columns.start(block)
            extents = rows.extent(strip), columns.extent(block)
            with each(b, depths.count) as layer:
                k, depth = depths.start(layer), depths.extent(layer).length
                identity = unit // rows.count * depths.count + layer
                with b.when(last_packed.value != identity):
                    source = self._panels(self.right, batch, column, k, tiling.columns)
                    self._pack(source, extents[1].length, depth, packed)
                    last_packed.value = identity
                source = self._panels(self.left, batch, row, k, tiling.rows)
                self._multiply(extents, depth, source, packed, sums._replace(add=layer != 0))
            self._finish(sums, batch, (row, column), extents)

    def _panels(self, side: Side, batch: list[Int], line: Int, k: Int, tile: int) -> Panels:
        at = offset([*batch, line, k], (*side.batch, side.line, side.depth))
        return Panels(
            self.frame.operand(side.operand) + at, side.line, side.depth, tile * side.line
        )

    def _pack(self, source: Panels, lines: Int, depth: Int, target: Panels) -> None:
        b, lanes = self.b, self.frame.lanes
        if self.right.line == 1:
            with b.loop(0, lines, lanes) as first:
                mask, here = b.first(lines - first, lanes), source.start + first
                there = target.skip(first // target.depth).start + first % target.depth
                with b.loop(depth) as k:
                    there.store(here.load(k * source.depth, mask=mask), k * target.depth)
            return
        run = packing.run_length(self.frame.element, 1 if source.depth == 1 else 2, lanes)
        with b.branch(b.value(depth) >= run) as (deep, shallow):
            with deep:
                packing.transpose(b, lines, depth, source, target, run)
            with shallow:
                packing.transpose(b, lines, depth, source, target, 1)

    def _multiply(
        self, extents: tuple[Extent, Extent], depth: Int, left: Panels, right: Panels, sums: Sums
    ) -> None:
        rows, columns = extents[0], extents[1].padded(self.frame.lanes)
        tiling = self.tiling
        if isinstance(self.rows, Blocks):
            return tiling.multiply(self.b, (rows, columns), depth, left, right, sums)
        left_over = rows.length
        for height in dict.fromkeys((tiling.rows, 2, 1)):
            covered = left_over // height * height
            part = Extent(covered, frozenset([height])), columns
            lower = Tiling(tiling.element, height, tiling.columns)
            lower.multiply(self.b, part, depth, left._replace(tile=height * left.line), right, sums)
            left = left._replace(start=left.start + covered * left.line)
            sums = sums._replace(start=sums.start + covered * sums.pitch)
            left_over -= covered

    def _finish(
        self, sums: Sums, batch: list[Int], corner: tuple[Int, Int], extents: tuple[Extent, Extent]
    ) -> None:
        transposed = self.epilogue.preferred == self.left.dim
        outer, inner = extents[:: -1 if transposed else 1]
        if transposed:
            pitch = round_up(self.rows.largest, self.frame.lanes)
            sums = self.frame.transposed(sums, inner.length, outer.length, pitch)
        dim = (self.left if transposed else self.right).dim

        def finish(loop: contextlib.AbstractContextManager[tuple[Int, int]], line: Int) -> None:
            with loop as (at, lanes):
                i, j = (at, line) if transposed else (line, at)
                place = {self.left.dim: corner[0] + i, self.right.dim: corner[1] + j}
                position = [*batch, *(place[each] for each in sorted(place))]
                self.finish(position, dim, (sums.start + line * sums.pitch).load(at, lanes))

        with each(self.b, outer.length) as line:
            if isinstance(self.rows if transposed else self.columns, Blocks):
                return finish(self.frame.vectors(inner, self.epilogue.weight), line)
            whole = inner.length >= self.frame.lanes
            finish(self._steps(inner.length, whole, self.frame.lanes), line)
            finish(self._steps(inner.length, ~whole, 1), line)

    @contextlib.contextmanager
    def _steps(self, length: Value, wanted: Value, lanes: int) -> Iterator[tuple[Int, int]]:
        with self.b.loop(0, self.b.select(wanted, length, 0), lanes) as at:
            yield self.b.min(at, length - lanes), lanes


def _unravel(index: Value, counts: list[Int]) -> list[Int]:
    position: list[Int] = []
    for count in reversed(counts):
        is_one = isinstance(count, int) and count == 1
        position.append(0 if is_one else index % count)
        index = index if is_one else index // count
    return position[::-1]

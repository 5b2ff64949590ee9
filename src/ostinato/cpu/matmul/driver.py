"""The kernel of one matrix product: loops over blocks, around calls of the shared routines."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from ostinato.cpu.builder import DTYPES, Module, Value
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs, packing, prefetch
from ostinato.cpu.matmul.frame import Frame, offset
from ostinato.cpu.matmul.methods import Finish, Problem, Side, sides
from ostinato.cpu.matmul.prefetch import LINE_BYTES, Region
from ostinato.cpu.matmul.routine import (
    Blocks,
    Extent,
    Int,
    SymbolicBlocks,
    ceil_div,
    each,
    is_one,
    round_up,
    smaller,
    unravel,
)
from ostinato.cpu.matmul.schedule import ROOM_TO_GROW, Schedule, choose
from ostinato.cpu.matmul.tiles import Panels, Sums
from ostinato.cpu.symbolic.frame import kernel_for
from ostinato.cpu.symbolic.parameters import at_typical
from ostinato.plan.steps import Access, Matmul

# The last strips to use a block of the right prefetch the next. Sooner, it would be evicted again.
_FETCHING_STRIPS = 4


def generate(module: Module, form: Matmul, epilogue: Epilogue) -> KernelInfo:
    first, second = sides(form)
    problem = Problem(DTYPES[form.dtype], form.batch, form.k, [(first, second), (second, first)])
    return Driver(problem, epilogue).generate(module)


class Driver:
    """Writes a product's kernel. A subclass can supply an operand that is not in memory.

    A *layer* is a block of depth. Sizes and steps that are parameters are read at run time.
    """

    def __init__(self, problem: Problem, epilogue: Epilogue) -> None:
        self.problem = problem
        self.epilogue = epilogue

    def generate(self, module: Module) -> KernelInfo:
        """Choose a schedule, and write the kernel."""
        element, sizes = self.problem.element, self.problem[1:]
        schedule = choose(module.target, self.problem, at_typical(self.epilogue))
        with kernel_for(module, "product", element, sizes, self.epilogue) as loaded:
            frame, sizes, self.epilogue = loaded
            self.problem = Problem(element, *sizes)
            self.emit(frame, schedule)
        return frame.info

    def emit(self, frame: Frame, typical: Schedule) -> None:
        """Emit the loops over the blocks of a schedule for `typical` sizes."""
        self.frame, self.b, self.typical = frame, frame.b, typical
        schedule = self._at_run_time(typical)
        self.schedule, self.method, self.tiling = schedule, schedule.method, schedule.method.tiling
        self.direct = self.method.finish is Finish.DIRECT
        self.layers = self.problem.repeats * schedule.depths.count
        self.groups, self.blocks = schedule.groups, schedule.columns.count
        self.keeps_right = schedule.keeps_right and self.problem.repeats == 1
        if not self.direct:
            self.finish = self.epilogue.bind(self.b)
        self.last_packed = self.b.variable(-1)
        count = math.prod(self.problem.batch, start=self.groups * self.blocks)
        with frame.units(count, schedule.parallel) as unit, each(self.b, self.layers) as layer:
            self._layer(unit, layer)

    def _at_run_time(self, schedule: Schedule) -> Schedule:
        """Return the schedule for the loaded sizes."""
        method, lanes = schedule.method, self.frame.lanes
        left, right = next(o for o in self.problem.orders if o[0].operand == method.left.operand)

        def along(total: Int, blocks: Blocks, unit: int) -> Blocks:
            if isinstance(total, int):
                return blocks
            return SymbolicBlocks.level(total, blocks.size, unit)

        return replace(
            schedule,
            method=replace(method, left=left, right=right),
            depths=along(self.problem.depth, schedule.depths, right.taps or lanes),
            columns=along(right.lines, schedule.columns, method.tiling.columns),
            strips=along(left.lines, schedule.strips, method.strip_unit(lanes)),
        )

    def _locate(self, unit: Int) -> tuple[list[Int], Int, Int]:
        """Return a unit's matrix in the batch, block of columns and group of strips."""
        if self.schedule.by_rows:
            *batch, group, block = unravel(unit, [*self.problem.batch, self.groups, self.blocks])
        else:
            *batch, block, group = unravel(unit, [*self.problem.batch, self.blocks, self.groups])
        return batch, block, group

    def left(self, start: Value, row: Int, rows: Extent, k: Int, depth: Int) -> Panels:
        """Return a strip of the left operand, whose matrix in the batch is at `start`."""
        source = panels_at(start, self.method.left, self.tiling.rows, row, k)
        if not self.schedule.pack_left:
            return source
        target = self._packed(self.schedule.strips.largest, self.tiling.rows)
        packing.copy(self.b, rows, depth, source, target)
        return target

    def pack_right(
        self, start: Value, column: Int, columns: Extent, k: Int, depth: Int, target: Panels
    ) -> None:
        """Pack a block of the right operand, whose matrix is at `start`, into `target`."""
        side, depths = self.method.right, self.schedule.depths
        source = panels_at(start, side, self.tiling.columns, column, k)
        if side.adjacent:
            return packing.copy(self.b, columns, depth, source, target, self.frame.lanes)
        if not isinstance(depths.total, int):
            return packing.transpose_any(self.b, columns.length, depth, source, target)
        run = packing.run_length(self.frame.element, self.typical.method.right.depth, depths.last)
        packing.transpose(self.b, columns.length, depth, source, target, run)

    def check(self, sums: Sums, left_start: Value, row: Int, rows: Int, columns: Int) -> None:
        """Exit if a finished block of sums shows that the call must be left to eager."""

    def _start(self, side: Side, batch: list[Int], layer: Int) -> tuple[Value, Int, Int]:
        """Return where an operand's matrix starts, and the layer's first depth and its length."""
        depths = self.schedule.depths
        repeat, stretch = unravel(layer, [self.problem.repeats, depths.count])
        at = offset([*batch, repeat], (*side.batch, side.repeat))
        start = self.frame.operand(side.operand) + at
        return start, depths.start(stretch), depths.extent(stretch).length

    def _layer(self, unit: Int, layer: Int) -> None:
        """Emit one layer of one unit."""
        b, schedule, method, strips = self.b, self.schedule, self.method, self.schedule.strips
        batch, block, group = self._locate(unit)
        column, columns = schedule.columns.start(block), schedule.columns.extent(block)
        left_start, k, depth = self._start(method.left, batch, layer)
        right_start, *_ = self._start(method.right, batch, layer)
        covered, rest = columns.map(lambda n: n - self._fringe(n)), columns.map(self._fringe)
        if (method.pack_right or method.right.panel) and not self.direct:
            covered = covered.padded(self.frame.lanes)
        if method.pack_right:
            right = self._packed(schedule.columns.largest, self.tiling.columns)
            pitch = round_up(schedule.depths.largest, self.frame.lanes)
            fringe = Panels(self.frame.allocate(method.fringe * pitch), pitch, 1, 0)
            identity = unit // self.groups
            is_kept = self.keeps_right and not is_one(self.groups)
            with self._when(not is_kept or self.last_packed.value != identity):
                self.pack_right(right_start, column, columns, k, depth, right)
                self.last_packed.value = identity
                if method.fringe:
                    with self._when(rest.length > 0):
                        self._pack_fringe(right, columns.length - rest.length, depth, fringe)
        else:
            right = panels_at(right_start, method.right, self.tiling.columns, column, k)

        first = group * schedule.group
        count = smaller(schedule.group, strips.count - first) if schedule.group > 1 else 1
        with each(b, count) as member:
            row, rows = strips.start(first + member), strips.extent(first + member)
            corner, extents = [*batch, row, column], (rows, covered)
            left = self.left(left_start, row, rows, k, depth)
            sums = self._sums(corner, member)._replace(add=layer != 0)
            among = (group, self.groups) if self.keeps_right else (member, count)
            wanted = [
                *self._next_left(left_start, row, rows.length, k, depth),
                *self._next_results(corner, rows.length, columns.length, sums, layer),
                *self._next_right(unit, layer, *among),
            ]
            ahead = None if self._is_vector() else prefetch.table_of(b, wanted)
            self.tiling.multiply_in_strips(b, extents, depth, left, right, sums, ahead)
            if method.fringe:
                beside = sums._replace(start=sums.start + (columns.length - rest.length))
                self._multiply_fringe(
                    (rows, rest), depth, left, fringe, beside, ahead if columns.varies else None
                )
            with self._when(layer == self.layers - 1):
                self.check(sums, left_start, row, rows.length, columns.length)
                if not self.direct:
                    self._finish(sums, corner, rows, columns)

    # What a strip prefetches

    def _is_vector(self) -> bool:
        """Return whether each element is used once, so that no arithmetic would hide a prefetch."""
        return 1 in (self.typical.method.left.lines, self.typical.method.right.lines)

    def _streams(self, lines: int, length: int) -> bool:
        return costs.streams(self.b.target, lines * length * self.frame.element.bytes)

    def _next_left(self, start: Value, row: Int, rows: Int, k: Int, depth: Int) -> list[Region]:
        """Return the left's next strip, or, if its rows are dense, the strip from its next tile."""
        side, typical = self.method.left, self.typical
        lines = typical.method.left.lines * (1 if isinstance(side.lines, int) else ROOM_TO_GROW)
        if lines < typical.method.right.lines:  # It is read so often that more of it stays cached.
            lines //= 2
        if side.taps or not self._streams(lines, typical.depths.total):
            return []
        skipped = self.tiling.rows if side.depth == 1 else rows
        return _regions(start, side, row + skipped, rows, k, depth)

    def _next_results(
        self, corner: list[Int], rows: Int, columns: Int, sums: Sums, layer: Int
    ) -> list[Region]:
        """Return the next strip's sums, and this strip's part of what the epilogue accesses."""
        left, right, typical = self.method.left, self.method.right, self.typical.method
        if not self._streams(typical.left.lines // 2, typical.right.lines):
            return []
        found = [Region(sums.start + rows * sums.pitch, rows, sums.pitch, columns)]
        if self.direct:
            return found
        if is_one(self.layers):
            found.clear()
        else:
            rows, columns = (self.b.select(layer == self.layers - 1, n, 0) for n in (rows, columns))
        ops = [op for op in self.epilogue.kernel.ops if DTYPES[op.dtype] is self.frame.element]
        for access in dict.fromkeys(op.detail for op in ops if isinstance(op.detail, Access)):
            at = offset(self._position(corner), access.strides)
            start = self.frame.operand(access.operand) + at
            down, across = access.strides[left.dim], access.strides[right.dim]
            if across == 1 and down:
                found.append(Region(start, rows, down, columns))
            elif down == 1 and across:
                found.append(Region(start, columns, across, rows))
        return found

    def _next_right(self, unit: Int, layer: Int, strip: Int, strips: Int) -> list[Region]:
        """Return a share of the right's next block, for one of the `strips` that use this one."""
        b, side, blocks = self.b, self.method.right, self.schedule.columns
        if side.taps or not self._streams(
            self.typical.method.right.lines, self.typical.depths.total
        ):
            return []
        left_over, shares = b.value(strips - strip), b.min(strips, _FETCHING_STRIPS)
        is_last = b.value(layer + 1) == self.layers
        batch, block, _ = self._locate(
            unit + b.select(is_last, left_over if self.keeps_right else 1, 0)
        )
        start, k, depth = self._start(side, batch, b.select(is_last, 0, layer + 1))
        column, columns = blocks.start(block), blocks.extent(block).length

        def share(length: Int) -> tuple[Value, Value]:
            size = ceil_div(length, shares)
            return (shares - left_over) * size, b.select(left_over <= shares, size, 0)

        if side.depth == 1:
            first, count = share(columns)
            return _regions(start, side, column + first, count, k, depth)
        first, count = share(depth)
        return _regions(start, side, column, columns, k + first, count)

    # The last columns, and the sums

    def _fringe(self, columns: Int) -> Int:
        """Return how many of a block's columns are left to inner products."""
        if not (most := self.method.fringe):
            return 0
        rest = columns % self.frame.lanes
        if isinstance(rest, int):
            return rest if rest <= most else 0
        return self.b.select(rest <= most, rest, 0)

    def _pack_fringe(self, right: Panels, first: Int, depth: Int, target: Panels) -> None:
        """Copy the packed columns from `first` on, so that each lies along the depth."""
        count, width = self.method.fringe, self.tiling.columns
        source = Panels(right.skip(first // width).start + first % width, right.depth, 1, 0)
        run = packing.run_length(self.frame.element, 1, count)
        packing.transpose(
            self.b, depth, count, source, Panels(target.start, 1, target.line, 0), run
        )

    def _multiply_fringe(
        self,
        extents: tuple[Extent, Extent],
        depth: Int,
        left: Panels,
        fringe: Panels,
        sums: Sums,
        ahead: Value | None,
    ) -> None:
        tiling = costs.fringe_tiling(self.frame.element, self.method.fringe)
        left = left._replace(tile=tiling.rows * left.line)
        right = fringe._replace(tile=tiling.columns * fringe.line)
        tiling.multiply_in_strips(self.b, extents, depth, left, right, sums, ahead)

    def _when(self, condition: Value | bool) -> AbstractContextManager[None]:
        return self.b.when(condition) if isinstance(condition, Value) else nullcontext()

    def _packed(self, lines: int, tile: int) -> Panels:
        # The spare cache line keeps tiles from falling into the same sets.
        step = tile * self.schedule.depths.largest + LINE_BYTES // self.frame.element.bytes
        return Panels(self.frame.allocate(ceil_div(lines, tile) * step), 1, tile, step)

    def _sums(self, corner: list[Int], member: Int) -> Sums:
        if self.direct:
            strides = self.epilogue.bare
            assert strides is not None
            result = self.frame.operand(self.epilogue.operand_count - 1)
            at = offset(self._position(corner), strides)
            return Sums(result + at, strides[self.method.left.dim])
        strips = self.schedule.strips
        pitch = round_up(self.schedule.columns.largest, self.frame.lanes)
        memory = self.frame.allocate(self.schedule.group * strips.largest * pitch)
        return Sums(memory + member * (strips.largest * pitch), pitch)

    def _position(self, corner: list[Int]) -> list[Int]:
        """Return the position in the result for a batch, row and column of the sums."""
        *batch, row, column = corner
        return corner if self.method.left.operand == 0 else [*batch, column, row]

    def _finish(self, sums: Sums, corner: list[Int], rows: Extent, columns: Extent) -> None:
        frame, transposed = self.frame, self.method.finish is Finish.ALONG_ROWS
        outer, inner = (columns, rows) if transposed else (rows, columns)
        if transposed:
            pitch = round_up(self.schedule.strips.largest, frame.lanes)
            sums = frame.transposed(sums, rows.length, columns.length, pitch)
        dim = (self.method.left if transposed else self.method.right).dim
        *batch, row, column = corner
        with each(self.b, outer.length) as line:
            run = sums.start + line * sums.pitch
            for loop in frame.vector_loops(inner, self.epilogue.weight):
                with loop as (at, lanes):
                    i, j = (at, line) if transposed else (line, at)
                    position = self._position([*batch, row + i, column + j])
                    self.finish(position, dim, run.load(at, lanes))


def panels_at(start: Value, side: Side, tile: int, line: Int, k: Int) -> Panels:
    """Return an operand's panels of `tile` lines, from the given line and depth on."""
    corner = start + offset([line, k], (side.line, side.depth))
    return Panels(corner, 1 if side.panel else side.line, side.depth, tile * side.line)


def _regions(start: Value, side: Side, line: Int, lines: Int, k: Int, depth: Int) -> list[Region]:
    """Return the memory of a block of an operand, if it lies in runs."""
    corner = start + offset([line, k], (side.line, side.depth))
    if panel := side.panel:
        return [Region(corner, ceil_div(lines, panel), panel * side.line, depth * panel)]
    if side.depth == 1:
        return [Region(corner, lines, side.line, depth)]
    return [Region(corner, depth, side.depth, lines)] if side.line == 1 else []

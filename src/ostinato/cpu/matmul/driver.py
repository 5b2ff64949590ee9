"""The kernel of one matrix product: loops over blocks, around calls of the shared routines."""

import math
from contextlib import AbstractContextManager, nullcontext

from ostinato.cpu.builder import DTYPES, Module, Value
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs, packing
from ostinato.cpu.matmul.frame import Frame, kernel, offset
from ostinato.cpu.matmul.routine import Extent, Int, ceil_div, each, round_up, smaller, unravel
from ostinato.cpu.matmul.schedule import Finish, Problem, Schedule, Side, choose, sides
from ostinato.cpu.matmul.tiles import LINE_BYTES, Ahead, Panels, Sums
from ostinato.plan.steps import Access, Matmul

Extents = tuple[Extent, Extent]
Operands = tuple[Panels, Panels, Sums]
_STREAMED = costs.L2_BYTES // 2


def generate(module: Module, form: Matmul, epilogue: Epilogue) -> KernelInfo:
    first, second = sides(form)
    problem = Problem(DTYPES[form.dtype], form.batch, form.k, [(first, second), (second, first)])
    return Driver(problem, epilogue).generate(module)


class Driver:
    """Writes a product's kernel. A subclass can supply an operand that is not in memory."""

    def __init__(self, problem: Problem, epilogue: Epilogue) -> None:
        self.problem = problem
        self.epilogue = epilogue

    def generate(self, module: Module) -> KernelInfo:
        """Choose a schedule for fixed sizes, and write the kernel."""
        with kernel(module, "product", self.problem.element) as frame:
            self.emit(frame, choose(module.target, self.problem, self.epilogue))
        return frame.info

    def emit(self, frame: Frame, schedule: Schedule) -> None:
        """Emit the loops over the blocks of `schedule`."""
        self.frame, self.b, self.schedule = frame, frame.b, schedule
        self.method, self.tiling = schedule.method, schedule.method.tiling
        self.direct = self.method.finish is Finish.DIRECT
        self.layers = self.problem.repeats * schedule.depths.count
        if not self.direct:
            self.finish = self.epilogue.bind(self.b)
        self.last_packed = self.b.variable(-1)
        sizes = [*self.problem.batch, schedule.columns.count, schedule.groups]
        with self.units(math.prod(sizes)) as unit:
            *batch, block, group = unravel(unit, sizes)
            with each(self.b, self.layers) as layer:
                self._layer(batch, block, group, layer, unit // schedule.groups)

    def units(self, count: Int) -> AbstractContextManager[Int]:
        """Emit a loop over this call's share of `count` units of work."""
        return self.frame.units(count, self.schedule.parallel)

    def needs_packing(self, identity: Int) -> Value | bool:
        """Return whether the right's block for units of this `identity` is not packed yet."""
        reusable = self.layers == 1 and self.schedule.groups > 1
        return not reusable or self.last_packed.value != identity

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
        side = self.method.right
        source = panels_at(start, side, self.tiling.columns, column, k)
        if side.adjacent:
            packing.copy(self.b, columns, depth, source, target, self.frame.lanes)
        else:
            run = packing.run_length(self.frame.element, side.depth, self.schedule.depths.last)
            packing.transpose(self.b, columns.length, depth, source, target, run)

    def multiply(self, corner: list[Int], extents: Extents, depth: Int, operands: Operands) -> None:
        """Multiply the block at `corner`, a batch, row and column of the sums."""
        hints = self._ahead(operands[0]), self._streams(corner)
        self.tiling.multiply(self.b, extents, depth, *operands, *hints)

    def vector_loops(self, along: Extent) -> list[AbstractContextManager[tuple[Int, int]]]:
        """Return the loops in which the epilogue takes one line of sums, as `Frame.vectors`."""
        return [self.frame.vectors(along, self.epilogue.weight)]

    def check(self, sums: Sums, left_start: Value, row: Int, rows: Int, columns: Int) -> None:
        """Exit if a finished block of sums shows that the call must be left to eager."""

    def _layer(self, batch: list[Int], block: Int, group: Int, layer: Int, identity: Int) -> None:
        """Emit one block of depth of one unit. Units of one `identity` read the same columns."""
        b, schedule, method = self.b, self.schedule, self.method
        depths, strips = schedule.depths, schedule.strips
        repeat, stretch = unravel(layer, [self.problem.repeats, depths.count])
        k, depth = depths.start(stretch), depths.extent(stretch).length
        column, columns = schedule.columns.start(block), schedule.columns.extent(block)
        left_start, right_start = (
            self.frame.operand(side.operand) + offset([*batch, repeat], (*side.batch, side.repeat))
            for side in (method.left, method.right)
        )
        covered = columns.map(lambda length: length - self._fringe(length))
        if method.pack_right:
            right = self._packed(schedule.columns.largest, self.tiling.columns)
            pitch = round_up(depths.largest, self.frame.lanes)
            fringe = Panels(self.frame.allocate(method.fringe * pitch), pitch, 1, 0)
            with self._when(self.needs_packing(identity)):
                self.pack_right(right_start, column, columns, k, depth, right)
                self.last_packed.value = identity
                if method.fringe:
                    with self._when(block == schedule.columns.count - 1):
                        self._pack_fringe(right, depth, fringe)
            if not self.direct:
                covered = covered.padded(self.frame.lanes)
        else:
            right = panels_at(right_start, method.right, self.tiling.columns, column, k)

        first = group * schedule.group
        count = smaller(schedule.group, strips.count - first) if schedule.group > 1 else 1
        with each(b, count) as member:
            row, rows = strips.start(first + member), strips.extent(first + member)
            left = self.left(left_start, row, rows, k, depth)
            sums = self._sums([*batch, row, column], member)._replace(add=layer != 0)
            self.multiply([*batch, row, column], (rows, covered), depth, (left, right, sums))
            if method.fringe:
                with self._when(block == schedule.columns.count - 1):
                    self._multiply_fringe(rows, depth, left, fringe, sums)
            with self._when(layer == self.layers - 1):
                self.check(sums, left_start, row, rows.length, columns.length)
                if not self.direct:
                    self._finish(sums, [*batch, row, column], rows, columns)

    def _fringe(self, columns: Int) -> Int:
        """Return how many of a block's columns are left to inner products."""
        return columns % self.frame.lanes if self.method.fringe else 0

    def _pack_fringe(self, right: Panels, depth: Int, target: Panels) -> None:
        count = self.method.fringe
        tile, within = divmod(self.schedule.columns.last - count, self.tiling.columns)
        source = Panels(right.skip(tile).start + within, right.depth, 1, 0)
        run = packing.run_length(self.frame.element, 1, count)
        packing.transpose(
            self.b, depth, count, source, Panels(target.start, 1, target.line, 0), run
        )

    def _multiply_fringe(
        self, rows: Extent, depth: Int, left: Panels, fringe: Panels, sums: Sums
    ) -> None:
        count = self.method.fringe
        tiling = costs.fringe_tiling(self.frame.element, count)
        left = left._replace(tile=tiling.rows * left.line)
        right = fringe._replace(tile=tiling.columns * fringe.line)
        sums = sums._replace(start=sums.start + (self.schedule.columns.last - count))
        tiling.multiply(self.b, (rows, Extent.of(count)), depth, left, right, sums)

    def _streams(self, corner: list[Int]) -> list[Sums]:
        """Return the epilogue's operands that lie as the sums do, if the cache cannot hold them."""
        left, right, element = self.method.left, self.method.right, self.frame.element
        if math.prod(self.epilogue.sizes) * element.bytes <= _STREAMED:
            return []
        accesses = {op.detail for op in self.epilogue.kernel.ops if DTYPES[op.dtype] is element}
        return [
            Sums(
                self.frame.operand(access.operand) + offset(self._position(corner), access.strides),
                access.strides[left.dim],
            )
            for access in sorted(each for each in accesses if isinstance(each, Access))
            if access.strides[right.dim] == 1 and access.strides[left.dim]
        ]

    def _when(self, condition: Value | bool) -> AbstractContextManager[None]:
        return self.b.when(condition) if isinstance(condition, Value) else nullcontext()

    def _ahead(self, left: Panels) -> Ahead | None:
        dense = self.method.left.depth == 1 and self.layers == 1
        return self.tiling.next_tile(left, self.schedule.columns.largest) if dense else None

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
            for loop in self.vector_loops(inner):
                with loop as (at, lanes):
                    i, j = (at, line) if transposed else (line, at)
                    position = self._position([*batch, row + i, column + j])
                    self.finish(position, dim, run.load(at, lanes))


def panels_at(start: Value, side: Side, tile: int, line: Int, k: Int) -> Panels:
    corner = start + offset([line, k], (side.line, side.depth))
    return Panels(corner, side.line, side.depth, tile * side.line)

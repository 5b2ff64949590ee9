"""The kernel of one matrix product: loops over blocks, around calls of the shared routines."""

import contextlib
import math

from ostinato.cpu.builder import DTYPES, Module, Value
from ostinato.cpu.loops import Epilogue, Piece
from ostinato.cpu.matmul import costs, packing
from ostinato.cpu.matmul.frame import Frame, kernel, offset
from ostinato.cpu.matmul.routine import Extent, Int, ceil_div, each, round_up, smaller, unravel
from ostinato.cpu.matmul.schedule import Finish, Result, Schedule, Side, choose
from ostinato.cpu.matmul.tiles import Panels, Sums
from ostinato.plan.steps import Matmul


def generate(module: Module, form: Matmul, epilogue: Epilogue) -> list[Piece]:
    result = Result(epilogue.bare, epilogue.preferred, epilogue.weight)
    schedule = choose(module.target, form, result)
    sizes = [*form.batch, schedule.columns.count, schedule.groups]
    units = math.prod(sizes)
    name = module.ir.get_unique_name("matmul")
    with kernel(module, name, DTYPES[form.dtype]) as frame:
        driver = _Driver(frame, schedule, epilogue)
        with frame.units(units, schedule.parallel) as unit:
            *batch, block, group = unravel(unit, sizes)
            driver.run(batch, block, group, unit // schedule.groups)
    return [Piece(name, units if schedule.parallel else 1, frame.scratch)]


class _Driver:
    def __init__(self, frame: Frame, schedule: Schedule, epilogue: Epilogue) -> None:
        self.frame, self.b = frame, frame.b
        self.schedule, self.method = schedule, schedule.method
        self.tiling = schedule.method.tiling
        self.epilogue = epilogue
        self.direct = self.method.finish is Finish.DIRECT
        if not self.direct:
            self.finish = epilogue.bind(frame.b)
        self.last_packed = frame.b.variable(-1)

    def run(self, batch: list[Int], block: Int, group: Int, identity: Int) -> None:
        """One unit of work. Units of one `identity` read the same columns."""
        b, schedule, method = self.b, self.schedule, self.method
        depths, strips = schedule.depths, schedule.strips
        column, columns = schedule.columns.start(block), schedule.columns.extent(block)
        with each(b, depths.count) as layer:
            k, depth = depths.start(layer), depths.extent(layer).length
            right = self._panels(method.right, self.tiling.columns, batch, column, k)
            covered = columns
            if method.pack_right:
                right = self._pack_right(right, columns, depth, identity)
                covered = columns if self.direct else columns.padded(self.frame.lanes)
            first = group * schedule.group
            count = smaller(schedule.group, strips.count - first) if schedule.group > 1 else 1
            with each(b, count) as member:
                row, rows = strips.start(first + member), strips.extent(first + member)
                left = self._panels(method.left, self.tiling.rows, batch, row, k)
                if schedule.pack_left:
                    left = self._pack_left(left, rows, depth)
                sums = self._sums(batch, row, column, member)._replace(add=layer != 0)
                self.tiling.multiply(b, (rows, covered), depth, left, right, sums, self._lookahead)
                if not self.direct:
                    with self._when(layer == depths.count - 1):
                        self._finish(sums, [*batch, row, column], rows, columns)

    def _when(self, condition: Value | bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if condition is True else self.b.when(condition)

    @property
    def _lookahead(self) -> int:
        dense = self.method.left.depth == 1 and self.schedule.depths.count == 1
        return self.tiling.lookahead(self.schedule.columns.largest) if dense else 0

    def _panels(self, side: Side, tile: int, batch: list[Int], line: Int, k: Int) -> Panels:
        at = offset([*batch, line, k], (*side.batch, side.line, side.depth))
        start = self.frame.operand(side.operand) + at
        return Panels(start, side.line, side.depth, tile * side.line)

    def _packed(self, lines: int, tile: int) -> Panels:
        # The spare cache line keeps tiles from falling into the same sets.
        step = tile * self.schedule.depths.largest + costs.LINE_BYTES // self.frame.element.bytes
        return Panels(self.frame.allocate(ceil_div(lines, tile) * step), 1, tile, step)

    def _pack_left(self, source: Panels, rows: Extent, depth: Int) -> Panels:
        target = self._packed(self.schedule.strips.largest, self.tiling.rows)
        packing.copy(self.b, rows, depth, source, target)
        return target

    def _pack_right(self, source: Panels, columns: Extent, depth: Int, identity: Int) -> Panels:
        schedule, side = self.schedule, self.method.right
        target = self._packed(schedule.columns.largest, self.tiling.columns)
        reusable = schedule.depths.count == 1 and schedule.groups > 1
        with self._when(not reusable or self.last_packed.value != identity):
            if side.adjacent:
                packing.copy(self.b, columns, depth, source, target, self.frame.lanes)
            else:
                run = packing.run_length(self.frame.element, side.depth, schedule.depths.last)
                packing.transpose(self.b, columns.length, depth, source, target, run)
            if reusable:
                self.last_packed.value = identity
        return target

    def _sums(self, batch: list[Int], row: Int, column: Int, member: Int) -> Sums:
        if self.direct:
            strides = self.epilogue.bare
            assert strides is not None
            at = offset(self._position([*batch, row, column]), strides)
            result = self.frame.operand(self.epilogue.operand_count - 1)
            return Sums(result + at, strides[self.method.left.dim])
        strips = self.schedule.strips
        pitch = round_up(self.schedule.columns.largest, self.frame.lanes)
        memory = self.frame.allocate(self.schedule.group * strips.largest * pitch)
        return Sums(memory + member * (strips.largest * pitch), pitch)

    def _position(self, corner: list[Int]) -> list[Int]:
        """From batch, row and column of the sums to a position in the result."""
        *batch, row, column = corner
        return corner if self.method.left.operand == 0 else [*batch, column, row]

    def _finish(self, sums: Sums, corner: list[Int], rows: Extent, columns: Extent) -> None:
        frame, turned = self.frame, self.method.finish is Finish.ALONG_ROWS
        outer, inner = (columns, rows) if turned else (rows, columns)
        if turned:
            pitch = round_up(self.schedule.strips.largest, frame.lanes)
            sums = frame.transposed(sums, rows.length, columns.length, pitch)
        dim = (self.method.left if turned else self.method.right).dim
        *batch, row, column = corner
        with each(self.b, outer.length) as line:

            def take(at: Int, vector: Value) -> None:
                i, j = (at, line) if turned else (line, at)
                self.finish(self._position([*batch, row + i, column + j]), dim, vector)

            frame.vectors(inner, sums.start + line * sums.pitch, take)

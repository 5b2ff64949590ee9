"""A matrix product any of whose sizes and strides may be parameters, on the usual tiles.

The right operand is always packed, and the sums always pass through scratch memory.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from ostinato.cpu.builder import DTYPES, Module, Value
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs, packing
from ostinato.cpu.matmul.driver import Driver, Extents, Operands, panels_at
from ostinato.cpu.matmul.frame import Frame, kernel
from ostinato.cpu.matmul.routine import Extent, Int, blocks_along, ceil_div
from ostinato.cpu.matmul.schedule import Finish, Method, Problem, Schedule, Side, sides
from ostinato.cpu.matmul.tiles import Panels
from ostinato.cpu.symbolic.parameters import Parameters, at_typical
from ostinato.plan.steps import Matmul

# The most rows, columns and depths of a block, with which its parts stay in the second cache.
_ROWS, _COLUMNS, _DEPTH = 96, 128, 512
# Cycles to move a vector: as it lies, or transposed.
_COPYING, _TRANSPOSING = 1.5, 4


def generate(module: Module, form: Matmul, epilogue: Epilogue) -> KernelInfo:
    element = DTYPES[form.dtype]
    swapped = _is_swapped(at_typical(form), epilogue.preferred, module.target.lanes(element))
    with kernel(module, "product", element) as frame:
        parameters = Parameters(frame.b, epilogue.operand_count)
        form, epilogue = parameters.within((form, epilogue))
        left, right = sides(form)[:: -1 if swapped else 1]
        problem = Problem(element, form.batch, form.k, [(left, right)])
        schedule = _schedule(frame, left, right, form.k, epilogue.preferred)
        _SymbolicDriver(problem, epilogue, parameters).emit(frame, schedule)
    return frame.info


def _schedule(frame: Frame, left: Side, right: Side, depth: Int, preferred: int) -> Schedule:
    lanes = frame.lanes
    # Each remainder of a symbolic width is a routine of its own, so such tiles are narrow.
    width = right.lines if isinstance(right.lines, int) else 2 * lanes
    tiling = costs.widest_tiling(frame.b.target, frame.element, width)
    strips = blocks_along(left.lines, _ROWS, math.lcm(tiling.rows, lanes), lanes)
    columns = blocks_along(right.lines, _COLUMNS, tiling.columns, lanes)
    depths = blocks_along(depth, _DEPTH if left.depth == 1 else _DEPTH // 2, lanes, lanes)
    finish = Finish.ALONG_ROWS if preferred == left.dim else Finish.ALONG_COLUMNS
    method = Method(0, left, right, tiling, pack_right=True, finish=finish)
    return Schedule(method, False, depths, columns, strips, group=1, parallel=True)


def _is_swapped(form: Matmul, preferred: int, lanes: int) -> bool:
    def cost(left: Side, right: Side) -> float:
        vectors = ceil_div(right.lines, lanes)
        moving = _COPYING if right.adjacent else _TRANSPOSING
        packed = vectors * form.k * moving * ceil_div(left.lines, _ROWS)
        transposed = vectors * left.lines * _TRANSPOSING * (right.dim != preferred)
        return vectors * left.lines * form.k / 2 + packed + transposed

    first, second = sides(form)
    return cost(second, first) < cost(first, second)


class _SymbolicDriver(Driver):
    """The driver for blocks whose lengths may be known only at run time."""

    def __init__(self, problem: Problem, epilogue: Epilogue, parameters: Parameters) -> None:
        super().__init__(problem, epilogue)
        self.parameters = parameters

    def units(self, count: Int) -> AbstractContextManager[Int]:
        return self.b.loop(*self.parameters.share(count))

    def needs_packing(self, identity: Int) -> Value:
        return (self.last_packed.value != identity) | (self.layers != 1)

    def pack_right(
        self, start: Value, column: Int, columns: Extent, k: Int, depth: Int, target: Panels
    ) -> None:
        b, lanes, lines = self.b, self.frame.lanes, columns.length
        source = panels_at(start, self.method.right, self.tiling.columns, column, k)
        if source.line == 1:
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

    def multiply(self, corner: list[Int], extents: Extents, depth: Int, operands: Operands) -> None:
        self.tiling.multiply_in_strips(self.b, extents, depth, *operands)

    def vector_loops(self, along: Extent) -> list[AbstractContextManager[tuple[Int, int]]]:
        if len(along.choices) <= 2:  # Blocks of a fixed axis have at most two lengths.
            return super().vector_loops(along)
        length, lanes = along.length, self.frame.lanes
        return [self._steps(length, length >= lanes, lanes), self._steps(length, length < lanes, 1)]

    @contextmanager
    def _steps(self, length: Value, wanted: Value, lanes: int) -> Iterator[tuple[Int, int]]:
        with self.b.loop(0, self.b.select(wanted, length, 0), lanes) as at:
            yield self.b.min(at, length - lanes), lanes

"""A small matrix in scratch memory, whose rows are whole vectors, and the loop over a batch."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ostinato.cpu.builder import DTYPES, Module, Type, Value
from ostinato.cpu.loops import vector_access
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs
from ostinato.cpu.matmul.frame import Frame, offset
from ostinato.cpu.matmul.routine import Int, ceil_div, round_up, unravel
from ostinato.cpu.symbolic.frame import kernel_for
from ostinato.cpu.symbolic.parameters import at_typical

# Substitution keeps this many vectors of sums in registers.
_SUMS = 8
# About how long each element takes to move in and out.
_CYCLES = 4


class Rows:
    """`count` rows of `width` elements. The lanes that pad a row repeat its last element."""

    def __init__(self, frame: Frame, count: int, width: int, lanes: int | None = None) -> None:
        self.b, self.count, self.width = frame.b, count, width
        self.lanes = lanes or min(frame.lanes, vector_access.padded(width))
        self.pitch = round_up(width, self.lanes)
        self.start = frame.allocate(count * self.pitch)

    def element(self, row: Int, column: Int) -> Value:
        return self.start[row * self.pitch + column]

    def vector(self, row: Int, at: Int = 0) -> Value:
        return self.start.load(row * self.pitch + at, self.lanes)

    def put(self, row: Int, at: Int, vector: Value) -> None:
        self.start.store(vector.splat(self.lanes), row * self.pitch + at)

    def each_vector(self, start: Int = 0) -> contextlib.AbstractContextManager[Value]:
        """Emit a loop over the vectors of a row, from the one that begins at `start`."""
        return self.b.loop(start, self.pitch, self.lanes)

    def columns(self, at: Int) -> Value:
        """Return the column of each lane in the vector that begins at `at`."""
        return self.b.iota(self.lanes) + at

    def read(self, source: Value, down: Int, across: Int) -> None:
        """Fill the rows from a matrix with these strides."""

        def copy(row: Value, at: Int, count: int) -> None:
            found = vector_access.load(source + (row * down + at * across), across, count)
            if 1 < found.type.lanes < self.lanes:
                found = found.shuffle([min(lane, count - 1) for lane in range(self.lanes)])
            self.put(row, at, found)

        self._visit(copy)

    def write(self, target: Value, down: Int, across: Int) -> None:
        def copy(row: Value, at: Int, count: int) -> None:
            first = target + (row * down + at * across)
            vector_access.store(first, across, count, self.vector(row, at))

        self._visit(copy)

    def _visit(self, visit: Callable[[Value, Int, int], None]) -> None:
        whole = self.width - self.width % self.lanes
        with self.b.loop(self.count) as row:
            if whole:
                with self.b.loop(0, whole, self.lanes) as at:
                    visit(row, at, self.lanes)
            if whole < self.width:
                visit(row, whole, self.width - whole)

    def swap(self, one: Int, other: Int) -> None:
        with self.each_vector() as at:
            first, second = self.vector(one, at), self.vector(other, at)
            self.put(one, at, second)
            self.put(other, at, first)

    def solve(self, factor: Callable[[Int, Int], Value], lower: bool, unit: bool = False) -> None:
        """Replace the rows by the solution of the triangular system whose elements `factor` gives.

        A `unit` diagonal is not read, nor is the other triangle.
        """
        b, starts = self.b, range(0, self.pitch, self.lanes)
        height = max(_SUMS // len(starts), 1)

        def nth(step: Int) -> Int:
            return step if lower else self.count - 1 - step

        def block(first: Int, count: int) -> None:
            rows = [nth(first + step) for step in range(count)]
            sums = [[b.variable(self.vector(row, at)) for at in starts] for row in rows]

            def eliminate(column: Int, known: Sequence[Value], start: int) -> None:
                for row, line in zip(rows[start:], sums[start:]):
                    multiple = -factor(row, column)
                    for total, x in zip(line, known):
                        total.value = b.fma(multiple, x, total.value)

            with b.loop(first) as step:
                eliminate(nth(step), [self.vector(nth(step), at) for at in starts], 0)
            for place, (row, line) in enumerate(zip(rows, sums)):
                scale = None if unit else 1 / factor(row, row)
                known = [total.value if scale is None else total.value * scale for total in line]
                for at, x in zip(starts, known):
                    self.put(row, at, x)
                eliminate(row, known, place + 1)

        whole = self.count - self.count % height
        if whole:
            with b.loop(0, whole, height) as first:
                block(first, height)
        if whole < self.count:
            block(whole, self.count - whole)


def exit_unless(condition: Value) -> None:
    """Leave the call to eager unless `condition` holds in every lane."""
    with condition.b.when(~(condition.all() if condition.type.lanes > 1 else condition), False):
        condition.b.ret(1)


@contextlib.contextmanager
def each_matrix(
    module: Module, form: Any, epilogue: Epilogue, columns: int | None = None
) -> Iterator[tuple[Frame, Any, Callable[..., Value], Int]]:
    """Emit a kernel's loop over its batch, and over blocks of `columns` right-hand sides if given.

    The body gets the frame, the form with its parameters loaded, a function that gives where the
    current matrix starts in an operand, and the number of the block.
    """
    cycles = math.prod(at_typical(epilogue.sizes)) * (_CYCLES + form.n / _SUMS)
    with kernel_for(module, "linalg", DTYPES[form.dtype], form, epilogue) as (frame, form, _):
        sizes = [*form.batch, ceil_div(form.columns, columns) if columns else 1]
        with frame.units(math.prod(sizes), cycles > costs.PARALLEL) as unit:
            *position, block = unravel(unit, sizes)

            def matrix(number: int, element: Type | None = None) -> Value:
                return frame.operand(number, element) + offset(position, form.strides[number])

            yield frame, form, matrix, block

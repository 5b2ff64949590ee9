"""A small matrix in scratch memory, whose rows are whole vectors."""

import contextlib
from collections.abc import Callable, Sequence

from ostinato.cpu.builder import Operand, Value
from ostinato.cpu.linalg.batch import Batch, Matrices
from ostinato.cpu.loops import vector_access
from ostinato.cpu.matmul.frame import offset
from ostinato.cpu.matmul.routine import Int, round_up

# Substitution keeps this many vectors of sums in registers.
_SUMS = 8


class Rows:
    """`count` rows of `width` elements, for each matrix of a batch.

    A vector holds `lanes` neighbours in a row, and pads the row by repeating its last element. If
    the batch has several matrices, an element has a lane for each, and fills a vector by itself.
    """

    def __init__(self, batch: Batch, count: int, width: int) -> None:
        frame, self.depth = batch.frame, batch.depth
        self.b, self.count, self.width = frame.b, count, width
        self.lanes = 1 if self.depth > 1 else min(frame.lanes, vector_access.padded(width))
        self.pitch = round_up(width, self.lanes)
        self.type = frame.element.vector(self.lanes * self.depth)
        self._start = frame.allocate(count * self.pitch * self.depth)

    def _address(self, row: Int, column: Int) -> Value:
        return self._start + (row * self.pitch + column) * self.depth

    def element(self, row: Int, column: Int) -> Value:
        return self._address(row, column).load(0, self.depth)

    def put_element(self, row: Int, column: Int, element: Value) -> None:
        self._address(row, column).store(element)

    def vector(self, row: Int, at: Int) -> Value:
        return self._address(row, at).load(0, self.type.lanes)

    def put(self, row: Int, at: Int, vector: Operand) -> None:
        self._address(row, at).store(self.b.value(vector, self.type))

    def each_vector(self, start: Int = 0) -> contextlib.AbstractContextManager[Value]:
        """Emit a loop over the vectors of a row, from the one that begins at `start`."""
        return self.b.loop(start, self.pitch, self.lanes)

    def columns(self, at: Int) -> Value:
        """Return the column of each element in the vector that begins at `at`."""
        return self.b.iota(self.lanes) + at

    def read(self, source: Matrices) -> None:
        def copy(row: Value, at: Int, count: int) -> None:
            if self.depth > 1:
                return self.put(row, at, source[row, at])
            first = source.starts[0] + offset((row, at), source.strides)
            found = vector_access.load(first, source.strides[1], count)
            if 1 < found.type.lanes < self.lanes:
                found = found.shuffle([min(lane, count - 1) for lane in range(self.lanes)])
            self.put(row, at, found)

        self._visit(copy)

    def write(self, target: Matrices) -> None:
        def copy(row: Value, at: Int, count: int) -> None:
            if self.depth > 1:
                target[row, at] = self.vector(row, at)
            else:
                first = target.starts[0] + offset((row, at), target.strides)
                vector_access.store(first, target.strides[1], count, self.vector(row, at))

        self._visit(copy)

    def _visit(self, visit: Callable[[Value, Int, int], None]) -> None:
        whole = self.width - self.width % self.lanes
        with self.b.loop(self.count) as row:
            if whole:
                with self.b.loop(0, whole, self.lanes) as at:
                    visit(row, at, self.lanes)
            if whole < self.width:
                visit(row, whole, self.width - whole)

    def swap(self, one: Value, other: Value) -> None:
        """Swap two rows. If `other` has a lane for each matrix, none of those is before `one`."""
        b = self.b
        if other.type.lanes == 1:
            with self.each_vector() as at:
                first, second = self.vector(one, at), self.vector(other, at)
                self.put(one, at, second)
                self.put(other, at, first)
            return
        with b.loop(one + 1, self.count) as row:
            swaps = other == row.to(other.type.element)
            with self.each_vector() as at:
                first, second = self.vector(one, at), self.vector(row, at)
                self.put(one, at, b.select(swaps, second, first))
                self.put(row, at, b.select(swaps, first, second))

    def require(self, holds: Callable[[Value, Value], Value]) -> None:
        """Exit unless `holds(row, vector)` is true throughout."""
        with self.b.loop(self.count) as row, self.each_vector() as at:
            exit_unless(holds(row, self.vector(row, at)))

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

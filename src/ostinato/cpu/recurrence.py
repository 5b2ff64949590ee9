"""A recurrent layer's loop over steps, and its gradient, a block of sequences at a time.

Sequences do not depend on each other, so a block runs through every step with its states in
scratch memory. The number of steps and the batch may be parameters.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ostinato.cpu.builder import DTYPES, Module, Value
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs
from ostinato.cpu.matmul.frame import Frame
from ostinato.cpu.matmul.routine import Extent, Int, ceil_div, smaller
from ostinato.cpu.matmul.tiles import Panels, Sums
from ostinato.cpu.symbolic.frame import kernel_for
from ostinato.cpu.symbolic.parameters import at_typical
from ostinato.cpu.vmath import exponential
from ostinato.ir.cells import CELLS, Functions
from ostinato.plan.forms import Recurrence, RecurrenceGradient, row_pitch

#: The most sequences in a block, which is the height of a product's usual tile.
_ROWS = 6


class _Block:
    """The sequences of one block, and the tables that hold their states."""

    def __init__(self, frame: Frame, form: Recurrence, rows: int, index: Int) -> None:
        self.frame, self.b, self.form, self.cell = frame, frame.b, form, CELLS[form.cell]
        self.rows, self.first = rows, index * rows
        self.count = smaller(form.batch - self.first, rows)
        self.lanes = min(frame.lanes, 1 << form.width.bit_length() - 1)
        self.functions = Functions(exponential.sigmoid, exponential.tanh, self.b.select)
        # A step reads one of these and writes the other, as a row's last vector may overlap.
        self._size = self.cell.states * rows * form.width
        self._states = self.table(2 * self._size)

    def table(self, size: int) -> Value:
        """Return zeroed scratch memory. Products also read the rows that a last block lacks."""
        start = self.frame.allocate(size)
        self.frame.zero(start, size)
        return start

    def states(self, step: Int) -> Value:
        """Return the table of states, or of their gradients, after this many steps."""
        return self._states + step % 2 * self._size

    @contextlib.contextmanager
    def vectors(self) -> Iterator[tuple[Int, Int]]:
        """Emit loops over the block's rows and over the vectors of each."""
        b, width = self.b, self.form.width
        with b.loop(self.count) as row, b.loop(0, width, self.lanes) as at:
            yield row, (b.min(at, width - self.lanes) if width % self.lanes else at)

    def of_state(self, table: Value, row: Int, at: Int) -> list[Value]:
        """Return where each state lies in a table of the block's."""
        width = self.form.width
        return [table + ((n * self.rows + row) * width + at) for n in range(self.cell.states)]

    def of_whole_state(self, whole: Value, row: Int, at: Int) -> list[Value]:
        """Return where each state lies in an operand, which holds the whole batch."""
        batch, width, row = self.form.batch, self.form.width, self.first + row
        return [whole + ((n * batch + row) * width + at) for n in range(self.cell.states)]

    def parts(self, start: Value, line: Int, at: Int, count: int) -> list[Value]:
        """Return where each of a line's `count` parts lies, such as its gates."""
        return [start + ((line * count + n) * self.form.width + at) for n in range(count)]

    def load(self, places: list[Value]) -> list[Value]:
        return [place.load(0, self.lanes) for place in places]

    def store(self, places: list[Value], vectors: Any) -> None:
        for place, vector in zip(places, vectors, strict=True):
            place.store(self.b.value(vector, self.frame.element.vector(self.lanes)))

    def multiply(self, left: Value, right: Value, depth: int, columns: int, out: Sums) -> None:
        """Emit the product of a table of the block's and a weight."""
        _, tiling = costs.outer_tiling(self.b.target, self.frame.element, self.rows, columns, depth)
        extents = Extent.of(self.rows), Extent.of(columns)
        rows = Panels(left, depth, 1, tiling.rows * depth)
        tiling.multiply(
            self.b, extents, depth, rows, Panels(right, 1, row_pitch(columns), tiling.columns), out
        )


def generate(module: Module, form: Any, epilogue: Epilogue) -> KernelInfo:
    """Emit the kernel of a `Recurrence` or of a `RecurrenceGradient`."""
    is_gradient = type(form) is RecurrenceGradient
    form = form.forward if is_gradient else form
    tuned, element = at_typical(form), DTYPES[form.dtype]
    with kernel_for(module, "recurrence", element, form, epilogue) as (frame, form, epilogue):
        rows = (
            ceil_div(form.batch, ceil_div(form.batch, _ROWS)) if type(form.batch) is int else _ROWS
        )
        count, finish = ceil_div(form.batch, rows), epilogue.bind(frame.b)
        with frame.units(count, tuned.multiply_adds / frame.lanes > costs.PARALLEL) as index:
            (_backward if is_gradient else _forward)(_Block(frame, form, rows, index), finish)
    return frame.info


def _forward(block: _Block, finish: Any) -> None:
    form, cell, width = block.form, block.cell, block.form.width
    inputs, transposed, bias, first, last, saved = map(block.frame.operand, range(6))
    projections = Sums(block.table(block.rows * cell.gates * width), cell.gates * width)
    with block.vectors() as (row, at):
        given = block.load(block.of_whole_state(first, row, at))
        block.store(block.of_state(block.states(0), row, at), given)
    with block.b.loop(form.steps) as done:
        step = form.steps - 1 - done if form.reverse else done
        before, after = block.states(done), block.states(done + 1)
        block.multiply(before, transposed, width, cell.gates * width, projections)
        with block.vectors() as (row, at):
            line = step * form.batch + block.first + row
            x = block.load(block.parts(inputs, line, at, cell.gates))
            sums = block.load(block.parts(projections.start, row, at, cell.gates))
            h = [a + b for a, b in zip(sums, block.load(block.parts(bias, 0, at, cell.gates)))]
            old = block.load(block.of_state(before, row, at))
            new, kept = cell.forward(block.functions, x, h, old)
            block.store(block.of_state(after, row, at), new)
            block.store(block.parts(saved, line, at, cell.states + cell.kept), [*old, *kept])
            finish([step, block.first + row, at], 2, new[0])
    _hand_over(block, last)


def _backward(block: _Block, finish: Any) -> None:
    form, cell, width = block.form, block.cell, block.form.width
    operands = map(block.frame.operand, range(7))
    weight, saved, of_outputs, of_last, of_projections, of_first, hidden = operands
    of_gates = block.table(block.rows * cell.gates * width)
    with block.vectors() as (row, at):
        given = block.load(block.of_whole_state(of_last, row, at))
        block.store(block.of_state(block.states(0), row, at), given)
    with block.b.loop(form.steps) as done:
        step = done if form.reverse else form.steps - 1 - done
        before, after = block.states(done), block.states(done + 1)
        with block.vectors() as (row, at):
            line = step * form.batch + block.first + row
            parts = block.load(block.parts(saved, line, at, cell.states + cell.kept))
            old, kept = parts[: cell.states], parts[cell.states :]
            grads = block.load(block.of_state(before, row, at))
            grads[0] += block.load(block.parts(of_outputs, line, at, 1))[0]
            of_x, of_h, direct = cell.backward(block.functions, kept, old, grads)
            block.store(block.of_state(after, row, at), direct)
            block.store(block.parts(of_gates, row, at, cell.gates), of_h)
            block.store(block.parts(of_projections, line, at, cell.gates), of_h)
            block.store(block.parts(hidden, line, at, 1), old[:1])
            for gate, grad in enumerate(of_x):
                finish([step, block.first + row, gate * width + at], 2, grad)
        block.multiply(of_gates, weight, cell.gates * width, width, Sums(after, width, True))
    _hand_over(block, of_first)


def _hand_over(block: _Block, whole: Value) -> None:
    with block.vectors() as (row, at):
        final = block.load(block.of_state(block.states(block.form.steps), row, at))
        block.store(block.of_whole_state(whole, row, at), final)

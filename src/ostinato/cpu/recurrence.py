"""A recurrent layer's loop over steps, and its gradient, a block of sequences at a time.

Sequences do not depend on each other, so a block runs through every step with its states in
scratch memory. The numbers of steps, of rows and of sequences may be parameters.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ostinato.cpu.builder import DTYPES, Module, Value, i64
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs
from ostinato.cpu.matmul.frame import Frame
from ostinato.cpu.matmul.routine import (
    Blocks,
    Extent,
    Int,
    SymbolicBlocks,
    ceil_div,
    each,
    larger,
    smaller,
)
from ostinato.cpu.matmul.tiles import Panels, Sums
from ostinato.cpu.symbolic.frame import kernel_for
from ostinato.cpu.symbolic.parameters import at_typical
from ostinato.cpu.vmath import exponential
from ostinato.ir.cells import CELLS, Functions
from ostinato.plan.forms import Recurrence, RecurrenceGradient, panel_width

#: The most sequences in a block, which is the height of a product's usual tile.
_ROWS = 6
#: The same, if each step must fetch the weight from beyond the second cache.
_ROWS_PER_FETCH = 16


class _Step(NamedTuple):
    """The tables of states around a step, its first packed row in a block, and how many it has."""

    before: Value
    after: Value
    line: Value
    live: Value


class _Block:
    """The sequences of one block, and the tables that hold their states."""

    def __init__(self, frame: Frame, form: Recurrence, blocks: Blocks, index: Int) -> None:
        self.frame, self.b, self.form, self.cell = frame, frame.b, form, CELLS[form.cell]
        self.rows, self.first = blocks.size, blocks.start(index)
        self.count = blocks.extent(index).length
        self.lanes = min(frame.lanes, 1 << form.width.bit_length() - 1)
        self.functions = Functions(exponential.sigmoid, exponential.tanh, self.b.select)
        # A step reads one of these and writes the other, as a row's last vector may overlap.
        self._size = self.cell.states * self.rows * form.width
        self._states = frame.allocate(2 * self._size)

    def states(self, step: Int) -> Value:
        """Return the table of states, or of their gradients, after this many steps."""
        return self._states + step % 2 * self._size

    @contextlib.contextmanager
    def vectors(self, start: Int, stop: Int) -> Iterator[tuple[Int, Int]]:
        """Emit loops over some of the block's rows and over the vectors of each."""
        b, width = self.b, self.form.width
        with b.loop(start, stop) as row, b.loop(0, width, self.lanes) as at:
            yield row, (b.min(at, width - self.lanes) if width % self.lanes else at)

    @contextlib.contextmanager
    def steps(self, given: Value, found: Value, counts: Value, reverse: bool) -> Iterator[_Step]:
        """Emit the loop over steps, from the states `given` to those that it stores in `found`."""
        b, form = self.b, self.form
        with self.vectors(0, self.count) as (row, at):
            states = self.load(self.of_whole_state(given, row, at))
            self.store(self.of_state(self.states(0), row, at), states)
        left = b.variable(form.rows)
        with b.loop(form.steps) as done:
            # Whatever the counts are, no row lies outside the operands.
            count = counts[form.steps - 1 - done if reverse else done]
            count = b.max(b.min(count, b.min(left.value, form.batch)), 0)
            start = left.value - count if reverse else form.rows - left.value
            left.value -= count
            live = b.max(b.min(count - self.first, self.count), 0)
            before, after = self.states(done), self.states(done + 1)
            yield _Step(before, after, start + self.first, live)
            with self.vectors(live, self.count) as (row, at):
                self.store(self.of_state(after, row, at), self.load(self.of_state(before, row, at)))
        with self.vectors(0, self.count) as (row, at):
            states = self.load(self.of_state(self.states(form.steps), row, at))
            self.store(self.of_whole_state(found, row, at), states)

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

    def multiply(self, live: Value, left: Value, weight: Value, depth: int, out: Sums) -> None:
        """Emit the product of the `live` rows of a table of the block's and a weight."""
        width = panel_width(out.pitch)
        _, tiling = costs.outer_tiling(self.b.target, self.frame.element, self.rows, width, depth)
        extents = Extent.up_to(live, self.rows), Extent.of(width)
        rows = Panels(left, depth, 1, tiling.rows * depth)
        with self.b.when(live > 0), each(self.b, out.pitch // width) as panel:
            columns = Panels(weight + panel * (depth * width), 1, width, tiling.columns)
            sums = out._replace(start=out.start + panel * width)
            tiling.multiply_in_strips(self.b, extents, depth, rows, columns, sums)


def generate(module: Module, form: Any, epilogue: Epilogue) -> KernelInfo:
    """Emit the kernel of a `Recurrence` or of a `RecurrenceGradient`."""
    is_gradient = type(form) is RecurrenceGradient
    form = form.forward if is_gradient else form
    tuned, element = at_typical(form), DTYPES[form.dtype]
    with kernel_for(module, "recurrence", element, form, epilogue) as (frame, form, epilogue):
        blocks, finish = _blocks(frame, form), epilogue.bind(frame.b)
        with frame.units(blocks.count, tuned.multiply_adds / frame.lanes > costs.PARALLEL) as index:
            (_backward if is_gradient else _forward)(_Block(frame, form, blocks, index), finish)
    return frame.info


def _blocks(frame: Frame, form: Recurrence) -> Blocks:
    """Return the blocks of sequences: higher for a large weight, if each core still gets one."""
    target, weight = frame.b.target, CELLS[form.cell].gates * form.width**2 * frame.element.bytes
    most = _ROWS if 2 * weight <= target.l2_bytes else _ROWS_PER_FETCH
    rows = smaller(larger(ceil_div(form.batch, target.cores), _ROWS), most)
    if isinstance(form.batch, int):
        return Blocks.even(form.batch, rows)
    return SymbolicBlocks(form.batch, most, step=rows)


def _forward(block: _Block, finish: Any) -> None:
    frame, cell, width = block.frame, block.cell, block.form.width
    inputs, transposed, bias, first, _, last, saved = map(frame.operand, range(7))
    projections = Sums(frame.allocate(block.rows * cell.gates * width), cell.gates * width)
    with block.steps(first, last, frame.operand(4, i64), block.form.reverse) as step:
        block.multiply(step.live, step.before, transposed, width, projections)
        with block.vectors(0, step.live) as (row, at):
            line = step.line + row
            x = block.load(block.parts(inputs, line, at, cell.gates))
            sums = block.load(block.parts(projections.start, row, at, cell.gates))
            h = [a + b for a, b in zip(sums, block.load(block.parts(bias, 0, at, cell.gates)))]
            old = block.load(block.of_state(step.before, row, at))
            new, kept = cell.forward(block.functions, x, h, old)
            block.store(block.of_state(step.after, row, at), new)
            block.store(block.parts(saved, line, at, cell.states + cell.kept), [*old, *kept])
            finish([line, at], 1, new[0])


def _backward(block: _Block, finish: Any) -> None:
    frame, cell, width = block.frame, block.cell, block.form.width
    operands = map(frame.operand, range(8))
    weight, _, saved, of_outputs, of_last, of_projections, of_first, hidden = operands
    with block.steps(of_last, of_first, frame.operand(1, i64), not block.form.reverse) as step:
        with block.vectors(0, step.live) as (row, at):
            line = step.line + row
            parts = block.load(block.parts(saved, line, at, cell.states + cell.kept))
            old, kept = parts[: cell.states], parts[cell.states :]
            grads = block.load(block.of_state(step.before, row, at))
            grads[0] += block.load(block.parts(of_outputs, line, at, 1))[0]
            of_x, of_h, direct = cell.backward(block.functions, kept, old, grads)
            block.store(block.of_state(step.after, row, at), direct)
            block.store(block.parts(of_projections, line, at, cell.gates), of_h)
            block.store(block.parts(hidden, line, at, 1), old[:1])
            for gate, grad in enumerate(of_x):
                finish([line, gate * width + at], 1, grad)
        depth, sums = cell.gates * width, Sums(step.after, width, True)
        block.multiply(step.live, of_projections + step.line * depth, weight, depth, sums)

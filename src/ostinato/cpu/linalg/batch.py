"""A kernel's loop over a batch of matrices, one at a time or with one in each lane of a vector."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ostinato.cpu.builder import DTYPES, Module, Type, Value
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs
from ostinato.cpu.matmul.frame import Frame, offset
from ostinato.cpu.matmul.routine import Int, ceil_div, smaller, unravel
from ostinato.cpu.symbolic.frame import kernel_for
from ostinato.cpu.symbolic.parameters import at_typical

# An element takes about `_MOVE` cycles to move, and `_PER_ROW` more for each row of the matrix.
_MOVE, _PER_ROW = 4, 1 / 8
# Matrices of up to this many rows would wait on their own results, so each takes only one lane.
_FEW_ROWS = 12


@dataclass(frozen=True, slots=True)
class Batch:
    """The matrices that a kernel is now working on, at these `positions` in the batch.

    `form` has its parameters loaded. `block` counts the blocks of right-hand sides.
    """

    frame: Frame
    form: Any
    positions: Sequence[Sequence[Int]]
    block: Int

    @property
    def depth(self) -> int:
        return len(self.positions)

    def matrices(self, number: int, element: Type | None = None) -> "Matrices":
        """Return these matrices in the kernel's operand `number`."""
        start, strides = self.frame.operand(number, element), self.form.strides[number]
        starts = [start + offset(position, strides) for position in self.positions]
        return Matrices(starts, strides[len(self.form.batch) :])


@dataclass(frozen=True, slots=True)
class Matrices:
    """Where some matrices, vectors or numbers start. An element of theirs has a lane for each."""

    starts: Sequence[Value]
    strides: Sequence[Any]

    def __getitem__(self, position: Sequence[Int]) -> Value:
        at = offset(position, self.strides)
        found = self.starts[0][at].splat(len(self.starts))
        for lane, start in enumerate(self.starts[1:], 1):
            found = found.with_lane(lane, start[at])
        return found

    def __setitem__(self, position: Sequence[Int], element: Value) -> None:
        at = offset(position, self.strides)
        for lane, start in enumerate(self.starts):
            start[at] = element.lane(lane)


@contextlib.contextmanager
def each_matrix(
    module: Module, form: Any, epilogue: Epilogue, columns: int | None = None
) -> Iterator[Batch]:
    """Emit a kernel's loop over its batch, and over blocks of `columns` right-hand sides if given.

    Without those, it may take several matrices at once. Spare lanes repeat the last matrix.
    """
    element, tuned = DTYPES[form.dtype], at_typical(form)
    cycles = math.prod(at_typical(epilogue.sizes)) * (_MOVE + form.n * _PER_ROW)
    lanes = module.target.lanes(element)
    is_deep = not columns and form.n <= _FEW_ROWS and form.batch and 2 * tuned.batch[-1] >= lanes
    with kernel_for(module, "linalg", element, form, epilogue) as (frame, form, _):
        sizes = [*form.batch, ceil_div(form.columns, columns) if columns else 1]
        if is_deep:
            sizes[-2] = ceil_div(sizes[-2], lanes)
        with frame.units(math.prod(sizes), cycles > costs.PARALLEL) as unit:
            *position, block = unravel(unit, sizes)
            positions = [position]
            if is_deep:
                first, last = position.pop() * lanes, form.batch[-1] - 1
                positions = [[*position, smaller(first + lane, last)] for lane in range(lanes)]
            yield Batch(frame, form, positions, block)

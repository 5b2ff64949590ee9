"""Solves with triangular factors, for a block of right-hand sides at a time."""

import functools
import math

from ostinato.cpu.builder import DTYPES, Module, Value, i32, i64
from ostinato.cpu.linalg.batch import Matrices, each_matrix
from ostinato.cpu.linalg.rows import Rows, exit_unless
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul.routine import Int, smaller
from ostinato.plan.forms import Substitution


def generate(module: Module, form: Substitution, epilogue: Epilogue) -> KernelInfo:
    """Emit the kernel. It exits at a result that is not finite, where BLAS has its own ways."""
    lanes, is_fixed = module.target.lanes(DTYPES[form.dtype]), type(form.columns) is int
    width = min(form.columns, 2 * lanes) if is_fixed else lanes
    with each_matrix(module, form, epilogue, width) as batch:
        b, form, rows = batch.frame.b, batch.form, Rows(batch, form.n, width)
        given, found = (batch.matrices(len(form.strides) - back) for back in (2, 1))
        # The last block overlaps the one before it. If there may be none, it repeats a column.
        first = batch.block * width
        if is_fixed:
            first = smaller(first, form.columns - width)
            rows.read(_columns(given, [first]))
        else:
            columns = [smaller(first + lane, form.columns - 1) for lane in range(width)]
            given, found = _columns(given, columns), _columns(found, columns)
            with b.loop(form.n) as row:
                rows.put(row, 0, given[row, 0])

        if form.swaps == "before":
            _swap(rows, batch.matrices(1, i32), 0, form.n, 1)
        for transposed, lower, unit in form.sweeps:
            rows.solve(functools.partial(_factor, batch.matrices(0), transposed), lower, unit)
        if form.swaps == "after":
            _swap(rows, batch.matrices(1, i32), form.n - 1, -1, -1)
        rows.require(lambda _, vector: abs(vector) < math.inf)

        if is_fixed:
            rows.write(_columns(found, [first]))
        else:
            with b.loop(form.n) as row:
                found[row, 0] = rows.vector(row, 0)
    return batch.frame.info


def _columns(matrix: Matrices, firsts: list[Int]) -> Matrices:
    """Return the parts of one matrix that begin at these columns."""
    (start,) = matrix.starts
    return Matrices([start + first * matrix.strides[1] for first in firsts], matrix.strides)


def _factor(factors: Matrices, transposed: bool, row: Int, column: Int) -> Value:
    return factors[column, row] if transposed else factors[row, column]


def _swap(rows: Rows, pivots: Matrices, *steps: int) -> None:
    """Swap rows as LAPACK's pivots say, which count from 1. Eager raises at one out of range."""
    with rows.b.loop(*steps) as row:
        other = pivots[(row,)].to(i64) - 1
        exit_unless(other.below(rows.count))
        rows.swap(row, other)

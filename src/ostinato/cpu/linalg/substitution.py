"""Solves with triangular factors, for a block of right-hand sides at a time."""

import math

from ostinato.cpu.builder import DTYPES, Module, Value, i32, i64
from ostinato.cpu.linalg.rows import Rows, each_matrix, exit_unless
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul.routine import Int, smaller
from ostinato.plan.forms import Substitution


def generate(module: Module, form: Substitution, epilogue: Epilogue) -> KernelInfo:
    """Emit the kernel. It exits at a result that is not finite, where BLAS has its own ways."""
    lanes, is_fixed = module.target.lanes(DTYPES[form.dtype]), type(form.columns) is int
    width = min(form.columns, 2 * lanes) if is_fixed else lanes
    with each_matrix(module, form, epilogue, width) as (frame, form, matrix, block):
        b, rows, factors = frame.b, Rows(frame, form.n, width), matrix(0)
        given, found = len(form.strides) - 2, len(form.strides) - 1
        first = smaller(block * width, form.columns - width) if is_fixed else block * width

        def address(number: int, row: Int, lane: Int) -> Value:
            down, across = form.strides[number][-2:]
            return matrix(number) + (row * down + smaller(first + lane, form.columns - 1) * across)

        if is_fixed:
            rows.read(address(given, 0, 0), *form.strides[given][-2:])
        else:
            with b.loop(form.n) as row:
                vector = address(given, row, 0)[0].splat(width)
                for lane in range(1, width):
                    vector = vector.with_lane(lane, address(given, row, lane)[0])
                rows.put(row, 0, vector)

        if form.swaps == "before":
            _swap(rows, matrix(1, i32), form.strides[1][-1], 0, form.n, 1)
        for transposed, lower, unit in form.sweeps:
            down, across = form.strides[0][-2:][:: -1 if transposed else 1]
            rows.solve(lambda i, j, s=down, t=across: factors[i * s + j * t], lower, unit)  # type: ignore[misc]
        if form.swaps == "after":
            _swap(rows, matrix(1, i32), form.strides[1][-1], form.n - 1, -1, -1)
        with b.loop(form.n) as row, rows.each_vector() as at:
            exit_unless(abs(rows.vector(row, at)) < math.inf)

        if is_fixed:
            rows.write(address(found, 0, 0), *form.strides[found][-2:])
        else:
            with b.loop(form.n) as row, b.loop(width) as column:
                address(found, row, column)[0] = rows.element(row, column)
    return frame.info


def _swap(rows: Rows, pivots: Value, stride: Int, *steps: int) -> None:
    """Swap rows as LAPACK's pivots say, which count from 1. Eager raises at one out of range."""
    with rows.b.loop(*steps) as row:
        other = pivots[row * stride].to(i64) - 1
        exit_unless(other.below(rows.count))
        rows.swap(row, other)

"""LU and Cholesky factorisations, which exit wherever LAPACK might find the matrix singular.

LAPACK rounds in another order, so only it can judge a matrix that lies within rounding error of a
singular one. A small pivot is no sure sign of that, since earlier steps magnify the error. So the
factors are used to solve for a few *probes*: fixed, random-looking vectors of the size of the terms
that were rounded. A solution near `1 / eps` shows that rounding could have decided the outcome.
"""

import array
import random
from collections.abc import Callable

import torch

from ostinato.cpu.builder import Module, Value, f32, i32, i64, pointer
from ostinato.cpu.linalg.batch import Batch, each_matrix
from ostinato.cpu.linalg.rows import Rows, exit_unless
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul.routine import Int
from ostinato.plan.forms import Cholesky, Lu

# How many probes there are, and by what factor their solutions must stay below `1 / eps`.
_PROBES = {torch.float32: 8, torch.float64: 4}
_MARGINS = {torch.float32: 16.0, torch.float64: 4096.0}


def lu(module: Module, form: Lu, epilogue: Epilogue) -> KernelInfo:
    with each_matrix(module, form, epilogue) as batch:
        b, n, limit = batch.frame.b, form.n, _limit(form.dtype)
        rows, scales = Rows(batch, n, n), Rows(batch, 1, n)
        rows.read(batch.matrices(0))
        with rows.each_vector() as at:
            total = b.variable(0, rows.type)
            with b.loop(n) as row:
                total.value += abs(rows.vector(row, at))
            _require_ordinary(total.value, form.dtype)
            scales.put(0, at, 1 / total.value)

        pivots, sign = batch.matrices(2, i32), b.variable(1, rows.type.vector(batch.depth))
        with b.loop(n) as step:
            pivot = _largest_below(rows, step)
            pivots[(step,)] = pivot + 1
            sign.value = b.select(pivot == step.to(i32), sign.value, -sign.value)
            rows.swap(step, pivot if batch.depth > 1 else pivot.to(i64))
            _eliminate_below(rows, step)

        upper = _weighted_sums(batch, rows, scales, lambda row, column: column >= row)
        lower = _weighted_sums(batch, rows, upper, lambda row, column: column < row)
        probes = _probes(batch, lambda row: upper.element(0, row) + lower.element(0, row))
        probes.solve(rows.element, lower=True, unit=True)
        probes.solve(rows.element, lower=False)
        probes.require(lambda row, x: abs(x) < scales.element(0, row) * limit)

        rows.write(batch.matrices(1))
        if form.summary:
            batch.matrices(3)[()] = _summary(rows, form, sign.value)
    return batch.frame.info


def _largest_below(rows: Rows, step: Value) -> Value:
    """Return the first row, from `step` on, with the largest magnitude in that column."""
    b = rows.b
    found = b.variable(step.to(i32), i32.vector(rows.depth))
    largest = b.variable(abs(rows.element(step, step)))
    with b.loop(step + 1, rows.count) as row:
        size = abs(rows.element(row, step))
        found.value = b.select(size > largest.value, row.to(i32), found.value)
        largest.value = b.max(size, largest.value)
    return found.value


def _eliminate_below(rows: Rows, step: Value) -> None:
    """Subtract multiples of row `step` from later rows, and leave the multiples in its column."""
    b, first = rows.b, step & -rows.lanes
    scale, top, columns = (
        1 / rows.element(step, step),
        rows.vector(step, first),
        rows.columns(first),
    )
    with b.loop(step + 1, rows.count) as row:
        multiple, old = rows.element(row, step) * scale, rows.vector(row, first)
        new = b.select(columns > step, b.fma(-multiple, top, old), old)
        rows.put(row, first, b.select(columns == step, multiple, new))
    with rows.each_vector(first + rows.lanes) as at:
        top = -rows.vector(step, at)
        with b.loop(step + 1, rows.count) as row:
            rows.put(row, at, b.fma(rows.element(row, step), top, rows.vector(row, at)))


def _weighted_sums(
    batch: Batch, rows: Rows, weights: Rows, counts: Callable[[Value, Value], Value]
) -> Rows:
    """Return the product of `weights` and the magnitudes of the elements that `counts` picks."""
    b, sums = rows.b, Rows(batch, 1, rows.count)
    sums.put(0, sums.pitch - sums.lanes, 0)
    with b.loop(rows.count) as row:
        total = b.variable(0, rows.type)
        with rows.each_vector() as at:
            columns, terms = rows.columns(at), abs(rows.vector(row, at)) * weights.vector(0, at)
            total.value += b.select(counts(row, columns) & (columns < rows.width), terms, 0)
        sums.put_element(0, row, total.value if rows.depth > 1 else total.value.sum())
    return sums


def _summary(rows: Rows, form: Lu, sign: Value) -> Value:
    """Return the determinant or its sign. Exit if some order of the factors would overflow."""
    b = rows.b
    found, large, small = b.variable(sign), b.variable(abs(sign)), b.variable(abs(sign))
    with b.loop(rows.count) as row:
        pivot = rows.element(row, row)
        if form.summary == "sign":
            found.value = b.select(pivot < 0, -found.value, found.value)
        else:
            found.value *= pivot
            large.value *= b.max(abs(pivot), 1)
            small.value *= b.min(abs(pivot), 1)
    limits = torch.finfo(form.dtype)
    exit_unless((large.value < limits.max / 2) & (small.value > limits.tiny * 2))
    return found.value


def cholesky(module: Module, form: Cholesky, epilogue: Epilogue) -> KernelInfo:
    with each_matrix(module, form, epilogue) as batch:
        b, rows = batch.frame.b, Rows(batch, form.n, form.n)
        rows.read(batch.matrices(0))

        def size(row: Value) -> Value:
            _require_ordinary(rows.element(row, row), form.dtype)
            return b.intrinsic("sqrt", rows.element(row, row))

        probes = _probes(batch, size)
        with b.loop(form.n) as step:
            _finish_row(rows, step)
        probes.solve(lambda row, column: rows.element(column, row), lower=True)
        probes.require(lambda _, x: x * x < _limit(form.dtype))
        rows.write(batch.matrices(1))
    return batch.frame.info


def _finish_row(rows: Rows, step: Value) -> None:
    """Turn row `step` into that of the upper factor, given the rows above it."""
    b, lanes, first = rows.b, rows.lanes, step & -rows.lanes

    def reduce(at: Int, vectors: int) -> None:
        starts = [at + lanes * number for number in range(vectors)]
        sums = [b.variable(rows.vector(step, start)) for start in starts]
        with b.loop(step) as row:
            multiple = -rows.element(row, step)
            for start, total in zip(starts, sums):
                total.value = b.fma(multiple, rows.vector(row, start), total.value)
        for start, total in zip(starts, sums):
            rows.put(step, start, total.value)

    # Several sums at a time hide each one's latency.
    done = b.variable(first)
    for vectors in (each for each in (8, 4, 2, 1) if each * lanes <= rows.pitch):
        with b.loop(done.value, rows.pitch - vectors * lanes + 1, vectors * lanes) as at:
            reduce(at, vectors)
            done.value = at + vectors * lanes
    root = b.intrinsic("sqrt", rows.element(step, step))
    scale = 1 / root
    with rows.each_vector() as at:
        columns = rows.columns(at)
        scaled = b.select(columns > step, rows.vector(step, at) * scale, 0)
        rows.put(step, at, b.select(columns == step, root, scaled))


def _probes(batch: Batch, size: Callable[[Value], Value]) -> Rows:
    """Return right-hand sides whose elements have about the `size` of their row."""
    b, n, count = batch.frame.b, batch.form.n, _PROBES[batch.form.dtype]
    chance, probes = random.Random(0), Rows(batch, n, count)
    numbers = array.array("f", [chance.uniform(-1, 1) for _ in range(n * count)])
    table = b.data(numbers.tobytes()).to(pointer(f32))
    with b.loop(n) as row:
        scale = size(row)
        with probes.each_vector() as at:
            weights = table.load(row * count + at, probes.lanes).to(batch.frame.element)
            probes.put(row, at, weights * scale)
    return probes


def _limit(dtype: torch.dtype) -> float:
    return 1 / (_MARGINS[dtype] * torch.finfo(dtype).eps)


def _require_ordinary(size: Value, dtype: torch.dtype) -> None:
    """Exit unless `size` is positive, and far enough from underflow and overflow."""
    least = torch.finfo(dtype).tiny ** 0.75
    exit_unless((size > least) & (size < 1 / least))

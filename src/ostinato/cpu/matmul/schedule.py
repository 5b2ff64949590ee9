"""Chooses how a matrix product runs: which side is vectorised, what is packed, and the blocks."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ostinato.cpu.builder import Type
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs
from ostinato.cpu.matmul.packing import run_length
from ostinato.cpu.matmul.routine import Blocks, ceil_div, round_up
from ostinato.cpu.matmul.tiles import LINE_BYTES, Tiling
from ostinato.cpu.target import Target
from ostinato.plan.steps import Matmul

_PACKED_BYTES = costs.L2_BYTES * 3 // 8  # of the right operand, which each strip reads again
_DEPTH = 256
_STRIP = 48
_TASKS_PER_CORE = 4


class Side(NamedTuple):
    """An operand: its place among the kernel's, its dimension of the result, sizes and steps.

    One with `taps` is an image, which is unfolded to that many lines or depths for each channel.
    """

    operand: int
    dim: int
    lines: int
    line: int
    depth: int
    batch: tuple[int, ...]
    repeat: int = 0
    taps: int = 0

    @property
    def adjacent(self) -> bool:
        """Whether the operand's lines lie side by side in memory."""
        return self.line == 1 or self.lines == 1


class Problem(NamedTuple):
    """A product that sums `repeats` runs of `depth`. `orders` are the choices of left and right."""

    element: Type
    batch: tuple[int, ...]
    depth: int
    orders: list[tuple[Side, Side]]
    repeats: int = 1


def sides(form: Matmul) -> tuple[Side, Side]:
    rank = len(form.batch)
    *a_batch, a_line, a_depth = form.a_strides
    *b_batch, b_depth, b_line = form.b_strides
    first = Side(0, rank, form.m, a_line, a_depth, tuple(a_batch))
    return first, Side(1, rank + 1, form.n, b_line, b_depth, tuple(b_batch))


class Finish(enum.Enum):
    """How the sums reach the result."""

    DIRECT = enum.auto()  # tiles store the result
    ALONG_COLUMNS = enum.auto()  # the epilogue takes vectors of the sums as they are
    ALONG_ROWS = enum.auto()  # the sums are transposed first


@dataclass(frozen=True, slots=True)
class Method:
    """One way to multiply: the rows of the sums come from `left`, and the columns from `right`.

    The last `fringe` columns are inner products.
    """

    cost: float
    left: Side
    right: Side
    tiling: Tiling
    pack_right: bool
    finish: Finish
    fringe: int = 0


@dataclass(frozen=True, slots=True)
class Schedule:
    """A method and its blocks. A unit of work is a block of columns by `group` strips of rows."""

    method: Method
    pack_left: bool
    depths: Blocks
    columns: Blocks
    strips: Blocks
    group: int
    parallel: bool

    @property
    def groups(self) -> int:
        return ceil_div(self.strips.count, self.group)


def choose(target: Target, problem: Problem, epilogue: Epilogue) -> Schedule:
    methods = [
        method
        for left, right in problem.orders
        for method in _methods(target, problem, left, right, epilogue)
    ]
    method = min(methods, key=lambda method: method.cost)
    return _blocked(method, problem, target)


def _methods(
    target: Target, problem: Problem, left: Side, right: Side, epilogue: Epilogue
) -> Iterator[Method]:
    element, depth = problem.element, problem.depth
    lanes, rows, columns = target.lanes(element), left.lines, right.lines
    size = columns * depth * element.bytes
    finishing, finish = _finish(lanes, element, left, right, epilogue)
    if left.depth == right.depth == 1 and not (left.taps or right.taps):
        cost, tiling = costs.inner_tiling(target, element, rows, columns, depth)
        if size > costs.L1_BYTES:  # each tile of rows reads all the columns again
            cost += ceil_div(rows, tiling.rows) * size / 32
        yield Method(cost + finishing, left, right, tiling, False, finish)

    reread = rows >= _STRIP and _scattered(right, depth, element)
    pack = bool(right.taps) or not right.adjacent or reread
    run = run_length(element, right.depth, depth)
    packing = costs.fetching(size) + (
        costs.copying(lanes, columns, depth)
        if right.adjacent
        else costs.transposing(lanes, columns, depth, run)
    )
    if left.depth != 1 and _scattered(left, depth, element):
        finishing += costs.copying(lanes, rows, depth) + costs.fetching(size * rows // columns)
    width = round_up(columns, lanes) if pack and finish is not Finish.DIRECT else columns
    cost, tiling = costs.outer_tiling(target, element, rows, width, depth)
    yield Method(cost + pack * packing + finishing, left, right, tiling, pack, finish)

    fringe = columns % lanes
    if left.depth == 1 and not left.taps and columns > lanes and 0 < fringe <= lanes // 2:
        cost, tiling = costs.outer_tiling(target, element, rows, columns - fringe, depth)
        cost += costs.multiplying(costs.fringe_tiling(element, fringe), lanes, rows, fringe, depth)
        cost += costs.transposing(lanes, depth, fringe, 1)
        yield Method(cost + packing + finishing, left, right, tiling, True, finish, fringe)


def _scattered(side: Side, depth: int, element: Type) -> bool:
    """Return whether a walk along the depth spans more memory than the first cache holds."""
    step = side.depth * element.bytes
    return step > LINE_BYTES and step * depth > costs.L1_BYTES


def _finish(
    lanes: int, element: Type, left: Side, right: Side, epilogue: Epilogue
) -> tuple[float, Finish]:
    rows, columns = left.lines, right.lines
    if epilogue.bare is not None and (columns == 1 or epilogue.bare[right.dim] == 1):
        return 0, Finish.DIRECT

    def along(outer: Side, inner: Side) -> float:
        # Off its preferred dimension, the epilogue loads and stores lane by lane.
        apart = 0 if inner.dim == epilogue.preferred else 10 * min(lanes, inner.lines)
        return costs.finishing(lanes, outer.lines, inner.lines, epilogue.weight + apart)

    straight = along(left, right)
    run = run_length(element, 1, lanes)
    transposed = along(right, left) + costs.transposing(lanes, rows, round_up(columns, run), run)
    if straight <= transposed:
        return straight, Finish.ALONG_COLUMNS
    return transposed, Finish.ALONG_ROWS


def _blocked(method: Method, problem: Problem, target: Target) -> Schedule:
    lanes = target.lanes(problem.element)
    depth, batch = problem.depth, math.prod(problem.batch)
    left, right, tiling = method.left, method.right, method.tiling
    element, budget = tiling.element, _PACKED_BYTES // tiling.element.bytes
    work = batch * problem.repeats * method.cost
    parallel = work > costs.PARALLEL
    cores = max(2, min(target.cores, int(2 * work // costs.PARALLEL)))
    tasks = _TASKS_PER_CORE * cores
    pack_left = (
        not tiling.inner_ways
        and left.line == 1
        and right.lines > 2 * tiling.columns
        and _scattered(left, depth, element)
    )
    if tiling.inner_ways:
        deepest = _DEPTH * lanes * tiling.inner_ways
    elif not method.pack_right and _scattered(right, depth, element):
        # Few enough rows of it for the processor to fetch each as a stream.
        deepest = _DEPTH if right.depth * depth <= budget else _DEPTH // 16
    elif left.taps:
        deepest = _DEPTH // 2
    elif left.depth != 1:
        deepest = _DEPTH
    else:
        deepest = max(_DEPTH, min(8 * _DEPTH, 2 * budget // min(right.lines, 96)))
    depths = Blocks.even(depth, deepest, right.taps or lanes, lanes)

    unit = math.lcm(tiling.rows, lanes) if method.finish is Finish.ALONG_ROWS else tiling.rows
    if left.taps and math.lcm(unit, left.taps) <= 2 * _STRIP:
        unit = math.lcm(unit, left.taps)
    widest = max(4 * tiling.columns, min(2 * _DEPTH, budget // depths.size))
    if parallel and batch < tasks and left.lines < min(tasks * _STRIP, right.lines):
        # Each block of columns packs the left again, so then there are only as many as cores.
        widest = min(widest, max(_STRIP, right.lines // (cores if pack_left else tasks)))
    if parallel and (shares := batch * ceil_div(left.lines, _STRIP)) < cores:
        # Strips alone would be too thin to repay packing the right for each.
        widest = min(widest, max(_STRIP, right.lines * shares // cores))
    columns = Blocks.even(right.lines, widest, tiling.columns, lanes).levelled(tiling.columns)
    if method.finish is Finish.DIRECT and not (parallel or pack_left or left.taps):
        tallest = left.lines + unit
    elif parallel:
        wanted = tasks if depths.count * problem.repeats == 1 else cores
        tallest = min(_STRIP, left.lines * columns.count * batch // wanted)
    else:
        tallest = max(_STRIP, costs.L1_BYTES // (2 * element.bytes * columns.size))
    strips = Blocks.even(left.lines, tallest, unit, lanes)

    # With one block of depth, a thread keeps its packed columns from one unit to the next.
    # With more, strips share them in groups whose sums stay in the second cache.
    group = 1
    if depths.count * problem.repeats > 1:
        groups = ceil_div(left.lines * columns.size, budget)
        if parallel and batch * columns.count < tasks:
            groups = round_up(groups, cores // math.gcd(cores, batch * columns.count))
        strips = _dividing(strips, groups, unit)
        group = ceil_div(strips.count, groups)
    return Schedule(method, pack_left, depths, columns, strips, group, parallel)


def _dividing(strips: Blocks, groups: int, unit: int) -> Blocks:
    """Return the strips, of up to this size and over a third of it, that `groups` share best."""
    if groups == 1:
        return strips
    options = [replace(strips, size=size) for size in range(strips.size, strips.size // 3, -unit)]
    return min(options, key=lambda each: ceil_div(each.count, groups) * (each.size + 1))

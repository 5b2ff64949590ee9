"""The ways to multiply matrices: which side is vectorised, by what tiles, and what is packed."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ostinato.cpu.builder import Type
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs
from ostinato.cpu.matmul.packing import run_length
from ostinato.cpu.matmul.prefetch import LINE_BYTES
from ostinato.cpu.matmul.routine import ceil_div, round_up
from ostinato.cpu.matmul.tiles import Tiling
from ostinato.cpu.symbolic.parameters import at_typical
from ostinato.cpu.target import Target
from ostinato.plan.steps import Matmul

# From this many rows on, a right operand whose depths lie far apart is always packed.
_REREAD = 48
_MOST_UNIT = 96


class Side(NamedTuple):
    """An operand: its place among the kernel's, its dimension of the result, sizes and steps.

    One with `taps` is an image, which is unfolded to that many lines or depths for each channel.
    One with `panel` was packed beforehand, in panels of that many lines by the whole depth. Its
    `line` then holds only for the first line of each panel.
    """

    operand: int
    dim: int
    lines: int
    line: int
    depth: int
    batch: tuple[int, ...]
    repeat: int = 0
    taps: int = 0
    panel: int = 0

    @property
    def adjacent(self) -> bool:
        """Whether the operand's lines lie side by side in memory."""
        return self.line == 1 or self.lines == 1


class Problem(NamedTuple):
    """A product that sums `repeats` runs of `depth`. `orders` are the choices of left and right.

    Any size or step may be a `Parameter`.
    """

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

    Up to `fringe` columns past the last whole vector are inner products. `cost` leaves out the
    `packing` of the whole right operand, since the blocks decide how often that is done.
    """

    cost: float
    left: Side
    right: Side
    tiling: Tiling
    finish: Finish
    packing: float = 0
    fringe: int = 0

    @property
    def pack_right(self) -> bool:
        return self.packing > 0

    @property
    def least_cost(self) -> float:
        return self.cost + self.packing

    def strip_unit(self, lanes: int) -> int:
        """Return the number of rows of which a strip should be a multiple."""
        unit, taps = self.tiling.rows, self.left.taps
        if self.finish is Finish.ALONG_ROWS:
            unit = math.lcm(unit, lanes)
        return math.lcm(unit, taps) if taps and math.lcm(unit, taps) <= _MOST_UNIT else unit


def methods(
    target: Target, problem: Problem, order: tuple[Side, Side], epilogue: Epilogue
) -> Iterator[Method]:
    """Yield the methods with this left and right. Their sides and costs are for typical sizes."""
    has_fixed_rows, has_fixed_columns = (isinstance(side.lines, int) for side in order)
    element, (depth, left, right) = problem.element, at_typical((problem.depth, *order))
    lanes, rows, columns = target.lanes(element), left.lines, right.lines
    size = columns * depth * element.bytes
    finishing, finish = _finish(lanes, element, left, right, epilogue, has_fixed_columns)
    if left.depth == right.depth == 1 and not (left.taps or right.taps or right.panel):
        cost, tiling = costs.inner_tiling(target, element, rows, columns, depth)
        if size > target.l1_bytes:  # each tile of rows reads all the columns again
            cost += ceil_div(rows, tiling.rows) * size / 32
        yield Method(cost + finishing, left, right, tiling, finish)

    def outer(width: int) -> tuple[float, Tiling]:
        if has_fixed_rows and has_fixed_columns and not right.panel:
            return costs.outer_tiling(target, element, rows, width, depth)
        # Each remainder of a symbolic size is a routine, so with two such sizes tiles are narrow.
        narrow = not (has_fixed_rows or has_fixed_columns)
        tiling = costs.widest_tiling(target, element, 2 * lanes if narrow else columns)
        return costs.multiplying(tiling, lanes, rows, width, depth), tiling

    padded = columns if finish is Finish.DIRECT else round_up(columns, lanes)
    scattered = is_scattered(target, right, depth, element)
    can_stay = right.adjacent and has_fixed_columns and not right.taps
    if right.panel or (can_stay and not (scattered and rows >= _REREAD)):
        cost, tiling = outer(padded if right.panel else columns)
        yield Method(cost + finishing, left, right, tiling, finish)
    if right.panel:
        return

    packing = costs.fetching(target, size) + (
        costs.copying(lanes, columns, depth)
        if right.adjacent
        else costs.transposing(lanes, columns, depth, run_length(element, right.depth, depth))
    )
    can_fringe = left.depth == 1 and not left.taps and isinstance(problem.depth, int)
    if scattered or not can_stay:
        cost, tiling = outer(padded)
        # For symbolic columns, only a large product repays compiling tiles for every fringe.
        is_large = has_fixed_rows and costs.streams(target, rows * depth * element.bytes)
        most = lanes // 2 if can_fringe and is_large and not has_fixed_columns else 0
        yield Method(cost + finishing, left, right, tiling, finish, packing, most)

    fringe = columns % lanes
    if can_fringe and has_fixed_columns and columns > lanes and 0 < fringe <= lanes // 2:
        cost, tiling = outer(columns - fringe)
        cost += costs.multiplying(costs.fringe_tiling(element, fringe), lanes, rows, fringe, depth)
        cost += costs.transposing(lanes, depth, fringe, 1)
        yield Method(cost + finishing, left, right, tiling, finish, packing, fringe)


def is_scattered(target: Target, side: Side, depth: int, element: Type) -> bool:
    """Return whether a walk along the depth spans more memory than the first cache holds."""
    step = side.depth * element.bytes
    return step > LINE_BYTES and step * depth > target.l1_bytes and not side.panel


def _finish(
    lanes: int, element: Type, left: Side, right: Side, epilogue: Epilogue, is_fixed: bool
) -> tuple[float, Finish]:
    """Return the cost of finishing, and the way. Only `is_fixed` columns need no padding."""
    rows, columns, bare = left.lines, right.lines, epilogue.bare
    if bare is not None and is_fixed and (columns == 1 or bare[right.dim] == 1):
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

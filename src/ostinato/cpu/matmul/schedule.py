"""Chooses a product's method, and the blocks that suit the caches and the number of cores."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs
from ostinato.cpu.matmul.methods import Finish, Method, Problem, Side, is_scattered, methods
from ostinato.cpu.matmul.routine import Blocks, Int, ceil_div, is_one, round_up
from ostinato.cpu.symbolic.parameters import at_typical
from ostinato.cpu.target import Target

# The limits that are tried for a block's depth, and for its width in tiles.
_DEPTHS = (2048, 1024, 768, 512, 384, 256, 128, 64)
_TILES_ACROSS = (32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
_USUAL_DEPTH, _SCATTERED_DEPTH = 256, 16
_WIDEST, _WIDEST_SYMBOLIC = 2048, 256
_STRIP = 48
#: A left with symbolic rows is blocked and prefetched as if it were this many times as tall.
ROOM_TO_GROW = 4
_TASKS_PER_CORE = 4
# In cycles: to begin a strip, and to begin a run of the epilogue.
_PER_STRIP, _PER_RUN = 60, 4
# How much longer the busiest core may take when the cores share a symbolic axis.
_UNEVEN = 1.2


@dataclass(frozen=True, slots=True)
class Schedule:
    """A method and its blocks. A unit of work is a block of columns by `group` strips of rows.

    Threads take runs of units. Those have the same columns, unless the units go `by_rows`.
    """

    method: Method
    pack_left: bool
    depths: Blocks
    columns: Blocks
    strips: Blocks
    group: int
    by_rows: bool
    parallel: bool

    @property
    def groups(self) -> Int:
        return ceil_div(self.strips.count, self.group)

    @property
    def keeps_right(self) -> bool:
        """Whether one block of the right serves unit after unit."""
        return is_one(self.depths.count) and self.group == 1 and not self.by_rows


def choose(target: Target, problem: Problem, epilogue: Epilogue) -> Schedule:
    """Return the cheapest schedule. Blocks along a symbolic axis have their largest size."""
    found = [
        (method, order)
        for order in problem.orders
        for method in methods(target, problem, order, epilogue)
    ]
    found.sort(key=lambda pair: pair[0].least_cost)
    best: tuple[float, Schedule] | None = None
    for method, order in found:
        search = _Search(target, problem, method, order, found[0][0].least_cost)
        if best and best[0] <= search.batch * search.repeats * method.least_cost / search.cores:
            break
        for schedule in search.schedules():
            cost = search.cost(schedule)
            best = best if best and best[0] <= cost else (cost, schedule)
    assert best is not None
    return best[1]


class _Search:
    """The schedules for one method, and their costs. `cost` is the least of any method."""

    def __init__(
        self,
        target: Target,
        problem: Problem,
        method: Method,
        order: tuple[Side, Side],
        cost: float,
    ) -> None:
        self.target, self.method, self.repeats = target, method, problem.repeats
        self.lanes, self.bytes = target.lanes(problem.element), problem.element.bytes
        self.depth, self.batch = at_typical(problem.depth), math.prod(at_typical(problem.batch))
        sizes = order[0].lines, order[1].lines, problem.depth
        self.rows_vary, self.columns_vary, self.depth_varies = (type(n) is not int for n in sizes)
        largest = max(method.left.lines, method.right.lines) * self.depth * self.bytes
        if largest > target.l2_bytes:  # One core cannot use all of the memory's speed.
            cost = max(cost, costs.streaming(largest, largest))
        work = self.batch * self.repeats * cost
        varies = any(type(n) is not int for n in (*sizes, *problem.batch))
        self.parallel = work > costs.PARALLEL or varies
        wanted = max(2, min(target.cores, int(2 * work // costs.PARALLEL)))
        self.cores = wanted if self.parallel else 1
        #: The elements of a block of the right, which each strip reads again.
        self.budget = target.l2_bytes * 3 // 8 // self.bytes
        left, tiling = method.left, method.tiling
        self.pack_left = (
            not (tiling.inner_ways or self.rows_vary)
            and left.line == 1
            and method.right.lines > 2 * tiling.columns
            and is_scattered(target, left, self.depth, problem.element)
        )
        self.unit = method.strip_unit(self.lanes)

    def schedules(self) -> Iterator[Schedule]:
        for depths in self._depths():
            for columns in self._columns(depths):
                yield from self._rows(depths, columns)

    def _depths(self) -> list[Blocks]:
        left, right, tiling = self.method.left, self.method.right, self.method.tiling
        if tiling.inner_ways:
            limits = [_USUAL_DEPTH * self.lanes * tiling.inner_ways]
        elif not self.method.pack_right and is_scattered(
            self.target, right, self.depth, tiling.element
        ):
            # Rows that are far apart fall into few sets of the caches.
            limits = [_USUAL_DEPTH if right.depth * self.depth <= self.budget else _SCATTERED_DEPTH]
        elif left.taps or (self.pack_left and self.depth >= _USUAL_DEPTH):
            # A packed strip then stays in the first cache.
            limits = [_USUAL_DEPTH // 2]
        elif left.depth != 1 or self.depth_varies:
            limits = [_USUAL_DEPTH]
        elif self.columns_vary:
            limits = [max(_USUAL_DEPTH, self.budget // (16 * self.lanes))]
        else:
            limits = [n for n in _DEPTHS if n * tiling.columns <= self.budget]
        if self.depth_varies:
            return [Blocks(self.depth, limits[0])]
        unit = right.taps or self.lanes
        found = list(dict.fromkeys(Blocks.even(self.depth, n, unit, self.lanes) for n in limits))
        is_large = costs.streams(self.target, self.depth * right.lines * self.bytes)
        return found if is_large else found[:1]

    def _columns(self, depths: Blocks) -> list[Blocks]:
        total, tile = self.method.right.lines, self.method.tiling.columns
        # A strip of sums must fit the budget too, with room to spare.
        lines = max(depths.size, 3 * min(self.method.left.lines, _STRIP) // 2)
        widest = max(tile, min(_WIDEST, self.budget // lines) // tile * tile)
        if self.columns_vary:
            return [Blocks(total, min(widest, _WIDEST_SYMBOLIC))]
        fewest = ceil_div(total, widest)
        limits = [widest, round_up(ceil_div(total, round_up(fewest, self.cores)), tile)]
        if self.parallel or fewest > 1:
            limits += [tiles * tile for tiles in _TILES_ACROSS if tiles * tile < min(widest, total)]
        found = (Blocks.even(total, n, tile, self.lanes).levelled(tile) for n in limits)
        return list(dict.fromkeys(found))

    def _rows(self, depths: Blocks, columns: Blocks) -> Iterator[Schedule]:
        left, cores, across = self.method.left, self.cores, self.batch * columns.count

        def schedule(strips: Blocks, group: int, by_rows: bool = False) -> Schedule:
            blocks = depths, columns, strips, group, by_rows
            return Schedule(self.method, self.pack_left, *blocks, self.parallel)

        def strips_of(tallest: int) -> Blocks:
            if self.rows_vary:
                return Blocks(left.lines, round_up(_STRIP, self.unit))
            return Blocks.even(left.lines, tallest, self.unit, self.lanes)

        is_layered = self.depth_varies or depths.count * self.repeats > 1
        if self.parallel:
            tasks = cores if is_layered else _TASKS_PER_CORE * cores
            strips = strips_of(min(_STRIP, left.lines * across // tasks))
        elif self.method.finish is Finish.DIRECT and not (self.pack_left or left.taps):
            strips = strips_of(left.lines + self.unit)
        else:
            strips = strips_of(max(_STRIP, self.target.l1_bytes // (2 * self.bytes * columns.size)))
        # With one block of depth, a thread keeps its packed columns from one unit to the next.
        if not is_layered:
            yield schedule(strips, 1)
        # With more, strips share them in groups, whose sums must be kept meanwhile.
        most = max(1, 2 * self.budget // (columns.size * strips.size))
        if self.rows_vary:
            if is_layered:
                yield schedule(strips, most if across >= cores else min(most, 2))
            return
        fewest = ceil_div(strips.count, most) if is_layered else 1
        shares = round_up(fewest, cores // math.gcd(cores, across)), round_up(fewest, cores)
        for groups in dict.fromkeys((fewest, *shares)):
            even = _dividing(strips, groups, self.unit)
            found = schedule(even, ceil_div(even.count, groups))
            if is_layered:
                yield found
            if cores > 1 and found.groups % cores == 0 and (self.columns_vary or columns.count > 1):
                yield replace(found, by_rows=True)

    def cost(self, schedule: Schedule) -> float:
        """Return the cycles that the busiest core takes."""
        passes = schedule.groups  # over the right
        if schedule.keeps_right and self.repeats == 1:
            blocks = self.batch * schedule.columns.count
            passes = min(passes, math.lcm(blocks, self.cores) // blocks)
        streaming, first_block = self._streaming(schedule, passes)
        cost = costs.overlapping(self._multiplying(schedule), streaming)
        cost += passes * self.method.packing
        if self.pack_left or self.method.left.taps:
            copying = costs.copying(self.method.tiling.rows, self.method.left.lines, self.depth)
            cost += 2 * schedule.columns.count * copying
        return self.batch * self.repeats * cost * self._largest_share(schedule) + first_block

    def _multiplying(self, schedule: Schedule) -> float:
        method, layers, blocks = self.method, schedule.depths.count, schedule.columns.count
        rows, tiling = method.left.lines, method.tiling
        adding = costs.adding(tiling, self.lanes, rows, method.right.lines)
        cost = method.cost + (layers - 1) * adding
        cost += _PER_STRIP * layers * blocks * schedule.strips.count
        if method.finish is not Finish.DIRECT:
            cost += _PER_RUN * rows * (blocks - 1)
        return cost

    def _streaming(self, schedule: Schedule, passes: int) -> tuple[float, float]:
        """Return the time to stream the matrices, and the first block, which nothing prefetches."""
        left, right, strips = self.method.left, self.method.right, schedule.strips
        wide, deep = schedule.columns.largest, min(self.depth, schedule.depths.largest)

        def once(lines: int, length: int, run: int, times: float = 1) -> float:
            size = lines * length * self.bytes
            if not costs.streams(self.target, size):
                return 0
            is_kept = size <= self.target.l2_bytes // 2
            return (1 if is_kept else times) * costs.streaming(size, run * self.bytes)

        def run_of(side: Side, lines: int) -> int:
            """Return how many adjacent elements a block of so many lines has in a row."""
            if side.panel:
                return deep * side.panel
            length, pitch = (deep, side.line) if side.depth == 1 else (lines, side.depth)
            return lines * deep if length >= pitch else length

        growth, run = ROOM_TO_GROW if self.rows_vary else 1, run_of(left, strips.largest)
        total = once(growth * left.lines, self.depth, run, schedule.columns.count) / growth
        run = strips.largest if self.method.finish is Finish.ALONG_ROWS else wide
        spills = 2 * schedule.group * strips.size * wide > self.budget
        total += once(left.lines, right.lines, run, schedule.depths.count if spills else 1)
        run = run_of(right, wide)
        first_block = once(right.lines, self.depth, run) * deep * wide / (self.depth * right.lines)
        return total + once(right.lines, self.depth, run, passes), first_block / 2

    def _largest_share(self, schedule: Schedule) -> float:
        """Return the share of the work that falls to the busiest core."""
        rows, columns, cores = self.method.left.lines, self.method.right.lines, self.cores
        axes = [
            (schedule.columns.count, schedule.columns.size / columns, self.columns_vary),
            (schedule.groups, schedule.group * schedule.strips.size / rows, self.rows_vary),
        ]
        (outer, outer_part, outer_varies), (inner, inner_part, inner_varies) = (
            axes[::-1] if schedule.by_rows else axes
        )
        if inner_varies and not outer_varies:  # It may turn out to have a single block.
            inner, inner_part = 1, 1
        units = self.batch * outer * inner

        def before(unit: int) -> float:
            matrix, within = divmod(unit, outer * inner)
            i, j = divmod(within, inner)
            part = outer_part if i < outer - 1 else 1 - i * outer_part
            return (matrix + i * outer_part + j * inner_part * part) / self.batch

        ends = [before(core * units // cores) for core in range(cores + 1)]
        share = max(end - start for start, end in itertools.pairwise(ends))
        return share * (_UNEVEN if outer_varies and not inner_varies else 1)


def _dividing(strips: Blocks, groups: int, unit: int) -> Blocks:
    """Return the strips, of up to this size and over a third of it, that `groups` share best."""
    if groups == 1:
        return strips
    options = [replace(strips, size=size) for size in range(strips.size, strips.size // 3, -unit)]
    return min(options, key=lambda each: ceil_div(each.count, groups) * (each.size + 1))

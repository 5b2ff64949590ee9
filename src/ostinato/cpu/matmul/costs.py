"""Estimates, in cycles, of the parts of a product, and the tile that they favour.

They assume two multiply-adds and two loads a cycle, which holds on current x86 and Arm cores.
"""

import math

from ostinato.cpu.builder import Type
from ostinato.cpu.matmul.routine import Extent, ceil_div, round_up
from ostinato.cpu.matmul.tiles import CHAINS, Tiling, outer_ways
from ostinato.cpu.target import Target

CALL = 20
PARALLEL = 150_000  # less work than this does not repay waking another thread

_TILE = 12  # to begin and end a tile
_LATENCY = CHAINS / 2
_ISSUE_WIDTH = 4.5
_STREAMED_PER_CYCLE = 5  # bytes
_RUN_BYTES = 256  # to begin a run costs as much as to read these
_MAX_ROWS = 8  # each row of a tile takes a general register
# Another shape of tile is more code to compile, so it must be this much faster than a usual one.
_WORTH_COMPILING = 0.95


def outer_tiling(
    target: Target, element: Type, rows: int, columns: int, depth: int
) -> tuple[float, Tiling]:
    """Return the least cost of `rows` by `columns` sums with `Outer` tiles, and that tiling."""
    lanes = target.lanes(element)
    widths = (2, 3, 1, 4, 8) if target.registers <= 16 else (4, 3, 2, 1, 8)
    best = None
    for vectors in widths:
        if (vectors - 1) * lanes >= columns:
            continue
        tiling = _filling_registers(target, element, vectors)
        cost = multiplying(tiling, lanes, rows, columns, depth)
        if best is None or cost < _WORTH_COMPILING * best[0]:
            best = cost, tiling
    assert best is not None
    return best


def widest_tiling(target: Target, element: Type, columns: int) -> Tiling:
    """Return the usual tile, or a narrower one if padding `columns` to it would waste much."""
    lanes = target.lanes(element)
    vectors = 2 if target.registers <= 16 else 4
    while vectors > 1 and round_up(columns, vectors * lanes) > 1.25 * round_up(columns, lanes):
        vectors //= 2
    return _filling_registers(target, element, vectors)


def _filling_registers(target: Target, element: Type, vectors: int) -> Tiling:
    height = max(1, min(_MAX_ROWS, (target.registers - vectors - 1) // vectors))
    return Tiling(element, height, vectors * target.lanes(element))


def inner_tiling(
    target: Target, element: Type, rows: int, columns: int, depth: int
) -> tuple[float, Tiling]:
    """Return the cost of `rows` by `columns` sums with `Inner` tiles, and their tiling."""
    lanes = target.lanes(element)
    height = min(rows, 3)
    width = min(lanes, 8 if height == 1 else 4)
    ways = 1
    while 2 * ways * height * min(width, columns) <= CHAINS and depth >= 16 * ways * lanes:
        ways *= 2
    tiling = Tiling(element, height, width, ways)
    return multiplying(tiling, lanes, rows, columns, depth), tiling


def fringe_tiling(element: Type, columns: int) -> Tiling:
    """Return `Inner` tiles for the columns that would leave most of a last vector empty."""
    return Tiling(element, 6, columns, 1) if columns <= 2 else Tiling(element, 3, 4, 1)


def multiplying(tiling: Tiling, lanes: int, rows: int, columns: int, depth: int) -> float:
    cost = 0.0
    for _, row_tiles, height in Extent.of(rows).tiles(tiling.rows):
        for _, column_tiles, width in Extent.of(columns).tiles(tiling.columns):
            if ways := tiling.inner_ways:
                iteration = _iteration(height * width * ways, (height + width) * ways)
                tile = (
                    ceil_div(depth, lanes * ways) * iteration + _TILE + 2 * height * width + width
                )
            else:
                vectors = ceil_div(width, lanes)
                ways = outer_ways(height * vectors)
                # A vector of three, five, six or seven lanes is loaded in pieces.
                loads = vectors if width >= lanes else width.bit_count()
                iteration = _iteration(height * vectors * ways, (height + loads) * ways)
                tile = depth * iteration / ways + _TILE + height * loads
            cost += CALL + row_tiles * column_tiles * tile
    return cost


def adding(tiling: Tiling, lanes: int, rows: int, columns: int) -> float:
    """Return what one more block of depth costs: each tile starts anew, and adds to its sums."""
    tiles = ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
    return 6 * _TILE * tiles + 3 * rows * ceil_div(columns, lanes)


def _iteration(products: int, loads: int) -> float:
    return max(products / 2, loads / 2, _LATENCY, (products + loads + 5) / _ISSUE_WIDTH)


def transposing(lanes: int, lines: int, depth: int, run: int) -> float:
    return CALL + ceil_div(lines, lanes) * (2 * lanes + depth * lanes / run)


def copying(lanes: int, lines: int, depth: int) -> float:
    return CALL + ceil_div(lines, lanes) * depth * 1.5


def fetching(target: Target, size: int) -> float:
    """Return the wait for an operand of `size` bytes to come from the second cache for packing."""
    return size / 64 if size > target.l1_bytes else 0.0


def streams(target: Target, size: int) -> bool:
    """Return whether a matrix of `size` bytes is likely to come from beyond the second cache."""
    return size >= target.l2_bytes // 4


def streaming(size: float, run: float) -> float:
    """Return how long `size` bytes take to come from beyond the second cache, in runs of `run`."""
    return size * (1 + _RUN_BYTES / run) / _STREAMED_PER_CYCLE


def overlapping(computing: float, streaming: float) -> float:
    """Return how long both take together. Prefetching hides the shorter, but never quite."""
    return math.hypot(computing, streaming)


def finishing(lanes: int, outer: int, inner: int, weight: float) -> float:
    """Return the cost of an epilogue of `weight` instructions, on vectors along `inner`."""
    pieces = 1 if inner >= lanes else inner.bit_count()
    return outer * (1 + ceil_div(inner, lanes) * (pieces + weight / 3))

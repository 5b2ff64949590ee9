"""Winograd's F(2x2, 3x3): four results from 16 products of transformed pixels and taps, not 36.

Each result depends only on the pixels of its own window, and every factor is 1 or 1/2, so the
error is that of a reordered sum. Larger tiles save more and have neither property.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ostinato.cpu.builder import Builder, Type, Value
from ostinato.cpu.matmul import packing
from ostinato.cpu.matmul.routine import Routine
from ostinato.cpu.shuffles import across

TAPS = 9
POINTS = 16
_CHUNK = 16  # channels whose transformed taps stay in the first cache until their lines are full

Line = Sequence[Value]


def _of_pixels(d: Line) -> Line:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]


def _of_taps(g: Line) -> Line:
    ends = g[0] + g[2]
    return g[0], ends + g[1], ends - g[1], g[2]


def _of_sums(m: Line) -> Line:
    b = m[0].b
    return b.fma(m[1] + m[2], 0.5, m[0]), b.fma(m[1] - m[2], 0.5, m[3])


def _both_ways(transform: Callable[[Line], Line], square: Sequence[Line]) -> list[Value]:
    """Along rows and then along columns, in row-major order."""
    columns = [transform(column) for column in zip(*map(transform, square))]
    return [value for row in zip(*columns) for value in row]


@dataclass(frozen=True)
class Pixels(Routine):
    """From `[row][column][channel]` to `[point][tile][channel]`, in whole vectors of channels."""

    element: Type

    def define(self, b: Builder) -> None:
        rows, columns, channels, source, down, beside, target, point, tile = b.args
        lanes = b.target.lanes(self.element)
        with b.loop(rows) as i, b.loop(columns) as j:
            corner = source + 2 * (i * down + j * beside)
            there = target + (i * columns + j) * tile
            with b.loop(0, channels, lanes) as channel:
                lines = [corner + channel + y * down for y in range(4)]
                square = [[line.load(x * beside, lanes) for x in range(4)] for line in lines]
                at = there + channel
                for value in _both_ways(_of_pixels, square):
                    at.store(value)
                    at += point


@dataclass(frozen=True)
class Taps(Routine):
    """From `[filter][channel][tap]` to `[point][channel][filter]`, for a panel of `width` filters.

    Copies of the last filter fill the panel. If `flipped`, the taps are taken last first.
    """

    element: Type
    width: int
    point: int
    flipped: bool

    def define(self, b: Builder) -> None:
        filters, channels, source, line, target = b.args
        lanes, run = b.target.lanes(self.element), packing.run_length(self.element, 1, TAPS)
        with b.loop(0, channels, _CHUNK) as chunk, b.loop(0, self.width, lanes) as first:
            lines = [source + b.min(first + lane, filters - 1) * line for lane in range(lanes)]
            with b.loop(chunk, b.min(chunk + _CHUNK, channels)) as channel:
                found: dict[int, Value] = {}
                for tap in (TAPS - run, *range(0, TAPS - run, run)):
                    found.update(enumerate(across(lines, channel * TAPS + tap, run), tap))
                taps = [found[tap] for tap in sorted(found, reverse=self.flipped)]
                there = target + (channel * self.width + first)
                for n, value in enumerate(_both_ways(_of_taps, [taps[:3], taps[3:6], taps[6:]])):
                    there.store(value, n * self.point)


@dataclass(frozen=True)
class Results(Routine):
    """From `[point][tile][filter]` to `[pixel][filter]`, with rows of `length` pixels.

    It may spill a row and a pixel past the end. It stores at `finite` whether all results are.
    """

    element: Type
    width: int

    def define(self, b: Builder) -> None:
        rows, length, source, point, target, finite = b.args
        lanes, columns, down = b.target.lanes(self.element), (length + 1) >> 1, length * self.width
        poison = b.variable(0, self.element.vector(lanes))
        # Right to left, so that what spills from a row of odd length is overwritten.
        with b.loop(rows) as i, b.loop(columns - 1, -1, -1) as j:
            tile = source + (i * columns + j) * self.width
            corner = target + 2 * (i * down + j * self.width)
            with b.loop(0, self.width, lanes) as first:
                lines = [tile + first + y * 4 * point for y in range(4)]
                square = [[line.load(x * point, lanes) for x in range(4)] for line in lines]
                found = _both_ways(_of_sums, square)
                for n, value in enumerate(found):
                    (corner + first + n // 2 * down).store(value, n % 2 * self.width)
                poison.value = b.fma((found[0] + found[1]) + (found[2] + found[3]), 0, poison.value)
        finite[0] = (poison.value == 0).all()

"""Winograd's F(2x2, 3x3): four results from 16 products of transformed pixels and taps, not 36.

Each result depends only on the pixels of its own window, and every factor is 1 or 1/2. Larger tiles
save more and have neither property. But each pixel is multiplied by taps that do not cover it, and
those products must cancel. So `Taps` reports a mask, and `Results` marks what cancels too much.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ostinato.cpu.builder import Builder, Type, Value, i32, i64
from ostinato.cpu.matmul import packing
from ostinato.cpu.matmul.routine import Int, Routine, round_up
from ostinato.cpu.shuffles import across
from ostinato.cpu.types import integer

TAPS = 9
POINTS = 16
_CHUNK = 16  # channels whose transformed taps stay in the first cache until their lines are full
# A result that is less than this share of its terms has lost too many bits. About one in 300 is.
_LEAST_SHARE = 2.0**-10
_LEAST_TAP = 2.0**-24

Line = Sequence[Any]  # of vectors, or of tensors


def _of_pixels(d: Line) -> Line:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]


def _of_taps(g: Line) -> Line:
    ends = g[0] + g[2]
    return g[0], ends + g[1], ends - g[1], g[2]


def _of_sums(m: Line) -> Line:
    b = m[0].b
    return b.fma(m[1] + m[2], 0.5, m[0]), b.fma(m[1] - m[2], 0.5, m[3])


def _of_sizes(m: Line) -> Line:
    """Return `_of_sums` with nothing subtracted, which bounds the size of its terms."""
    middle = m[1] + m[2]
    return middle.b.fma(middle, 0.5, m[0]), middle.b.fma(middle, 0.5, m[3])


def load_taps(lines: list[Value], at: Int, element: Type, flipped: bool) -> list[Value]:
    """Return a vector for each of the taps from `at`, with a lane for each line."""
    run, found = packing.run_length(element, 1, TAPS), dict[int, Value]()
    for tap in (TAPS - run, *range(0, TAPS - run, run)):
        found.update(enumerate(across(lines, at + tap, run), tap))
    return [found[tap] for tap in sorted(found, reverse=flipped)]


def _both_ways(transform: Callable[[Line], Line], square: Sequence[Line]) -> list[Any]:
    """Transform a square along its rows and then its columns. Return it in row-major order."""
    columns = [transform(column) for column in zip(*map(transform, square))]
    return [value for row in zip(*columns) for value in row]


@dataclass(frozen=True)
class Pixels(Routine):
    """Transforms `[row][column][channel]` to `[point][tile][channel]`, in vectors of channels."""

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
    """Transforms `[filter][channel][tap]` to `[point][channel][filter]`, for `width` filters.

    Copies of the last filter fill the panel. If `flipped`, the taps are taken last first.
    The routine stores at `masked` whether any tap is zero, or is lost beside another of its nine.
    """

    element: Type
    width: int
    point: int
    flipped: bool

    def define(self, b: Builder) -> None:
        filters, channels, source, line, target, masked = b.args
        lanes = b.target.lanes(self.element)
        margin = b.variable(1, self.element.vector(lanes))
        with b.loop(0, channels, _CHUNK) as chunk, b.loop(0, self.width, lanes) as first:
            lines = [source + b.min(first + lane, filters - 1) * line for lane in range(lanes)]
            with b.loop(chunk, b.min(chunk + _CHUNK, channels)) as channel:
                taps = load_taps(lines, channel * TAPS, self.element, self.flipped)
                sizes = [*map(abs, taps)]
                least, most = (functools.reduce(pick, sizes) for pick in (b.min, b.max))
                margin.value = b.min(b.fma(most, -_LEAST_TAP, least), margin.value)
                there = target + (channel * self.width + first)
                for n, value in enumerate(_both_ways(_of_taps, [taps[:3], taps[3:6], taps[6:]])):
                    there.store(value, n * self.point)
        masked[0] = (margin.value <= 0).any()


@dataclass(frozen=True)
class TransformFilters:
    """Does beforehand what `Taps` does, giving `[group][panel][layer][point][channel][filter]`.

    Layers have `depth` channels. After them comes a number for each panel: 1 if it is masked.
    """

    groups: int
    filters: int
    width: int
    depth: int
    flipped: bool

    def __call__(self, weight: Tensor) -> Tensor:
        filters = weight.reshape(self.groups, self.filters, -1, TAPS)
        count, channels = filters.shape[1:3]
        if count % self.width or channels % self.depth:  # Copies of the last ones fill them up.
            lines = torch.arange(round_up(count, self.width), device=weight.device)
            depths = torch.arange(round_up(channels, self.depth), device=weight.device)
            filters = filters[:, lines.clamp(max=count - 1)][:, :, depths.clamp(max=channels - 1)]
        panels = filters.reshape(-1, self.width, filters.shape[2] // self.depth, self.depth, TAPS)
        taps = panels.permute(4, 0, 2, 3, 1).contiguous()
        least, most = taps.abs().aminmax(dim=0)
        masked = (least <= most * _LEAST_TAP).flatten(1).any(1)
        found = weight.new_empty(POINTS * taps[0].numel() + len(masked))
        points = found[: -len(masked)].view(*taps.shape[1:3], POINTS, *taps.shape[3:])
        square = (taps.flip(0) if self.flipped else taps).unflatten(0, (3, 3))
        torch.stack(_both_ways(_of_taps, [row.unbind() for row in square]), 2, out=points)
        found[-len(masked) :] = masked
        return found


@dataclass(frozen=True)
class Results(Routine):
    """Transforms `[point][tile][filter]` to `[pixel][filter]`, with rows of `length` pixels.

    The routine may spill a row and a pixel past the end. A result that cancels too much, or is not
    finite, is stored as NaN.
    """

    element: Type
    width: int

    def define(self, b: Builder) -> None:
        rows, length, source, point, target = b.args
        lanes, columns, down = b.target.lanes(self.element), (length + 1) >> 1, length * self.width
        # Right to left, so that what spills from a row of odd length is overwritten.
        with b.loop(rows) as i, b.loop(columns - 1, -1, -1) as j:
            tile = source + (i * columns + j) * self.width
            corner = target + 2 * (i * down + j * self.width)
            with b.loop(0, self.width, lanes) as first:
                lines = [tile + first + y * 4 * point for y in range(4)]
                square = [[line.load(x * point, lanes) for x in range(4)] for line in lines]
                sizes = _both_ways(_of_sizes, [[*map(abs, line)] for line in square])
                for n, (value, size) in enumerate(zip(_both_ways(_of_sums, square), sizes)):
                    value = b.select(b.fma(size, -_LEAST_SHARE, abs(value)) >= 0, value, math.nan)
                    (corner + first + n // 2 * down).store(value, n % 2 * self.width)


@dataclass(frozen=True)
class Repair(Routine):
    """Replaces each NaN among a row of results, `[pixel][filter]`, by the sum over its window.

    The image is `[row][column][channel]`, with at least a vector of channels.
    """

    element: Type
    width: int
    flipped: bool

    def define(self, b: Builder) -> None:
        results, length, filters, weights, channels, image, down, beside = b.args
        with b.loop(length) as pixel:
            found = results.load(pixel * self.width, self.width)
            marks = b.variable((found != found).bitcast(integer(self.width)).to(i64, unsigned=True))
            with b.while_(lambda: marks.value != 0):
                filter_ = b.call("llvm.cttz.i64", i64, marks.value, True)
                marks.value &= marks.value - 1
                with b.when(filter_ < filters):
                    taps, corner = weights + filter_ * channels * TAPS, image + pixel * beside
                    pixels = [corner + (y * down + x * beside) for y in range(3) for x in range(3)]
                    results[pixel * self.width + filter_] = self._sum(taps, pixels, channels)

    def _sum(self, weights: Value, pixels: list[Value], channels: Value) -> Value:
        b, lanes = weights.b, weights.b.target.lanes(self.element)
        total = b.variable(0, self.element.vector(lanes))
        with b.loop(0, channels, lanes) as planned:
            first = b.min(planned, channels - lanes)
            lines = [weights + (first + lane) * TAPS for lane in range(lanes)]
            part = b.value(0, total.type)
            for tap, pixel in zip(load_taps(lines, 0, self.element, self.flipped), pixels):
                part = b.fma(tap, pixel.load(first, lanes), part)
            total.value += b.select(b.iota(lanes, i32) >= (planned - first).to(i32), part, 0)
        return total.value.sum()

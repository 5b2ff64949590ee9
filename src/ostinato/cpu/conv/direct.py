"""Convolutions with too few filters to repay unfolding, as depthwise ones are.

Bands of the image are copied with their padding, and with each row's columns sorted by their
remainder modulo the step. Then what any tap covers at a vector of results is one plain load.
"""

import math

from ostinato.cpu.builder import DTYPES, Module, Value, i32
from ostinato.cpu.conv import padding
from ostinato.cpu.conv.patches import runs, strips_of
from ostinato.cpu.loops import vector_access
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs
from ostinato.cpu.matmul.frame import Frame, offset
from ostinato.cpu.matmul.routine import (
    Blocks,
    Extent,
    Int,
    SymbolicBlocks,
    ceil_div,
    each,
    round_up,
    unravel,
)
from ostinato.cpu.symbolic.frame import kernel_for
from ostinato.cpu.symbolic.parameters import at_typical
from ostinato.plan.forms import Convolution, FilterGradient, Window

_MOST_FILTERS = 4
_ROWS = 4  # of results, which are summed side by side and share their loads
_STRIP = 256  # the most results across a band, if the width is symbolic
_UNROLLED = 11  # taps


def pays(form: Convolution | FilterGradient) -> bool:
    """Return whether the direct method suits this convolution."""
    down, across = form.window.axes
    return form.product.m <= _MOST_FILTERS and down.taps <= _UNROLLED and across.step <= 4


class _Bands:
    """Scratch memory for a band of each of `channels` planes."""

    def __init__(self, frame: Frame, window: Window, channels: int) -> None:
        self.frame, self.b, self.window, self.channels = frame, frame.b, window, channels
        down, across = window.axes
        self.strips = strips_of(across.results, _STRIP, frame.lanes)
        self.phase = self._phase(self.strips.largest)
        self.pitch = across.step * self.phase
        fitting = (
            frame.b.target.l2_bytes
            // 4
            // (channels * down.step * self.pitch * frame.element.bytes)
        )
        self.is_fixed = all(type(n) is int for axis in window.axes for n in axis)
        if isinstance(down.results, int):
            self.together = min(_ROWS, down.results)
            self.blocks = Blocks.even(down.results, fitting, self.together)
        else:
            self.together = _ROWS
            self.blocks = SymbolicBlocks.level(down.results, max(fitting, _ROWS), _ROWS)
        self.plane = self._rows(self.blocks.largest) * self.pitch
        self.start = frame.allocate(channels * self.plane)
        if self.is_fixed:
            frame.zero(self.start, channels * self.plane)

    def _phase(self, results: Int) -> Int:
        across, lanes = self.window.axes[1], self.frame.lanes
        return round_up(round_up(results, lanes) + across.reach // across.step, lanes)

    def _rows(self, results: Int) -> Int:
        down = self.window.axes[0]
        return (round_up(results, self.together) - 1) * down.step + down.reach + 1

    def fill(self, image: Value, band: Int, strip: Int) -> None:
        b, down = self.b, self.window.axes[0]
        top = self.blocks.start(band) * down.step + down.lowest
        rows = self._rows(self.blocks.extent(band).length)
        # The only band of an image always has its padding in the same rows, which stay zero.
        alone = self.is_fixed and self.blocks.count == 1
        span = (max(0, -top), min(rows, down.size - top)) if alone else (0, rows)
        with each(b, self.channels) as channel, b.loop(*span) as i:
            source = image + (channel * self.window.channel + (top + i) * down.stride)
            target = self.start + (channel * self.plane + i * self.pitch)
            if alone:
                self._copy_row(source, target)
            elif not self.is_fixed:
                self._copy_strip(source, target, (top + i).below(down.size), strip)
            else:
                with b.branch((top + i).below(down.size)) as (inside, outside):
                    with inside:
                        self._copy_row(source, target)
                    with outside:
                        self.frame.zero(target, self.pitch)

    def _copy_row(self, source: Value, target: Value) -> None:
        across = self.window.axes[1]
        apart = across.step * across.stride
        for phase in range(across.step):
            column = across.lowest + phase
            first = max(0, ceil_div(-column, across.step))
            count = min(self.phase, ceil_div(across.size - column, across.step)) - first
            if count > 0:
                here = source + (column * across.stride + first * apart)
                with self.frame.vectors(Extent.of(count)) as (at, lanes):
                    found = vector_access.load(here + at * apart, apart, lanes)
                    vector_access.store(target + (phase * self.phase + first + at), 1, lanes, found)

    def _copy_strip(self, source: Value, target: Value, is_inside: Value, strip: Int) -> None:
        """Do as `_copy_row` does for a strip of the row, and write its padding too."""
        b, across, lanes = self.b, self.window.axes[1], self.frame.lanes
        first = across.lowest + self.strips.start(strip) * across.step
        size, wide = b.select(is_inside, across.size, 0).to(i32), lanes * across.step
        with b.loop(0, self._phase(self.strips.extent(strip).length), lanes) as at:
            column = first + at * across.step
            found = source.load(column, mask=(b.iota(wide, i32) + column.to(i32)).below(size))
            for phase in range(across.step):
                target.store(
                    found.shuffle(range(phase, wide, across.step)), phase * self.phase + at
                )

    def corner(self, channel: Int, row: Int, column: Int) -> Value:
        """Return where the windows of a vector of results start."""
        step = self.window.axes[0].step * self.pitch
        return self.start + (channel * self.plane + row * step + column)

    def down(self, tap: Int) -> Int:
        return self.window.axes[0].past_lowest(tap) * self.pitch

    def across(self, tap: Int) -> Int:
        axis = self.window.axes[1]
        return axis.past_lowest(tap) % axis.step * self.phase + axis.past_lowest(tap) // axis.step


def convolution(module: Module, form: Convolution, epilogue: Epilogue) -> KernelInfo:
    tuned, element = at_typical(form), DTYPES[form.product.dtype]
    with kernel_for(module, "direct_convolution", element, form, epilogue) as opened:
        frame, form, epilogue = opened
        b, finish, product, window = frame.b, epilogue.bind(frame.b), form.product, form.window
        bands = _Bands(frame, window, product.k // window.taps)
        most = round_up(bands.blocks.largest, bands.together) * bands.strips.largest
        sums = frame.allocate(most + frame.lanes)
        sizes = [*product.batch, bands.blocks.count, bands.strips.count]
        with frame.units(math.prod(sizes), _is_large(tuned, frame.lanes)) as unit:
            *batch, band, strip = unravel(unit, sizes)
            bands.fill(frame.operand(1) + offset(batch, product.b_strides), band, strip)
            rows, columns = bands.blocks.extent(band), bands.strips.extent(strip)
            first = bands.blocks.start(band) * window.axes[1].results + bands.strips.start(strip)
            length = columns.length
            with each(b, product.m) as filter_:
                weights = frame.operand(0) + offset([*batch, filter_], product.a_strides)
                # Right to left, so that what spills from a ragged row is overwritten.
                with (
                    b.loop(0, rows.length, bands.together) as row,
                    b.loop(round_up(length, frame.lanes) - frame.lanes, -1, -frame.lanes) as column,
                ):
                    for n, total in enumerate(_window_sums(bands, weights, row, column)):
                        sums.store(total, (row + n) * length + column)
                if window.pads:
                    padding.check_filters(b, 1, sums, 1, weights, product.k)
                with runs(b, rows, columns, bands.strips, most) as (start, beyond, pixels):
                    for loop in frame.vector_loops(pixels):
                        with loop as (at, lanes):
                            found = sums.load(start + at, lanes)
                            finish([*batch, filter_, first + beyond + at], 3, found)
    return frame.info


def _window_sums(bands: _Bands, weights: Value, row: Value, column: Value) -> list[Value]:
    b, lanes, window = bands.b, bands.frame.lanes, bands.window
    down, across = window.axes
    totals = [b.variable(0, bands.frame.element.vector(lanes)) for _ in range(bands.together)]
    unrolled = across.taps if window.taps <= _UNROLLED else 1
    with each(b, bands.channels) as channel, each(b, across.taps // unrolled) as group:
        for j in (group + n for n in range(unrolled)):
            start = bands.corner(channel, row, column) + bands.across(j)
            loaded: dict[int, Value] = {}
            for i in range(down.taps):
                weight = weights[channel * window.taps + i * across.taps + j].splat(lanes)
                for n, total in enumerate(totals):
                    at = bands.down(i) + n * down.step * bands.pitch
                    if at not in loaded:
                        loaded[at] = start.load(at, lanes)
                    total.value = b.fma(weight, loaded[at], total.value)
    return [total.value for total in totals]


def filter_gradient(module: Module, form: FilterGradient, epilogue: Epilogue) -> KernelInfo:
    tuned, element = at_typical(form), DTYPES[form.product.dtype]
    with kernel_for(module, "direct_filter_gradient", element, form, epilogue) as opened:
        frame, form, epilogue = opened
        product, window = form.product, form.window
        b, finish, bands = frame.b, epilogue.bind(frame.b), _Bands(frame, window, 1)
        each_filter = window.taps * frame.lanes
        sums = frame.allocate(product.m * each_filter)
        sizes = [*product.batch, product.n // window.taps]
        with frame.units(math.prod(sizes), _is_large(tuned, frame.lanes)) as unit:
            *batch, channel = unravel(unit, sizes)
            frame.zero(sums, product.m * each_filter)
            with (
                each(b, form.images) as image,
                each(b, bands.blocks.count) as band,
                each(b, bands.strips.count) as strip,
            ):
                at = offset([image, channel], (form.image_step, window.channel))
                bands.fill(frame.operand(1) + (offset(batch, product.b_strides) + at), band, strip)
                at = image * form.gradient_step + bands.blocks.start(band) * window.axes[1].results
                at += bands.strips.start(strip)
                with each(b, product.m) as filter_:
                    gradient = frame.operand(0) + offset([*batch, filter_], product.a_strides) + at
                    patch = bands.blocks.extent(band).length, bands.strips.extent(strip).length
                    _correlate(bands, gradient, *patch, sums + filter_ * each_filter)
            if window.pads:
                with each(b, product.m) as filter_:
                    padding.check_finite(b, sums + filter_ * each_filter, frame.lanes)
            with each(b, product.m) as filter_, each(b, window.taps) as tap:
                total = sums.load(filter_ * each_filter + tap * frame.lanes, frame.lanes).sum()
                finish([*batch, filter_, channel * window.taps + tap], 3, total)
    return frame.info


def _correlate(bands: _Bands, gradient: Value, rows: Int, columns: Int, sums: Value) -> None:
    """Add to each tap's vector of `sums` its products with a band of the gradient."""
    b, lanes, taps = bands.b, bands.frame.lanes, bands.window.taps
    across = bands.window.axes[1]
    unrolled = max(count for count in range(1, _UNROLLED + 1) if taps % count == 0)
    whole = columns // lanes * lanes
    with each(b, taps // unrolled) as group:
        members = [group * unrolled + n for n in range(unrolled)]
        places = [
            bands.down(tap // across.taps) + bands.across(tap % across.taps) for tap in members
        ]
        totals = [b.variable(0, bands.frame.element.vector(lanes)) for _ in members]

        def advance(row: Value, column: Int, mask: Value | None) -> None:
            factor = gradient.load(row * across.results + column, lanes, mask)
            start = bands.corner(0, row, column)
            for place, total in zip(places, totals):
                found = start.load(place, lanes)
                # An unused lane may hold an infinity, which a factor of zero would not hide.
                found = found if mask is None else b.select(mask, found, 0)
                total.value = b.fma(factor, found, total.value)

        with b.loop(rows) as row:
            if isinstance(whole, Value) or whole:
                with b.loop(0, whole, lanes) as column:
                    advance(row, column, None)
            with b.when(b.value(whole < columns)):
                advance(row, whole, b.first(columns - whole, lanes))
        for tap, total in zip(members, totals):
            sums.store(sums.load(tap * lanes, lanes) + total.value, tap * lanes)


def _is_large(form: Convolution | FilterGradient, lanes: int) -> bool:
    product = form.product
    images = form.images if isinstance(form, FilterGradient) else 1
    work = images * math.prod(product.batch) * (product.m + 1) * product.n * product.k
    return work / lanes > costs.PARALLEL

"""Depthwise convolution with vectors along the channels, a row of results at a time."""

import functools
import itertools

from ostinato.cpu.builder import DTYPES, Module, Value
from ostinato.cpu.conv import padding
from ostinato.cpu.conv.rows import Rows
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs, packing
from ostinato.cpu.matmul.frame import Frame, kernel
from ostinato.cpu.matmul.routine import Extent, Int, ceil_div, each, round_up, unravel
from ostinato.cpu.matmul.tiles import CHAINS, LINE_BYTES, Panels
from ostinato.plan.forms import Convolution, FilterGradient, Slide, Window

_ALIASING = 1024  # bytes
_UNROLLED = 11  # taps
_LIGHT = 16  # The epilogue is written out for each pixel of a tile, so a heavier one halves that.


def applies(form: Convolution | FilterGradient) -> bool:
    """Return whether each group of a channels-last convolution has one filter."""
    return form.product.m == 1


class _Ring:
    """The padded rows under one row of results. Those that the next row shares stay in place."""

    def __init__(self, frame: Frame, window: Window, channels: int) -> None:
        self.b, self.down, self.channels = frame.b, window.axes[0], Extent.of(channels)
        across = window.axes[1]
        self.rows = Rows(frame, window, channels, across.span(across.results))
        self.count = self.down.span(1)
        self.memory = frame.allocate(self.count * self.rows.down)

    def advance(self, image: Value, row: Value) -> None:
        """Fill the ring for the first row of results, or for the one after the last call's."""
        b, top = self.b, row * self.down.step
        kept = b.select(row != 0, max(0, self.count - self.down.step), 0)
        with b.loop(top + kept, top + self.count) as at:
            self.rows.copy(image, at + self.down.lowest, self.channels, self._slot(at))

    def under(self, row: Int, tap: Int) -> Value:
        return self._slot(row * self.down.step + self.down.past_lowest(tap))

    def _slot(self, at: Int) -> Value:
        return self.memory + at % self.count * self.rows.down


def convolution(module: Module, form: Convolution, epilogue: Epilogue) -> KernelInfo:
    """Emit a convolution that reads the image where it lies, and zeros in place of its padding."""
    product, window = form.product, form.window
    (images, channels), (down, across) = product.batch, window.axes
    with kernel(module, "depthwise_convolution", DTYPES[product.dtype]) as frame:
        b, finish = frame.b, epilogue.bind(frame.b)
        weights, pitch = frame.operand(0), round_up(channels, frame.lanes)
        taps = Panels(frame.allocate(window.taps * pitch), 1, pitch, 0)
        run = packing.run_length(frame.element, 1, window.taps)
        packing.transpose(b, channels, window.taps, Panels(weights, window.taps, 1, 0), taps, run)
        zeros = frame.allocate(pitch)
        if window.pads:
            padding.check_finite(b, weights, channels * window.taps)
            frame.zero(zeros, pitch)
        most = CHAINS if epilogue.weight <= _LIGHT else CHAINS // 2
        lanes, line = min(frame.lanes, channels), LINE_BYTES // frame.element.bytes
        if across.stride * frame.element.bytes % _ALIASING == 0 and channels % line == 0:
            # The pixels share a few sets of the cache, so a line is used up as soon as it is read.
            lanes, most = line, max(2, most * frame.lanes // line)
        together = ceil_div(across.results, ceil_div(across.results, most))
        with frame.units(images * down.results, _is_large(form, frame, images)) as unit:
            image, row = unravel(unit, [images, down.results])
            top = b.value(row * down.step + down.origin)
            source = frame.operand(1) + (image * product.b_strides[0] + top * down.stride)
            inside = _taps_inside(top, down)
            with b.loop(0, across.results, together) as planned:
                column = b.min(planned, across.results - together)
                with b.loop(0, channels, lanes) as channel:
                    at = b.min(channel, channels - lanes) if channels % lanes else channel
                    _fetch(window, source, column + together, together, at, lanes)
                    filters = taps._replace(start=taps.start + at)
                    tile = column, together, lanes
                    found = _window_sums(window, source + at, zeros, filters, inside, *tile)
                    for n, total in enumerate(found):
                        finish([image, at, 0, row * across.results + column + n], 1, total)
    return frame.info


def _taps_inside(origin: Value, axis: Slide) -> tuple[Value, Value]:
    """Return the range of taps that lie in the image, for a window whose first is at `origin`."""
    b, apart = origin.b, abs(axis.dilation)
    origin = origin if axis.dilation > 0 else axis.size - 1 - origin
    first, stop = (ceil_div(b.max(edge - origin, 0), apart) for edge in (0, axis.size))
    return first, b.min(stop, axis.taps)


def _fetch(window: Window, source: Value, column: Value, count: int, at: Int, lanes: int) -> None:
    """Prefetch one vector's share of the pixels that `count` windows from `column` add.

    The processor does not foresee them, since a tile takes them a few channels at a time.
    """
    down, across = window.axes
    pixels, line = count * across.step, LINE_BYTES // source.pointee.bytes
    start = source + (
        (column * across.step + across.lowest + across.reach) * across.stride + at * pixels
    )
    for tap in sorted(range(down.taps), key=down.past_lowest)[-down.step :]:
        for within in range(0, pixels * lanes, line):
            start.prefetch(tap * down.dilation * down.stride + within)


def _window_sums(
    window: Window,
    source: Value,
    zeros: Value,
    taps: Panels,
    inside: tuple[Value, Value],
    column: Value,
    count: int,
    lanes: int,
) -> list[Value]:
    """Return the sums of `count` windows from `column`, whose first tap is in the row `source`."""
    b, (down, across) = source.b, window.axes
    totals = [b.variable(0, source.pointee.vector(lanes)) for _ in range(count)]
    unrolled = across.taps if across.taps <= _UNROLLED else 1
    with b.loop(*inside) as i, each(b, across.taps // unrolled) as first:
        left = column * across.step + (first * across.dilation + across.origin)
        start = source + (i * (down.dilation * down.stride) + left * across.stride)
        line = taps.start + (i * across.taps + first) * taps.depth
        weights = [line.load(j * taps.depth, lanes) for j in range(unrolled)]

        @functools.cache
        def load(beside: int) -> Value:
            at, lowest = start + beside * across.stride, across.origin + beside
            highest = lowest + (across.results - count) * across.step
            if unrolled < across.taps or lowest < 0 or highest >= across.size:
                at = b.select((left + beside).below(across.size), at, zeros)
            return at.load(0, lanes)

        # In the order of the pixels, so that each is loaded once and soon done with.
        pairs = itertools.product(range(count), range(unrolled))
        for beside, n, j in sorted((n * across.step + j * across.dilation, n, j) for n, j in pairs):
            totals[n].value = b.fma(weights[j], load(beside), totals[n].value)
    return [total.value for total in totals]


def filter_gradient(module: Module, form: FilterGradient, epilogue: Epilogue) -> KernelInfo:
    product, window = form.product, form.window
    (shares, channels), (down, across) = product.batch, window.axes
    with kernel(module, "depthwise_filter_gradient", DTYPES[product.dtype]) as frame:
        b, finish, ring = frame.b, epilogue.bind(frame.b), _Ring(frame, window, channels)
        # A last vector that overlaps the one before has sums of its own.
        lanes = min(frame.lanes, channels)
        vectors = ceil_div(channels, lanes)
        sums = frame.allocate(round_up(vectors * window.taps * lanes, frame.lanes))
        with frame.units(shares, _is_large(form, frame, shares * form.images)) as share:
            frame.zero(sums, vectors * window.taps * lanes)
            with each(b, form.images) as image, b.loop(down.results) as row:
                at = share * product.b_strides[0] + image * form.image_step
                ring.advance(frame.operand(1) + at, row)
                at = share * product.a_strides[0] + image * form.gradient_step
                gradient = frame.operand(0) + (at + row * (across.results * channels))
                with b.loop(vectors) as vector:
                    first = b.min(vector * lanes, channels - lanes)
                    own = sums + vector * (window.taps * lanes)
                    _correlate(ring, row, gradient + first, first, own, lanes)
            with b.loop(vectors) as vector:
                first = b.min(vector * lanes, channels - lanes)
                own = sums + vector * (window.taps * lanes)
                if window.pads:
                    padding.check_finite(b, own, lanes)
                with each(b, window.taps) as tap:
                    finish([share, first, 0, tap], 1, own.load(tap * lanes, lanes))
    return frame.info


def _correlate(
    ring: _Ring, row: Value, gradient: Value, channel: Value, sums: Value, lanes: int
) -> None:
    """Add to each tap's vector of `sums` its products with a row of the gradient."""
    b, rows, window = ring.b, ring.rows, ring.rows.window
    across = window.axes[1]
    unrolled = max(count for count in range(1, _UNROLLED + 1) if window.taps % count == 0)
    with each(b, window.taps // unrolled) as group:
        members = [group * unrolled + n for n in range(unrolled)]
        places = [
            ring.under(row, tap // across.taps)
            + (channel + across.past_lowest(tap % across.taps) * rows.across)
            for tap in members
        ]
        totals = [b.variable(0, rows.frame.element.vector(lanes)) for _ in members]
        with b.loop(across.results) as column:
            factor = gradient.load(column * ring.channels.length, lanes)
            for place, total in zip(places, totals):
                found = place.load(column * (across.step * rows.across), lanes)
                total.value = b.fma(factor, found, total.value)
        for tap, total in zip(members, totals):
            sums.store(sums.load(tap * lanes, lanes) + total.value, tap * lanes)


def _is_large(form: Convolution | FilterGradient, frame: Frame, images: int) -> bool:
    vectors = images * form.product.batch[1] * form.window.pixels / frame.lanes
    # The layer before has left each thread's rows in its own cache, so less work repays threads.
    return vectors * (form.window.taps + 8) > costs.PARALLEL / 4

"""Pooling and its gradients, with vectors along the pixels or along adjacent channels."""

import array
import math
from collections.abc import Sequence

from ostinato.cpu.builder import DTYPES, Builder, Module, Value, i64, pointer
from ostinato.cpu.conv.patches import strips_of
from ostinato.cpu.conv.window import Taps, visit
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs
from ostinato.cpu.matmul.frame import Frame, kernel
from ostinato.cpu.matmul.routine import Extent, Int, ceil_div, each, round_up, unravel
from ostinato.cpu.matmul.tiles import LINE_BYTES
from ostinato.cpu.symbolic.frame import kernel_for
from ostinato.cpu.symbolic.parameters import at_typical
from ostinato.plan.forms import MaxPool, MaxPoolGradient, Pool

_MAX_UNROLLED = 3
_STRETCH = 1024  # the most results at a time, if their number is symbolic
# Channels whose loads all come before their stores, as a load may wait for a store's address.
_ADDED_TOGETHER = 8


def max_pool(module: Module, form: MaxPool, epilogue: Epilogue) -> KernelInfo:
    """Emit max pooling. The operands are the images, then the indices to fill, if any."""
    tuned, element = at_typical(form), DTYPES[form.dtype]
    work = math.prod(tuned.planes) * tuned.window.pixels * tuned.window.taps * 2
    with kernel_for(module, "max_pool", element, form, epilogue) as (frame, form, epilogue):
        b, finish, window, (images, channels) = (
            frame.b,
            epilogue.bind(frame.b),
            form.window,
            form.planes,
        )
        stretches = strips_of(window.pixels, _STRETCH, frame.lanes)
        padded = round_up(stretches.largest, frame.lanes)
        values, indices = frame.allocate(padded), frame.allocate(padded, element.integer)
        sizes = [images, channels, stretches.count]
        with frame.units(math.prod(sizes), work > costs.PARALLEL) as unit:
            image, channel, stretch = unravel(unit, sizes)
            first, pixels = stretches.start(stretch), stretches.extent(stretch)
            source = frame.operand(0) + (image * form.image_step + channel * window.channel)
            with b.loop(0, pixels.length, frame.lanes) as pixel:

                def body(taps: Taps) -> None:
                    best, index = _largest(b, taps, source)
                    values.store(best, pixel)
                    if form.indices:
                        indices.store(index, pixel)

                visit(b, window, element, first + pixel, body)
            for loop in frame.vector_loops(pixels):
                with loop as (at, lanes):
                    finish([image, channel, first + at], 2, values.load(at, lanes))
                    if form.indices:
                        place = (image * channels + channel) * window.pixels + first + at
                        frame.operand(1, i64).store(indices.load(at, lanes).to(i64), place)
    return frame.info


def _largest(b: Builder, taps: Taps, source: Value) -> tuple[Value, Value]:
    """Return ATen's pick and its index: the last NaN, else the first maximum inside the image."""
    down, across = taps.window.axes
    best = b.variable(-math.inf, taps.element.vector(taps.lanes))

    def index_of(row: Value, column: Value) -> Value:
        return (row * across.size + column).to(taps.element.integer)

    def first_inside(start: Value, dilation: int) -> Value:
        return b.select(start < 0, (start % dilation + dilation) % dilation, start)

    top, left = taps.position(0, 0)
    index = b.variable(
        index_of(first_inside(top, down.dilation), first_inside(left, across.dilation))
    )
    together = across.taps if taps.unrolls and across.taps <= _MAX_UNROLLED else 1
    with each(b, down.taps) as i, each(b, across.taps // together) as group:
        for j in (group * together + n for n in range(together)):
            found = taps.loader(i, j, -math.inf)(source)
            wins = _wins(found, best.value)
            best.value = b.select(wins, found, best.value)
            index.value = b.select(wins, index_of(*taps.position(i, j)), index.value)
    return best.value, index.value


def _wins(found: Value, best: Value) -> Value:
    return (found > best) | (found != found)


def pool(module: Module, form: Pool, epilogue: Epilogue) -> KernelInfo:
    """Emit channels-last pooling. The operands are the images, then the indices to fill, if any."""
    (images, channels), (rows, columns) = form.planes, (len(a.firsts) for a in form.axes)
    covered = math.prod(sum(axis.stops) - sum(axis.firsts) for axis in form.axes)
    with kernel(module, "pool", DTYPES[form.dtype]) as frame:
        b, finish = frame.b, epilogue.bind(frame.b)
        # Several registers share the cost of the short loops over a window.
        wide = [n * frame.lanes for n in ((2,) if form.indices else (4, 2))]
        lanes = next((n for n in wide if channels % n == 0), min(frame.lanes, channels))
        work = images * channels * (covered + 4 * form.pixels) / frame.lanes
        with frame.units(images * rows, work > costs.PARALLEL / 4) as unit:
            image, row = unravel(unit, [images, rows])
            with b.loop(columns) as column, b.loop(0, channels, lanes) as planned:
                channel, pixel = b.min(planned, channels - lanes), column + row * columns
                source = frame.operand(0) + (channel + image * math.prod((channels, *form.shape)))
                found, index = _pooled(frame, form, source, (row, column), lanes)
                finish([image, channel, pixel], 1, found)
                if form.indices:
                    at = (pixel + image * form.pixels) * channels + channel
                    frame.operand(1, i64).store(index.to(i64), at)
    return frame.info


def _pooled(
    frame: Frame, form: Pool, source: Value, position: Sequence[Int], lanes: int
) -> tuple[Value, Value]:
    """Return a vector of channels of one result, and for a maximum the index of ATen's pick."""
    b, element, (down, across) = frame.b, frame.element, form.axes

    def look_up(down: Sequence[int], across: Sequence[int], at: Sequence[Int]) -> list[Value]:
        tables = (b.data(array.array("q", each).tobytes()) for each in (down, across))
        return [table.to(pointer(i64))[index] for table, index in zip(tables, at)]

    def count(*at: Int) -> Value:
        high, wide = look_up(down.counts, across.counts, at)
        return (high * wide).to(element)

    top, left = look_up(down.firsts, across.firsts, position)
    bottom, right = look_up(down.stops, across.stops, position)
    total = b.variable(-math.inf if form.kind == "max" else 0, element.vector(lanes))
    index = b.variable((top * form.shape[1] + left).to(element.integer).splat(lanes))
    with b.loop(top, bottom, down.step) as i, b.loop(left, right, across.step) as j:
        pixel = i * form.shape[1] + j
        found = source.load(pixel * form.planes[1], lanes)
        if form.kind == "max":
            wins = _wins(found, total.value)
            total.value = b.select(wins, found, total.value)
            index.value = b.select(wins, pixel.to(element.integer), index.value)
        else:
            total.value += found / count(i, j) if form.kind == "spread" else found
    return total.value / count(*position) if form.kind == "mean" else total.value, index.value


def max_pool_gradient(module: Module, form: MaxPoolGradient, epilogue: Epilogue) -> KernelInfo:
    """Emit the gradient of max pooling. The operands are the dense gradient and the indices."""
    (images, channels), element = form.planes, DTYPES[form.dtype]
    together = min(channels, LINE_BYTES // element.bytes) if form.channels_last else 1
    beside, below = (1, channels) if form.channels_last else (form.pixels, 1)
    sizes = [images, ceil_div(channels, together)]
    work = images * channels * (3 * form.pixels + form.size / 2)
    with kernel(module, "max_pool_gradient", element) as frame:
        b, finish = frame.b, epilogue.bind(frame.b)
        sums = frame.allocate((form.size + 1) * together)
        with frame.units(math.prod(sizes), work > costs.PARALLEL) as unit:
            image, block = unravel(unit, sizes)
            first = b.min(block * together, channels - together)
            frame.zero(sums, form.size * together)
            start = first * beside + image * (channels * form.pixels)
            gradient, indices = frame.operand(0) + start, frame.operand(1, i64) + start
            with b.loop(form.pixels) as pixel:
                for channel in range(0, together, _ADDED_TOGETHER):
                    own = range(channel, min(channel + _ADDED_TOGETHER, together))
                    found = [indices[pixel * below + n] for n in own]
                    # An index out of range goes to a spare place.
                    rows = [b.select(index.below(form.size), index, form.size) for index in found]
                    places = [sums + (row * together + n) for row, n in zip(rows, own)]
                    totals = [at[0] + gradient[pixel * below + n] for at, n in zip(places, own)]
                    for at, total in zip(places, totals):
                        at[0] = total
            if form.channels_last:
                with b.loop(form.size) as pixel, frame.vectors(Extent.of(together)) as (at, lanes):
                    finish([image, first + at, pixel], 1, sums.load(pixel * together + at, lanes))
            else:
                with frame.vectors(Extent.of(form.size)) as (at, lanes):
                    finish([image, first, at], 2, sums.load(at, lanes))
    return frame.info

"""Max pooling and its gradient, a channel of an image at a time."""

import math

from ostinato.cpu.builder import DTYPES, Builder, Module, Value, i64
from ostinato.cpu.conv.window import Taps, visit
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs
from ostinato.cpu.matmul.frame import kernel
from ostinato.cpu.matmul.routine import Extent, each, round_up
from ostinato.plan.forms import MaxPool, MaxPoolGradient, Window

_MAX_UNROLLED = 3


def max_pool(module: Module, form: MaxPool, epilogue: Epilogue) -> KernelInfo:
    """Emit max pooling. The operands are the images, then the indices to fill, if any."""
    window, element = form.window, DTYPES[form.dtype]
    images, channels = form.planes
    work = images * channels * window.pixels * window.taps * 2
    with kernel(module, "max_pool", element) as frame:
        b, finish = frame.b, epilogue.bind(frame.b)
        padded = round_up(window.pixels, frame.lanes)
        values, indices = frame.allocate(padded), frame.allocate(padded, element.integer)
        with frame.units(images * channels, work > costs.PARALLEL) as plane:
            image, channel = plane // channels, plane % channels
            source = frame.operand(0) + (image * form.image_step + channel * window.channel)
            with b.loop(0, window.pixels, frame.lanes) as pixel:

                def body(taps: Taps) -> None:
                    best, index = _largest(b, window, taps, source)
                    values.store(best, pixel)
                    if form.indices:
                        indices.store(index, pixel)

                visit(b, window, element, pixel, body)
            with frame.vectors(Extent.of(window.pixels)) as (at, lanes):
                finish([image, channel, at], 2, values.load(at, lanes))
                if form.indices:
                    wide = indices.load(at, lanes).to(i64)
                    frame.operand(1, i64).store(wide, plane * window.pixels + at)
    return frame.info


def _largest(b: Builder, window: Window, taps: Taps, source: Value) -> tuple[Value, Value]:
    """Return ATen's pick and its index: the last NaN, else the first maximum inside the image."""
    down, across = window.axes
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
            wins = (found > best.value) | (found != found)
            best.value = b.select(wins, found, best.value)
            index.value = b.select(wins, index_of(*taps.position(i, j)), index.value)
    return best.value, index.value


def max_pool_gradient(module: Module, form: MaxPoolGradient, epilogue: Epilogue) -> KernelInfo:
    """Emit the gradient of max pooling. The operands are the dense gradient and the indices."""
    images, channels = form.planes
    whole = Extent.of(form.size)
    work = images * channels * (3 * form.pixels + form.size / 2)
    with kernel(module, "max_pool_gradient", DTYPES[form.dtype]) as frame:
        b, finish = frame.b, epilogue.bind(frame.b)
        sums = frame.allocate(form.size)
        with frame.units(images * channels, work > costs.PARALLEL) as plane:
            with frame.vectors(whole) as (at, lanes):
                sums.store(b.value(0, frame.element.vector(lanes)), at)
            gradient = frame.operand(0) + plane * form.pixels
            indices = frame.operand(1, i64) + plane * form.pixels
            with b.loop(form.pixels) as pixel:
                index = indices[pixel]
                with b.when(index.below(form.size), likely=True):
                    sums[index] += gradient[pixel]
            with frame.vectors(whole) as (at, lanes):
                finish([plane // channels, plane % channels, at], 2, sums.load(at, lanes))
    return frame.info

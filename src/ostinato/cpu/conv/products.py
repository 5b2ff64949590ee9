"""Convolutions as matrix products, one of whose operands is unfolded a block at a time."""

from dataclasses import dataclass, replace
from types import ModuleType

from torch import Tensor

from ostinato.cpu import target
from ostinato.cpu.builder import DTYPES, Builder, Module, Type, Value
from ostinato.cpu.conv import channels_last, depthwise, direct, padding, winograd
from ostinato.cpu.conv.window import Taps, visit
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul.driver import Driver
from ostinato.cpu.matmul.frame import Frame
from ostinato.cpu.matmul.methods import Problem, sides
from ostinato.cpu.matmul.routine import Extent, Int, Routine, ceil_div, each, round_up
from ostinato.cpu.matmul.schedule import Schedule
from ostinato.cpu.matmul.tiles import Panels, Sums
from ostinato.cpu.prepared import can_prepare, prepared
from ostinato.cpu.symbolic.parameters import Parameter, Parameters, abstract, at_typical, mapped
from ostinato.cpu.target import Target
from ostinato.ir import graph
from ostinato.plan.axes import same_layout
from ostinato.plan.forms import Convolution, FilterGradient, Window
from ostinato.plan.steps import Access, Product

_MAX_UNROLLED = 7


@dataclass(frozen=True)
class Unfold(Routine):
    """Copies what each tap of each channel covers into a row, in tiles of `pitch` pixels.

    The values of the window's parameters are its last arguments.
    """

    element: Type
    window: Window

    def define(self, b: Builder) -> None:
        image, channels, first, pixels, target, pitch, tile_step, *sizes = b.args
        window = mapped(self.window, Parameter, lambda parameter: sizes[parameter.index])
        lanes = b.target.lanes(self.element)
        down, across = window.axes
        tile, within = b.variable(target), b.variable(0)

        def body(taps: Taps) -> None:
            together = across.taps if taps.unrolls and across.taps <= _MAX_UNROLLED else 1
            with each(b, down.taps) as i, each(b, across.taps // together) as j:
                loads = [taps.loader(i, j * together + n) for n in range(together)]
                rows = tile.value + (within.value + (i * across.taps + j * together) * pitch)
                with b.loop(channels) as channel:
                    source = image + channel * window.channel
                    there = rows + channel * (window.taps * pitch)
                    for n, load in enumerate(loads):
                        there.store(load(source), n * pitch)

        with b.loop(first, first + pixels, lanes) as pixel:
            visit(b, window, self.element, pixel, body)
            within.value += lanes
            with b.when(within.value >= pitch):
                tile.value, within.value = tile.value + tile_step, 0


class _Windowed(Driver):
    """A driver one of whose operands is an image, unfolded through `window`."""

    def __init__(self, problem: Problem, epilogue: Epilogue, window: Window) -> None:
        super().__init__(problem, epilogue)
        self.window = window

    def emit(self, frame: Frame, schedule: Schedule) -> None:
        # Numbered afresh, so that layers with alike windows share a routine.
        found: dict[Parameter, Parameter] = {}
        own = mapped(
            self.window, Parameter, lambda p: found.setdefault(p, Parameter(len(found), 0))
        )
        self._unfold = Unfold(frame.element, own)
        self._sizes: list[Int] = []
        if found:
            parameters = Parameters(frame.b, self.epilogue.operand_count)
            self.window, self._sizes = parameters.within((self.window, list(found)))
        super().emit(frame, schedule)

    def unfold(self, *arguments: Int) -> None:
        self._unfold(self.b, *arguments, *self._sizes)


class _Convolving(_Windowed):
    """The driver of a convolution, which broadcasts the filters over vectors of pixels."""

    def pack_right(
        self, start: Value, column: Int, columns: Extent, k: Int, depth: Int, target: Panels
    ) -> None:
        taps = self.window.taps
        image = start + k // taps * self.window.channel
        source = image, depth // taps, column, columns.length
        self.unfold(*source, target.start, target.depth, target.tile)

    def check(self, sums: Sums, left_start: Value, row: Int, rows: Int, columns: Int) -> None:
        if self.window.pads:
            k = self.method.left.line
            padding.check_filters(self.b, rows, sums.start, sums.pitch, left_start + row * k, k)


class _Correlating(_Windowed):
    """The driver of a filter gradient, which broadcasts the image over vectors of filters."""

    def left(self, start: Value, row: Int, rows: Extent, k: Int, depth: Int) -> Panels:
        schedule, taps = self.schedule, self.window.taps
        # An odd number of vectors spreads the rows over the cache's sets.
        pitch = round_up(schedule.depths.largest, 2 * self.frame.lanes) + self.frame.lanes
        target = self.frame.allocate((schedule.strips.largest + 2 * taps) * pitch)
        # A strip can begin and end inside a channel.
        channel = row // taps
        channels = ceil_div(row + rows.length, taps) - channel
        image = start + channel * self.window.channel
        self.unfold(image, channels, k, depth, target, pitch, 0)
        return Panels(target + row % taps * pitch, pitch, 1, self.tiling.rows * pitch)

    def check(self, sums: Sums, left_start: Value, row: Int, rows: Int, columns: Int) -> None:
        if self.window.pads:
            padding.check_finite(self.b, sums.start, columns)


def convolution(module: Module, form: Convolution, epilogue: Epilogue) -> KernelInfo:
    method = _method(at_typical(form), module.target)
    return (method.convolution if method else _unfolding)(module, form, epilogue)


def with_prepared_filters(step: Product) -> Product:
    """Return a convolution whose filters, if constant, are contiguous and packed or transformed."""
    form, (given, image, *rest) = step.form, step.operands
    assert isinstance(form, Convolution)
    if not can_prepare(given):
        return step
    is_ordered = same_layout(given.type, graph.Type.contiguous(given.type.dtype, given.type.sizes))
    filters = given if is_ordered else prepared(given, Tensor.contiguous)
    own, sizes = abstract(replace(form, prepared=True))
    own = at_typical(own)
    if sizes and all(type(axis.size) is int for axis in form.window.axes):
        # The kernel for a symbolic batch is that for one image.
        own = replace(own, product=replace(own.product, batch=(1, own.product.batch[1])))
    method = _method(own, target.current())
    if method is None or method in (direct, depthwise):
        return replace(step, operands=(filters, image, *rest))
    ready = prepared(given, method.preparation(own, target.current()))
    ops = tuple(
        op._replace(detail=op.detail._replace(operand=op.detail.operand + 1))
        if isinstance(op.detail, Access)
        else op
        for op in step.epilogue.ops
    )
    operands = filters, image, ready, *rest
    return Product(
        replace(form, prepared=True), replace(step.epilogue, ops=ops), operands, step.sources
    )


def _method(form: Convolution, target: Target) -> ModuleType | None:
    """Return the module that computes a convolution, or None if its image is to be unfolded."""
    if form.channels_last and depthwise.applies(form):
        return depthwise
    if not form.channels_last and direct.pays(form):
        return direct
    if winograd.pays(form, target):
        return winograd
    return channels_last if form.channels_last else None


def _unfolding(module: Module, form: Convolution, epilogue: Epilogue) -> KernelInfo:
    product, window = form.product, form.window
    filters, image = sides(product)
    order = filters, image._replace(line=1, taps=window.taps)
    problem = Problem(DTYPES[product.dtype], product.batch, product.k, [order])
    return _Convolving(problem, epilogue, window).generate(module)


def filter_gradient(module: Module, form: FilterGradient, epilogue: Epilogue) -> KernelInfo:
    product, window = form.product, form.window
    if form.channels_last:
        method = depthwise if depthwise.applies(form) else channels_last
        return method.filter_gradient(module, form, epilogue)
    if direct.pays(form):
        return direct.filter_gradient(module, form, epilogue)
    gradient, image = sides(product)
    order = (
        image._replace(depth=1, repeat=form.image_step, taps=window.taps),
        gradient._replace(repeat=form.gradient_step),
    )
    problem = Problem(DTYPES[product.dtype], product.batch, product.k, [order], form.images)
    return _Correlating(problem, epilogue, window).generate(module)

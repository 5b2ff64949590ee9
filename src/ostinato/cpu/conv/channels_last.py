"""Convolution with vectors along the filters, for results whose channels are adjacent.

The image is never unfolded, and its size leaves no lane empty. A unit of work multiplies a band of
it by a block of filters, which a frozen trace has packed beforehand.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ostinato.cpu.builder import DTYPES, Module, Value, i64
from ostinato.cpu.conv import padding
from ostinato.cpu.conv.rows import Rows
from ostinato.cpu.conv.tiles import Following, Packed, Tiles, Unfolded
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs, packing
from ostinato.cpu.matmul.frame import Frame, kernel, offset
from ostinato.cpu.matmul.routine import Blocks, Extent, Int, ceil_div, each, round_up, unravel
from ostinato.cpu.matmul.tiles import Panels, Sums
from ostinato.cpu.target import Target
from ostinato.plan.forms import Convolution, FilterGradient, Window
from ostinato.plan.steps import Access

_DEPTH = 512
_MOST_PIXELS = 512  # in a band, unless one row has more
# In cycles: for a row of tiles to start and end, and for each vector that is fetched or packed.
_ROW, _FETCHING, _PACKING = 60, 1, 5


@dataclass(frozen=True)
class PackFilters:
    """Packs filters as `[group][panel][depth][filter]`, with zeros to fill each last panel."""

    groups: int
    width: int

    def __call__(self, weight: Tensor) -> Tensor:
        filters = weight.reshape(self.groups, -1, weight[0].numel())
        whole = F.pad(filters, (0, 0, 0, -filters.shape[1] % self.width))
        return whole.unflatten(1, (-1, self.width)).mT.contiguous()


def preparation(form: Convolution, target: Target) -> PackFilters:
    product = form.product
    tiles = Tiles.covering(target, DTYPES[product.dtype], product.m)
    return PackFilters(product.batch[1], tiles.columns)


class _Bands:
    """Bands of `rows` of results in blocks of `images`, for up to `channels` at a time.

    A band is read where it lies if it has no padding and its channels are adjacent.
    """

    def __init__(
        self, frame: Frame, window: Window, channels: int, images: Blocks, rows: Blocks, apart: int
    ) -> None:
        self.frame, self.b, self.window = frame, frame.b, window
        self.images, self.rows, self.apart = images, rows, apart
        down, across = window.axes
        self.copies = _is_copied(window)
        self.steps = apart, down.stride, across.stride
        if self.copies:
            self.layout = Rows(frame, window, channels, across.span(across.results))
            image = down.span(rows.largest) * self.layout.down
            self.steps = image, self.layout.down, self.layout.across
            self.memory = frame.allocate(images.largest * image)

    def pixel_offsets(self) -> Value:
        down, across = self.window.axes
        sizes = self.images.largest, self.rows.largest, across.results
        steps = self.steps[0], self.steps[1] * down.step, self.steps[2] * across.step
        return self._table(sizes, steps, 0)

    def tap_offsets(self, channels: int) -> Value:
        down, across = self.window.axes
        steps = 1, self.steps[1] * down.dilation, self.steps[2] * across.dilation
        first = self.steps[1] * down.past_lowest(0) + self.steps[2] * across.past_lowest(0)
        return self._table((channels, down.taps, across.taps), steps, first)

    def _table(self, sizes: tuple[int, ...], steps: tuple[int, ...], first: int) -> Value:
        b, table = self.b, self.frame.allocate(math.prod(sizes), i64)
        with each(b, sizes[0]) as i, each(b, sizes[1]) as j, each(b, sizes[2]) as k:
            table[(i * sizes[1] + j) * sizes[2] + k] = first + offset([i, j, k], steps)
        return table

    def pixels(self, block: Int, band: Int) -> Extent:
        length = Extent.of(self.window.axes[1].results)
        return self.images.extent(block) * self.rows.extent(band) * length

    def start(self, source: Value, block: Int, band: Int) -> Value:
        """Return where the band's first window starts, in the images from `source`."""
        if self.copies:
            return self.memory
        corner = self.images.start(block), self._top(band), self.window.axes[1].lowest
        return source + offset(corner, self.steps)

    def fill(self, source: Value, block: Int, band: Int, channels: Extent) -> None:
        b, rows = self.b, self.window.axes[0].span(self.rows.extent(band).length)
        with each(b, self.images.extent(block).length) as image, b.loop(rows) as row:
            here = source + (self.images.start(block) + image) * self.apart
            there = self.memory + offset([image, row], self.steps)
            self.layout.copy(here, row + self._top(band), channels, there)

    def _top(self, band: Int) -> Int:
        down = self.window.axes[0]
        return self.rows.start(band) * down.step + down.lowest


def _is_copied(window: Window) -> bool:
    return window.pads or window.channel != 1


def _layers(window: Window, channels: int) -> Blocks:
    """Return the blocks of channels whose products a tile sums in one go."""
    return Blocks.even(channels, max(1, _DEPTH // window.taps))


def _band_choices(images: int, window: Window) -> list[tuple[Blocks, Blocks]]:
    """Return the ways to cut a batch into several whole images, or into rows of one."""
    down, across = window.axes
    most_rows = min(down.results, max(1, _MOST_PIXELS // across.results))
    rows = {Blocks.even(down.results, count): None for count in range(most_rows, 0, -1)}
    most_images = min(images, _MOST_PIXELS // window.pixels)
    batches = {Blocks.even(images, count): None for count in range(most_images, 1, -1)}
    whole = Blocks(down.results, down.results)
    return [*((each, whole) for each in batches), *((Blocks(images, 1), each) for each in rows)]


class _Schedule(NamedTuple):
    """The blocks of a convolution, and the cycles that its slowest thread takes with them."""

    cost: float
    images: Blocks
    rows: Blocks
    filters: Blocks


def _schedule(form: Convolution, target: Target, tiles: Tiles, threads: int) -> _Schedule:
    product, window, element = form.product, form.window, tiles.element
    (down, across), lanes = window.axes, target.lanes(element)
    channels = product.k // window.taps
    layers = _layers(window, channels)
    # The second cache holds a block of filters, the next one and, if it can, the band.
    fitting = target.l2_bytes // (4 * element.bytes * layers.size * window.taps * tiles.columns)
    widths = range(min(max(1, fitting), ceil_div(product.m, tiles.columns)), 0, -1)
    blocks = {Blocks.even(product.m, n * tiles.columns, tiles.columns, lanes): None for n in widths}

    def estimate(images: Blocks, rows: Blocks, filters: Blocks) -> _Schedule:
        pixels = images.largest * rows.largest * across.results
        units = ceil_div(images.count * product.batch[1] * rows.count * filters.count, threads)
        weights = round_up(filters.largest, tiles.columns) // lanes * product.k
        unit = pixels * weights / 2 + layers.count * ceil_div(pixels, tiles.rows) * _ROW
        unit += pixels * _FETCHING * 4  # each run of results starts with a miss
        stays = filters.count * layers.count * product.batch[1] == 1
        moving = (1 if stays else units) * weights * (_FETCHING if form.prepared else _PACKING)
        band = images.largest * down.span(rows.largest) * across.span(across.results)
        band *= ceil_div(channels, lanes)
        is_cached = band * lanes * element.bytes <= target.l2_bytes // 2
        reads = ceil_div(units, filters.count) * (1 + _is_copied(window)) + units * (not is_cached)
        return _Schedule(units * unit + moving + reads * band * _FETCHING, images, rows, filters)

    choices = itertools.product(_band_choices(product.batch[0], window), blocks)
    return min((estimate(*band, filters) for band, filters in choices), key=lambda s: s.cost)


def _threads(target: Target, work: float) -> int:
    """Return for how many threads to cut `work` cycles."""
    return (
        max(2, min(target.cores, int(2 * work // costs.PARALLEL))) if work > costs.PARALLEL else 1
    )


def convolution(module: Module, form: Convolution, epilogue: Epilogue) -> KernelInfo:
    with kernel(module, "channels_last_convolution", DTYPES[form.product.dtype]) as frame:
        _Convolving(frame, form, epilogue).emit()
    return frame.info


class _Convolving:
    """Writes the kernel of one convolution."""

    def __init__(self, frame: Frame, form: Convolution, epilogue: Epilogue) -> None:
        self.frame, self.b, self.form, self.epilogue = frame, frame.b, form, epilogue
        product, window, target = form.product, form.window, frame.b.target
        self.finish = epilogue.bind(frame.b)
        self.tiles = Tiles.covering(target, frame.element, product.m)
        work = math.prod(epilogue.sizes) * (product.k + 8) / (2 * frame.lanes)
        self.threads = _threads(target, work)
        _, images, rows, self.filters = _schedule(form, target, self.tiles, self.threads)
        self.channels = product.k // window.taps
        self.layers = _layers(window, self.channels)
        self.bands = _Bands(frame, window, self.channels, images, rows, product.b_strides[0])
        self.pitch = round_up(self.filters.largest, self.tiles.columns)
        pixels = images.largest * rows.largest * window.axes[1].results
        kept = self.tiles.rows if self.layers.count == 1 else pixels
        self.sums = frame.allocate(kept * self.pitch)
        self.last_packed = self.b.variable(-1)

    def emit(self) -> None:
        b, bands, product, layers = self.b, self.bands, self.form.product, self.layers
        offsets = bands.pixel_offsets(), bands.tap_offsets(layers.largest)
        sizes = [bands.images.count, product.batch[1], bands.rows.count, self.filters.count]
        last_band = b.variable(-1)
        with self.frame.units(math.prod(sizes), self.threads > 1) as unit:
            images, group, band, block = unravel(unit, sizes)
            source = self.frame.operand(1) + group * product.b_strides[1]
            if bands.copies:
                with b.when(last_band.value != unit // self.filters.count):
                    last_band.value = unit // self.filters.count
                    bands.fill(source, images, band, Extent.of(self.channels))
            first_pixel = bands.rows.start(band) * self.form.window.axes[1].results
            corner = [bands.images.start(images), group, self.filters.start(block), first_pixel]
            with each(b, layers.count) as layer:
                left = Unfolded(bands.start(source, images, band) + layers.start(layer), *offsets)
                self._layer(left, bands.pixels(images, band), corner, block, layer)

    def _layer(
        self, left: Unfolded, pixels: Extent, corner: list[Int], block: Int, layer: Int
    ) -> None:
        b, layers, group = self.b, self.layers, corner[1]
        depth = layers.extent(layer).length * self.form.window.taps
        operands = left, self._panels(group, block, layer), Sums(self.sums, self.pitch, layer != 0)
        is_last = b.value(layer == layers.count - 1)
        hints = self._following(group, block, layer), self._streams(corner, layer)
        product = self.tiles.multiply(pixels, depth, *operands, layers.count == 1, *hints)
        with product as (first, height, sums), b.when(is_last):
            filters = self.filters.extent(block)
            if self.form.window.pads:
                with b.when(first == 0):
                    weights = self._weights(group, block, False)
                    padding.check_filters(b, filters.length, sums, 1, weights, self.form.product.k)
            with b.loop(height) as row:
                image, pixel = corner[0], corner[3] + first + row
                if self.bands.images.largest > 1:
                    more, pixel = unravel(pixel, [self.bands.images.largest, self.form.product.n])
                    image += more
                with self.frame.vectors(filters, self.epilogue.weight) as (at, lanes):
                    found = sums.load(row * self.pitch + at, lanes)
                    self.finish([image, group, corner[2] + at, pixel], 2, found)

    def _weights(self, group: Int, block: Int, packed: bool) -> Value:
        """Return where a block of filters starts, as they were given or as they were prepared."""
        product = self.form.product
        filters = round_up(product.m, self.tiles.columns) if packed else product.m
        start = self.frame.operand(self.epilogue.operand_count - 1 if packed else 0)
        return start + (group * filters + self.filters.start(block)) * product.k

    def _panels(self, group: Int, block: Int, layer: Int) -> Packed:
        """Return a layer of a block of filters, packed now unless that has been done."""
        b, k, taps, width = self.b, self.form.product.k, self.form.window.taps, self.tiles.columns
        filters, first = self.filters.extent(block).length, self.layers.start(layer) * taps
        count, source = ceil_div(filters, width), self._weights(group, block, self.form.prepared)
        if self.form.prepared:
            return Packed(source + first * width, count, k * width)
        apart = self.layers.largest * taps * width
        target = Panels(self.frame.allocate(self.pitch // width * apart), 1, width, apart)
        identity = (group * self.filters.count + block) * self.layers.count + layer
        with b.when(self.last_packed.value != identity):
            self.last_packed.value = identity
            depth = self.layers.extent(layer).length * taps
            run = packing.run_length(self.frame.element, 1, self.layers.last * taps)
            packing.transpose(b, filters, depth, Panels(source + first, k, 1, 0), target, run)
        return Packed(target.start, count, apart)

    def _following(self, group: Int, block: Int, layer: Int) -> Following | None:
        """Return the filters that are needed next."""
        product, layers, width = self.form.product, self.layers, self.tiles.columns
        if self.filters.count * layers.count * product.batch[1] == 1:
            return None
        size = layers.size * self.form.window.taps * width
        if self.form.prepared:
            block, layer = block + (layer + 1) // layers.count, (layer + 1) % layers.count
        else:  # A layer lies in pieces, so each takes its share of the whole next block.
            block += 1
        block = block % self.filters.count if product.batch[1] == 1 else block
        start = self._weights(group, block, self.form.prepared) + layer * size
        return Following(start, size, product.k * width)

    def _streams(self, corner: list[Int], layer: Int) -> list[Sums]:
        """Return the epilogue's operands that lie as the sums do."""
        ops, element = self.epilogue.kernel.ops, self.frame.element
        accesses = {op.detail for op in ops if DTYPES[op.dtype] is element}
        return [
            Sums(
                self.frame.operand(access.operand) + offset(corner, access.strides),
                (layer + 1) // self.layers.count * access.strides[3],
            )
            for access in sorted(each for each in accesses if isinstance(each, Access))
            if access.strides[2] == 1 and access.strides[3]
        ]


def filter_gradient(module: Module, form: FilterGradient, epilogue: Epilogue) -> KernelInfo:
    """Emit a filter gradient. A unit sums a layer of channels by a block of filters."""
    product, window = form.product, form.window
    with kernel(module, "channels_last_filter_gradient", DTYPES[product.dtype]) as frame:
        b, finish = frame.b, epilogue.bind(frame.b)
        tiles = Tiles.covering(b.target, frame.element, product.m)
        width, layers = tiles.columns, _layers(window, product.n // window.taps)
        fitting = b.target.l2_bytes // (4 * frame.element.bytes * _DEPTH)
        filters = Blocks.even(product.m, fitting, width, frame.lanes)
        pitch = round_up(filters.largest, width)
        images, rows = _band_choices(form.images, window)[0]
        bands = _Bands(frame, window, layers.largest, images, rows, form.image_step)
        offsets = bands.tap_offsets(layers.largest), bands.pixel_offsets()
        apart = images.largest * rows.largest * window.axes[1].results * width
        packed = Panels(frame.allocate(pitch // width * apart), 1, width, apart)
        sums = frame.allocate(round_up(layers.largest * window.taps, frame.lanes) * pitch)
        sizes = [*product.batch, layers.count, filters.count]
        work = form.images * math.prod(epilogue.sizes) * product.k / (2 * frame.lanes)
        with frame.units(math.prod(sizes), work > costs.PARALLEL) as unit:
            *batch, layer, block = unravel(unit, sizes)
            channels, columns = layers.extent(layer), filters.extent(block)
            taps, first = channels * Extent.of(window.taps), filters.start(block)
            at = offset(batch, product.b_strides) + layers.start(layer) * window.channel
            source, beside = frame.operand(1) + at, product.a_strides[3]
            gradient = frame.operand(0) + (offset(batch, product.a_strides) + first)
            with each(b, images.count) as group, each(b, rows.count) as band:
                if bands.copies:
                    bands.fill(source, group, band, channels)
                depth = bands.pixels(group, band).length
                corner = images.start(group), rows.start(band) * window.axes[1].results
                start = gradient + offset(corner, (form.gradient_step, beside))
                packing.copy(
                    b, columns, depth, Panels(start, 1, beside, width), packed, frame.lanes
                )
                left = Unfolded(bands.start(source, group, band), *offsets)
                right = Packed(packed.start, ceil_div(columns.length, width), apart)
                with tiles.multiply(taps, depth, left, right, Sums(sums, pitch, group + band != 0)):
                    pass
            if window.pads:
                padding.check_finite(b, sums, columns.length)
            line = round_up(max(taps.choices), frame.lanes)
            turned = frame.transposed(Sums(sums, pitch), taps.length, columns.length, line)
            with each(b, columns.length) as filter_, frame.vectors(taps) as (at, lanes):
                position = [*batch, first + filter_, layers.start(layer) * window.taps + at]
                finish(position, 3, turned.start.load(filter_ * line + at, lanes))
    return frame.info

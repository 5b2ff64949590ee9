"""Convolution with vectors along the filters, for results whose channels are adjacent.

The image is never unfolded, and its size leaves no lane empty. A unit of work multiplies a band of
it by a block of filters, which a frozen trace has packed beforehand.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ostinato.cpu.builder import DTYPES, Module, Value, Variable, i64
from ostinato.cpu.conv import padding
from ostinato.cpu.conv.rows import Rows
from ostinato.cpu.conv.tiles import Following, Packed, Tiles, Unfolded, fetch, sums
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.dataflow import strides_of
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs, packing
from ostinato.cpu.matmul.frame import Frame, kernel, offset
from ostinato.cpu.matmul.prepacked import InPanels
from ostinato.cpu.matmul.routine import Blocks, Extent, Int, ceil_div, each, round_up, unravel
from ostinato.cpu.matmul.tiles import LINE_BYTES, Panels, Sums
from ostinato.cpu.target import Target
from ostinato.plan.forms import Convolution, FilterGradient, Window
from ostinato.plan.steps import Access

_DEPTH = 512
# Up to this depth, a trip of the sums through memory takes a share of the time worth saving. That
# takes code of the kernel's own, with the epilogue written out for each vector of a tile.
_SHALLOW, _MOST_WEIGHT, _LEAST_WORK = 64, 400, 100_000
_MOST_PIXELS = 512  # in a band
# In cycles: for a row of tiles to start and end; and for each vector that is fetched, packed, or
# taken from another thread's cache.
_ROW, _FETCHING, _PACKING, _CROSSING = 60, 1, 5, 8


@dataclass(frozen=True)
class PackFilters:
    """Packs filters as `[group][panel][depth][filter]`, with zeros to fill each last panel."""

    groups: int
    filters: int
    width: int

    def __call__(self, weight: Tensor) -> Tensor:
        return InPanels(self.width)(weight.reshape(self.groups, self.filters, -1))


def preparation(form: Convolution, target: Target) -> PackFilters:
    product = form.product
    tiles = Tiles.covering(target, DTYPES[product.dtype], product.m)
    return PackFilters(product.batch[1], product.m, tiles.columns)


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
        return _table(self.frame, sizes, steps)

    def tap_offsets(self, channels: int) -> Value:
        down, across = self.window.axes
        steps = 1, self.steps[1] * down.dilation, self.steps[2] * across.dilation
        first = self.steps[1] * down.past_lowest(0) + self.steps[2] * across.past_lowest(0)
        return _table(self.frame, (channels, down.taps, across.taps), steps, first)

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


def _table(frame: Frame, sizes: Sequence[int], steps: Sequence[int], first: int = 0) -> Value:
    """Return a table of the offset of each position in three dimensions."""
    b, table = frame.b, frame.allocate(math.prod(sizes), i64)
    with each(b, sizes[0]) as i, each(b, sizes[1]) as j, each(b, sizes[2]) as k:
        table[(i * sizes[1] + j) * sizes[2] + k] = first + offset([i, j, k], steps)
    return table


def _is_copied(window: Window) -> bool:
    return window.pads or window.channel != 1


def _layers(window: Window, channels: int) -> Blocks:
    """Return the blocks of channels whose products a tile sums in one go."""
    return Blocks.even(channels, max(1, _DEPTH // window.taps))


def _band_choices(images: int, window: Window, pixels: int) -> list[tuple[Blocks, Blocks]]:
    """Return the ways to cut a batch into several whole images, or into rows of one.

    The largest comes first, and has at most so many `pixels` unless one row has more.
    """
    down, across = window.axes
    most_rows = min(down.results, max(1, pixels // across.results))
    rows = {Blocks.even(down.results, count): None for count in range(most_rows, 0, -1)}
    most_images = min(images, pixels // window.pixels)
    batches = {Blocks.even(images, count): None for count in range(most_images, 1, -1)}
    whole = Blocks(down.results, down.results)
    return [*((each, whole) for each in batches), *((Blocks(images, 1), each) for each in rows)]


class _Schedule(NamedTuple):
    """The blocks of a convolution, and the cycles that its slowest thread takes with them."""

    cost: float
    images: Blocks
    rows: Blocks
    filters: Blocks


def _schedule(
    form: Convolution, epilogue: Epilogue, target: Target, tiles: Tiles, threads: int
) -> _Schedule:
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
        if images.count * rows.count % threads:
            # The layers before and after share their work by rows, so these pass between caches.
            unit += (pixels * filters.largest / lanes + band / filters.count) * _CROSSING
        return _Schedule(units * unit + moving + reads * band * _FETCHING, images, rows, filters)

    # In a band of several images, the epilogue counts the pixels on from those of the first.
    every = filter(None, map(strides_of, epilogue.kernel.ops))
    runs_on = all(strides[0] == product.n * strides[3] for strides in every)
    bands = _band_choices(product.batch[0], window, _MOST_PIXELS)
    choices = itertools.product([each for each in bands if runs_on or each[0].size == 1], blocks)
    return min((estimate(*band, filters) for band, filters in choices), key=lambda s: s.cost)


def _threads(target: Target, work: float) -> int:
    """Return for how many threads to cut `work` cycles."""
    if work <= costs.PARALLEL:
        return 1
    return max(2, min(target.cores, int(2 * work // costs.PARALLEL)))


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
        _, images, rows, self.filters = _schedule(form, epilogue, target, self.tiles, self.threads)
        self.channels = product.k // window.taps
        self.layers = _layers(window, self.channels)
        self.bands = _Bands(frame, window, self.channels, images, rows, product.b_strides[0])
        self.pitch = round_up(self.filters.largest, self.tiles.columns)
        pixels = images.largest * rows.largest * window.axes[1].results
        kept = self.tiles.rows if self.layers.count == 1 else pixels
        self.sums = frame.allocate(kept * self.pitch)
        self.last_packed, self.last_checked = self.b.variable(-1), self.b.variable(-1)
        copies = self.tiles.rows * self.tiles.columns // frame.lanes
        self.in_registers = product.k <= _SHALLOW and copies * epilogue.weight <= _MOST_WEIGHT
        self.in_registers &= work > _LEAST_WORK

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
        hints = self._following(group, block, layer), self._streams(corner, layer)

        if self.in_registers:
            return self._finish_in_registers(pixels, *operands[:2], corner, block, *hints)

        def finish(first: Value, height: Value, sums: Value) -> None:
            with b.when(b.value(layer == layers.count - 1)):
                self._finish(corner, block, first, height, sums)

        self.tiles.multiply(pixels, depth, *operands, finish, layers.count == 1, *hints)

    def _finish_in_registers(
        self,
        pixels: Extent,
        left: Unfolded,
        right: Packed,
        corner: list[Int],
        block: Int,
        following: Following | None,
        streams: Sequence[Sums],
    ) -> None:
        """Emit tiles of the kernel's own, which hand their sums straight to the epilogue."""
        b, product, width = self.b, self.form.product, self.tiles.columns
        image, group, filter_, top = corner
        if self.form.window.pads:
            with b.when(self.last_checked.value != group * self.filters.count + block):
                self.last_checked.value = group * self.filters.count + block
                weights = self._weights(group, block, False)
                padding.check_finite(b, weights, self.filters.extent(block).length * product.k)
        height = self.tiles.height(pixels)
        depths = None if self.form.window.taps == 1 else left.depths
        count = ceil_div(pixels.length, height)
        with b.loop(count) as tile:
            first = b.min(tile * height, pixels.length - height)
            lines = left.lines(height, first)
            for start, panels, columns in self.filters.extent(block).tiles(width):
                with b.loop(start, start + panels) as panel:
                    for stream in streams:
                        at = stream.start + (first * stream.pitch + panel * width)
                        fetch(Sums(at, stream.pitch), height, columns)
                    ahead = None
                    if following:
                        share, step = self.tiles.shared(b, following, count, product.k)
                        ahead = following.start + (tile * share + panel * following.apart), step
                    packed = right.start + panel * right.apart, width, columns
                    found = sums(lines, depths, product.k, *packed, ahead)
                    position = [image, group, filter_ + panel * width, top + first]
                    self._finish_tile(found, position, columns)

    def _finish_tile(self, found: list[list[Variable]], corner: list[Int], columns: int) -> None:
        *batch, filter_, pixel = corner
        for at, totals in zip(range(0, columns, self.frame.lanes), zip(*found)):
            for row, total in enumerate(totals):
                value = total.value
                if columns - at < self.frame.lanes:
                    value = value.shuffle(range(columns - at))
                self.finish([*batch, filter_ + at, pixel + row], 2, value)

    def _finish(
        self, corner: list[Int], block: Int, first: Value, height: Value, sums: Value
    ) -> None:
        """Run the epilogue on `height` pixels of the band, from its `first`."""
        b, product, filters = self.b, self.form.product, self.filters.extent(block)
        image, group, filter_, top = corner
        if self.form.window.pads:
            with b.when(first == 0):
                weights = self._weights(group, block, False)
                padding.check_filters(b, filters.length, sums, 1, weights, product.k)
        weight = self.epilogue.weight
        with b.loop(height) as row, self.frame.vectors(filters, weight) as (at, lanes):
            found = sums.load(row * self.pitch + at, lanes)
            self.finish([image, group, filter_ + at, top + first + row], 2, found)

    def _weights(self, group: Int, block: Int, packed: bool) -> Value:
        """Return where a block of filters starts, as they were given or as they were prepared."""
        product = self.form.product
        filters = round_up(product.m, self.tiles.columns) if packed else product.m
        start = self.frame.operand(2 if packed else 0)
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
    with kernel(module, "channels_last_filter_gradient", DTYPES[form.product.dtype]) as frame:
        _Correlating(frame, form, epilogue).emit()
    return frame.info


class _Correlating:
    """Writes the kernel of a filter gradient. A unit has a layer of channels and some filters."""

    def __init__(self, frame: Frame, form: FilterGradient, epilogue: Epilogue) -> None:
        self.frame, self.b, self.form, self.epilogue = frame, frame.b, form, epilogue
        product, window, target = form.product, form.window, frame.b.target
        self.tiles = Tiles.covering(target, frame.element, product.m)
        width, self.layers = self.tiles.columns, _layers(window, product.n // window.taps)
        fitting = target.l2_bytes // (4 * frame.element.bytes * _DEPTH)
        self.filters = Blocks.even(product.m, fitting, width, frame.lanes)
        # The first cache holds a line of each pixel of a band, for all the panels to use.
        images, rows = _band_choices(form.images, window, target.l1_bytes // (2 * LINE_BYTES))[0]
        self.bands = _Bands(frame, window, self.layers.largest, images, rows, form.image_step)
        pitch = round_up(self.filters.largest, width)
        apart = images.largest * rows.largest * window.axes[1].results * width
        self.packed = Panels(frame.allocate(pitch // width * apart), 1, width, apart)
        self.sums = Sums(frame.allocate(self.layers.largest * window.taps * pitch), pitch)
        # A tile has adjacent channels under one tap, unless there are too few to fill it.
        self.by_tap = self.layers.last >= 2 * self.tiles.rows
        self.pixels = self.bands.pixel_offsets()
        self.taps = self.bands.tap_offsets(1 if self.by_tap else self.layers.largest)
        self.channels = _table(frame, (1, 1, self.layers.largest), (0, 0, 1))

    def emit(self) -> None:
        b, frame, product, window = self.b, self.frame, self.form.product, self.form.window
        finish, bands = self.epilogue.bind(b), self.bands
        sizes = [*product.batch, self.layers.count, self.filters.count]
        work = self.form.images * math.prod(self.epilogue.sizes) * product.k / (2 * frame.lanes)
        with frame.units(math.prod(sizes), work > costs.PARALLEL) as unit:
            *batch, layer, block = unravel(unit, sizes)
            channels, filters = self.layers.extent(layer), self.filters.extent(block)
            channel, first = self.layers.start(layer), self.filters.start(block)
            source = frame.operand(1) + (
                offset(batch, product.b_strides) + channel * window.channel
            )
            gradient = frame.operand(0) + (offset(batch, product.a_strides) + first)
            with each(b, bands.images.count) as images, each(b, bands.rows.count) as band:
                self._add_band(source, gradient, images, band, channels, filters)
            if window.pads:
                padding.check_finite(b, self.sums.start, filters.length)
            depths = channels * Extent.of(window.taps)
            pitch = round_up(max(depths.choices), frame.lanes)
            turned = frame.transposed(self.sums, depths.length, filters.length, pitch).start
            with each(b, filters.length) as filter_, frame.vectors(depths) as (at, lanes):
                position = [*batch, first + filter_, channel * window.taps + at]
                finish(position, 3, turned.load(filter_ * pitch + at, lanes))

    def _add_band(
        self,
        source: Value,
        gradient: Value,
        images: Int,
        band: Int,
        channels: Extent,
        filters: Extent,
    ) -> None:
        b, bands, window, width = self.b, self.bands, self.form.window, self.tiles.columns
        if bands.copies:
            bands.fill(source, images, band, channels)
        depth, beside = bands.pixels(images, band).length, self.form.product.a_strides[3]
        corner = bands.images.start(images), bands.rows.start(band) * window.axes[1].results
        given = Panels(
            gradient + offset(corner, (self.form.gradient_step, beside)), 1, beside, width
        )
        packing.copy(b, filters, depth, given, self.packed, self.frame.lanes)
        right = Packed(self.packed.start, ceil_div(filters.length, width), self.packed.tile)
        left = Unfolded(bands.start(source, images, band), self.taps, self.pixels)
        rows, sums = channels * Extent.of(window.taps), self.sums._replace(add=images + band != 0)
        with each(b, window.taps if self.by_tap else 1) as tap:
            if self.by_tap:
                rows, left = (
                    channels,
                    Unfolded(left.start + self.taps[tap], self.channels, self.pixels),
                )
                sums = Sums(sums.start + tap * sums.pitch, window.taps * sums.pitch, sums.add)
            self.tiles.multiply(rows, depth, left, right, sums)

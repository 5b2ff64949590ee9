"""3x3 convolution by Winograd's transform, a band of the image and a panel of filters at a time.

Vectors run along channels and filters, so the size of the image leaves no lane empty. Filters are
transformed anew in each run, unless a frozen trace has done so beforehand.

The transform is used only where it is safe, which each run decides from the values. A panel that
has a zero tap is summed directly, so that the tap hides its pixel to the bit. So is each result
that cancels too much, which its own window alone decides.
"""

import math
from dataclasses import replace

from ostinato.cpu.builder import DTYPES, Module, Value, i1
from ostinato.cpu.conv import padding, transforms
from ostinato.cpu.conv.patches import runs, strips_of
from ostinato.cpu.conv.rows import Rows
from ostinato.cpu.conv.transforms import POINTS, TAPS
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs, packing, prefetch
from ostinato.cpu.matmul.frame import Frame, offset
from ostinato.cpu.matmul.prefetch import LINE_BYTES, Region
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
from ostinato.cpu.matmul.tiles import Panels, Sums
from ostinato.cpu.symbolic.frame import kernel_for
from ostinato.cpu.symbolic.parameters import at_typical
from ostinato.cpu.target import Target
from ostinato.plan.forms import Convolution

_TILES = 112  # in a band: enough to repay transforming the filters
_STRIP = 56  # the most results across a band, if the width is symbolic
_DEPTH, _PREPARED_DEPTH = 64, 512
_LEAST_CHANNELS = 16
# Below this many multiply-adds, the transforms take longer to compile than they will ever save.
_LEAST_WORK = 1 << 21


def pays(form: Convolution, target: Target) -> bool:
    """Return whether Winograd's transform applies to this convolution and saves time."""
    product, (down, across) = form.product, form.window.axes
    if not all((a.taps, a.step, a.dilation) == (3, 1, down.dilation) for a in (down, across)):
        return False
    possible = abs(down.dilation) == 1 and product.k >= _LEAST_CHANNELS * TAPS
    return possible and _saves_time(form, target)


def _saves_time(form: Convolution, target: Target) -> bool:
    product, (down, across) = form.product, form.window.axes
    channels, lanes = product.k // TAPS, target.lanes(DTYPES[product.dtype])
    tiles = product.batch[0] * ceil_div(down.results, 2) * ceil_div(across.results, 2)
    # To fetch a vector of transformed filters takes as long as to multiply it by a dozen tiles,
    # though the two overlap. To transform it costs about four more.
    uses = max(tiles, 12) if form.prepared else tiles + 4
    transformed = POINTS * uses * round_up(product.m, lanes) * (channels + 8)
    pixels = round_up(form.window.pixels, lanes)
    if form.channels_last:  # A direct sum then unfolds nothing, so the transforms weigh more.
        transformed, pixels = transformed + POINTS * tiles * 8 * (product.m + channels), product.n
    direct = product.batch[0] * pixels * product.m * product.k
    return transformed < 0.9 * direct and direct * product.batch[1] >= _LEAST_WORK


def preparation(form: Convolution, target: Target) -> transforms.TransformFilters:
    product = form.product
    width = costs.widest_tiling(target, DTYPES[product.dtype], product.m).columns
    depths = _depths(form, target.lanes(DTYPES[product.dtype]))
    flipped = form.window.axes[0].dilation < 0
    return transforms.TransformFilters(product.batch[1], product.m, width, depths.size, flipped)


def _depths(form: Convolution, lanes: int) -> Blocks:
    return Blocks.even(form.product.k // TAPS, _PREPARED_DEPTH if form.prepared else _DEPTH, lanes)


def convolution(module: Module, form: Convolution, epilogue: Epilogue) -> KernelInfo:
    product, element = at_typical(form.product), DTYPES[form.product.dtype]
    work = math.prod(product.batch) * product.m * product.n * product.k
    with kernel_for(module, "winograd", element, form, epilogue) as (frame, form, epilogue):
        _Winograd(frame, form, epilogue).emit(work / (4 * frame.lanes) > costs.PARALLEL)
    return frame.info


class _Winograd:
    """Writes the kernel of one convolution."""

    def __init__(self, frame: Frame, form: Convolution, epilogue: Epilogue) -> None:
        self.frame, self.b, self.product, self.window = frame, frame.b, form.product, form.window
        self.epilogue, self.finish = epilogue, epilogue.bind(frame.b)
        product, (down, across), lanes = form.product, form.window.axes, frame.lanes
        self.channels = product.k // TAPS
        self.flipped, self.prepared = down.dilation < 0, form.prepared

        # A unit of work has a band of one image, or else several whole images.
        if all(type(size) is int for size in (product.batch[0], down.results, across.results)):
            self.strips, columns = strips_of(across.results, _STRIP, 2), ceil_div(across.results, 2)
            self.bands = Blocks.even(down.results, 2 * (_TILES // columns), 2)
            rows = ceil_div(self.bands.largest, 2)
            together = _TILES // (rows * columns) if self.bands.count == 1 else 1
            self.images = Blocks.even(product.batch[0], together)
            tiles = self.images.largest * rows * columns
            padded = self.images.largest * (2 * rows + 2) * (2 * columns + 2)
            self.most = self.bands.largest * across.results
            results = self.most + across.results + 1
        else:
            rows, columns = self._cut_at_run_time()
            tiles, padded, self.most, results = _TILES, POINTS * _TILES, 4 * _TILES, 6 * _TILES + 1
        self.tiling = costs.widest_tiling(self.b.target, frame.element, product.m)
        self.width = width = self.tiling.columns
        self.panels = Blocks(product.m, width)
        self.depths = _depths(form, lanes)

        # Each step has a spare cache line, which keeps successive rows out of the same sets.
        line = LINE_BYTES // frame.element.bytes
        self.rows = Rows(frame, form.window, self.channels, 2 * columns + 2)
        self.across, self.down = self.rows.across, self.rows.down
        self.image = (2 * rows + 2) * self.down
        self.padded = frame.allocate(padded * self.across)
        self.pixel_point = round_up(tiles * self.depths.size, 2 * line) + line
        self.pixels = frame.allocate(self.depths.count * POINTS * self.pixel_point)
        self.tap_point = _DEPTH * width + line
        self.taps = frame.allocate(POINTS * self.tap_point)
        self.sum_point = round_up(tiles * width, 2 * line) + line
        self.sums = frame.allocate(POINTS * self.sum_point)
        self.results = frame.allocate(results * width)

    def _cut_at_run_time(self) -> tuple[Int, Int]:
        """Choose units of at most `_TILES` tiles. Return the tiles down and across a band."""
        b, batch = self.b, self.product.batch[0]
        height, width = (b.value(axis.results) for axis in self.window.axes)
        self.strips = strips = SymbolicBlocks.level(width, _STRIP, 2)
        columns = strips.step // 2
        bands = SymbolicBlocks.level(height, 2 * (_TILES // columns), 2)
        self.bands, rows = replace(bands, size=2 * _TILES), bands.step // 2
        together = b.select(bands.count * strips.count == 1, _TILES // (rows * columns), 1)
        self.images = replace(SymbolicBlocks.level(b.value(batch), together, 1), size=_TILES)
        return rows, columns

    def emit(self, is_parallel: bool) -> None:
        b, product = self.b, self.product
        sizes = [self.images.count, product.batch[1], self.bands.count]
        sizes += [self.strips.count, self.panels.count]
        last_band = b.variable(-1)
        with self.frame.units(math.prod(sizes), is_parallel) as unit:
            block, group, band, strip, panel = unravel(unit, sizes)
            #: The unit's results across, where they start, and the tiles across them.
            self.length, self.left = self.strips.extent(strip), self.strips.start(strip)
            self.columns = ceil_div(self.length.length, 2)
            images, rows = self.images.extent(block), self.bands.extent(band)
            first, top = self.images.start(block), self.bands.start(band)
            tile_rows = rows.map(lambda count: ceil_div(count, 2))
            with b.when(last_band.value != unit // self.panels.count):
                last_band.value = unit // self.panels.count
                with each(b, images.length) as image:
                    at = offset([first + image, group], product.b_strides)
                    self._pad(self.frame.operand(1) + at, image, top, tile_rows.length)
                    self._transform_pixels(image, tile_rows.length)
            at = offset([group, self.panels.start(panel)], product.a_strides[1:])
            weights, filters = self.frame.operand(0) + at, self.panels.extent(panel)
            if rows.varies:
                tiles = Extent.up_to(images.length * tile_rows.length * self.columns, _TILES)
            else:
                tiles = (images * tile_rows) * Extent.of(self.columns)
            if self.prepared:
                masked = self._multiply_prepared(group * self.panels.count + panel, tiles)
            else:
                masked = self._multiply(weights, filters.length, tiles)
            with each(b, images.length) as image:
                with b.branch(masked) as (directly, by_transform):
                    with directly:
                        self._convolve_directly(weights, filters.length, image, rows.length)
                    with by_transform:
                        self._transform_sums(image, tile_rows.length)
                        self._repair(weights, filters.length, image, rows.length)
                if self.window.pads:
                    padding.check_filters(b, filters.length, self.results, 1, weights, product.k)
                pixel = top * self.window.axes[1].results + self.left
                self._finish([first + image, group, self.panels.start(panel), pixel], filters, rows)

    def _pad(self, source: Value, image: Int, top: Int, tile_rows: Int) -> None:
        """Copy a band to `[row][column][channel]`, with zeros wherever it leaves the image."""
        with self.b.loop(2 * tile_rows + 2) as i:
            row, there = i + top + self.window.axes[0].lowest, image * self.image + i * self.down
            self.rows.copy(source, row, Extent.of(self.channels), self.padded + there, self.left)

    def _transform_pixels(self, image: Int, tile_rows: Int) -> None:
        depths = self.depths
        with each(self.b, depths.count) as layer:
            source = self.padded + (image * self.image + depths.start(layer))
            first = image * tile_rows * self.columns
            target = self.pixels + (layer * POINTS * self.pixel_point + first * depths.size)
            sizes = tile_rows, self.columns, depths.extent(layer).length
            steps = self.pixel_point, depths.size
            transforms.Pixels(self.frame.element)(
                self.b, *sizes, source, self.down, self.across, target, *steps
            )

    def _multiply(self, weights: Value, filters: Int, tiles: Extent) -> Value:
        """Sum the products at each point. Return whether a masked tap made it give up."""
        b, depths, width, element = self.b, self.depths, self.width, self.frame.element
        transform = transforms.Taps(element, width, self.tap_point, self.flipped)
        masked, end = b.stack(i1), b.label()
        with each(b, depths.count) as layer:
            depth, source = depths.extent(layer).length, weights + depths.start(layer) * TAPS
            transform(b, filters, depth, source, self.product.k, self.taps, masked)
            b.jump_if(masked[0], end)
            with b.loop(POINTS) as point:
                taps = self.taps + point * self.tap_point
                ahead = self._next_filter(weights, layer, point)
                self._multiply_point(layer, point, tiles, taps, ahead)
        b.place(end)
        return masked[0]

    def _multiply_prepared(self, panel: Int, tiles: Extent) -> Value:
        """Do as `_multiply` does, with a panel of filters that is transformed already."""
        b, depths, size = self.b, self.depths, self.depths.size * self.width
        start, each_panel = self.frame.operand(2), depths.count * POINTS
        masked = start[self.product.batch[1] * self.panels.count * each_panel * size + panel] != 0
        with b.when(~masked), each(b, depths.count) as layer, b.loop(POINTS) as point:
            taps = start + (panel * each_panel + layer * POINTS + point) * size
            ahead = Region(taps + size, 1, 0, size)
            self._multiply_point(layer, point, tiles, taps, ahead)
        return masked

    def _multiply_point(
        self, layer: Int, point: Value, tiles: Extent, taps: Value, ahead: Region
    ) -> None:
        depths, width = self.depths, self.width
        pixels = self.pixels + (layer * POINTS + point) * self.pixel_point
        left = Panels(pixels, depths.size, 1, self.tiling.rows * depths.size)
        sums = Sums(self.sums + point * self.sum_point, width, layer != 0)
        extents, depth = (tiles, Extent.of(width)), depths.extent(layer).length
        right, table = Panels(taps, 1, width, 0), prefetch.table_of(self.b, [ahead])
        self.tiling.multiply_in_strips(self.b, extents, depth, left, right, sums, table)

    def _next_filter(self, weights: Value, layer: Int, point: Value) -> Region:
        """Return a filter of the next transform, for a point's product to prefetch."""
        depths, k = self.depths, self.product.k
        following: Int = self.width * k
        if depths.count > 1:
            following = self.b.select(layer == depths.count - 1, following, 0)
            following += (layer + 1) % depths.count * (depths.size * TAPS)
        return Region(weights + (following + point * k), 1, 0, TAPS * depths.size)

    def _transform_sums(self, image: Int, tile_rows: Int) -> None:
        length = self.length.length
        source = self.sums + image * tile_rows * (self.columns * self.width)
        transform = transforms.Results(self.frame.element, self.width)
        transform(self.b, tile_rows, length, source, self.sum_point, self.results)

    def _repair(self, weights: Value, filters: Int, image: Int, rows: Int) -> None:
        repair = transforms.Repair(self.frame.element, self.width, self.flipped)
        length = self.length.length
        with self.b.loop(rows) as row:
            results = self.results + row * (length * self.width)
            pixels = self.padded + (image * self.image + row * self.down), self.down, self.across
            repair(self.b, results, length, filters, weights, self.channels, *pixels)

    def _convolve_directly(self, weights: Value, filters: Int, image: Int, rows: Int) -> None:
        b, width, element = self.b, self.width, self.frame.element
        depths = Blocks.even(self.channels, _DEPTH, self.frame.lanes)
        length, tiling = self.length.length, self.tiling
        with each(b, depths.count) as layer:
            first, depth = depths.start(layer), depths.extent(layer).length
            source = Panels(weights + first * TAPS, self.product.k, 1, 0)
            run = packing.run_length(element, 1, TAPS)
            packing.transpose(b, filters, depth * TAPS, source, Panels(self.taps, 1, width, 0), run)
            with b.loop(rows) as row, b.loop(TAPS) as tap:
                at = (row + tap // 3) * self.down + tap % 3 * self.across
                start = self.padded + (image * self.image + first + at)
                left = Panels(start, self.across, 1, tiling.rows * self.across)
                taps = self.taps + (TAPS - 1 - tap if self.flipped else tap) * width
                sums = Sums(self.results + row * (length * width), width, layer + tap != 0)
                extents, right = (self.length, Extent.of(width)), Panels(taps, 1, TAPS * width, 0)
                tiling.multiply_in_strips(b, extents, depth, left, right, sums)

    def _finish(self, corner: list[Int], filters: Extent, rows: Extent) -> None:
        b, frame, (*batch, first, pixel) = self.b, self.frame, corner
        sums, transposed = Sums(self.results, self.width), self.epilogue.preferred != 2
        if transposed:
            pitch = round_up(self.most, frame.lanes) + frame.lanes * rows.varies
            sums = frame.transposed(sums, rows.length * self.length.length, filters.length, pitch)
        with runs(b, rows, self.length, self.strips, self.most) as (start, beyond, pixels):
            outer, inner = (filters, pixels) if transposed else (pixels, filters)
            run = sums.start + (start if transposed else start * sums.pitch)
            with each(b, outer.length) as line:
                for loop in frame.vector_loops(inner):
                    with loop as (at, lanes):
                        i, j = (line, at) if transposed else (at, line)
                        found = run.load(line * sums.pitch + at, lanes)
                        self.finish([*batch, first + i, pixel + beyond + j], 2 + transposed, found)

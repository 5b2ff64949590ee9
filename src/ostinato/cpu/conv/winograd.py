"""3x3 convolution by Winograd's transform, a band of the image and a panel of filters at a time.

Vectors run along channels and filters, so the size of the image leaves no lane empty. Filters are
transformed anew in each run, unless a frozen trace has done so beforehand.

The transform is used only where it is safe, which each run decides from the values. A panel that
has a zero tap is summed directly, so that the tap hides its pixel to the bit. So is each result
that cancels too much, which its own window alone decides.
"""

import math

from ostinato.cpu.builder import DTYPES, Module, Value, i1
from ostinato.cpu.conv import padding, transforms
from ostinato.cpu.conv.rows import Rows
from ostinato.cpu.conv.transforms import POINTS, TAPS
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs, packing, prefetch
from ostinato.cpu.matmul.frame import Frame, kernel, offset
from ostinato.cpu.matmul.prefetch import LINE_BYTES, Region
from ostinato.cpu.matmul.routine import Blocks, Extent, Int, ceil_div, each, round_up, unravel
from ostinato.cpu.matmul.tiles import Panels, Sums
from ostinato.cpu.target import Target
from ostinato.plan.forms import Convolution

_TILES = 112  # in a band: enough to repay transforming the filters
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
    pixels = round_up(product.n, lanes)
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
    with kernel(module, "winograd", DTYPES[form.product.dtype]) as frame:
        _Winograd(frame, form, epilogue).emit()
    return frame.info


class _Winograd:
    """Writes the kernel of one convolution."""

    def __init__(self, frame: Frame, form: Convolution, epilogue: Epilogue) -> None:
        self.frame, self.b, self.product, self.window = frame, frame.b, form.product, form.window
        self.epilogue, self.finish = epilogue, epilogue.bind(frame.b)
        product, (down, across), lanes = form.product, form.window.axes, frame.lanes
        self.channels, self.columns = product.k // TAPS, ceil_div(across.results, 2)
        self.flipped, self.prepared = down.dilation < 0, form.prepared

        # A unit of work has a band of one image, or else several whole images.
        self.bands = Blocks.even(down.results, 2 * (_TILES // self.columns), 2)
        each_image = ceil_div(self.bands.largest, 2) * self.columns
        together = _TILES // each_image if self.bands.count == 1 else 1
        self.images = Blocks.even(product.batch[0], together)
        tiles = self.images.largest * each_image
        self.tiling = costs.widest_tiling(self.b.target, frame.element, product.m)
        self.width = width = self.tiling.columns
        self.panels = Blocks(product.m, width)
        self.depths = _depths(form, lanes)

        # Each step has a spare cache line, which keeps successive rows out of the same sets.
        line = LINE_BYTES // frame.element.bytes
        self.rows = Rows(frame, form.window, self.channels, 2 * self.columns + 2)
        self.across, self.down = self.rows.across, self.rows.down
        self.image = (round_up(self.bands.largest, 2) + 2) * self.down
        self.padded = frame.allocate(self.images.largest * self.image)
        self.pixel_point = round_up(tiles * self.depths.size, 2 * line) + line
        self.pixels = frame.allocate(self.depths.count * POINTS * self.pixel_point)
        self.tap_point = _DEPTH * width + line
        self.taps = frame.allocate(POINTS * self.tap_point)
        self.sum_point = round_up(tiles * width, 2 * line) + line
        self.sums = frame.allocate(POINTS * self.sum_point)
        self.results = frame.allocate(((self.bands.largest + 1) * across.results + 1) * width)

    def emit(self) -> None:
        b, product = self.b, self.product
        sizes = [self.images.count, product.batch[1], self.bands.count, self.panels.count]
        work = math.prod(product.batch) * product.m * product.n * product.k / (4 * self.frame.lanes)
        last_band = b.variable(-1)
        with self.frame.units(math.prod(sizes), work > costs.PARALLEL) as unit:
            block, group, band, panel = unravel(unit, sizes)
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
                pixel = top * self.window.axes[1].results
                self._finish([first + image, group, self.panels.start(panel), pixel], filters, rows)

    def _pad(self, source: Value, image: Int, top: Int, tile_rows: Int) -> None:
        """Copy a band to `[row][column][channel]`, with zeros wherever it leaves the image."""
        with self.b.loop(2 * tile_rows + 2) as i:
            row, there = i + top + self.window.axes[0].lowest, image * self.image + i * self.down
            self.rows.copy(source, row, Extent.of(self.channels), self.padded + there)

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
        self.tiling.multiply(self.b, extents, depth, left, right, sums, table)

    def _next_filter(self, weights: Value, layer: Int, point: Value) -> Region:
        """Return a filter of the next transform, for a point's product to prefetch."""
        depths, k = self.depths, self.product.k
        following: Int = self.width * k
        if depths.count > 1:
            following = self.b.select(layer == depths.count - 1, following, 0)
            following += (layer + 1) % depths.count * (depths.size * TAPS)
        return Region(weights + (following + point * k), 1, 0, TAPS * depths.size)

    def _transform_sums(self, image: Int, tile_rows: Int) -> None:
        length = self.window.axes[1].results
        source = self.sums + image * tile_rows * (self.columns * self.width)
        transform = transforms.Results(self.frame.element, self.width)
        transform(self.b, tile_rows, length, source, self.sum_point, self.results)

    def _repair(self, weights: Value, filters: Int, image: Int, rows: Int) -> None:
        repair = transforms.Repair(self.frame.element, self.width, self.flipped)
        length = self.window.axes[1].results
        with self.b.loop(rows) as row:
            results = self.results + row * (length * self.width)
            pixels = self.padded + (image * self.image + row * self.down), self.down, self.across
            repair(self.b, results, length, filters, weights, self.channels, *pixels)

    def _convolve_directly(self, weights: Value, filters: Int, image: Int, rows: Int) -> None:
        b, width, element = self.b, self.width, self.frame.element
        depths = Blocks.even(self.channels, _DEPTH, self.frame.lanes)
        length, tiling = self.window.axes[1].results, self.tiling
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
                extents = Extent.of(length), Extent.of(width)
                tiling.multiply(b, extents, depth, left, Panels(taps, 1, TAPS * width, 0), sums)

    def _finish(self, corner: list[Int], filters: Extent, rows: Extent) -> None:
        frame, pixels = self.frame, rows * Extent.of(self.window.axes[1].results)
        sums, transposed = Sums(self.results, self.width), self.epilogue.preferred != 2
        outer, inner = (filters, pixels) if transposed else (pixels, filters)
        if transposed:
            pitch = round_up(max(pixels.choices), frame.lanes)
            sums = frame.transposed(sums, pixels.length, filters.length, pitch)
        *batch, first, pixel = corner
        with each(self.b, outer.length) as line, frame.vectors(inner) as (at, lanes):
            i, j = (line, at) if transposed else (at, line)
            found = sums.start.load(line * sums.pitch + at, lanes)
            self.finish([*batch, first + i, pixel + j], 2 + transposed, found)

"""Copies rows of an image to scratch memory as `[column][channel]`, with their padding as zeros."""

from ostinato.cpu.builder import Value
from ostinato.cpu.matmul import packing
from ostinato.cpu.matmul.frame import Frame
from ostinato.cpu.matmul.routine import Extent, Int, larger, round_up, smaller
from ostinato.cpu.matmul.tiles import LINE_BYTES, Panels
from ostinato.plan.forms import Window


class Rows:
    """The layout of a row of `columns` pixels, which starts where the first window does.

    Pixels are `across` apart, with room for whole vectors of `channels`. A row is `down` long.
    """

    def __init__(self, frame: Frame, window: Window, channels: int, columns: Int) -> None:
        self.frame, self.window = frame, window
        # An odd number of cache lines keeps successive pixels out of the same sets.
        line, self.across = LINE_BYTES // frame.element.bytes, round_up(channels, frame.lanes)
        self.across += line * (self.across % (4 * line) == 0)
        self.columns, self.down = columns, columns * self.across

    def copy(
        self, image: Value, row: Value, channels: Extent, target: Value, left: Int = 0
    ) -> None:
        """Fill `target` with a row of the image, or with zeros if that lies outside it.

        The row starts `left` columns past the first window.
        """
        b, frame, (down, across) = image.b, self.frame, self.window.axes
        lowest = across.lowest + left
        before = smaller(larger(-lowest, 0), self.columns)
        count = smaller(across.size - lowest, self.columns) - before
        if isinstance(count, Value):
            inside = row.below(down.size) & (count > 0)
        elif count > 0:
            inside = row.below(down.size)
        else:
            return frame.zero(target, self.down)
        if isinstance(before, Value) or before:
            frame.zero(target, before * self.across)
        rest = b.select(inside, before + count, before) * self.across
        frame.zero(target + rest, self.down - rest)
        with b.when(inside):
            start = image + (row * down.stride + (lowest + before) * across.stride)
            self._copy_pixels(start, count, channels, target + before * self.across)

    def _copy_pixels(self, source: Value, count: Int, channels: Extent, target: Value) -> None:
        b, frame, apart = source.b, self.frame, self.window.axes[1].stride
        if self.window.channel == 1:
            with b.loop(count) as pixel, frame.vectors(channels) as (at, lanes):
                target.store(source.load(pixel * apart + at, lanes), pixel * self.across + at)
        else:
            pixels = Panels(source, self.window.channel, apart, 0)
            packing.transpose_any(
                b, channels.length, count, pixels, Panels(target, 1, self.across, 0)
            )

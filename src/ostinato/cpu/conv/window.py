"""Reads what a window's taps cover at a vector of adjacent output pixels."""

from collections.abc import Callable

from ostinato.cpu.builder import Builder, Type, Value, f32, i1, i32, i64
from ostinato.cpu.matmul.routine import Int, is_one
from ostinato.cpu.symbolic.parameters import mapped
from ostinato.plan.forms import Window

Load = Callable[[Value], Value]


class Taps:
    """Reads the taps of any vector of output pixels, by gathering lane by lane."""

    unrolls = False  # whether registers hold what several taps need

    def __init__(
        self, b: Builder, window: Window, element: Type, pixel: Value, in_one_row: bool = False
    ) -> None:
        self.b, self.element = b, element
        #: The window, with 32 bits for each number that is known only at run time.
        self.window = window = mapped(window, Value, _narrow)
        self.lanes = b.target.lanes(element)
        pixels = b.iota(self.lanes, i32) + pixel.to(i32)
        down, across = window.axes
        if isinstance(across.results, int):
            row = pixels // across.results
        else:
            row = (pixel.to(i32) // across.results).splat(self.lanes)
            if not in_one_row:  # No processor divides vectors of integers.
                beyond = pixels - (row + 1) * across.results  # less than `lanes`, and so exact
                more = ((beyond.to(f32) + 0.5) / across.results.to(f32)).to(i32)
                row += b.select(beyond >= 0, more + 1, 0)
        self.top = row * down.step + down.origin
        self.left = (pixels - row * across.results) * across.step + across.origin

    def position(self, i: Int, j: Int) -> tuple[Value, Value]:
        """Return the row and column of tap `(i, j)`, which may be outside the image."""
        down, across = self.window.axes
        return self.top + _narrow(i * down.dilation), self.left + _narrow(j * across.dilation)

    def loader(self, i: Int, j: Int, outside: float = 0) -> Load:
        """Return a function from a channel's address to what tap `(i, j)` covers there."""
        down, across = self.window.axes
        row, column = self.position(i, j)
        inside = row.below(down.size) & column.below(across.size)
        return self._loader(i, j, row * down.stride + column * across.stride, inside, outside)

    def _loader(self, i: Int, j: Int, at: Value, inside: Value, outside: float) -> Load:
        safe = self.b.select(inside, at, 0)
        offsets = [safe.lane(lane).to(i64) for lane in range(self.lanes)]

        def load(channel: Value) -> Value:
            vector = self.b.value(0, self.element.vector(self.lanes))
            for lane, offset in enumerate(offsets):
                vector = vector.with_lane(lane, channel[offset])
            return self.b.select(inside, vector, outside)

        return load


class _EvenTaps(Taps):
    """Reads the taps of pixels whose addresses are one or two apart, with a masked load."""

    unrolls = True

    def __init__(
        self, b: Builder, window: Window, element: Type, pixel: Value, in_one_row: bool = False
    ) -> None:
        super().__init__(b, window, element, pixel, in_one_row)
        (down, across), self.wide = self.window.axes, window
        self.corner = (self.top.lane(0) * down.stride + self.left.lane(0) * across.stride).to(i64)

    def _loader(self, i: Int, j: Int, at: Value, inside: Value, outside: float) -> Load:
        down, across = self.wide.axes
        first = self.corner + i * (down.dilation * down.stride)
        beside = j * (across.dilation * across.stride)
        if across.step * across.stride == 1:
            return lambda channel: (channel + first).load(beside, mask=inside, other=outside)
        lanes = self.lanes
        nothing = self.b.value(False, i1.vector(lanes))
        spread = inside.shuffle([lanes if n % 2 else n // 2 for n in range(2 * lanes)], nothing)
        evens = range(0, 2 * lanes, 2)
        return lambda c: (c + first).load(beside, mask=spread, other=outside).shuffle(evens)


def visit(
    b: Builder, window: Window, element: Type, pixel: Value, body: Callable[[Taps], None]
) -> None:
    """Emit `body` for each way in which the vector from `pixel`, a multiple of it, may be read."""
    down, across = window.axes
    lanes, is_fixed = b.target.lanes(element), isinstance(across.results, int)
    apart = across.step * across.stride if isinstance(across.stride, int) else 0
    if is_fixed and isinstance(down.stride, int):
        seamless = down.step * down.stride == across.results * apart or across.results % lanes == 0
    else:
        seamless = down.stride is across.results and down.step == apart
    if apart in (1, 2) and (seamless or is_one(down.results)):
        body(_EvenTaps(b, window, element, pixel, is_one(down.results)))
    elif apart in (1, 2) and (not is_fixed or across.results > lanes):
        with b.branch(pixel % across.results + lanes <= across.results) as (one_row, two_rows):
            with one_row:
                body(_EvenTaps(b, window, element, pixel, in_one_row=True))
            with two_rows:
                body(Taps(b, window, element, pixel))
    else:
        body(Taps(b, window, element, pixel))


def _narrow(number: Int) -> Int:
    return number.to(i32) if isinstance(number, Value) else number

"""Average pooling over small windows, one strided view for each place in the window."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ostinato.ir.windows import is_channels_last
from ostinato.passes.expr import Expr, filled, require, result, worthwhile
from ostinato.passes.rules.indexing import write_view
from ostinato.passes.rules.shapes import padded
from ostinato.passes.rules.table import aten, decomposes

_MAX_TAPS = 16

Pair = tuple[int, int]


def _pair(given: int | Sequence[int]) -> Pair:
    return (given, given) if isinstance(given, int) else (given[0], given[-1])


def _taps(x: Expr, kernel: Pair, stride: Pair, padding: Pair) -> list[Expr]:
    """Return a view for each place in the window, of what every window holds there."""
    require(x.is_float and math.prod(kernel) <= _MAX_TAPS)
    # The planner has a kernel for that layout, which needs no padded copy.
    worthwhile(not (any(padding) and is_channels_last(x.value.type)))
    sizes = result().sizes
    x = padded(x, [(width, width) for width in padding], 0)
    *outer, down, across = x.strides
    strides = (*outer, down * stride[0], across * stride[1])
    places = itertools.product(range(kernel[0]), range(kernel[1]))
    return [x.view(sizes, strides, i * down + j * across) for i, j in places]


@decomposes(aten.avg_pool2d)
def avg_pool(
    x: Expr,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Expr:
    kernel, padding = _pair(kernel), _pair(padding)
    require(not ceil and (counts_padding or divisor or not any(padding)))
    taps = _taps(x, kernel, _pair(stride or kernel), padding)
    return sum(taps[1:], taps[0] + 0) / (divisor or len(taps))


@decomposes(aten.avg_pool2d_backward)
def avg_pool_backward(
    grad: Expr,
    x: Expr,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Expr:
    kernel = _pair(kernel)
    require(_pair(stride or kernel) == kernel and not any(_pair(padding)))
    (*outer, rows, columns), shares = grad.sizes, grad / (divisor or math.prod(kernel))
    if (rows * kernel[0], columns * kernel[1]) == x.sizes[-2:]:
        return _spread(shares, kernel)
    require(not ceil)

    def covered(whole: Expr) -> Expr:
        *strides, down, across = whole.strides
        tiles = (*outer, rows, kernel[0], columns, kernel[1])
        return whole.view(tiles, (*strides, down * kernel[0], down, across * kernel[1], across))

    return write_view(filled(result(), 0), covered, shares.unsqueeze(-1).unsqueeze(-3))


def _tile(large: Expr, small: Any) -> Pair:
    """Return the window that tiles `large` exactly, once for each element of `small`."""
    require(all(a % b == 0 for a, b in zip(large.sizes[-2:], small.sizes[-2:])))
    return large.sizes[-2] // small.sizes[-2], large.sizes[-1] // small.sizes[-1]


def _spread(x: Expr, tile: Pair) -> Expr:
    """Repeat each element over a tile."""
    (*outer, rows, columns), (*strides, down, across) = x.sizes, x.strides
    tiled = x.view((*outer, rows, tile[0], columns, tile[1]), (*strides, down, 0, across, 0))
    return tiled.reshape(result().sizes)


@decomposes(aten._adaptive_avg_pool2d)
def adaptive_avg_pool(x: Expr, sizes: Any) -> Expr:
    return avg_pool(x, _tile(x, result()))


@decomposes(aten._adaptive_avg_pool2d_backward)
def adaptive_avg_pool_backward(grad: Expr, x: Expr) -> Expr:
    tile = _tile(x, grad)
    return _spread(grad / math.prod(tile), tile)

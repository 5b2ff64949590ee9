"""Exits from a convolution that has multiplied its padding by an infinity or a NaN.

That gives NaN, as it does in some of ATen's kernels, while others skip the padding. So only eager
knows eager's answer. Such a factor spoils every sum that it is part of, so one sum reveals it.
"""

import math

from ostinato.cpu.builder import Builder, Value
from ostinato.cpu.matmul.routine import Int, each


def check_filters(
    b: Builder, filters: Int, sums: Value, apart: Int, weights: Value, taps: int
) -> None:
    """Exit unless each row of `weights` is finite. `sums` has a result of each, `apart` apart."""
    with each(b, filters) as filter_, b.when(_is_not_finite(sums[filter_ * apart]), likely=False):
        check_finite(b, weights + filter_ * taps, taps)


def check_finite(b: Builder, start: Value, count: Int) -> None:
    """Exit unless `count` adjacent numbers are finite."""
    lanes = b.target.lanes(start.pointee)
    whole = count // lanes * lanes
    for first, stop, step in (0, whole, lanes), (whole, count, 1):
        with b.loop(first, stop, step) as at:
            odd = _is_not_finite(start.load(at, step))
            with b.when(odd.any() if step > 1 else odd, likely=False):
                b.ret(1)


def _is_not_finite(number: Value) -> Value:
    return ~(abs(number) < math.inf)

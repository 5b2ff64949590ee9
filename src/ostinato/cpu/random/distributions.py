"""Turns the twister's words into uniform, normal and Bernoulli values, just as eager does.

Each function fills `count` floats at `out`, in memory order. Its parameters are float64.
"""

import functools
import math
from collections.abc import Callable

import torch

from ostinato._torch.generator import HAS_SPARE, SPARE, WORDS
from ostinato._torch.tensor_abi import plainly
from ostinato.cpu.builder import Operand, Type, Value, f32, f64, i1, i32, i64
from ostinato.cpu.random.twister import take, temper
from ostinato.cpu.vmath.floats import libm
from ostinato.cpu.vmath.logarithm import log_of_normal
from ostinato.cpu.vmath.trigonometry import sin_and_cos

NORMAL_BLOCK = 16
_CHUNK = 2048  # words at a time, which stay in the first cache
_HIGH_BITS = 21  # a float64 takes these from one word, and all 32 of the next


def _fill(
    state: Value, out: Value, count: Value, lanes: int, width: int, make: Callable[[Value], Value]
) -> None:
    """Store `make(words)`, which gives `lanes` values from `width` words for each."""
    b = out.b
    words = b.stack(i32, _CHUNK + WORDS)
    with b.loop(0, count, _CHUNK // width) as start:
        size = b.min(count - start, _CHUNK // width)
        take(state, words, size * width)
        with b.loop(0, size, lanes) as i:
            values = make((words + i * width).load(0, lanes * width))
            with b.branch(i + lanes <= size, likely=True) as (whole, ragged):
                with whole:
                    out.store(values, start + i)
                with ragged, b.loop(size - i) as lane:
                    out[start + i + lane] = values.lane(lane)


def _high(pairs: Value) -> Value:
    return temper(pairs.shuffle(range(0, pairs.type.lanes, 2))) & (1 << _HIGH_BITS) - 1


def _low(pairs: Value) -> Value:
    return temper(pairs.shuffle(range(1, pairs.type.lanes, 2)))


def _unit(words: Value, element: Type) -> Value:
    """Return floats in [0, 1), from one word each for float32 and two for float64."""
    if element is f32:
        return (temper(words) & (1 << 24) - 1).to(f32) * 2.0**-24
    low = _low(words).to(f64, unsigned=True) * 2.0**-53
    return words.b.fma(_high(words).to(f64), 2.0**-_HIGH_BITS, low)


@functools.cache
def _excludes_bound() -> bool:
    """Return whether this torch gives the lower bound for a value that rounds up to the upper."""
    high = 1 + torch.finfo(torch.float32).eps
    with plainly():
        sample = torch.empty(64, dtype=torch.float32, device="cpu")
        sample.uniform_(1, high, generator=torch.Generator().manual_seed(0))
        return high not in sample.tolist()


def uniform(state: Value, out: Value, count: Value, low: Value, high: Value) -> None:
    b, element = out.b, out.pointee
    lanes = b.target.lanes(i32)
    low, high = (bound.to(element).splat(lanes) for bound in (low, high))
    span = high - low

    def make(words: Value) -> Value:
        values = b.intrinsic("fma", _unit(words, element), span, low)
        return b.select(values == high, low, values) if _excludes_bound() else values

    _fill(state, out, count, lanes, element.bits // 32, make)


def bernoulli(state: Value, out: Value, count: Value, p: Value) -> None:
    """Draw zeros and ones. Eager compares a float64 with `p`, and this compares its 53 bits."""
    b = out.b
    lanes = b.target.lanes(i32)
    bound = b.intrinsic("ceil", p * 2.0**53).to(i64)
    high_bound, low_bound = (half.to(i32).splat(lanes) for half in (bound >> 32, bound))

    def make(words: Value) -> Value:
        high = _high(words)
        values = b.variable((high < high_bound).to(out.pointee))
        tied = high == high_bound
        with b.when(tied.any(), likely=False):
            values.value = b.select(tied & _low(words).below(low_bound), 1, values.value)
        return values.value

    _fill(state, out, count, lanes, 2, make)


def normal_by_blocks(state: Value, out: Value, count: Value, mean: Value, std: Value) -> None:
    """Draw normals for a contiguous tensor of a block or more. They are eager's to rounding."""
    b, element = out.b, out.pointee
    width, half = element.bits // 32, NORMAL_BLOCK // 2
    mean, std = (parameter.to(element).splat(half) for parameter in (mean, std))

    def make(words: Value) -> Value:
        units = _unit(words, element)
        first, second = units.shuffle(range(half)), units.shuffle(range(half, NORMAL_BLOCK))
        radius = b.intrinsic("sqrt", -2 * log_of_normal(1 - first))
        sine, cosine = sin_and_cos(second * math.tau)
        halves = [b.fma(radius * wave, std, mean) for wave in (cosine, sine)]
        return halves[0].shuffle(range(NORMAL_BLOCK), halves[1])

    # Eager draws for the ragged end too, then draws a whole block again to lay over it.
    with b.loop(b.select(count % NORMAL_BLOCK == 0, 1, 2)) as again:
        size = b.select(again == 0, count, NORMAL_BLOCK)
        _fill(state, out + (count - size), size, NORMAL_BLOCK, width, make)


def normal_by_pairs(state: Value, out: Value, count: Value, mean: Value, std: Value) -> None:
    """Draw normals for any other tensor. The generator keeps each pair's second value for later."""
    b = out.b
    spare, has_spare = state.field(SPARE, f64), state.field(HAS_SPARE, i1)
    words = b.stack(i32, 4 + WORDS)

    def put(at: Operand, standard: Value) -> None:
        out[at] = b.fma(standard, std, mean).to(out.pointee)

    with b.loop(count) as i:
        with b.branch(has_spare[0]) as (kept, fresh):
            with kept:
                put(i, spare[0])
            with fresh:
                take(state, words, 4)
                units = _unit(words.load(0, 4), f64)
                radius = b.intrinsic("sqrt", -2 * libm("log1p", -units.lane(1)))
                angle = units.lane(0) * math.tau
                spare[0] = radius * libm("sin", angle)
                put(i, radius * libm("cos", angle))
        has_spare[0] = ~has_spare[0]

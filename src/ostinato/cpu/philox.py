"""Vector code for the primitives `philox` and `philox_normal`, in loop kernels and on its own."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence

import torch

from ostinato.cpu import engine, target
from ostinato.cpu.builder import (
    DTYPES,
    Builder,
    Module,
    Type,
    Value,
    f32,
    f64,
    i32,
    i64,
    pointer,
    void,
)
from ostinato.cpu.vmath.logarithm import log_of_normal
from ostinato.cpu.vmath.trigonometry import sin_and_cos
from ostinato.ir.philox_words import BLOCK, KEY_STEPS, MULTIPLIERS, ROUNDS

NAMES = ("philox", "philox_normal")
# Each round waits for the one before it, so this many registers go through the rounds abreast.
ABREAST = 4
# Words that are not in a row cost this many times more, as each takes a whole block.
SCATTERED_COST = 4

_LOW = 0xFFFF_FFFF


def emit(name: str, element: Type, seed: Value, offset: Value, index: Value, run: int = 0) -> Value:
    """The primitive `name`. A `run` says that `index` counts up by one through so many lanes.

    The lanes after those repeat the last, as they do in every vector of a kernel.
    """
    b = seed.b
    lanes = max(operand.type.lanes for operand in (seed, offset, index))
    if run > 1 and seed.type.lanes == offset.type.lanes == 1:
        first = offset + index.lane(0)
        found = _numbers(name, element, lambda plane: _consecutive(seed, first, plane, lanes))
        return found if run == lanes else found.shuffle([min(n, run - 1) for n in range(lanes)])
    key, position = b.unify(seed, offset + index)
    return _numbers(name, element, lambda plane: _shared(_scattered, key, position, plane, lanes))


def fill(name: str, out: torch.Tensor, seed: int, offset: int) -> None:
    """Fill a contiguous tensor with the very bits that a kernel would compute."""
    _filler(name, out.dtype, target.current())(out.data_ptr(), out.numel(), seed, offset)


@functools.cache
def _filler(name: str, dtype: torch.dtype, chosen: target.Target) -> Callable[..., None]:
    element = DTYPES[dtype]
    lanes = ABREAST * chosen.lanes(element)

    def generate(module: Module) -> None:
        with module.function("fill", void, [pointer(element), i64, i64, i64]) as b:
            out, count, seed, offset = b.args
            spare = b.stack(element, lanes)
            with b.loop(0, count, lanes) as at:
                whole = at + lanes <= count
                values = emit(name, element, seed, offset, b.iota(lanes) + at, run=lanes)
                b.select(whole, out + at, spare).store(values)
                with b.when(~whole, likely=False):
                    b.copy(out + at, spare, (count - at) * element.bytes)

    code = engine.compile(("fill", name, dtype), generate)
    return code.function("fill", None, ctypes.c_void_p, *[ctypes.c_int64] * 3)


def _numbers(name: str, element: Type, words: Callable[[int], Value]) -> Value:
    def unit(which: int) -> Value:
        if element is f32:
            return words(which).lshr(8).to(f32) * 2.0**-24
        high, low = words(2 * which).lshr(5).to(f64), words(2 * which + 1).lshr(6).to(f64)
        return high * 2.0**-27 + low * 2.0**-53

    if name == "philox_normal":
        return _box_muller(unit(0), unit(1))
    if element.is_float:
        return unit(0)
    return (words(0).to(i64, unsigned=True) << 32) | words(1).to(i64, unsigned=True)


def _box_muller(first: Value, second: Value) -> Value:
    def write(b: Builder) -> None:
        radius = b.intrinsic("sqrt", -2 * log_of_normal(1 - b.args[0]))
        b.ret(radius * sin_and_cos(b.args[1] * math.tau)[1])

    return first.b.routine(f"box_muller.{first.type}", write, first.type, first, second)


def _shared(
    formula: Callable[[Value, Value, Value, int], Value],
    seed: Value,
    position: Value,
    plane: int,
    lanes: int,
) -> Value:
    """`formula`'s words, from a routine that is compiled once."""

    def write(b: Builder) -> None:
        b.ret(formula(b.args[0], b.args[1], b.args[2], lanes))

    name = f"philox.{formula.__name__}.{lanes}"
    return seed.b.routine(name, write, i32.vector(lanes), seed, position, plane)


def _consecutive(seed: Value, first: Value, plane: int, lanes: int) -> Value:
    return _shared(_from_anywhere, seed, first, plane, lanes)


def _from_anywhere(seed: Value, first: Value, plane: Value, lanes: int) -> Value:
    """`lanes` words in a row. Unless they start a block, they take one block more."""
    b, within = seed.b, first & BLOCK - 1
    with b.when(within == 0, likely=True):
        b.ret(_joined(_blocks(seed, first.lshr(2), plane, lanes)).shuffle(range(lanes)))
    registers = _blocks(seed, first.lshr(2), plane, lanes + BLOCK - 1)
    width = registers[0].type.lanes
    memory = b.stack(i32, len(registers) * width)
    for number, register in enumerate(registers):
        memory.store(register, number * width)
    return memory.load(within, lanes)


def _blocks(seed: Value, first: Value, plane: Value, count: int) -> list[Value]:
    """Registers that hold at least `count` words in order, from the start of block `first`.

    A block keeps to its own four lanes, where each round is one multiplication, one shuffle and
    two exclusive ors: the multiplier takes the even lanes, and the low halves of its products are
    left where they fall until the next round wants them. So the pairs (c0, c1) and (c2, c3) change
    places every other round, which `swapped` follows.
    """
    b = seed.b
    width = b.target.lanes(i32)
    each = width // BLOCK

    def pairs(both: Sequence[int], element: Type, swapped: bool) -> Value:
        return b.vector([*(both[::-1] if swapped else both)] * each, element)

    def key(round: int, swapped: bool) -> Value:
        halves = seed.bitcast(i32).shuffle([int(swapped), 0, int(not swapped), 0] * each)
        return halves + pairs([round * step & _LOW for step in KEY_STEPS], i64, swapped).bitcast(
            i32
        )

    start = plane.splat(2).with_lane(1, first).shuffle([0, 1] * each)
    counters = [
        start + b.vector([n for block in range(at, at + each) for n in (0, block)], i64)
        for at in range(0, -(-count // BLOCK), each)
    ]
    evens, lows = counters, [counter.lshr(32) for counter in counters]
    swapped, was_swapped = True, False
    for round in range(ROUNDS):
        products = [(even & _LOW) * pairs(MULTIPLIERS, i64, swapped) for even in evens]
        order = (3, 2, 1, 0) if swapped != was_swapped else (1, 0, 3, 2)
        lanes = [BLOCK * block + lane for block in range(each) for lane in order]
        highs = [product.bitcast(i32).shuffle(lanes) for product in products]
        swapped, was_swapped = not was_swapped, swapped
        mask = key(round, swapped)
        evens = [(high ^ (low.bitcast(i32) ^ mask)).bitcast(i64) for high, low in zip(highs, lows)]
        lows = products
    assert not swapped
    interleaved = [lane + width * (lane % 2) for lane in range(width)]
    return [even.bitcast(i32).shuffle(interleaved, high) for even, high in zip(evens, highs)]


def _joined(vectors: list[Value]) -> Value:
    """The lanes of a power of two of vectors, in order."""
    while len(vectors) > 1:
        halves = zip(vectors[::2], vectors[1::2])
        vectors = [low.shuffle(range(2 * low.type.lanes), high) for low, high in halves]
    return vectors[0]


def _scattered(seed: Value, position: Value, plane: Value, lanes: int) -> Value:
    """The word at any position in each lane, for which it computes a whole block."""
    b, block = seed.b, position.lshr(2)
    counter = (block, block.lshr(32), plane.splat(lanes), b.value(0, block.type))
    c0, c1, c2, c3 = (b.variable(word) for word in counter)
    with b.loop(ROUNDS) as round:
        p0, p1 = ((c.value & _LOW) * multiplier for c, multiplier in zip((c0, c2), MULTIPLIERS))
        c0.value = p1.lshr(32) ^ c1.value ^ (seed + round * KEY_STEPS[0])
        c2.value = p0.lshr(32) ^ c3.value ^ (seed.lshr(32) + round * KEY_STEPS[1])
        c1.value, c3.value = p1, p0
    odd, late = (position & 1) != 0, (position & 2) != 0
    pairs = b.select(odd, c3.value, c2.value), b.select(odd, c1.value, c0.value)
    return b.select(late, *pairs).to(i32)

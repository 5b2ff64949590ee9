"""Vector code for the primitives `philox` and `philox_normal`, in loop kernels and on its own.

Philox is fast only on many blocks at once, whatever the shape of the loop that wants its numbers.
So a shared routine makes words a batch at a time, and a kernel reads them from its stack.
"""

import ctypes
import functools
import math
from collections.abc import Callable

import torch

from ostinato.cpu import linker, target
from ostinato.cpu.builder import DTYPES, Builder, Module, Type, Value, f32, f64, i32, i64, void
from ostinato.cpu.philox import rounds
from ostinato.cpu.types import pointer
from ostinato.cpu.vmath.logarithm import log_of_normal
from ostinato.cpu.vmath.trigonometry import sin_and_cos

NAMES = ("philox", "philox_normal")
# Numbers that are not read in a row cost this many times more, as each takes a whole block.
SCATTERED_COST = 4
# A loop does well to read this many registers at a step, as it looks at its buffer once for all.
INTERLEAVED = 4
# The most batches that a kernel makes ahead of their use.
_BUFFERED = 4


def emit(name: str, element: Type, seed: Value, offset: Value, index: Value, run: int = 0) -> Value:
    """Emit the primitive `name`. A `run` says that `index` counts up by one over so many lanes.

    The lanes after those repeat the last, as they do in every vector of a kernel.
    """
    is_normal = name == "philox_normal"
    planes = element.bits // 32 * (1 + is_normal)
    if run > 1 and seed.type.lanes == offset.type.lanes == 1:
        words = _in_a_row(seed, offset + index.lane(0), planes, run)
        if run < index.type.lanes:
            words = [w.shuffle([min(n, run - 1) for n in range(index.type.lanes)]) for w in words]
    else:
        seed, position = seed.b.unify(seed, offset + index)
        words = [rounds.word_at(seed, position, plane) for plane in range(planes)]
    if not element.is_float:
        return (words[0].to(i64, unsigned=True) << 32) | words[1].to(i64, unsigned=True)
    units = _units(words, element)
    return _box_muller(*units) if is_normal else units[0]


def _in_a_row(seed: Value, first: Value, planes: int, count: int) -> list[Value]:
    """Return `count` words of each plane from position `first`, via this call site's buffers."""
    b = seed.b
    batch = rounds.batch_words(b.target)
    room = _BUFFERED * batch
    assert count + batch <= room
    buffers = [b.stack(i32, room) for _ in range(planes)]
    held, start, key = (b.lasting(0) for _ in range(3))
    at = first - start.value
    found = at.below(held.value) & (at + count <= held.value) & (seed == key.value)
    with b.when(~found, likely=False):
        # A loop that has read to the end of the buffers is likely to go on.
        ahead = b.select(at.below(held.value + 1), b.min(2 * held.value, room), 0)
        start.value, key.value = first & -batch, seed
        held.value = b.max((first - start.value + count + batch - 1) & -batch, ahead)
        for plane, buffer in enumerate(buffers):
            rounds.fill(buffer, held.value, seed, start.value, plane)
    return [buffer.load(first - start.value, count) for buffer in buffers]


def _units(words: list[Value], element: Type) -> list[Value]:
    """Return floats in [0, 1), made with no rounding."""
    if element is f32:
        return [word.lshr(8).to(f32) * 2.0**-24 for word in words]
    return [
        high.lshr(5).to(f64) * 2.0**-27 + low.lshr(6).to(f64) * 2.0**-53
        for high, low in zip(words[::2], words[1::2])
    ]


def _box_muller(first: Value, second: Value) -> Value:
    def write(b: Builder) -> None:
        radius = b.intrinsic("sqrt", -2 * log_of_normal(1 - b.args[0]))
        b.ret(radius * sin_and_cos(b.args[1] * math.tau)[1])

    return first.b.routine(f"box_muller.{first.type}", write, first.type, first, second)


def fill(name: str, out: torch.Tensor, seed: int, offset: int) -> None:
    """Fill a contiguous tensor with the very bits that a kernel would compute."""
    _filler(name, out.dtype, target.current())(out.data_ptr(), out.numel(), seed, offset)


@functools.cache
def _filler(name: str, dtype: torch.dtype, chosen: target.Target) -> Callable[..., None]:
    element = DTYPES[dtype]
    lanes = INTERLEAVED * chosen.lanes(element)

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

    code = linker.compile(("fill", name, dtype), generate)
    return code.function("fill", None, ctypes.c_void_p, *[ctypes.c_int64] * 3)

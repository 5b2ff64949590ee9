"""Native draws that give what eager gives, and leave the default generator where eager does.

They work on the generator's own state, under its own lock, so they mix freely with ATen's draws.
Each is compared with eager, on a private generator, before its first use.
"""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ostinato._torch import generator as generators
from ostinato.cpu import linker, symbols, target
from ostinato.cpu.builder import Builder, Module, Operand, Value
from ostinato.cpu.random import distributions, twister
from ostinato.cpu.types import DTYPES, Type, f64, i64, pointer, ptr, void
from ostinato.diagnostics import Unsupported
from ostinato.ir import prims

# The symbol of the default generator's state. Cached code can hold no address or probed offset.
_STATE = "ostinato.generator.state"
# Two threads share a draw of so many words, and the first takes so many sixteenths of it.
_SHARED_WORDS, _FIRST_SIXTEENTHS = 1 << 17, 10


@dataclass(frozen=True, slots=True)
class _Method:
    """One of eager's ways to draw, and an example on which to compare it."""

    fill: Callable[..., None]
    eager: Callable[..., torch.Tensor]
    parameters: tuple[float, ...]
    counts: tuple[int, ...]
    ulps: int = 0

    def emit(self, state: Value, out: Value, count: Value, *parameters: Value) -> None:
        name = f"random.{self.fill.__name__}.{out.pointee}"
        out.b.routine(name, lambda b: self.fill(*b.args), void, state, out, count, *parameters)


_UNIFORM = _Method(distributions.uniform, torch.Tensor.uniform_, (-0.3, 1.9), (1, 7, 1301))
_BERNOULLI = _Method(distributions.bernoulli, torch.Tensor.bernoulli_, (0.3,), (1, 7, 1301))
_BLOCKS = _Method(distributions.normal_by_blocks, torch.Tensor.normal_, (0.3, 1.1), (16, 701), 64)
_PAIRS = _Method(distributions.normal_by_pairs, torch.Tensor.normal_, (0.3, 1.1), (1, 4, 15, 1), 4)
_METHODS = {
    prims.uniform: [_UNIFORM],
    prims.bernoulli: [_BERNOULLI],
    prims.normal: [_BLOCKS, _PAIRS],
}


def supports(prim: prims.Prim, dtype: torch.dtype) -> bool:
    """Return whether `draw` equals eager on this build and processor. If not, ATen must draw."""
    if generators.layout() is None or dtype not in (torch.float32, torch.float64):
        return False
    return all(_agrees(method, dtype, target.current()) for method in _METHODS[prim])


def draw(
    b: Builder,
    prim: prims.Prim,
    out: Value,
    count: Operand,
    *parameters: Operand,
    contiguous: bool = True,
    state: Value | None = None,
    passed: Value | None = None,
) -> Value:
    """Fill the dense tensor at `out`, whose strides matter only in being `contiguous` or not.

    The result is true, and nothing has been drawn, if eager would reject the parameters. The
    caller holds the default generator's lock: see `rewinding.drawing`. The numbers come from that
    generator or from `state`, after those of `passed` elements, a multiple of a normal block.
    """
    size = b.value(count, i64)
    numbers = [b.value(parameter, f64) for parameter in parameters]
    valid = _VALID[prim](out.pointee, *numbers)
    with b.when(valid, likely=True):
        state = b.symbol(_STATE) if state is None else state
        if passed is not None:
            twister.skip(state, passed * _words(prim, out.pointee))
        arguments = (state, out, size, *numbers)
        if prim is prims.normal:
            with b.branch((size >= distributions.NORMAL_BLOCK) & contiguous) as arms:
                for arm, method in zip(arms, (_BLOCKS, _PAIRS)):
                    with arm:
                        method.emit(*arguments)
        else:
            _METHODS[prim][0].emit(*arguments)
    return ~valid


def count_tasks(prim: prims.Prim, element: Type, count: Any, contiguous: bool) -> int:
    """Return whether `draw_tasks` should have one task or two."""
    is_long = type(count) is int and count * _words(prim, element) >= _SHARED_WORDS
    return 2 if is_long and (contiguous or prim is not prims.normal) else 1


def draw_tasks(b: Builder, prim: prims.Prim, out: Value, count: Value, *parameters: Value) -> Value:
    """Emit a kernel's share of a `draw` in two tasks.

    To pass over words is quicker than to make numbers of them. So the second task does that with
    the generator, while the first draws from a copy of its state, which it finds in scratch memory.
    """
    _, begin, end, scratch = b.args
    middle = (count * _FIRST_SIXTEENTHS // 16) & -distributions.NORMAL_BLOCK
    start, stop = b.select(begin == 0, 0, middle), b.select(end == 1, middle, count)
    state = b.select(end == 1, scratch, b.symbol(_STATE))
    return draw(b, prim, out + start, stop - start, *parameters, state=state, passed=start)


def _words(prim: prims.Prim, element: Type) -> int:
    """Return how many words each element of a large draw takes."""
    return 2 if prim is prims.bernoulli else element.bits // 32


def _layout() -> generators.GeneratorAbi:
    layout = generators.layout()
    if layout is None:
        raise Unsupported("this build of PyTorch lays its random generator out in an unknown way")
    return layout


symbols.provide(_STATE, lambda: generators.address(torch.default_generator) + _layout().state)


def _valid_bounds(element: Type, low: Value, high: Value) -> Value:
    most = torch.finfo(torch.float64 if element is f64 else torch.float32).max
    return (low >= -most) & (high <= most) & (low <= high) & (high - low <= most)


_VALID: dict[prims.Prim, Callable[..., Value]] = {
    prims.uniform: _valid_bounds,
    prims.normal: lambda _, mean, std: std >= 0,
    prims.bernoulli: lambda _, p: (p >= 0) & (p <= 1),
}


@functools.cache
def _agrees(method: _Method, dtype: torch.dtype, _: target.Target) -> bool:
    """Return whether a method gives eager's values and leaves a generator in eager's state."""

    def generate(module: Module) -> None:
        with module.function("draw", void, [ptr, pointer(DTYPES[dtype]), i64]) as b:
            method.emit(*b.args, *map(b.value, method.parameters))

    code = linker.compile(("draw", method.fill.__name__, dtype), generate)
    native = code.function("draw", None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    tolerance = method.ulps * torch.finfo(dtype).eps
    for count in method.counts:
        found, expected = torch.empty(2, count, dtype=dtype, device="cpu")
        native(generators.address(ours) + _layout().state, found.data_ptr(), count)
        method.eager(expected, *method.parameters, generator=theirs)
        close = (found - expected).abs().max().item() <= tolerance
        if not (close and torch.equal(ours.get_state(), theirs.get_state())):
            return False
    return True

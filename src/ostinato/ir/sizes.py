"""Sizes, which are integers or expressions over symbols, and the arithmetic of strides."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:  # Importing sympy takes a third of a second, which fixed sizes need not pay.
    import sympy

Size: TypeAlias = "int | sympy.Expr"


def symbol(name: str) -> Size:
    import sympy

    return sympy.Symbol(name, integer=True, nonnegative=True)


def symbols_of(size: Size) -> set[str]:
    return set() if isinstance(size, int) else {str(s) for s in size.free_symbols}


def evaluate(size: Size, bindings: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    return int(size.subs({s: bindings[str(s)] for s in size.free_symbols}))


def contiguous_strides(sizes: Sequence[Size]) -> tuple[Size, ...]:
    strides, step = [], 1
    for size in reversed(sizes):
        strides.append(step)
        step = step * (max(size, 1) if isinstance(size, int) else size)
    return tuple(reversed(strides))


def extent(sizes: Sequence[Size], strides: Sequence[Size]) -> Size:
    """How many elements lie from a tensor's first to its last, gaps included."""
    if 0 in sizes:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))


def is_dense(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill their extent, each once, in some order of the dimensions."""
    step = 1
    for stride, size in sorted((t, s) for s, t in zip(sizes, strides) if s != 1):
        if stride != step:
            return 0 in sizes
        step *= size
    return True

"""Sizes, which are integers or expressions over symbols, and the arithmetic of strides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ostinato.diagnostics import Source
from ostinato.ir.expressions import evaluate, is_symbol, is_symbolic, symbol  # noqa: F401
from ostinato.ir.notation import parse, show  # noqa: F401

Size: TypeAlias = Any  # an `int` or a `Term`


@dataclass(frozen=True, slots=True)
class Assumption:
    """A condition on sizes that a graph needs to be valid, and the line that required it.

    The condition is over the symbols in the inputs' types, and over `dimension_name`s for the
    sizes that those types give in other terms. `why` is "len" or "int" if Python took a size's
    value in that way, "branch" if it compared sizes, "torch" if torch's own Python did either, and
    empty for the needs of an operator.
    """

    condition: Any
    source: Source | None = None
    why: str = ""


def dimension_name(index: int, dim: int) -> str:
    """Return the name of the symbol for size `dim` of input `index`."""
    return f"in{index}_dim{dim}"


def symbols_of(size: Size) -> frozenset[str]:
    return size.symbols if is_symbolic(size) else frozenset()


def contiguous_strides(sizes: Sequence[Size]) -> tuple[Size, ...]:
    strides, step = [], 1
    for size in reversed(sizes):
        strides.append(step)
        step = step * (max(size, 1) if isinstance(size, int) else size)
    return tuple(reversed(strides))


def innermost_first(strides: Sequence[int]) -> list[int]:
    """Return the dimensions by rising stride. Of two with one stride, the later comes first."""
    return sorted(range(len(strides)), key=lambda dim: (strides[dim], -dim))


def extent(sizes: Sequence[Size], strides: Sequence[Size]) -> Size:
    """Return how many elements lie from a tensor's first to its last, gaps included."""
    if 0 in sizes:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))


def is_dense(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether the elements fill their extent, each once, in some order of dimensions."""
    step = 1
    long = [(stride, size) for size, stride in zip(sizes, strides) if size != 1]
    for stride, size in sorted(long, key=lambda pair: pair[0]):  # Symbolic sizes are not compared.
        if stride != step:
            return 0 in sizes
        step *= size
    return True

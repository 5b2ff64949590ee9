"""Functions that all products share, and the pieces into which their loops are cut.

A routine takes its sizes and strides at run time and depends only on the shape of a register tile,
so a plan with thirty products compiles a handful of them.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from ostinato.cpu.builder import Builder, Value, i64, void

Int: TypeAlias = Any  # an `int`, or an i64 `Value`; the arithmetic is written once for both


class Routine:
    """A shared function: a frozen dataclass whose fields say all that its code depends on."""

    def define(self, b: Builder) -> None:
        raise NotImplementedError

    def __call__(self, b: Builder, *arguments: Int) -> None:
        b.routine(repr(self), self.define, void, *arguments)


def ceil_div(count: Int, size: Int) -> Int:
    return (count + (size - 1)) // size


def round_up(count: Int, size: int) -> Int:
    return ceil_div(count, size) * size


def is_one(count: Int) -> bool:
    """Return whether `count` is known to be 1 while the code is being written."""
    return isinstance(count, int) and count == 1


def smaller(left: Int, right: Int) -> Int:
    for side in (left, right):
        if isinstance(side, Value):
            return side.b.min(left, right)
    return min(left, right)


def larger(left: Int, right: Int) -> Int:
    for side in (left, right):
        if isinstance(side, Value):
            return side.b.max(left, right)
    return max(left, right)


def opaque(address: Value) -> Value:
    """Return the same address, in a form whose steps LLVM cannot follow.

    Otherwise LLVM reaches the rows of a tile by a chain of additions, which is slower than the
    arithmetic that it feeds.
    """
    return address.to(i64).to(address.type)


@dataclass(frozen=True, slots=True)
class Extent:
    """The `length` of a block, which is one of `choices`."""

    length: Int
    choices: frozenset[int]

    @staticmethod
    def of(length: int) -> "Extent":
        return Extent(length, frozenset([length]))

    @staticmethod
    def up_to(length: Int, most: int) -> "Extent":
        """Return a length that, unless it is a constant, may be any from 1 to `most`."""
        is_fixed = isinstance(length, int)
        return Extent.of(length) if is_fixed else Extent(length, frozenset(range(1, most + 1)))

    @property
    def varies(self) -> bool:
        """Whether the length is symbolic. The blocks of a fixed axis have at most two lengths."""
        return len(self.choices) > 2

    def tiles(self, size: int) -> Iterator[tuple[Int, Int, int]]:
        """Yield `(first tile, count, size)` for the whole tiles, then for each ragged size."""
        whole = self.length // size
        if max(self.choices) >= size:
            yield 0, whole, size
        for rest in sorted({choice % size for choice in self.choices} - {0}):
            needed = self.length % size == rest
            yield whole, needed.to(i64) if isinstance(needed, Value) else 1, rest

    def padded(self, size: int) -> "Extent":
        return self.map(lambda length: round_up(length, size))

    def map(self, change: Callable[[Int], Int]) -> "Extent":
        return Extent(change(self.length), frozenset(map(change, self.choices)))

    def __mul__(self, other: "Extent") -> "Extent":
        choices = frozenset(x * y for x in self.choices for y in other.choices)
        return Extent(self.length * other.length, choices)


@dataclass(frozen=True, slots=True)
class Blocks:
    """An axis `total` long in blocks of `size`. The last takes in a remainder under `least`."""

    total: int
    size: int
    least: int = 1

    @staticmethod
    def even(total: int, limit: int, unit: int = 1, least: int = 1) -> "Blocks":
        """Return blocks of about equal size, a multiple of `unit` and at most about `limit`."""
        count = ceil_div(total, max(unit, limit // unit * unit))
        return Blocks(total, round_up(ceil_div(total, count), unit), least)

    def levelled(self, unit: int) -> "Blocks":
        """Return as many blocks, one `unit` smaller if the last is then at most that larger."""
        size = self.size - unit
        spare = self.total - self.count * size
        levels = self.count > 1 and 0 < spare <= unit < size
        return Blocks(self.total, size, spare + 1) if levels else self

    @property
    def count(self) -> int:
        return max(0, self.total - self.least) // self.size + 1

    @property
    def last(self) -> int:
        return self.total - (self.count - 1) * self.size

    @property
    def largest(self) -> int:
        return self.total if self.count == 1 else max(self.size, self.last)

    def start(self, index: Int) -> Int:
        return index * self.size

    def extent(self, index: Int) -> Extent:
        if self.count == 1 or self.last == self.size:
            return Extent.of(self.last)
        length = index.b.select(index == self.count - 1, self.last, self.size)
        return Extent(length, frozenset([self.size, self.last]))


@dataclass(frozen=True, slots=True)
class SymbolicBlocks(Blocks):
    """Blocks along an axis whose length is known only at run time.

    They are `size` long, or `step` if that is given, which is at most `size`.
    """

    total: Int
    step: Int = None

    @staticmethod
    def level(total: Value, limit: Int, unit: int) -> "SymbolicBlocks":
        """Return the fewest blocks of at most `limit`, in about equal multiples of `unit`."""
        size = round_up(limit, unit)
        step = round_up(ceil_div(total, total.b.max(ceil_div(total, size), 1)), unit)
        return SymbolicBlocks(total, size, step=total.b.max(step, unit))

    @property
    def _step(self) -> Int:
        return self.size if self.step is None else self.step

    @property
    def count(self) -> Int:
        return ceil_div(self.total, self._step)

    @property
    def largest(self) -> int:
        return self.size

    def start(self, index: Int) -> Int:
        return index * self._step

    def extent(self, index: Int) -> Extent:
        return Extent.up_to(smaller(self.total - self.start(index), self._step), self.size)


@contextlib.contextmanager
def each(b: Builder, count: Int) -> Iterator[Int]:
    """Emit a loop over `range(count)`, or no loop if `count` is the constant 1."""
    if is_one(count):
        yield 0
    else:
        with b.loop(count) as index:
            yield index


def unravel(index: Int, sizes: list[Int]) -> list[Int]:
    """Return the position of a row-major index, with a constant 0 wherever the size is 1."""
    position: list[Int] = []
    for size in reversed(sizes):
        position.append(0 if is_one(size) else index % size)
        index = index if is_one(size) else index // size
    return position[::-1]

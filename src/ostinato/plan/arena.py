"""Packs blocks of memory into one arena, so that those alive at the same time never overlap."""

import bisect
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from ostinato.plan.steps import ArenaSlice, aligned

Key = TypeVar("Key")


class Block(NamedTuple):
    """`size` bytes that are needed from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def pack(blocks: Mapping[Key, Block]) -> tuple[dict[Key, ArenaSlice], int]:
    """Return each block's slice of the arena, and the arena's size."""
    born, dying = defaultdict(list), defaultdict(list)
    for key, block in blocks.items():
        born[block.first].append(key)
        dying[block.last].append(key)
    heap = _Heap()
    slices: dict[Key, ArenaSlice] = {}
    for step in sorted(born.keys() | dying.keys()):
        for key in born[step]:
            size = aligned(max(blocks[key].size, 1))
            slices[key] = ArenaSlice(heap.take(size), size)
        for key in dying[step]:
            heap.release(slices[key].start, slices[key].size)
    return slices, heap.size


class _Heap:
    """A best-fit allocator, whose holes merge with their neighbours."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # (size, start), in order
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        found = bisect.bisect_left(self._holes, (size, 0))
        if found < len(self._holes):
            start = self._holes[found][1]
            end = self._fill(start)
            if start + size < end:
                self._open(start + size, end)
            return start
        start = self._start_of.get(self.size, self.size)
        if start < self.size:
            self._fill(start)
        self.size = start + size
        return start

    def release(self, start: int, size: int) -> None:
        end = start + size
        if end in self._end_of:
            end = self._fill(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._fill(start)
        self._open(start, end)

    def _open(self, start: int, end: int) -> None:
        self._end_of[start], self._start_of[end] = end, start
        bisect.insort(self._holes, (end - start, start))

    def _fill(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._holes[bisect.bisect_left(self._holes, (end - start, start))]
        return end

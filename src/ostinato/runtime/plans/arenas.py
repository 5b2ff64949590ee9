"""Working memory, which all executables share.

A run needs its arena only while it lasts. So it takes the lowest *level* that no other run has, and
each level has one block of memory, as large as the largest arena that it serves. Calls that follow
one another all use level 0; a nested or concurrent call gets the next.
"""

import array
import ctypes
import mmap
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.tensor_abi import plainly
from ostinato.ir.graph import CPU
from ostinato.plan.steps import ALIGNMENT, ArenaSlice, Ref, aligned
from ostinato.runtime.capi.python import reserve
from ostinato.runtime.machine import address

#: The symbol of a byte for each level, which says whether a run has it.
TAKEN, LEVELS = "ostinato.levels", 4096
reserve(TAKEN, LEVELS)

_HUGE_PAGE = 2 << 20
# A block grows by this much at the least, so that rising sizes do not each allocate it anew.
_GROWTH = 1.25

#: An arena in a block: the address of a tail of `(slot, value)`, and what keeps those values alive.
Placement = tuple[int, list[Any]]


@dataclass(eq=False)
class Arena:
    """The memory of one run: the plan's arena, then whatever else `reserve` adds."""

    size: int
    #: Slots that hold an address in it, with their offsets.
    addresses: dict[int, int] = field(default_factory=dict)
    #: Values in its slices, with the slots that hold them as tensors.
    tensors: dict[Ref, int] = field(default_factory=dict)
    #: The slot in which a run finds `placements` and the arena itself.
    slot: int = 0
    placements: dict[int, Placement] = field(default_factory=dict)

    def __post_init__(self) -> None:
        weakref.finalize(self, _leave, self.placements).atexit = False

    def reserve(self, size: int) -> int:
        """Add `size` bytes, and return their offset."""
        start = aligned(self.size)
        self.size = start + size
        return start

    def init_frame(self, frame: Any) -> object:
        """Put a handle to this arena in its slot of `frame`, and return the handle."""
        handle = self.placements, self
        frame[self.slot] = id(handle)
        return handle

    def place(self, level: int) -> Placement:
        """Lay the arena out in the block of a level, which the caller has taken."""
        with plainly():
            block = _block_for(level, self.size)
            storage = block.storage
            start = -storage.data_ptr() % ALIGNMENT
            tensors = [_tensor_for(storage, start, ref) for ref in self.tensors]
        words = array.array("q", [len(self.addresses) + len(tensors)])
        for slot, offset in self.addresses.items():
            words.extend((slot, storage.data_ptr() + start + offset))
        for slot, tensor in zip(self.tensors.values(), tensors):
            words.extend((slot, id(tensor)))
        block.arenas[id(self.placements)] = self.size, self.placements
        placement = self.placements[level] = address(words), [words, storage, tensors]
        return placement


class _Block:
    """The memory of one level."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.storage = torch.UntypedStorage(room + ALIGNMENT, device=CPU)
        #: The size and the placements of each arena that lies in it.
        self.arenas: dict[int, tuple[int, dict[int, Placement]]] = {}
        _ask_for_huge_pages(self.storage)


_blocks: dict[int, _Block] = {}


def _block_for(level: int, size: int) -> _Block:
    block = _blocks.get(level)
    if block is None or block.room < size:
        room, block = max(size, int(block.room * _GROWTH) if block else 0), None
        _free(level)
        block = _blocks[level] = _Block(room)
    return block


def shared_bytes() -> int:
    """Return the bytes of working memory that the process holds now."""
    return sum(block.room for block in list(_blocks.values()))


def trim(size: int) -> None:
    """Give back each block that is larger than `size`. A run that needs one makes it again."""
    for level, block in list(_blocks.items()):
        if block.room > size:
            _free(level)


def _free(level: int) -> None:
    """Drop a level's block. This is safe at any time, since a run holds its placement."""
    if block := _blocks.pop(level, None):
        for _, placements in list(block.arenas.values()):
            placements.pop(level, None)


def _leave(placements: dict[int, Placement]) -> None:
    """Forget a dead arena, and free each block that is now far larger than the others need."""
    placements.clear()
    for level, block in list(_blocks.items()):
        if block.arenas.pop(id(placements), None):
            if not any(2 * size >= block.room for size, _ in list(block.arenas.values())):
                _free(level)


def _ask_for_huge_pages(storage: torch.UntypedStorage) -> None:
    """Ask for huge pages, since each run crosses the whole arena, which overflows the TLB."""
    first = -(-storage.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    size = (storage.data_ptr() + storage.nbytes() - first) // _HUGE_PAGE * _HUGE_PAGE
    if size > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def _tensor_for(storage: torch.UntypedStorage, start: int, ref: Ref) -> Tensor:
    # Some operators copy an operand's whole storage, so each arena slice gets its own.
    slice_, type_ = ref.buffer, ref.type
    assert isinstance(slice_, ArenaSlice)
    part = storage[start + slice_.start : start + slice_.start + slice_.size]
    blank = torch.empty(0, dtype=type_.dtype, device=CPU)
    return blank.set_(part, ref.offset if type_.extent else 0, type_.sizes, type_.strides)

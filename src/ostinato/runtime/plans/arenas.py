"""Working memory, which all executables share, and which goes back when it is not needed.

A run needs its arena only while it lasts. So it takes the lowest *level* that no other run has, and
each level has one block of memory, as large as the largest arena that it serves. Calls that follow
one another all use level 0; a nested or concurrent call gets the next.

While the blocks are large, another thread *sweeps* them. It frees a block that no run has half
filled for some time, the block's *patience*. That starts short, so that a burst leaves nothing
behind. It grows if the memory is soon needed again, so that steady traffic pays no page faults.
"""

import array
import contextlib
import ctypes
import mmap
import os
import weakref
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato import housekeeping
from ostinato._torch.tensor_abi import WORD, plainly
from ostinato.ir.graph import CPU
from ostinato.plan.steps import ALIGNMENT, ArenaSlice, Ref, aligned
from ostinato.runtime.capi.python import reserve
from ostinato.runtime.machine import address

LEVELS = 4096
#: The symbols of a word for each level. The first is zero unless a run has the level, and then more
#: than the size of its arena. The second is the most that the first has been since the last sweep.
TAKEN, NEEDED = "ostinato.taken", "ostinato.needed"
_taken, _needed = (
    (ctypes.c_int64 * LEVELS).from_address(reserve(name, LEVELS * WORD)) for name in (TAKEN, NEEDED)
)

# The process keeps this much, whether or not it is needed.
_KEPT_BYTES = 16 << 20
# In seconds, the least and the most patience.
_SHORTEST, _LONGEST = 0.025, 5.0
# Patience is this many times a gap in which memory went back in vain, and this share of its age.
_PER_GAP, _PER_AGE = 4, 0.01
_HUGE_PAGE = 2 << 20
# A block grows by this much at the least, so that rising sizes do not each allocate it anew.
_GROWTH = 1.25

#: An arena in a block: the address of its room and a tail of `(slot, value)`, and what keeps those
#: values alive.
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
        room = self.size + ALIGNMENT
        with plainly():
            block = _block_for(level, room)
            storage = block.storage
            tensors = [_tensor_for(storage, ref) for ref in self.tensors]
        words = array.array("q", [room, len(self.addresses) + len(tensors)])
        for slot, offset in self.addresses.items():
            words.extend((slot, storage.data_ptr() + offset))
        for slot, tensor in zip(self.tensors.values(), tensors):
            words.extend((slot, id(tensor)))
        block.arenas[id(self.placements)] = self.placements
        placement = self.placements[level] = address(words), [words, storage, tensors]
        if (
            _blocks.get(level) is not block
        ):  # It has been freed meanwhile, and serves only this run.
            self.placements.pop(level, None)
        return placement


class _Block:
    """The memory of one level. It is a mapping of its own, since `free` may keep what it gets."""

    def __init__(self, room: int, patience: float) -> None:
        memory = mmap.mmap(-1, room, access=mmap.ACCESS_COPY)
        if room >= _HUGE_PAGE:  # Each run crosses the whole arena, which would overflow the TLB.
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
        self.storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        self.room, self.patience = room, patience
        self.made_at = self.needed_at = monotonic()
        #: The placements of each arena that lies in it.
        self.arenas: dict[int, dict[int, Placement]] = {}


class _Swept(NamedTuple):
    """What is remembered of a block that a sweep has freed."""

    room: int
    needed_at: float


_blocks: dict[int, _Block] = {}
_swept: dict[int, _Swept] = {}


def shared_bytes() -> int:
    """Return the bytes of working memory that the process holds now."""
    return sum(block.room for block in list(_blocks.values()))


def _block_for(level: int, room: int) -> _Block:
    block, patience = _blocks.get(level), _SHORTEST
    if block:
        if block.room >= room:
            return block
        room, patience, block = max(room, int(block.room * _GROWTH)), block.patience, None
        _free(level)
    if (swept := _swept.get(level)) and 2 * room >= swept.room:
        del _swept[level]
        if (gap := monotonic() - swept.needed_at) < _LONGEST:
            patience = max(patience, min(_PER_GAP * gap, _LONGEST))
    block = _blocks[level] = _Block(room, patience)
    if shared_bytes() > _KEPT_BYTES:
        housekeeping.schedule(_sweep, 0)
    return block


def _sweep() -> None:
    """Free the blocks that have run out of patience, largest first, while there is too much."""
    now, least = monotonic(), _LONGEST
    for level, block in sorted(_blocks.copy().items(), key=lambda item: -item[1].room):
        needed, _needed[level] = max(_taken[level], _needed[level]), 0
        if 2 * needed >= block.room:
            block.needed_at = now
        patience = max(block.patience, min(_PER_AGE * (block.needed_at - block.made_at), _LONGEST))
        if now - block.needed_at >= patience and shared_bytes() > _KEPT_BYTES:
            _swept[level] = _Swept(block.room, block.needed_at)
            _free(level)
        else:
            least = min(least, patience)
    if shared_bytes() > _KEPT_BYTES:
        housekeeping.schedule(_sweep, least / 2)


def _free(level: int) -> None:
    """Drop a level's block. This is safe at any time, since a run holds its placement."""
    if block := _blocks.pop(level, None):
        for placements in list(block.arenas.values()):
            placements.pop(level, None)


def _leave(placements: dict[int, Placement]) -> None:
    """Forget a dead arena."""
    for block in list(_blocks.values()):
        block.arenas.pop(id(placements), None)
    placements.clear()


def _before_fork() -> None:
    """Leave nothing to sweep. Besides, a child would keep a copy of each block that is in use."""
    if shared_bytes() > _KEPT_BYTES:
        for level in list(_blocks):
            _free(level)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


def _tensor_for(storage: torch.UntypedStorage, ref: Ref) -> Tensor:
    # Some operators copy an operand's whole storage, so each arena slice gets its own.
    slice_, type_ = ref.buffer, ref.type
    assert isinstance(slice_, ArenaSlice)
    part = storage[slice_.start : slice_.start + slice_.size]
    blank = torch.empty(0, dtype=type_.dtype, device=CPU)
    return blank.set_(part, ref.offset if type_.extent else 0, type_.sizes, type_.strides)

"""Packs blocks of symbolic size into slots of the arena, each as large as its largest block."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ostinato.ir.polynomial import Domain, typical
from ostinato.plan import arena
from ostinato.plan.arena import Block, Key
from ostinato.plan.steps import ALIGNMENT, ArenaSlice, aligned


@dataclass(slots=True)
class _Slot:
    """A stretch of the arena for blocks that are never alive together."""

    typical: int = 0
    last: int = -1
    sizes: dict[int, Any] = field(default_factory=dict)
    keys: list[Any] = field(default_factory=list)


def pack(domain: Domain, blocks: Mapping[Key, Block]) -> tuple[dict[Key, ArenaSlice], Any]:
    """Return each block's slice and the arena's size. Fixed sizes are left to `arena.pack`."""
    fixed = {key: block for key, block in blocks.items() if isinstance(block.size, int)}
    end: Any
    slices, end = arena.pack(fixed)
    slots: list[_Slot] = []
    varying = [(key, block) for key, block in blocks.items() if key not in fixed]
    for key, block in sorted(varying, key=lambda pair: pair[1].first):
        needed = typical(block.size)
        free = [slot for slot in slots if slot.last < block.first]
        # The smallest that is large enough, or else the largest.
        slot = min(free, key=lambda s: (s.typical < needed, abs(s.typical - needed)), default=None)
        if slot is None:
            slots.append(slot := _Slot())
        slot.typical, slot.last = max(slot.typical, needed), block.last
        slot.sizes[id(block.size)] = block.size
        slot.keys.append(key)
    for slot in slots:
        size: Any = ALIGNMENT
        for other in slot.sizes.values():
            size = domain.variable(room_for, size, other)
        slices.update((key, ArenaSlice(end, size)) for key in slot.keys)
        end = domain.variable(operator.add, end, size)
    return slices, domain.variable(in_steps, end) if slots else end


def in_steps(size: int) -> int:
    """Round an arena's size up by at most a sixteenth, so that many sizes share its placement."""
    step = max(ALIGNMENT, 1 << size.bit_length() >> 5)
    return -(-size // step) * step


def room_for(room: int, size: int) -> int:
    return max(room, aligned(size))

"""Where a program's buffers lie, and the tensors through which its calls see the arena."""

import array
import ctypes
import mmap
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.runtime import plainly
from ostinato.ir.graph import CPU, Type
from ostinato.ir.interpreter import conform
from ostinato.plan.steps import ALIGNMENT, Ref, Region

_HUGE_PAGE = 2 << 20


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(slots=True)
class Arena:
    """The memory of one frame: the plan's arena, then whatever else `reserve` adds."""

    size: int
    #: Slots that hold an address in it, with their offsets.
    addresses: dict[int, int] = field(default_factory=dict)
    #: Values in its regions, with the slots that hold them as tensors.
    tensors: dict[Ref, int] = field(default_factory=dict)

    def reserve(self, size: int) -> int:
        start = aligned(self.size)
        self.size = start + size
        return start

    def furnish(self, frame: array.array, storage: torch.UntypedStorage | None = None) -> list[Any]:
        """Allocate it for `frame`, or use `storage`; what is returned owns the memory."""
        with plainly():
            storage = allocate(self.size) if storage is None else storage
            start = -storage.data_ptr() % ALIGNMENT
            owners: list[Any] = [storage]
            for slot, offset in self.addresses.items():
                frame[slot] = storage.data_ptr() + start + offset
            for ref, slot in self.tensors.items():
                owners.append(_over(storage, start, ref))
                frame[slot] = id(owners[-1])
        return owners


def allocate(size: int) -> torch.UntypedStorage:
    """Memory that holds `size` aligned bytes."""
    storage = torch.UntypedStorage(size + ALIGNMENT, device=CPU)
    _ask_for_huge_pages(storage)
    return storage


def _ask_for_huge_pages(storage: torch.UntypedStorage) -> None:
    """A large arena is walked whole at each run, which with small pages overflows the TLB."""
    first = -(-storage.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    size = (storage.data_ptr() + storage.nbytes() - first) // _HUGE_PAGE * _HUGE_PAGE
    if size > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def _over(storage: torch.UntypedStorage, start: int, ref: Ref) -> Tensor:
    # Some operators copy an operand's whole storage, so each region gets its own.
    region, type_ = ref.buffer, ref.type
    assert isinstance(region, Region)
    part = storage[start + region.start : start + region.start + region.size]
    blank = torch.empty(0, dtype=type_.dtype, device=CPU)
    return blank.set_(part, ref.offset if type_.extent else 0, type_.sizes, type_.strides)


def private_copy(tensor: Tensor) -> Tensor:
    """The same sizes, strides and values in new memory."""
    sizes, strides = tensor.shape, tensor.stride()
    memory = tensor.detach().as_strided((Type.of(tensor).extent,), (1,))
    return memory.clone().as_strided(sizes, strides)


def remake(expected: Type, found: Any) -> Tensor:
    """What a call returned, as a plain tensor of the recorded type that shares nothing."""
    laid_out = conform(found, expected)
    if laid_out is not found:
        return laid_out.detach()
    return private_copy(found).as_subclass(Tensor)

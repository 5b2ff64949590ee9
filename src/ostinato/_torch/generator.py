"""Where a CPU generator keeps its lock and its Mersenne twister, found by looking at one."""

import ctypes
import functools
import struct
import sys
from dataclasses import dataclass

import torch

WORDS = 624

# Offsets within the state, which starts with the 64-bit seed.
LEFT = 8  # int32: one more than the number of words not yet used
NEXT = 16  # uint32: the index of the next word
BLOCK = 20  # the words, before tempering
SPARE = 2528  # double: the second normal of the last Box-Muller pair
HAS_SPARE = 2536  # bool
STATE_BYTES = 2544

_MUTEX = 16  # after the virtual table and the reference counts
_MUTEX_SIZES = (40, 48)
_CPU_DEVICE = b"\x00\xff"
_LONGEST_HEADER = 256


@dataclass(frozen=True, slots=True)
class GeneratorAbi:
    """Offsets from a generator's `address`."""

    mutex: int  # a pthread_mutex_t
    state: int


def address(generator: torch.Generator) -> int:
    """Return the address of the C++ generator, which all its Python wrappers share."""
    return generator._cdata  # type: ignore[attr-defined]


@functools.cache
def layout() -> GeneratorAbi | None:
    """Return the offsets, or None unless a test generator confirms every one."""
    if sys.platform != "linux":
        return None
    seed = 0x0123_4567_89AB_CDEF
    probe = torch.Generator().manual_seed(seed)
    header = ctypes.string_at(address(probe), _LONGEST_HEADER)
    # An idle mutex is all zeros, and the device follows it.
    if not any(header.startswith(bytes(size) + _CPU_DEVICE, _MUTEX) for size in _MUTEX_SIZES):
        return None
    state = header.find(struct.pack("Q", seed))
    if state < 0 or not _moves_as_expected(probe, address(probe) + state, seed):
        return None
    return GeneratorAbi(_MUTEX, state)


def _moves_as_expected(probe: torch.Generator, state: int, seed: int) -> bool:
    def read(offset: int, code: str) -> float:
        return struct.unpack(code, ctypes.string_at(state + offset, struct.calcsize(code)))[0]

    def normal() -> float:
        return torch.randn((), dtype=torch.float64, device="cpu", generator=probe).item()

    seeded = (read(LEFT, "i"), read(NEXT, "I"), read(BLOCK, "I"), read(HAS_SPARE, "B"))
    normal()
    used = 4
    drawn = (read(LEFT, "i"), read(NEXT, "I"), read(HAS_SPARE, "B"))
    return (
        seeded == (1, 0, seed & 0xFFFF_FFFF, False)
        and drawn == (WORDS + 1 - used, used, True)
        and read(SPARE, "d") == normal()
        and not read(HAS_SPARE, "B")
    )

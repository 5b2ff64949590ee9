"""Gives back the memory that LLVM leaves behind, once compiling has paused.

Most of that is its own library, of which a compile touches some 65 MB. Those pages are only
unmapped. The system keeps them for as long as it has room, so the next compile finds them at once.
"""

import ctypes
import mmap
import struct
from collections.abc import Iterator

import llvmlite.binding as llvm

from ostinato import housekeeping
from ostinato.cpu import headroom

# In seconds. The compiles of a program's first calls mostly follow one another sooner than this.
_PAUSE = 0.5
# By this time the first replay has usually freed what the recorded calls left, such as gradients.
_SETTLED = 3.0
# In ELF: a file's header, as far as the place and count of its segments; and one segment's header.
_FILE, _SEGMENT = struct.Struct("4s28xQ16xH"), struct.Struct("II8xQ8xQ16x")
_LOADED, _WRITABLE = 1, 2


def shrink_soon() -> None:
    """Note that LLVM has just been used."""
    if headroom.is_free(2 * headroom.PER_THREAD):  # The thread must not take what LLVM counts on.
        housekeeping.schedule(shrink, _PAUSE)
        housekeeping.schedule(housekeeping.trim_heap, _SETTLED)


def shrink() -> None:
    """Give the memory back now. That is safe even while another thread compiles."""
    housekeeping.trim_heap()
    advise = ctypes.CDLL(None).madvise
    for start, size in _constant_pages():
        advise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _constant_pages() -> Iterator[tuple[int, int]]:
    """Yield the address and size of each part of LLVM's library that was never writable."""
    found = (ctypes.c_size_t * 4)()  # a `Dl_info`
    if not ctypes.CDLL(None).dladdr(ctypes.CDLL(llvm.ffi.lib._name).LLVMPY_GetBufferSize, found):
        return
    base = found[1]
    magic, first, count = _FILE.unpack(ctypes.string_at(base, _FILE.size))
    headers = ctypes.string_at(base + first, count * _SEGMENT.size) if magic == b"\x7fELF" else b""
    for kind, flags, offset, size in _SEGMENT.iter_unpack(headers):
        skipped = -offset % mmap.PAGESIZE
        if kind == _LOADED and not flags & _WRITABLE and size > skipped:
            yield base + offset + skipped, (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE

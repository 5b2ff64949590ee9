"""Keeps the recorder's own small objects from costing time or memory out of proportion."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator

_TRIM_EVERY = 32 << 20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Heap:
    """Nodes lodge in the holes that freed tensors leave, so glibc cannot reuse those for others."""

    def __init__(self) -> None:
        self._allocated = 0

    def note(self, size: int) -> None:
        self._allocated += size
        if self._allocated >= _TRIM_EVERY:
            self.trim()

    def trim(self) -> None:
        """Give the holes back to the system, unless they can only be small."""
        if _trim and self._allocated >= _TRIM_EVERY // 4:
            _trim(0)
        self._allocated = 0


@contextlib.contextmanager
def without_collections() -> Iterator[bool]:
    """Says whether they were on. One would run finalisers, and scan a heap that only grows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield was_enabled
    finally:
        if was_enabled:
            gc.enable()

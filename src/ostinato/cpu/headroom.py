"""Checks for free memory before native code runs that would end the process if it found none.

LLVM aborts when an allocation fails, and OpenMP exits when it cannot start a thread.
"""

import mmap

from ostinato.diagnostics import Unsupported
from ostinato.interrupts import reraise_interrupt

#: The memory that must be free for another thread's stack, heap and work.
PER_THREAD = 256 << 20


def is_free(size: int) -> bool:
    """Return whether the process could allocate `size` more bytes. None of them is touched."""
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except (OSError, MemoryError) as error:
        reraise_interrupt(error)
        return False
    return True


def require(size: int) -> None:
    """Raise `Unsupported` unless `size` bytes are free."""
    if not is_free(size):
        raise Unsupported(
            f"compiling it needs {size >> 20} MB of free memory, and the process has less",
            advice="Raise the process's limit on memory.",
        )

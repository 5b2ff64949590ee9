"""Keeps the OpenMP runtime under torch usable after a fork.

The runtime keeps a pool of workers for each thread that has shared work. A forked child inherits
the pool but not the workers, and would wait for them for ever. So the pool is closed before a fork,
and each side opens a new one when it next has work to share.
"""

import ctypes
import sys
from pathlib import Path

import torch

from ostinato._torch.tensor_abi import word_at
from ostinato.cpu import symbols

_PAUSE_SOFT = 1  # omp_pause_soft
_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/self/stat
_TLS_MODULE = 9  # RTLD_DI_TLS_MODID
_PTHREAD_KEYS, _TLS_BYTES = 1024, 256
_POOL = 96  # the offset of `thread_pool` in a `gomp_thread`


def close_pool() -> bool:
    """End this thread's workers, and return whether the runtime could."""
    pause = symbols.find("omp_pause_resource_all")
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int)
    return pause is not None and not prototype(pause)(_PAUSE_SOFT)


def may_have_lost_workers() -> bool:
    """Whether this process is a fork, and this thread has a pool that may be older than that."""
    stat = Path("/proc/self/stat")
    if sys.platform != "linux" or not stat.exists():
        return False
    flags = int(stat.read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & _FORKED_WITHOUT_EXEC) and _has_pool()


def _has_pool() -> bool:
    """Return whether this thread has a pool of workers.

    GNU's runtime keeps a thread's state in its own TLS, and the address under a pthread key.
    """
    process, place = ctypes.CDLL(None), (ctypes.c_size_t * 2)()  # a module, and an offset
    for path in (Path(torch.__file__).parent / "lib").glob("libgomp*"):
        handle = ctypes.c_void_p(ctypes.CDLL(str(path))._handle)
        process.dlinfo(handle, _TLS_MODULE, place)
    if not place[0]:
        return True  # Another runtime, which cannot be asked.
    process.pthread_getspecific.restype = process.__tls_get_addr.restype = ctypes.c_size_t
    start = process.__tls_get_addr(place)
    filed = map(process.pthread_getspecific, range(_PTHREAD_KEYS))
    own = (address for address in filed if 0 <= address - start < _TLS_BYTES)
    return any(word_at(address + _POOL) for address in own)

"""Measures memory for the tests of leaks."""

import ctypes
import mmap
import platform
import sys
import time
from pathlib import Path

import pytest

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc's malloc")


class MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks free top".split()
    ]


def allocated_bytes():
    """The resident size would also grow as malloc reuses the holes that earlier tests left."""
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = MallocInfo
    return ask().uordblks + ask().hblkhd + 512 * sys.getallocatedblocks()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def comes_true(condition, meanwhile=lambda: time.sleep(0.01)):
    """Wait for what another thread is due to do, however slow the machine is."""
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        meanwhile()
    return condition()

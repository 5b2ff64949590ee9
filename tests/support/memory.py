"""Measures memory for the tests of leaks."""

import ctypes
import platform
import sys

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

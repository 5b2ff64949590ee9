"""Finds the functions and data of CPython, the C library and libtorch by name."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch

from ostinato.diagnostics import Unsupported
from ostinato.interrupts import reraise_interrupt

_provided: dict[str, Callable[[], int]] = {}


def provide(name: str, locate: Callable[[], int]) -> None:
    """Let code name an address that differs between processes, and so stay fit for the disk."""
    _provided[name] = locate


def reserve(name: str, size: int) -> int:
    """Provide `size` bytes of zeros, and give their address. They outlive even this module."""
    memory = ctypes.create_string_buffer(size)
    ctypes.pythonapi["Py_IncRef"](ctypes.py_object(memory))
    provide(name, lambda: ctypes.addressof(memory))
    return ctypes.addressof(memory)


def find(name: str) -> int | None:
    """The address of a symbol, or None if this process has none by that name."""
    if name in _provided:
        return _provided[name]()
    for library in _libraries():
        with contextlib.suppress(AttributeError):
            return ctypes.cast(library[name], ctypes.c_void_p).value
    return None


def address(name: str) -> int:
    found = find(name)
    if found is None:
        raise Unsupported(f"this build of Python or PyTorch does not export `{name}`")
    return found


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    libraries: list[ctypes.CDLL] = [ctypes.pythonapi]
    folder = Path(torch.__file__).parent / "lib"
    # A library also answers for those that it depends on, libm among them.
    for stem in ("torch_cpu", "torch_python"):
        for path in folder.glob(f"*{stem}.*"):
            try:
                libraries.append(ctypes.CDLL(str(path)))
            except OSError as error:
                reraise_interrupt(error)
    return libraries

"""Finds the functions and data that generated code names, in this process and in torch."""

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
    """Give a name to an address that differs between processes, so that code can be cached."""
    _provided[name] = locate


def find(name: str) -> int | None:
    """Return the address of a symbol, or None if this process has none by that name."""
    if name in _provided:
        return _provided[name]()
    for library in _libraries():
        with contextlib.suppress(AttributeError):
            return ctypes.cast(library[name], ctypes.c_void_p).value
    return None


def address(name: str) -> int:
    """Return the address of a symbol, or raise `Unsupported`."""
    found = find(name)
    if found is None:
        raise Unsupported(f"this build of Python or PyTorch does not export `{name}`")
    return found


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    """Return what is searched, in order: the process's global symbols, then torch's libraries."""
    libraries = [ctypes.CDLL(None)]
    folder = Path(torch.__file__).parent / "lib"
    # A library also answers for those that it depends on, libm among them.
    for stem in ("torch_cpu", "torch_python"):
        for path in folder.glob(f"*{stem}.*"):
            try:
                libraries.append(ctypes.CDLL(str(path)))
            except OSError as error:
                reraise_interrupt(error)
    return libraries

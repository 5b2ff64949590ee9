"""Temporary files for atomic saves, which leave nothing behind if a writer fails or is killed.

Where the system allows, a draft has no name until it is complete. Elsewhere, and for the moment
before it is moved into place, it has a hidden one. Its writer holds a lock on it, so the next save
in that folder can tell an abandoned draft from a live one, and removes it.
"""

import contextlib
import os
import platform
import re
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from typing import IO

from ostinato.interrupts import reraise_interrupt

if sys.platform != "win32":
    import fcntl

_NAME = re.compile(r"\.ostinato-([0-9a-f]{8})[0-9a-f]{8,16}\.tmp")
# Locks may not reach other machines that share the folder, so their drafts must also be this old.
_STALE_SECONDS = 24 * 3600


class Draft:
    """A new file in `folder`, which `close` removes unless it has been moved."""

    _file: IO[bytes] | None = None

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._name = os.path.join(folder, f".ostinato-{_machine()}{secrets.token_hex(8)}.tmp")
        #: A path by which this process reaches the file.
        self.address = self._name

    def open(self) -> IO[bytes]:
        _remove_abandoned(self._folder)
        if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
            with _if_possible():
                descriptor = os.open(self._folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
                self._file = open(descriptor, "wb", buffering=0)  # noqa: SIM115
                self.address = f"/proc/self/fd/{descriptor}"
        while True:
            self._file = self._file or open(self._name, "xb", buffering=0)  # noqa: SIM115
            with _if_possible():
                _lock(self._file.fileno(), wait=True)
            if os.path.exists(self.address):
                return self._file
            self._file.close()  # Another save took it for abandoned before it was locked.
            self._file = None

    def move_to(self, path: str) -> None:
        assert self._file
        if self.address != self._name:
            try:
                # Any `src_dir_fd` makes Python call linkat, which can follow the link in /proc.
                os.link(self.address, self._name, src_dir_fd=self._file.fileno())
            except OSError as error:  # Some sandboxes forbid links.
                reraise_interrupt(error)
                with open(shutil.copy(self.address, self._name), "rb") as copy:
                    os.fsync(copy.fileno())
        if sys.platform == "win32":  # Windows moves no open file.
            self._file.close()
        os.replace(self._name, path)

    def close(self) -> None:
        try:
            if self._file:
                self._file.close()
        finally:
            with _if_possible():
                os.unlink(self._name)


def _remove_abandoned(folder: str) -> None:
    names: list[str] = []
    with _if_possible():
        names = os.listdir(folder)
    for match in filter(None, map(_NAME.fullmatch, names)):
        path = os.path.join(folder, match[0])
        with _if_possible():
            is_stale = time.time() - os.path.getmtime(path) > _STALE_SECONDS
            if os.path.isfile(path) and (match[1] == _machine() or is_stale):
                if sys.platform == "win32":  # Windows removes no open file.
                    os.unlink(path)
                    continue
                with open(path, "rb") as file:
                    _lock(file.fileno(), wait=False)
                    os.unlink(path)


def _lock(descriptor: int, wait: bool) -> None:
    """Take the writer's lock, or else one that fails while a writer holds that."""
    if sys.platform != "win32":
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_SH | fcntl.LOCK_NB)


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"


@contextlib.contextmanager
def _if_possible() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reraise_interrupt(error)

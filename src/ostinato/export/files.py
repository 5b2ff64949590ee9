"""Writes a whole file or none of it, and leaves nothing behind if the writer fails or is killed.

The bytes go to a temporary file, the draft. Where the system allows, a draft has no name until it
is complete. Elsewhere, and for the moment before it is moved into place, it has a hidden one. Its
writer holds a lock on it, so the next save in that folder can find and remove an abandoned draft.
"""

import contextlib
import errno
import io
import os
import platform
import re
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, TypeAlias

from ostinato.interrupts import reraise_interrupt

if sys.platform != "win32":
    import fcntl

_NAME = re.compile(r"\.ostinato-([0-9a-f]{8})[0-9a-f]{8,16}\.tmp")
# Locks may not reach other machines that share the folder, so their drafts must also be this old.
_STALE_SECONDS = 24 * 3600

Target: TypeAlias = str | os.PathLike[str] | IO[bytes]


def write_whole(target: Target, pieces: Iterable[bytes | memoryview]) -> None:
    """Write all of `pieces`, or raise. A path keeps its old file until the new one is on disk."""
    if not isinstance(target, str | os.PathLike):
        for piece in pieces:
            _write_all(target, piece)
        return
    try:
        if os.path.exists(target) and not os.path.isfile(target):
            with open(target, "wb") as stream:  # A pipe or a device cannot be replaced.
                write_whole(stream, pieces)
        else:
            _replace(os.path.realpath(target), pieces)
    except OSError as error:
        reraise_interrupt(error)
        if error.errno is None:
            raise
        raise type(error)(error.errno, error.strerror, os.fspath(target)) from None


def _replace(path: str, pieces: Iterable[bytes | memoryview]) -> None:
    with contextlib.closing(_Draft(os.path.dirname(path))) as draft:
        file = draft.open()
        if os.path.exists(path):  # First, so that a private file's contents are never readable.
            shutil.copymode(path, draft.address)
        write_whole(file, pieces)
        os.fsync(file.fileno())
        draft.move_to(path)


def _write_all(stream: IO[bytes], piece: bytes | memoryview) -> None:
    """Write `piece` to a stream that, if it is unbuffered, may take only a part at a time."""
    rest = memoryview(piece)
    while rest:
        taken = stream.write(rest)
        if taken is None and not isinstance(stream, io.RawIOBase):
            return  # A plain object with a `write` method need not count.
        if not taken:
            raise BlockingIOError(
                errno.EAGAIN, "the stream takes no more bytes for now, so the file is incomplete"
            )
        rest = rest[taken:]


class _Draft:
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

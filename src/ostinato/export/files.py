"""Writes a whole file or none of it."""

import contextlib
import errno
import io
import os
import shutil
from collections.abc import Iterable
from typing import IO, TypeAlias

from ostinato.export.drafts import Draft
from ostinato.interrupts import reraise_interrupt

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
    with contextlib.closing(Draft(os.path.dirname(path))) as draft:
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

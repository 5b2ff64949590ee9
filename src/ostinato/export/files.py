"""Writes a whole file or none of it."""

import os
import secrets
import shutil
from collections.abc import Iterable
from typing import IO, TypeAlias

Target: TypeAlias = str | os.PathLike[str] | IO[bytes]


def write_whole(target: Target, pieces: Iterable[bytes | memoryview]) -> None:
    """A path keeps what it had until the new file is complete and on the disk."""
    if not isinstance(target, str | os.PathLike):
        for piece in pieces:
            _write_all(target, piece)
        return
    path = os.path.realpath(target)
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device cannot be replaced.
        with open(path, "wb") as stream:
            return write_whole(stream, pieces)
    temporary = os.path.join(os.path.dirname(path), f".ostinato-{secrets.token_hex(8)}.tmp")
    try:
        file = open(temporary, "xb")  # noqa: SIM115
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(target)) from None
    try:
        with file:
            write_whole(file, pieces)
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(path):
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def _write_all(stream: IO[bytes], piece: bytes | memoryview) -> None:
    """An unbuffered stream may take only part of what it is given."""
    rest = memoryview(piece)
    while rest:
        taken = stream.write(rest)
        rest = rest[len(rest) if taken is None else taken :]

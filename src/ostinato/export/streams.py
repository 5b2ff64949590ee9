"""Reads a file once from start to end, straight into the caller's memory, and hashes it."""

import contextlib
import hashlib
import io
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import IO, Any, TypeVar

from ostinato.export.fields import need
from ostinato.export.files import Target

T = TypeVar("T")

#: How many bytes are read or written at a time.
CHUNK = 4 << 20
# A file needs no buffer in between, and each read of it ends in a wait for the GIL.
_FILE_CHUNK = 16 << 20
_CUT = "it is truncated or damaged"


def begin(work: Callable[[], T], on_a_thread: bool) -> Callable[[], T]:
    """Return a function that gives the result of `work`, which a thread may start on at once.

    The compiler's threads will not do, since they may have seconds of work before this.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    if on_a_thread:
        with contextlib.suppress(RuntimeError):  # The process is at a limit, or is exiting.
            threading.Thread(target=run, name="ostinato loader", daemon=True).start()
            return outcome.result
    return work


@contextlib.contextmanager
def opened(source: Target, magic: bytes) -> Iterator[IO[bytes]]:
    """Open `source` as a stream that can seek.

    A pipe, which might never end, is read in full only if it starts with `magic`.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            source = stack.enter_context(open(source, "rb"))
        if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
            raise TypeError(f"load takes a path or a binary file, not {type(source).__name__}")
        yield source if getattr(source, "seekable", bool)() else _Spool(source, magic)


class _Spool(io.BytesIO):
    """A pipe's bytes in memory. `readinto` frees what it has passed, so it must only go forward."""

    def __init__(self, pipe: IO[bytes], magic: bytes) -> None:
        self._chunks = [_read_up_to(pipe, len(magic))]
        if self._chunks == [magic]:
            self._chunks[0] += _read_up_to(pipe, CHUNK - len(magic))
            while len(self._chunks[-1]) == CHUNK:
                self._chunks.append(_read_up_to(pipe, CHUNK))
        self._at, self._length = 0, sum(map(len, self._chunks))

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._at = max(0, (0, self._at, self._length)[whence] + offset)
        return self._at

    def read(self, count: int | None = -1, /) -> bytes:
        end = self._length if count is None or count < 0 else min(self._at + count, self._length)
        parts = []
        while self._at < end:
            index, start = divmod(self._at, CHUNK)
            parts.append(self._chunks[index][start : start + end - self._at])
            self._at += len(parts[-1])
        return b"".join(parts)

    def readinto(self, memory: Any, /) -> int:
        first, data = self._at // CHUNK, self.read(len(memory))
        memory[: len(data)] = data
        for index in range(first, self._at // CHUNK):
            self._chunks[index] = b""
        return len(data)


def _read_up_to(stream: IO[bytes], count: int) -> bytes:
    """Return `count` bytes, or fewer only at the end of the stream."""
    parts = []
    while count and (part := stream.read(count)) != b"":
        if part is None:
            raise BlockingIOError("the stream has no more bytes for now, so the file is incomplete")
        parts.append(part)
        count -= len(part)
    return b"".join(parts)


class HashingReader:
    """Reads the next `length` bytes of a stream in order, and gives their SHA-256 hash.

    The hash is of the very memory that the caller keeps, whatever happens to the file meanwhile.
    Another thread may compute it, so that memory must not change before `hexdigest`.
    """

    def __init__(self, stream: IO[bytes], length: int, has_spare_core: bool) -> None:
        self._stream, self.left = stream, length
        self._pieces: queue.SimpleQueue[bytes | memoryview | None] = queue.SimpleQueue()
        self._hash = begin(self._digest, on_a_thread=has_spare_core and length > CHUNK)

    def read(self, count: int) -> bytes:
        need(0 <= count <= self.left, _CUT)
        data = _read_up_to(self._stream, count)
        need(len(data) == count, _CUT)
        self.left -= count
        self._pieces.put(data)
        return data

    def read_into(self, memory: memoryview) -> None:
        need(len(memory) <= self.left, _CUT)
        stream, rest = self._stream, memory
        while rest:
            if isinstance(stream, io.BufferedReader | io.FileIO):
                count = stream.readinto(rest[:_FILE_CHUNK])
            elif isinstance(stream, io.BufferedIOBase):
                count = stream.readinto(rest[:CHUNK])
            else:
                data = stream.read(min(len(rest), CHUNK))
                rest[: (count := len(data))] = data
            need(count, _CUT)
            self._pieces.put(rest[:count])
            rest = rest[count:]
        self.left -= len(memory)

    def hexdigest(self) -> str:
        """Return the hash of all that has been read. Nothing can be read after this."""
        self.close()
        return self._hash()

    def close(self) -> None:
        """Let the thread end."""
        self._pieces.put(None)

    def _digest(self) -> str:
        digest = hashlib.sha256()
        while (piece := self._pieces.get()) is not None:
            digest.update(piece)
        return digest.hexdigest()

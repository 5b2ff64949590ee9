"""Keeps machine code and plans between processes, in `OSTINATO_CACHE_DIR` or the user's cache.

An empty `OSTINATO_CACHE_DIR` turns it off. No fault of the disk is an error: it costs a compile.
"""

import contextlib
import functools
import hashlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import torch

from ostinato import config
from ostinato.interrupts import interrupt_in

LIMIT_BYTES = 256 << 20
# Small entries are spread over buckets by their first byte, and each bucket keeps to its own share
# of half the limit, so that a write never has to list the whole cache. Large ones have the rest.
_BUCKETS = 256
_LARGE_BUCKET, _LARGE_BYTES = "large", 64 << 10
_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read(description: str) -> bytes | None:
    """Return what this user wrote for `description`, with these sources and versions."""
    with _IgnoringFaults():
        if name := _name(description):
            return _read(name[:2], name) or _read(_LARGE_BUCKET, name)
    return None


def write(description: str, content: bytes) -> None:
    """Store `content` under `description`, and evict old entries."""
    with _IgnoringFaults():
        name = _name(description)
        if name is None or not _runs_the_listed_sources(len(sys.modules)):
            return
        is_large = len(content) > _LARGE_BYTES
        with _opened(_LARGE_BUCKET if is_large else name[:2], create=True) as bucket:
            # A reader sees a whole entry or none. What a crash leaves ages out like an entry.
            draft = f"draft-{os.urandom(8).hex()}"
            opener = functools.partial(os.open, mode=0o600, dir_fd=bucket)
            try:
                with open(draft, "xb", opener=opener) as file:
                    file.write(_checksum(name, content) + content)
                os.replace(draft, name, src_dir_fd=bucket, dst_dir_fd=bucket)
            except BaseException:
                with _IgnoringFaults():
                    os.unlink(draft, dir_fd=bucket)
                raise
            _trim(bucket, LIMIT_BYTES // 2 // (1 if is_large else _BUCKETS))


def entries() -> dict[Path, int]:
    """Return the size of each of this user's cache files. The folder may hold other things too."""
    found: dict[Path, int] = {}
    for name in (*(f"{number:02x}" for number in range(_BUCKETS)), _LARGE_BUCKET):
        with _IgnoringFaults(), _opened(name) as bucket:
            found |= {_folder() / name / file: status.st_size for status, file in _files(bucket)}
    return found


def _read(bucket_name: str, name: str) -> bytes | None:
    with _IgnoringFaults(), _opened(bucket_name) as bucket:
        opener = functools.partial(_open_private, dir_fd=bucket)
        with open(name, "rb", opener=opener) as file:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(name, content):
                with _IgnoringFaults():
                    os.utime(file.fileno())  # the least recently used go first
                return content
    return None


class _IgnoringFaults:
    """Ignores a disk's fault, but not a timeout's `TimeoutError`, which is an `OSError` too."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, OSError) and not interrupt_in(error)


def _name(description: str) -> str | None:
    if config.cache_folder() is None or not _SOURCES:
        return None
    return hashlib.sha256(_environment() + description.encode()).hexdigest()


def _folder() -> Path:
    root = config.cache_folder()
    if root is None or not hasattr(os, "geteuid"):
        raise OSError("there is no cache")
    return root / f"code-{os.geteuid()}"


@contextlib.contextmanager
def _opened(bucket: str, create: bool = False) -> Iterator[int]:
    """Give a bucket's descriptor, through which nobody can redirect a read, write or removal."""
    folder = _folder()
    with contextlib.ExitStack() as stack:
        within = None
        for name in (folder, bucket):
            try:
                found = _open_private(name, os.O_DIRECTORY, within)
            except FileNotFoundError:
                if not create:
                    raise
                os.makedirs(folder.parent, 0o700, exist_ok=True)
                with contextlib.suppress(FileExistsError):  # Another process has just made it.
                    os.mkdir(name, 0o700, dir_fd=within)
                found = _open_private(name, os.O_DIRECTORY, within)
            stack.callback(os.close, within := found)
        yield found


def _open_private(name: Path | str, flags: int, dir_fd: int | None) -> int:
    """Open a file or folder that only this user could have written. Its contents will be run."""
    descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=dir_fd)
    status = os.fstat(descriptor)
    is_plain = stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)
    if not is_plain or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        os.close(descriptor)
        raise PermissionError(f"{name} is not this user's alone")
    return descriptor


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _files(bucket: int) -> list[tuple[os.stat_result, str]]:
    found = []
    with os.scandir(bucket) as listing:
        for entry in listing:
            with contextlib.suppress(FileNotFoundError):  # Another process may be trimming.
                if not entry.is_dir(follow_symlinks=False):
                    found.append((entry.stat(follow_symlinks=False), entry.name))
    return found


def _trim(bucket: int, room: int) -> None:
    for status, name in sorted(_files(bucket), key=lambda file: -file[0].st_mtime_ns):
        size = -(-status.st_size // _BLOCK_BYTES) * _BLOCK_BYTES
        if size > room:
            os.unlink(name, dir_fd=bucket)
        else:
            room -= size


@functools.cache
def _environment() -> bytes:
    """Return a digest of everything but the description that generated code can depend on."""
    versions = (llvmlite.__version__, llvm.llvm_version_info, torch.__version__, sys.version)
    digest = hashlib.sha256(repr((versions, llvm.get_process_triple())).encode())
    for path in _SOURCES:
        with open(path, "rb", buffering=0) as file:
            digest.update(hashlib.sha256(file.readall()).digest())
    if not _sources_are_as_imported():
        raise OSError("the package has changed since it was imported")
    return digest.digest()


@functools.lru_cache(1)
def _runs_the_listed_sources(modules: int) -> bool:
    """Check the sources again if more `modules` have been imported, which may be newer ones."""
    return _sources_are_as_imported()


def _sources_are_as_imported() -> bool:
    """Return whether no source has changed. Old code must not be cached as a new version's."""
    return all(os.stat(path).st_mtime_ns == modified for path, modified in _SOURCES.items())


def _list_sources() -> dict[str, int]:
    with _IgnoringFaults():
        paths = []
        for folder, inner, files in os.walk(config.PACKAGE_ROOT):
            inner[:] = [name for name in inner if name != "__pycache__"]
            paths += [f"{folder}/{name}" for name in files if name.endswith(".py")]
        return {path: os.stat(path).st_mtime_ns for path in sorted(paths)}
    return {}


_SOURCES = _list_sources()

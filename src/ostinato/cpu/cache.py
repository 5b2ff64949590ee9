"""Keeps machine code on disk between processes, in `OSTINATO_CACHE_DIR` or the user's cache folder.

An empty `OSTINATO_CACHE_DIR` turns it off. No fault of the disk is an error: it costs a compile.
"""

import functools
import hashlib
import os
import sys
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import torch

from ostinato import config
from ostinato.interrupts import interrupt_in

LIMIT_BYTES = 128 << 20
# Entries are spread over buckets by their first byte, and each bucket keeps to its own share of
# the limit, so that a write never has to list the whole cache.
_BUCKETS = 256
_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read(description: str) -> bytes | None:
    """Return what this user wrote for `description`, with these sources and versions."""
    with _IgnoringFaults():
        if path := _path(description):
            with path.open("rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    return None
                checksum, content = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(path, content):
                with _IgnoringFaults():
                    os.utime(path)  # the least recently used go first
                return content
    return None


def write(description: str, content: bytes) -> None:
    """Store `content` under `description`, and evict old entries."""
    with _IgnoringFaults():
        path = _path(description)
        if path is None or not _sources_are_as_imported():
            return
        for directory in reversed(path.parents[:3]):
            with _IgnoringFaults():  # The folder usually exists.
                os.makedirs(directory, 0o700)
        # A reader sees a whole entry or none. What a crash leaves behind ages out like an entry.
        draft = path.with_name(f"draft-{os.urandom(8).hex()}")
        try:
            with open(draft, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(_checksum(path, content) + content)
            os.replace(draft, path)
        except BaseException:
            with _IgnoringFaults():
                draft.unlink()
            raise
        _trim(path.parent)


class _IgnoringFaults:
    """Ignores a disk's fault, but not a timeout's `TimeoutError`, which is an `OSError` too."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, OSError) and not interrupt_in(error)


def _path(description: str) -> Path | None:
    root = config.cache_folder()
    if root is None or not _SOURCES or not hasattr(os, "geteuid"):
        return None
    name = hashlib.sha256(_environment() + description.encode()).hexdigest()
    return root / f"code-{os.geteuid()}" / name[:2] / name[2:]


def _is_private(status: os.stat_result) -> bool:
    """Return whether only this user could have written a file. Its contents will be run."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _trim(bucket: Path) -> None:
    with os.scandir(bucket) as listing:
        entries = [(entry.stat(), entry.path) for entry in listing]
    room = LIMIT_BYTES // _BUCKETS
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns, reverse=True):
        room -= -(-status.st_size // _BLOCK_BYTES) * _BLOCK_BYTES
        if room < 0:
            os.unlink(path)


@functools.cache
def _environment() -> bytes:
    """Return a digest of everything but the description that generated code can depend on."""
    versions = (llvmlite.__version__, llvm.llvm_version_info, torch.__version__, sys.version)
    digest = hashlib.sha256(repr((versions, llvm.get_process_triple())).encode())
    for path in _SOURCES:
        digest.update(hashlib.sha256(Path(path).read_bytes()).digest())
    if not _sources_are_as_imported():
        raise OSError("the package has changed since it was imported")
    return digest.digest()


def _sources_are_as_imported() -> bool:
    """Return whether no source has changed. Old code must not be cached as a new version's."""
    return all(os.stat(path).st_mtime_ns == modified for path, modified in _SOURCES.items())


def _list_sources() -> dict[str, int]:
    with _IgnoringFaults():
        paths = sorted(map(str, config.PACKAGE_ROOT.rglob("*.py")))
        return {path: os.stat(path).st_mtime_ns for path in paths}
    return {}


_SOURCES = _list_sources()

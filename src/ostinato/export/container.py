"""Reads and writes an archive's zip, which ends in a checksum. It knows nothing of graphs."""

import contextlib
import hashlib
import json
import os
import struct
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

from torch import UntypedStorage

from ostinato.export.blocks import Pieces, read_blocks
from ostinato.export.errors import ArchiveError
from ostinato.export.fields import field, need
from ostinato.export.files import Target
from ostinato.export.streams import CHUNK, HashingReader, opened
from ostinato.interrupts import reraise_interrupt

FORMAT, VERSION = "ostinato", 3
MANIFEST, TENSORS = "manifest.json", "tensors.safetensors"
#: Limits in bytes. The tensors have none but the file's own size, since nothing is compressed.
MAX_MANIFEST, MAX_DIRECTORY = 16 << 20, 1 << 20

_ZIP = b"PK\x03\x04"
#: What comes before each member: the mark, and the lengths of the name and the extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_SEAL = b"sha256:"
_DIGITS = 64

_ALTERED = "its checksum does not match, so it has been altered or damaged"
_CONVERT = """it is a TorchScript file. If you trust it, convert it under a torch that still has \
torch.jit.load:
  scripted = torch.jit.load(path)
  ostinato.trace(scripted, example_inputs).save(new_path)"""
_PICKLE = (
    "it is a pickle from torch.save, not a trace. Load it with torch.load, then trace the model"
)


class Members(NamedTuple):
    """What an archive's zip holds."""

    manifest: dict[str, Any]
    blocks: dict[str, UntypedStorage]
    others: dict[str, bytes]

    def read(self, name: str) -> bytes:
        need(name in self.others, f"it lacks {name}")
        return self.others[name]


def sealed(members: Mapping[str, bytes | Pieces]) -> Iterator[bytes | memoryview]:
    """Yield the pieces of a zip whose comment, at its very end, is the hash of all before it."""
    digest = hashlib.sha256()
    for piece in _zipped(members):
        digest.update(piece)
        yield piece
    yield digest.hexdigest().encode()


def _zipped(members: Mapping[str, bytes | Pieces]) -> Iterator[bytes | memoryview]:
    """Yield a zip as it is written, all but the digits of its comment."""
    sink: Any = _Sink()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.comment = _SEAL + b"0" * _DIGITS
        for name, data in members.items():
            info = zipfile.ZipInfo(name)
            info.file_size, pieces = data if isinstance(data, Pieces) else (len(data), [data])
            with archive.open(info, "w") as member:
                for piece in pieces:
                    member.write(piece)
                    yield from sink.pieces
                    sink.pieces.clear()
    yield b"".join(sink.pieces)[:-_DIGITS]


class _Sink:
    """A stream that keeps what it is given. It cannot seek, so `zipfile` writes in order."""

    def __init__(self) -> None:
        self.pieces: list[bytes | memoryview] = []

    def write(self, piece: bytes | memoryview) -> int:
        self.pieces.append(piece)
        return len(piece)

    def flush(self) -> None:
        pass


def unsealed(source: Target, has_spare_core: bool = True) -> Members:
    """Read an archive's members, and test its checksum. Raise `ArchiveError` if it is bad.

    With a spare core, another thread hashes a large file while this one reads it.
    """
    with blaming(source), opened(source, _ZIP) as stream:
        start = stream.tell()
        infos = _directory(stream)
        stream.seek(0, os.SEEK_END)  # Some streams return nothing from this.
        end = stream.tell() - _DIGITS
        stream.seek(start)
        with contextlib.closing(HashingReader(stream, end - start, has_spare_core)) as reader:
            members = _members(reader, infos, end)
            _skip(reader, reader.left - len(_SEAL))
            need(reader.read(len(_SEAL)) == _SEAL, _ALTERED)
            need(reader.hexdigest().encode() == stream.read(_DIGITS), _ALTERED)
        return members


@contextlib.contextmanager
def blaming(source: Target) -> Iterator[None]:
    """Turn a `ValueError` into an `ArchiveError` that names the file."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        reraise_interrupt(error)
        label = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the file"
        raise ArchiveError(f"{label} cannot be loaded: {error}") from None


def _directory(stream: IO[bytes]) -> list[zipfile.ZipInfo]:
    """Return the members of the zip that starts here, in the order in which they lie."""
    head = stream.read(len(_ZIP))
    need(head, "there is nothing to read; it is empty, or a stream that was not rewound")
    need(head == _ZIP, _PICKLE if head[:2] == b"\x80\x02" else "it is not an archive")
    try:
        with zipfile.ZipFile(_LimitedReader(stream, MAX_DIRECTORY)) as archive:
            infos = archive.infolist()
    except Exception as error:  # Damage shows as a dozen kinds of error, OSError among them.
        reraise_interrupt(error)
        raise ValueError(f"it is truncated or damaged ({str(error)[:120]})") from None
    if all(info.filename != MANIFEST for info in infos):
        names = {info.filename.partition("/")[2] for info in infos}
        need("constants.pkl" not in names, _CONVERT)
        raise ValueError(_PICKLE if "data.pkl" in names else "it is a zip file, but no trace")
    return sorted(infos, key=lambda info: info.header_offset)


class _LimitedReader:
    """A stream that refuses large reads, since `zipfile` parses a directory of any size."""

    def __init__(self, stream: IO[bytes], most: int) -> None:
        self._stream, self._most = stream, most
        self.seek, self.tell, self.seekable = stream.seek, stream.tell, stream.seekable

    def read(self, count: int = -1) -> bytes:
        need(count <= self._most, "its directory is too large")
        return self._stream.read(count)


def _members(reader: HashingReader, infos: list[zipfile.ZipInfo], end: int) -> Members:
    """Read each member. The reader's bytes stop at the position `end` of its stream."""
    manifest, blocks, others = {}, None, {}
    for info in infos:
        name, size = info.filename, info.file_size
        is_stored = info.compress_type == zipfile.ZIP_STORED and size == info.compress_size
        need(is_stored, f"{name[:80]!r} is compressed, so the file has been altered")
        _skip(reader, info.header_offset - (end - reader.left))
        mark, *lengths = _LOCAL_HEADER.unpack(reader.read(_LOCAL_HEADER.size))
        need(mark == _ZIP, "it is truncated or damaged")
        _skip(reader, sum(lengths))
        need(size <= reader.left, "its members claim more bytes than it has")
        if name == MANIFEST:
            need(size <= MAX_MANIFEST, "its manifest is too large")
            manifest = _manifest(reader.read(size))
        elif name == TENSORS:
            blocks = read_blocks(reader, size)
        else:
            others[name] = reader.read(size)
    if blocks is None:
        raise ValueError(f"it lacks {TENSORS}")
    return Members(manifest, blocks, others)


def _skip(reader: HashingReader, count: int) -> None:
    need(count >= 0, _ALTERED)
    for at in range(0, count, CHUNK):
        reader.read(min(count - at, CHUNK))


def _manifest(text: bytes) -> dict[str, Any]:
    try:
        manifest = json.loads(text)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise ValueError("its manifest is not JSON, so it has been altered or damaged") from None
    need(type(manifest) is dict and manifest.get("format") == FORMAT, "it is no trace")
    version = field(manifest, "version", int)
    newer = f"it has version {version} of the format, which is newer than this release reads"
    need(version <= VERSION, f"{newer} ({VERSION}). Upgrade ostinato")
    need(version >= 1, f"there is no version {version} of the format")
    return dict(manifest)

"""Saves and loads archives: zips of JSON, graph text and safetensors that end in a checksum."""

import contextlib
import hashlib
import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import IO, Any

import torch

from ostinato.export import tensors
from ostinato.export.conditions import Case, Condition
from ostinato.export.contents import Contents, method_of
from ostinato.export.devices import on_device
from ostinato.export.errors import ArchiveError, TraceError
from ostinato.export.fields import field, items, need
from ostinato.export.files import Target, write_whole
from ostinato.export.manifest import holds_digest, traced_from_json, traced_to_json
from ostinato.export.privacy import for_sharing
from ostinato.export.soundness import require_sound
from ostinato.export.traced_graph import TracedGraph
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.parser import parse
from ostinato.replay.philox import Philox

FORMAT, VERSION = "ostinato", 2
MANIFEST, TENSORS = "manifest.json", "tensors.safetensors"
#: Limits in bytes. The tensors have none but the file's own size, since nothing is compressed.
MAX_MANIFEST, MAX_GRAPHS, MAX_DIRECTORY = 16 << 20, 64 << 20, 1 << 20
MAX_NAME_PARTS = 64

_ZIP = b"PK\x03\x04"
_SEAL = b"sha256:"
_DIGITS = 64
_CHUNK = 1 << 20

_CONVERT = """it is a TorchScript file. If you trust it, convert it under a torch that still has \
torch.jit.load:
  scripted = torch.jit.load(path)
  ostinato.trace(scripted, example_inputs).save(new_path)"""
_PICKLE = (
    "it is a pickle from torch.save, not a trace. Load it with torch.load, then trace the model"
)


def write_archive(
    contents: Contents, target: Target, extra: Mapping[str, str | bytes], source: bool
) -> None:
    """Write the same bytes for the same contents, in the earliest version that can hold them."""
    traced_graphs = {}
    for name, traced in contents.traced_graphs.items():
        try:
            require_sound(traced)
            shared = for_sharing(_without_outsiders(traced, contents), source)
            need(parse(str(shared.graph)) == traced.graph, "its graph does not read back")
            traced_graphs[name] = shared
        except ValueError as error:
            reraise_interrupt(error)
            if name == method_of(name):  # Without a variant, a loaded trace refuses that mode.
                raise TraceError(f"`{name}` cannot be saved: {error}") from None
    if not all(type(k) is str and isinstance(v, str | bytes) for k, v in extra.items()):
        raise TypeError("_extra_files maps names to strings or bytes")
    entries, blocks = tensors.pack(contents.tensors, traced_graphs.values())
    has_digests = any(holds_digest(tree) for p in traced_graphs.values() for _, tree in p.arguments)
    rng, conditions = contents.rng, [each for p in traced_graphs.values() for each in p.cases[0]]
    manifest = {
        "format": FORMAT,
        "version": 2 if has_digests else 1,
        "name": contents.name,
        "methods": [{"name": name} | traced_to_json(p) for name, p in traced_graphs.items()],
        "tensors": entries,
        "modules": contents.modules,
        "modes": {c.operands[0]: c.answer for c in conditions if c.question == "training"},
        "rng": {"seed": rng.seed, "offset": rng.offset} if isinstance(rng, Philox) else rng,
        "extra": list(extra),
    }
    graphs = [_encoded(f"{traced.graph}\n") for traced in traced_graphs.values()]
    members = {MANIFEST: json.dumps(manifest, indent=1).encode()}
    if len(members[MANIFEST]) > MAX_MANIFEST or sum(map(len, graphs)) > MAX_GRAPHS:
        raise TraceError("the trace is too large for an archive; trace a smaller part")
    members |= {f"graphs/{at}.txt": text for at, text in enumerate(graphs)}
    members |= {f"extra/{at}": _encoded(data) for at, data in enumerate(extra.values())}
    write_whole(target, sealed(members | {TENSORS: blocks}))


def _without_outsiders(traced: TracedGraph, contents: Contents) -> TracedGraph:
    """Return `traced` with the modules outside the trace fixed in their first traced modes."""

    def split(case: Case) -> tuple[set[Condition], Case]:
        outer = {
            c for c in case if c.question == "training" and c.operands[0] in contents.outsiders
        }
        return outer, tuple(each for each in case if each not in outer)

    first = split(traced.cases[0])[0]
    cases = [inner for outer, inner in map(split, traced.cases) if outer <= first]
    return replace(traced, cases=tuple(dict.fromkeys(cases)))


def sealed(members: Mapping[str, bytes]) -> list[bytes | memoryview]:
    """Return the pieces of a zip whose comment, at its very end, is the hash of all before it."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = _SEAL + b"0" * _DIGITS
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    body = buffer.getbuffer()[:-_DIGITS]
    return [body, hashlib.sha256(body).hexdigest().encode()]


def read_archive(source: Target, device: torch.device | None) -> tuple[Contents, dict[str, bytes]]:
    """Return an archive's contents and its extra files. Raise `ArchiveError` if it is bad."""
    is_path = isinstance(source, str | os.PathLike)
    if device is not None:
        device = torch.empty(0, device=device).device
    with _opened(source) as stream, torch.inference_mode(False):
        try:
            return _read(stream, device)
        except (ValueError, RecursionError) as error:
            label = repr(os.fspath(source)) if is_path else "the file"  # type: ignore[arg-type]
            raise ArchiveError(f"{label} cannot be loaded: {error}") from None


@contextlib.contextmanager
def _opened(source: Target) -> Iterator[IO[bytes]]:
    """Open `source` as a stream that can seek, and that starts where the archive does."""
    with contextlib.ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            source = stack.enter_context(open(source, "rb"))
        if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
            raise TypeError(f"load takes a path or a binary file, not {type(source).__name__}")
        if getattr(source, "seekable", bool)() and source.tell() == 0:
            yield source
        else:
            head = source.read(len(_ZIP))
            yield io.BytesIO(head + source.read() if head == _ZIP else head)


def _read(stream: IO[bytes], device: torch.device | None) -> tuple[Contents, dict[str, bytes]]:
    archive = _Zip(stream)
    manifest = archive.manifest()
    _require_seal(stream)
    methods = items(manifest.get("methods"), dict)
    texts = [f"graphs/{at}.txt" for at in range(len(methods))]
    need(sum(map(archive.size, texts)) <= MAX_GRAPHS, "its graphs are too large")
    modules = _flags(manifest, "modules")
    # A file without cases may have been saved after a change of mode, which its trace ignored.
    modes = dict(pair for pair in _flags(manifest, "modes").items() if pair in modules.items())
    traced_graphs: dict[str, TracedGraph] = {}
    for method, text in zip(methods, texts):
        traced = traced_from_json(method, parse(archive.read(text).decode()), modes)
        require_sound(traced)
        traced_graphs[field(method, "name", str)] = on_device(traced, device) if device else traced
    need(
        set(map(method_of, traced_graphs)) <= traced_graphs.keys(), "a variant belongs to no method"
    )
    need(methods and len(traced_graphs) == len(methods), "its methods are missing or repeated")
    named = tensors.unpack(manifest.get("tensors"), archive.read(TENSORS), device)
    _require_names(named, modules)
    rng = _rng(manifest.get("rng"))
    for traced in traced_graphs.values():
        need(set(traced.state) <= named.keys(), "a tensor that its graph uses is missing")
        read = {c.operands[0] for case in traced.cases for c in case if c.question == "training"}
        need(read <= modules.keys(), "a module whose mode it reads is missing")
        need(traced.philox == isinstance(rng, Philox) or rng == "philox", "it has the wrong rng")
    names = items(manifest.get("extra"), str)
    extra = {name: archive.read(f"extra/{at}") for at, name in enumerate(names)}
    return Contents(field(manifest, "name", str), traced_graphs, named, modules, rng), extra


class _Zip:
    """A zip reader that takes only uncompressed members, so that none is larger than the file."""

    def __init__(self, stream: IO[bytes]) -> None:
        head = stream.read(len(_ZIP))
        need(head, "there is nothing to read; it is empty, or a stream that was not rewound")
        need(head == _ZIP, _PICKLE if head[:2] == b"\x80\x02" else "it is not an archive")
        length = stream.seek(0, os.SEEK_END)
        with _zip_errors():
            self._archive = zipfile.ZipFile(_LimitedReader(stream, MAX_DIRECTORY))
        self._archive.fp = stream
        self._members = {info.filename: info for info in self._archive.infolist()}
        total = sum(info.compress_size for info in self._archive.infolist())
        need(total <= length, "its members claim more bytes than it has")

    def manifest(self) -> dict[str, Any]:
        if MANIFEST not in self._members:
            names = {name.partition("/")[2] for name in self._members}
            need("constants.pkl" not in names, _CONVERT)
            raise ValueError(_PICKLE if "data.pkl" in names else "it is a zip file, but no trace")
        need(self.size(MANIFEST) <= MAX_MANIFEST, "its manifest is too large")
        try:
            manifest = json.loads(self.read(MANIFEST))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise ValueError("its manifest is not JSON") from None
        need(type(manifest) is dict and manifest.get("format") == FORMAT, "it is no trace")
        version = field(manifest, "version", int)
        newer = f"it has version {version} of the format, which is newer than this release reads"
        need(version <= VERSION, f"{newer} ({VERSION}). Upgrade ostinato")
        need(version >= 1, f"there is no version {version} of the format")
        return dict(manifest)

    def size(self, name: str) -> int:
        need(name in self._members, f"it lacks {name}")
        info = self._members[name]
        is_stored = (
            info.compress_type == zipfile.ZIP_STORED and info.file_size == info.compress_size
        )
        need(is_stored, f"{name} is compressed, so the file has been altered")
        return info.file_size

    def read(self, name: str) -> bytes:
        self.size(name)
        with _zip_errors():
            return self._archive.read(self._members[name])


class _LimitedReader:
    """A stream that refuses large reads, since `zipfile` parses a directory of any size."""

    def __init__(self, stream: IO[bytes], most: int) -> None:
        self._stream, self._most = stream, most
        self.seek, self.tell, self.seekable = stream.seek, stream.tell, stream.seekable

    def read(self, count: int = -1) -> bytes:
        need(count <= self._most, "its directory is too large")
        return self._stream.read(count)


@contextlib.contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damage shows as a dozen kinds of error, OSError among them.
        reraise_interrupt(error)
        raise ValueError(f"it is truncated or damaged ({str(error)[:120]})") from None


def _require_seal(stream: IO[bytes]) -> None:
    left = stream.seek(0, os.SEEK_END) - _DIGITS
    altered = "its checksum does not match, so it has been altered or damaged"
    stream.seek(max(0, left - len(_SEAL)))
    tail = stream.read()
    need(tail.startswith(_SEAL), altered)
    stream.seek(0)
    digest = hashlib.sha256()
    while left and (chunk := stream.read(min(left, _CHUNK))):
        digest.update(chunk)
        left -= len(chunk)
    need(digest.hexdigest().encode() == tail[len(_SEAL) :], altered)


def _flags(manifest: Mapping[str, Any], name: str) -> dict[str, bool]:
    found = field(manifest, name, dict)
    items(list(found.values()), bool)
    return found


def _require_names(named: Mapping[str, Any], modules: Mapping[str, bool]) -> None:
    need("" in modules, "its module is missing")
    for path in (*named, *filter(None, modules)):
        parts = path.split(".")
        need(all(parts) and len(parts) <= MAX_NAME_PARTS, "a name is malformed")
        need(path.rpartition(".")[0] in modules, "a name belongs to no module")
    need(not named.keys() & modules.keys(), "a tensor has the name of a module")


def _rng(found: Any) -> Philox | str | None:
    if type(found) is dict:
        return Philox(field(found, "seed", int), field(found, "offset", int))
    need(found in (None, "eager", "philox"), "its rng is unknown")
    return found


def _encoded(data: str | bytes) -> bytes:
    return data.encode(errors="backslashreplace") if isinstance(data, str) else data

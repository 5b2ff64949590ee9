"""Reads and writes blocks of memory in the safetensors format, with no copy of the whole.

The library of that name cannot read into given memory, or write to a stream.
"""

import ctypes
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ostinato.export.fields import items, need
from ostinato.export.streams import CHUNK, HashingReader

#: The dtypes that every release of safetensors knows, with its names for them.
DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
MAX_HEADER = 16 << 20

_WORD = 8
_DAMAGED = "its tensors cannot be read, so it has been altered or damaged"


class Block(NamedTuple):
    """A block to be written. `make` gives it as a contiguous tensor, once its turn has come."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    make: Callable[[], Tensor]


class Pieces(NamedTuple):
    """A file's size, and its bytes in order."""

    size: int
    pieces: Iterator[bytes | memoryview]


def write_blocks(blocks: Mapping[str, Block]) -> Pieces:
    """Return a safetensors file. The widest dtypes come first, so that each block is aligned."""
    names = sorted(blocks, key=lambda name: (-blocks[name].dtype.itemsize, name))
    entries, end = {}, 0
    for name in names:
        dtype, shape, _ = blocks[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": (start, end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _WORD)

    def pieces() -> Iterator[bytes | memoryview]:
        yield len(header).to_bytes(_WORD, "little") + header
        for name in names:
            if math.prod(blocks[name].shape):
                yield from _copied_chunks(blocks[name].make())

    return Pieces(_WORD + len(header) + end, pieces())


def _copied_chunks(tensor: Tensor) -> Iterator[memoryview]:
    """Yield copies, so that the checksums fit the file even if another thread writes the tensor."""
    for chunk in tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).split(CHUNK):
        yield chunk.to("cpu", copy=True).numpy().data


def read_blocks(reader: HashingReader, size: int) -> dict[str, UntypedStorage]:
    """Read a safetensors file of `size` bytes. Each block gets an ordinary storage of its own."""
    length = int.from_bytes(reader.read(_WORD), "little")
    need(length <= min(size - _WORD, MAX_HEADER), _DAMAGED)
    blocks, reached, total = {}, 0, size - _WORD - length
    for start, end, name in _spans(reader.read(length)):
        need(reached == start <= end <= total, _DAMAGED)
        storage = blocks[name] = UntypedStorage(end - start, device="cpu")
        reader.read_into(_memory_of(storage))
        reached = end
    need(reached == total, _DAMAGED)
    return blocks


def _spans(header: bytes) -> list[tuple[int, int, str]]:
    """Return the start, the end and the name of each block, in the file's order."""
    spans = []
    try:
        entries = json.loads(header)
        need(type(entries) is dict, _DAMAGED)
        entries.pop("__metadata__", None)
        for name, entry in zip(entries, items(list(entries.values()), dict)):
            start, end = items(entry.get("data_offsets"), int)
            spans.append((start, end, name))
    except (ValueError, RecursionError):
        raise ValueError(_DAMAGED) from None
    return sorted(spans)


def _memory_of(storage: UntypedStorage) -> memoryview:
    """Return a view that keeps `storage` alive. One made by NumPy would forbid resizing it."""
    array: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    array.owner = storage
    return memoryview(array).cast("B") if storage.nbytes() else memoryview(b"")

"""Named tensors as safetensors, with their ties, strides and shared memory."""

from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ostinato.export.contents import ROLES
from ostinato.export.errors import TraceError
from ostinato.export.fields import field, items, need
from ostinato.ir.graph import Type
from ostinato.ir.parser import DTYPES
from ostinato.ir.printer import show_dtype
from ostinato.ir.sizes import extent

Named = dict[str, tuple[str, Tensor]]

# Every release of safetensors knows these. Others are stored as bytes.
_COMMON = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool}
_COMMON |= {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}
_ALIGNMENT = 16


def pack(named: Named) -> tuple[list[dict[str, Any]], bytes]:
    """An entry for each distinct tensor, and a file with a block for each piece of memory."""
    entries: dict[int, dict[str, Any]] = {}
    sharing: dict[Any, list[tuple[dict[str, Any], Tensor]]] = {}
    for name, (role, tensor) in named.items():
        if id(tensor) not in entries:
            data = _data(name, tensor)
            entry = entries[id(tensor)] = {
                "names": {},
                "dtype": show_dtype(data.dtype),
                "sizes": list(data.shape),
                "strides": list(data.stride()),
                "device": str(data.device),
                "requires_grad": tensor.requires_grad,
            }
            key = (data.device, data.untyped_storage().data_ptr()) if data.numel() else name
            sharing.setdefault(key, []).append((entry, data))
        entries[id(tensor)]["names"][name] = role
    blocks = dict(map(_block, sharing.values()))
    return list(entries.values()), safetensors.torch.save(blocks)


def unpack(entries: Any, raw: bytes, device: torch.device | None) -> Named:
    try:
        blocks = safetensors.torch.load(raw)
    except Exception as error:
        raise ValueError(f"its tensors cannot be read ({error})") from None
    placed: dict[tuple[str, torch.device], Tensor] = {}
    named: Named = {}
    for entry in items(entries, dict):
        block, target = field(entry, "block", str), device or _device(field(entry, "device", str))
        need(block in blocks, "a tensor's memory is missing")
        if (block, target) not in placed:
            placed[block, target] = _bytes(blocks[block]).to(target, copy=True)
        tensor, names = _view(entry, placed[block, target]), field(entry, "names", dict)
        requires_grad = field(entry, "requires_grad", bool)
        need(tensor.is_floating_point() or tensor.is_complex() or not requires_grad, "a bad tensor")
        if "parameter" in names.values():
            tensor = nn.Parameter(tensor, requires_grad)
        for name, role in names.items():
            need(role in ROLES and name not in named, "a tensor has a bad role or name")
            named[name] = role, tensor.requires_grad_(requires_grad)
    return named


def _data(name: str, tensor: Tensor) -> Tensor:
    if Type.of(tensor).opaque or tensor.is_meta:
        kind = "on the meta device" if tensor.is_meta else "sparse, nested or quantised"
        raise TraceError(f"`{name}` is {kind}, but an archive holds only dense tensors with data")
    return tensor.detach().resolve_conj().resolve_neg()


def _block(members: list[tuple[dict[str, Any], Tensor]]) -> tuple[str, Tensor]:
    """Only the span that the tensors cover is stored. A lone, plain one keeps its form."""
    first = members[0][1]
    name = "tensor:" + next(iter(members[0][0]["names"]))
    starts = [int(data.storage_offset()) * data.itemsize for _, data in members]
    if not first.numel() or (len(members) == 1 and first.is_contiguous()):
        low, block = starts[0], first if first.dtype in _COMMON else _bytes(first)
    else:
        ends = [at + Type.of(data).extent * data.itemsize for at, (_, data) in zip(starts, members)]
        low = min(starts) // _ALIGNMENT * _ALIGNMENT
        block = first.new_empty(0, dtype=torch.uint8)
        block.set_(first.untyped_storage(), low, (max(ends) - low,), (1,))
    for start, (entry, data) in zip(starts, members):
        entry.update(block=name, offset=(start - low) // data.itemsize)
    return name, block.cpu().contiguous()


def _bytes(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _view(entry: Mapping[str, Any], memory: Tensor) -> Tensor:
    dtype, offset = DTYPES.get(field(entry, "dtype", str)), field(entry, "offset", int)
    sizes, strides = items(entry.get("sizes"), int), items(entry.get("strides"), int)
    need(dtype and not str(dtype).startswith("torch.q"), "a tensor has an unknown dtype")
    assert dtype is not None
    need(len(sizes) == len(strides) <= 64, "a tensor's sizes and strides differ in number")
    need(all(0 <= n < 2**62 for n in (*sizes, *strides, offset)), "a tensor has a bad size")
    end = (offset + extent(sizes, strides)) * dtype.itemsize
    need(end <= memory.numel(), "a tensor reaches beyond its memory")
    try:
        return memory.new_empty(0, dtype=dtype).set_(
            memory.untyped_storage(), offset, sizes, strides
        )
    except RuntimeError as error:
        raise ValueError(f"a tensor has a bad layout ({error})") from None


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except Exception:
        raise ValueError(
            f"it has tensors on {name[:40]!r}, which this machine lacks; pass map_location"
        ) from None

"""Saves and loads named tensors as blocks of memory, with their ties, strides and shared memory."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from ostinato.export.blocks import DTYPE_NAMES, Block
from ostinato.export.contents import ROLES
from ostinato.export.errors import TraceError
from ostinato.export.fields import field, items, need
from ostinato.export.reach import Part, needed_parts
from ostinato.export.traced_graph import TracedGraph
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import Type
from ostinato.ir.parser import DTYPES
from ostinato.ir.printer import show_dtype
from ostinato.ir.sizes import extent

Named = dict[str, tuple[str, Tensor]]


class _Member(NamedTuple):
    """A distinct tensor, its entry in the manifest, and the parts of it that are stored."""

    entry: dict[str, Any]
    data: Tensor
    parts: list[Part]


def pack(
    named: Named, graphs: Collection[TracedGraph]
) -> tuple[list[dict[str, Any]], dict[str, Block]]:
    """Return an entry for each distinct tensor, and a block for each run of memory.

    A buffer that `state_dict` leaves out is left out here too, unless a graph uses it.
    """
    used = {id(named[name][1]) for traced in graphs for name in traced.state}
    named = {
        name: (role, tensor)
        for name, (role, tensor) in named.items()
        if role != "constant" or id(tensor) in used
    }
    dense = {name: (role, _data(name, tensor)) for name, (role, tensor) in named.items()}
    needed = needed_parts(dense, graphs)
    members: dict[int, _Member] = {}
    for name, (role, tensor) in named.items():
        data = dense[name][1]
        entry = {
            "names": {},
            "dtype": show_dtype(data.dtype),
            "sizes": list(data.shape),
            "strides": list(data.stride()),
            "device": str(data.device),
            "requires_grad": tensor.requires_grad,
        }
        member = members.setdefault(id(tensor), _Member(entry, data, []))
        member.entry["names"][name] = role
        # The graph's views of a lazily conjugated tensor are not of this copy.
        is_copy = tensor.is_conj() or tensor.is_neg()
        member.parts.extend([Part.of(Type.of(data))] if is_copy else needed[name])
    blocks = dict(map(_block, _sharing_memory(list(members.values()))))
    return [member.entry for member in members.values()], blocks


def unpack(
    entries: Any, blocks: Mapping[str, UntypedStorage], device: torch.device | None
) -> Named:
    """Return the tensors that `pack` stored, on `device` if one is given."""
    placed: dict[tuple[str, torch.device], Tensor] = {}
    named: Named = {}
    is_frozen: dict[str, bool] = {}  # by block
    for entry in items(entries, dict):
        block, target = field(entry, "block", str), device or _device(field(entry, "device", str))
        need(block in blocks, "a tensor's memory is missing")
        if (block, target) not in placed:
            memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(blocks[block])
            placed[block, target] = memory.to(target)
        tensor, names = _view(entry, placed[block, target]), field(entry, "names", dict)
        requires_grad = field(entry, "requires_grad", bool)
        need(tensor.is_floating_point() or tensor.is_complex() or not requires_grad, "a bad tensor")
        if "parameter" in names.values():
            tensor = nn.Parameter(tensor, requires_grad)
        for name, role in names.items():
            need(role in ROLES and name not in named, "a tensor has a bad role or name")
            is_apart = is_frozen.setdefault(block, role == "frozen") == (role == "frozen")
            need(is_apart, "a frozen weight shares memory with a tensor that can be written")
            named[name] = role, tensor.requires_grad_(requires_grad)
    return named


def _data(name: str, tensor: Tensor) -> Tensor:
    if Type.of(tensor).opaque or tensor.is_meta:
        kind = "on the meta device" if tensor.is_meta else "sparse, nested or quantised"
        raise TraceError(f"`{name}` is {kind}, but an archive holds only dense tensors with data")
    return tensor.detach().resolve_conj().resolve_neg()


def _sharing_memory(members: list[_Member]) -> list[list[_Member]]:
    """Group tensors whose storages overlap, as distinct ones over one NumPy array can."""

    def span(member: _Member) -> tuple[str, int, int]:
        storage = member.data.untyped_storage()
        return str(storage.device), storage.data_ptr(), storage.data_ptr() + storage.nbytes()

    leaders: dict[int, int] = {}
    leader, reached = 0, ("", 0)
    for member in sorted((each for each in members if each.data.numel()), key=span):
        device, start, end = span(member)
        if (device, start) >= reached:
            leader = id(member)
        leaders[id(member)], reached = leader, max(reached, (device, end))
    groups: dict[int, list[_Member]] = {}
    for member in members:
        groups.setdefault(leaders.get(id(member), id(member)), []).append(member)
    return list(groups.values())


def _block(members: list[_Member]) -> tuple[str, Block]:
    """Return the span that the tensors cover, with zeros outside their parts, and its name.

    A lone, plain tensor keeps its form.
    """
    entry, first, parts = members[0]
    name = "tensor:" + next(iter(entry["names"]))
    is_plain = len(members) == 1 and first.is_contiguous() and Part.of(Type.of(first)) in parts
    if is_plain or not first.numel():
        entry.update(block=name, offset=0)
        if first.dtype in DTYPE_NAMES:
            return name, Block(first.dtype, tuple(first.shape), lambda: first)
        return name, Block(torch.uint8, (first.nbytes,), lambda: first)
    tensors = [member.data for member in members]
    widest, low = max(tensors, key=Tensor.element_size), min(map(Tensor.data_ptr, tensors))
    low -= (low - widest.data_ptr()) % widest.itemsize
    high = max(data.data_ptr() + Type.of(data).extent * data.itemsize for data in tensors)
    for entry, data, _ in members:
        start = data.data_ptr() - low
        if start % data.itemsize:
            raise TraceError(
                f"`{next(iter(entry['names']))}` shares memory with a tensor whose elements lie "
                "across its own, which an archive cannot hold. Clone one of them."
            )
        entry.update(block=name, offset=start // data.itemsize)
    return name, Block(torch.uint8, (high - low,), lambda: _gathered(members, low, high))


def _gathered(members: list[_Member], low: int, high: int) -> Tensor:
    """Return the bytes between two addresses, with zeros outside the members' parts."""
    block = members[0].data.new_zeros(high - low, dtype=torch.uint8)
    for _, data, parts in members:
        memory = block.new_empty(0).set_(data.untyped_storage())
        for sizes, strides, offset in parts:
            there = int(data.storage_offset()) * data.itemsize + offset
            source = memory.as_strided(sizes, strides, there)
            block.as_strided(sizes, strides, data.data_ptr() - low + offset).copy_(source)
    return block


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
        reraise_interrupt(error)
        raise ValueError(f"a tensor has a bad layout ({error})") from None


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except Exception as error:
        reraise_interrupt(error)
        raise ValueError(
            f"it has tensors on {name[:40]!r}, which this machine lacks; pass map_location"
        ) from None

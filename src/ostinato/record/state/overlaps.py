"""Turns inputs that share written memory into views of one input."""

from dataclasses import replace

import numpy
import torch
from torch import Tensor

from ostinato._torch.opaque import parts_of
from ostinato._torch.recording import storage_of
from ostinato.diagnostics import Unsupported
from ostinato.ir import recipe as r
from ostinato.ir.evaluator import span
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.record.aliases import Memory
from ostinato.record.state.guards import Guards
from ostinato.record.state.walk import Walk


def separate(
    graph: Graph, slots: dict[Value, r.Slot], memory: Memory, guards: Guards
) -> tuple[Graph, dict[Value, r.Slot]]:
    """Return a graph whose written inputs overlap no others, and its inputs' slots. Guard that."""
    slots, written = dict(slots), set(memory.written)
    homes: dict[Value, tuple[Value, int]] = {}
    for group in overlapping(memory):
        first = group[0]
        tensors = [memory.inputs[value] for value in group]
        if len({(tensor.dtype, storage_of(tensor)) for tensor in tensors}) > 1:
            raise Unsupported(
                "it writes memory that it was also given under another dtype or storage"
            )
        start, size = memory.storages[first].start, first.type.dtype.itemsize
        offsets = tuple((memory.storages[value].start - start) // size for value in group)
        count = max(at + value.type.extent for at, value in zip(offsets, group))
        whole = Value(Type(first.type.dtype, (count,), (1,), first.type.device))
        homes |= {value: (whole, at) for value, at in zip(group, offsets)}
        members = [slots.pop(value) for value in group]
        label = " and ".join(guards.labels[slot] for slot in members)
        guards.require(f"the overlap of {label}", _offsets, offsets, *members)
        slot = slots[whole] = guards.apply(label, _spanning, members[0], guards.known(label, count))
        guards.steps.append(r.TensorIs(slot, Tensor, whole.type, False, tensors[0].is_inference()))
        written.add(whole)
    tensors_in = {v: slot for v, slot in slots.items() if not (v.type.number or v.type.opaque)}
    changed = tuple(slot for value, slot in tensors_in.items() if value in written)
    if changed and len(tensors_in) > 1:
        others = tuple(slot for value, slot in tensors_in.items() if value not in written)
        guards.steps.append(r.Apart(changed, others))
    for value in memory.inputs if changed else ():
        if value.type.opaque:
            _guard_parts(guards, slots[value], memory.inputs[value], changed, memory)
    return (_with_views(graph, homes, tuple(slots)) if homes else graph), slots


def _guard_parts(
    guards: Guards, slot: r.Slot, sparse: Tensor, written: tuple[r.Slot, ...], memory: Memory
) -> None:
    """Guard that a sparse input holds none of the memory that the call writes."""
    label = guards.labels[slot]
    if _shares_memory(sparse, *(memory.inputs[v] for v in memory.written & memory.inputs.keys())):
        raise Unsupported(f"it writes to memory that the sparse tensor {label} shares")
    guards.require(f"whether {label} shares written memory", _shares_memory, False, slot, *written)


def _shares_memory(sparse: Tensor, *dense: Tensor) -> bool:
    parts = [_storage_span(part) for part in parts_of(sparse)]
    spans = map(_storage_span, dense)
    return any(first < high and low < last for first, last in spans for low, high in parts)


def _storage_span(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return (first := storage.data_ptr()), first + storage.nbytes()


def require_no_array_written(walk: Walk, memory: Memory) -> None:
    """Refuse a write to a NumPy array's memory, as its guard holds only the earlier contents."""
    for tracked in walk.instances_of(numpy.ndarray):
        if tracked.read:
            low, high = numpy.lib.array_utils.byte_bounds(tracked.thing)
            spans = (_span_of(memory, value) for value in memory.written & memory.inputs.keys())
            if any(first < high and low < last for first, last in spans):
                reason = f"it writes to memory that the array {tracked.path} shares"
                raise walk.refusal(tracked, reason)


def overlapping(memory: Memory) -> list[list[Value]]:
    """Return the groups of overlapping inputs that include a written one, in memory order."""
    runs: list[list[Value]] = []
    end = 0
    spans = [(*_span_of(memory, value), n, value) for n, value in enumerate(memory.addresses)]
    for first, last, _, value in sorted(s for s in spans if s[0] != s[1]):
        if first >= end:
            runs.append([])
        runs[-1].append(value)
        end = max(end, last)
    return [run for run in runs if len(run) > 1 and not memory.written.isdisjoint(run)]


def _span_of(memory: Memory, value: Value) -> tuple[int, int]:
    first = memory.addresses[value]
    return first, first + value.type.extent * value.type.dtype.itemsize


def _offsets(*tensors: Tensor) -> tuple[int, ...] | None:
    if any(storage_of(tensor) != storage_of(tensors[0]) for tensor in tensors):
        return None
    return tuple((span(t)[0] - span(tensors[0])[0]) // t.element_size() for t in tensors)


def _spanning(first: Tensor, count: int) -> Tensor:
    return first.detach().as_strided((count,), (1,))


def _with_views(
    graph: Graph, homes: dict[Value, tuple[Value, int]], inputs: tuple[Value, ...]
) -> Graph:
    """Return `graph` with each input in `homes` made a view of a new input, at an offset."""
    new = {value: Value(value.type, whole, at) for value, (whole, at) in homes.items()}
    as_strided = torch.ops.aten.as_strided.default
    nodes = [
        Node(as_strided, (view.root, view.type.sizes, view.type.strides, view.offset), (view,))
        for view in new.values()
    ]

    def moved(value: Value) -> Value:
        if value not in new and value.base in homes:
            whole, at = homes[value.base]
            if value.type.dtype != whole.type.dtype:
                raise Unsupported("it reinterprets the dtype of inputs that overlap")
            new[value] = replace(value, base=whole, offset=value.offset + at)
        return new.get(value, value)

    for node in graph.nodes:
        results = tuple(result and moved(result) for result in node.results)
        nodes.append(replace(node.with_operands(moved), results=results))
    return Graph(inputs, tuple(nodes), tuple(map(moved, graph.outputs)))

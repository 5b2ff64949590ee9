"""The reference interpreter of a recipe: runs its guards and effects in Python."""

import gc
import struct
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from typing import Any

import torch

from ostinato._torch.recording import is_transformed, is_zero_tensor
from ostinato.interrupts import reraise_interrupt
from ostinato.ir import recipe as r
from ostinato.ir.graph import Type


def start(recipe: r.Recipe, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the slots as they are before the first step."""
    return [args, kwargs, *[r.ABSENT] * (recipe.slots - 2)]


def first_miss(steps: Iterable[r.Step], slots: list[Any]) -> r.Step | None:
    """Run guards in order, and return the first that misses, if any."""
    for step in steps:
        try:
            if not run_step(step, slots):
                return step
        except Exception as error:
            reraise_interrupt(error)
            if not isinstance(step, r.Apply):
                raise
            return step
    return None


def run_step(step: Any, slots: list[Any]) -> bool:
    """Fill the step's slots, and return whether the step passed. Common kinds come first."""
    kind = type(step)
    if kind is r.Is:
        return slots[step.of] is step.value
    if kind is r.Equals:
        return equals(slots[step.of], step.value)
    if kind is r.TypeIs:
        return type(slots[step.of]) is step.kind
    if kind is r.Known:
        slots[step.out] = step.value
    elif kind is r.Attribute:
        slots[step.out] = attribute(slots[step.of], step.descriptor)
    elif kind is r.Namespace:
        slots[step.out] = namespace(slots[step.of])
    elif kind is r.Entries:
        found = slots[step.of]
        keys, values = list(dict.keys(found)), list(dict.values(found))
        return _fill(slots, step.keys, keys) and _fill(slots, step.values, values)
    elif kind is r.Fields:
        found = slots[step.of]
        if _watched_in(found, step.watched) != set(step.keys):
            return False
        _fill(slots, step.outs, [dict.__getitem__(found, key) for key in step.keys])
    elif kind is r.Items:
        return _fill(slots, step.outs, items(slots[step.of]))
    elif kind is r.Apply:
        slots[step.out] = step.function(*[slots[arg] for arg in step.args])
    elif kind is r.Pack:
        slots[step.out] = step.kind(slots[item] for item in step.items)
    elif kind is r.Same:
        return slots[step.of] is slots[step.other]
    elif kind is r.Distinct:
        return len({id(slots[slot]) for slot in step.slots}) == len(step.slots)
    elif kind is r.TensorIs:
        return tensor_is(slots[step.of], step)
    else:
        return apart([slots[s] for s in step.written], [slots[s] for s in step.read])
    return True


def _watched_in(mapping: Any, watched: frozenset[Any]) -> Set[Any]:
    """Return the watched keys that a dict has. Its own are hashed only if that runs no code."""
    keys = dict.keys(mapping)
    is_quicker = len(keys) < len(watched) and set(map(type, keys)) <= {str}
    return watched.intersection(keys) if is_quicker else keys & watched


def attribute(owner: Any, descriptor: Any) -> Any:
    """Return what `descriptor` gives for `owner`, or `ABSENT`."""
    try:
        return descriptor.__get__(owner, type(owner))
    except (AttributeError, ValueError):
        return r.ABSENT


def namespace(owner: Any) -> dict[str, Any]:
    """Return the real `__dict__` of an object or a class, bypassing its own attribute lookup."""
    if issubclass(type(owner), type):  # A class shows only a proxy of its dict.
        return gc.get_referents(type.__dict__["__dict__"].__get__(owner))[0]
    return object.__getattribute__(owner, "__dict__")


def items(sequence: Any) -> list[Any]:
    """Return the items of a list or tuple, bypassing any `__iter__` of a subclass."""
    kind: Any = list if issubclass(type(sequence), list) else tuple
    return list(kind.__iter__(sequence))


def equals(found: Any, expected: Any) -> bool:
    """Return whether two constants have one type and value. Floats compare bit for bit."""
    if type(found) is not type(expected):
        return False
    if isinstance(expected, float):
        return struct.pack("d", found) == struct.pack("d", expected)
    return bool(found == expected)


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is strided, with real memory, no lazy bits and no transform."""
    type_ = Type.of(tensor)
    unusual = type_.opaque or type_.conj or type_.neg
    return not (unusual or is_transformed(tensor) or is_zero_tensor(tensor))


def tensor_is(found: Any, step: r.TensorIs) -> bool:
    """Return whether `found` is a plain tensor that matches the guard `step`."""
    kind: Any = type(found)
    if kind is not step.kind or not is_plain(found):
        return False
    type_ = Type.of(found)
    if step.symbolic and found.dim() == len(step.type.sizes):
        type_ = replace(type_, sizes=step.type.sizes, strides=step.type.strides)
    actual = type_, found.requires_grad, found.is_inference()
    return actual == (step.type, step.requires_grad, step.inference)


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the addresses of a tensor's first byte and of the one after its last."""
    first = tensor.data_ptr()
    return first, first + Type.of(tensor).extent * tensor.element_size()


def apart(written: Sequence[torch.Tensor], read: Sequence[torch.Tensor]) -> bool:
    """Return whether the span of each written tensor is disjoint from that of every other."""
    spans = [(*span(t), is_written) for is_written, ts in enumerate((read, written)) for t in ts]
    any_end = written_end = 0
    for first, end, is_written in sorted(s for s in spans if s[0] != s[1]):
        if first < (any_end if is_written else written_end):
            return False
        any_end = max(any_end, end)
        written_end = max(written_end, end) if is_written else written_end
    return True


def _fill(slots: list[Any], outs: Sequence[r.Slot], values: Sequence[Any]) -> bool:
    if len(outs) != len(values):
        return False
    for out, value in zip(outs, values):
        slots[out] = value
    return True

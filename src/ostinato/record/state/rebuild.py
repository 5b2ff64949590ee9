"""The steps by which a replay rebuilds the objects that the call returned or stored."""

import collections
import enum
import functools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import recording as private
from ostinato._torch.tensor_abi import counter_of
from ostinato.diagnostics import Unsupported
from ostinato.ir import recipe as r
from ostinato.ir.evaluator import attribute, namespace
from ostinato.ir.graph import Value
from ostinato.record.operators import Operators
from ostinato.record.scalars import numbers
from ostinato.record.scalars.symbolic import SYMBOLS
from ostinato.record.state import kinds
from ostinato.record.state.guards import Guards
from ostinato.record.state.kinds import ATOM, TUPLE, Kind
from ostinato.record.state.tracked import (
    GRAD,
    TrackedObject,
    dict_base,
    elements,
    entries,
    list_base,
)

_AS_STRIDED = torch.ops.aten.as_strided.default
_FILLED = (object, types.SimpleNamespace, types.CellType)
_WRAPPED = ("__qualname__", "__module__", "__doc__", "__annotations__")
#: C types that are made from these attributes of theirs.
_CONSTRUCTED: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    types.MethodType: ("__func__", "__self__"),
}


class Rebuilder:
    """Builds the `steps` that run after the graph, and collects the `outputs` that they need."""

    def __init__(
        self, guards: Guards, operators: Operators, inputs: dict[TrackedObject, Value]
    ) -> None:
        self.guards, self.operators, self.memory = guards, operators, operators.memory
        self.steps: list[r.Known | r.Apply | r.Pack] = []
        #: Each output's value, its slot, and the real tensor or number.
        self.outputs: list[tuple[Value, r.Slot, Any]] = []
        self._numbers = {value: guards.slots[tracked] for tracked, value in inputs.items()}
        self._made: dict[int, r.Slot | None] = {
            id(tracked.shown): slot
            for tracked, slot in guards.slots.items()
            if tracked.kind is not ATOM and (tracked.kind is not TUPLE or tracked.whole)
        }
        self._alive: list[Any] = []  # so that no id is used twice
        self._relatives: dict[Value, list[Tensor]] = {}
        self._inference = torch.is_inference_mode_enabled()

    def known(self, value: Any) -> r.Slot:
        self.steps.append(r.Known(self.guards.new_slot(), value))
        return self.steps[-1].out

    def apply(self, function: Callable[..., Any], *args: r.Slot) -> r.Slot:
        self.steps.append(r.Apply(self.guards.new_slot(), function, args))
        return self.steps[-1].out

    def pack(self, kind: type, things: Any) -> r.Slot:
        items = tuple(self.slot_for(thing) for thing in things)
        self.steps.append(r.Pack(self.guards.new_slot(), kind, items))
        return self.steps[-1].out

    def set_entry(self, mapping: Any, slot: r.Slot, key: Any, value: Any) -> None:
        function = operator.setitem if type(mapping) is dict else dict_base(mapping).__setitem__
        self.apply(function, slot, self.slot_for(key), self.slot_for(value))

    def output(self, value: Value, real: Any) -> r.Slot:
        """Return the slot of a new output of the graph, which gives `real` in a replay."""
        if value.shifts and _can_follow(value, real):
            return self._moving(value, real)
        if value.shifts:
            self.operators.pin_positions(value.root)
            value = self.memory.fixed_view(real, value.root)
        self.outputs.append((value, self.guards.new_slot(), real))
        return self.outputs[-1][1]

    def _moving(self, view: Value, real: Tensor) -> r.Slot:
        """Make a view whose position changes, from outputs for its whole root and its indices."""
        root, type_ = view.root, view.type
        whole = Value(root.type, root)
        self.memory.tape.call(_AS_STRIDED, (root, root.type.sizes, root.type.strides, 0), [whole])
        now = dict(self.memory.storages[root].positions)
        indices = [self._number_output(shift.index, now[shift.index]) for shift in view.shifts]
        steps = tuple(shift.step for shift in view.shifts)
        layout = self.known((type_.sizes, type_.strides, view.offset, steps))
        is_view = self.known(private.is_view(real))
        return self.apply(_moved, self.output(whole, real), layout, is_view, *indices)

    def slot_for(self, thing: Any) -> r.Slot:
        """Return the slot that holds `thing` in a replay, adding the steps that make it."""
        if numbers.is_number(thing):
            return self._number(thing)
        if type(thing) in SYMBOLS:  # A symbolic size, which `sizes/guarded.py` computes.
            return self.known(thing)
        if id(thing) not in self._made:
            self._alive.append(thing)
            self._made[id(thing)] = None
            self._made[id(thing)] = self._make(thing)
        slot = self._made[id(thing)]
        if slot is None:
            raise Unsupported(f"it makes a {type(thing).__name__} that contains itself")
        return slot

    def _number(self, number: Any) -> r.Slot:
        value, real = numbers.value_of(number), numbers.real(number)
        return self.known(real) if value is None else self._number_output(value, real)

    def _number_output(self, value: Value, real: Any) -> r.Slot:
        if value not in self._numbers:
            slot = self.output(value, real)
            self._numbers[value] = (
                slot if type(real) in (int, float) else self.apply(type(real), slot)
            )
        return self._numbers[value]

    def _make(self, thing: Any) -> r.Slot:
        kind, base = kinds.kind_of(thing), kinds.native_base(type(thing))
        if any(thing is made for made, _ in self.memory.generators.values()):
            kind = Kind.UNKNOWN
        if kind in (Kind.ATOM, Kind.INERT, Kind.CLASS, Kind.MODULE) or isinstance(thing, enum.Enum):
            return self.known(thing)
        if kind is Kind.TENSOR:
            return self._with_attributes(thing, self._tensor(thing))
        if type(thing) in (tuple, list):
            return self.pack(type(thing), thing)
        if kind is Kind.TUPLE:
            items, own = self.pack(tuple, elements(thing)), self.known(type(thing))
            if base is not tuple:
                return self.apply(type(thing), items)
            return self._with_attributes(thing, self.apply(tuple.__new__, own, items))
        if kind is Kind.FUNCTION:
            return self._function(thing)
        if type(thing) in _CONSTRUCTED:
            parts = [self.slot_for(getattr(thing, name)) for name in _CONSTRUCTED[type(thing)]]
            return self.apply(type(thing), *parts)
        if type(thing) in (set, frozenset):
            return self.apply(type(thing), self.pack(list, thing))
        if type(thing) is weakref.ref and thing.__callback__ is None:
            # The empty set is freed with the replay's slots, as the original was with the call.
            referent = self.apply(set) if thing() is None else self.slot_for(thing())
            return self.apply(weakref.ref, referent)
        if type(thing) is functools.partial:
            parts = list(map(self.slot_for, (thing.func, thing.args, thing.keywords)))
            return self._with_attributes(thing, self.apply(_partial, *parts))
        if kind in (Kind.DICT, Kind.LIST) or base in _FILLED:
            return self._instance(thing, kind, base)
        raise Unsupported(
            f"it returns or stores a new {type(thing).__name__}, which a replay cannot make",
            advice="Return tensors, and make that object outside the function.",
        )

    def _instance(self, thing: Any, kind: Kind, base: Any) -> r.Slot:
        """Make an object empty and then fill it, so that what it holds may refer to it."""
        slot = self._made[id(thing)] = self.apply(base.__new__, self.known(type(thing)))
        if base is collections.deque:
            self.apply(base.__init__, slot, self.known(()), self.slot_for(thing.maxlen))
        if kind is Kind.DICT:
            for key, value in entries(thing):
                self.set_entry(thing, slot, key, value)
        elif kind is Kind.LIST:
            self.apply(list_base(thing).extend, slot, self.pack(list, elements(thing)))
        members = kinds.slots_of(type(thing))
        members += [kinds.CELL_CONTENTS] if base is types.CellType else []
        members += [vars(base)["default_factory"]] if base is collections.defaultdict else []
        for descriptor in members:
            if (value := attribute(thing, descriptor)) is not r.ABSENT:
                self.apply(descriptor.__set__, slot, self.slot_for(value))
        return self._with_attributes(thing, slot)

    def _with_attributes(self, thing: Any, slot: r.Slot) -> r.Slot:
        self._made[id(thing)] = slot
        attributes = namespace(thing) if type(thing).__dictoffset__ else None
        if attributes is not None and id(attributes) in self._made:  # as in `self.__dict__ = self`
            self.apply(object.__setattr__, slot, self.known("__dict__"), self.slot_for(attributes))
        elif attributes:
            own = self.apply(object.__getattribute__, slot, self.known("__dict__"))
            self._made[id(attributes)] = own
            for name, value in attributes.items():
                self.set_entry(attributes, own, name, value)
        return slot

    def _function(self, function: types.FunctionType) -> r.Slot:
        if "<" not in function.__code__.co_qualname:
            return self.known(function)
        code, scope = self.known(function.__code__), self.known(function.__globals__)
        parts = function.__name__, function.__defaults__, function.__closure__
        slot = self.apply(types.FunctionType, code, scope, *map(self.slot_for, parts))
        blank = types.FunctionType(function.__code__, function.__globals__, *parts)
        for name in ("__kwdefaults__", *_WRAPPED):
            if (value := getattr(function, name)) != getattr(blank, name):
                self.apply(setattr, slot, self.known(name), self.slot_for(value))
        return self._with_attributes(function, slot)

    def _related(self, tensor: Tensor, value: Value, slot: r.Slot) -> r.Slot:
        """Make an output share a version counter as in eager. An executable's share only memory."""
        if tensor.is_inference() or value.type.opaque:
            return slot
        given = self.memory.inputs.get(value.root)
        relatives = self._relatives.setdefault(value.root, [] if given is None else [given])
        for other in relatives:
            if is_relative(tensor, other):
                is_view = private.is_view(tensor) and not other.requires_grad
                return self.apply(view_like, self.slot_for(other), slot, self.known(is_view))
        relatives.append(tensor)
        return slot

    def _tensor(self, tensor: Tensor) -> r.Slot:
        if type(tensor) is not Tensor or private.is_transformed(tensor):
            raise Unsupported(f"it returns or stores a new {type(tensor).__name__}")
        value = self.memory.value_of(tensor)
        if value in self.memory.inputs and self.memory.inputs[value] is tensor:
            raise Unsupported("it returns a tensor that no guard leads to")
        storage = self.memory.storages.get(value.root)
        if storage and storage.foreign:
            raise Unsupported("it returns or stores a tensor that shares a NumPy array's memory")
        slot = self.output(value, tensor)
        slot = slot if _has_history(tensor) else self._related(tensor, value, slot)
        if tensor.is_inference() != self._inference and value.root not in self.memory.inputs:
            if value.type.opaque:
                raise Unsupported("it changes inference mode to make a sparse or nested tensor")
            slot = self.apply(private.with_inference, slot, self.known(tensor.is_inference()))
        self._made[id(tensor)] = slot
        if tensor.is_leaf and tensor.requires_grad:
            self.apply(Tensor.requires_grad_, slot)
            if tensor.grad is not None:
                self.apply(GRAD.__set__, slot, self.slot_for(tensor.grad))
        return slot


def _has_history(tensor: Tensor) -> bool:
    try:
        return tensor.grad_fn is not None
    except RuntimeError:
        raise Unsupported(
            "it returns a view that autograd no longer accepts, as its base was changed in place",
            advice="Clone the piece before changing what it was split from.",
        ) from None


def _can_follow(view: Value, real: Tensor) -> bool:
    """Return whether `_moved` can make a view. Autograd takes positions for constants."""
    type_ = view.type
    is_plain = type_.dtype is view.root.type.dtype and not (type_.conj or type_.neg)
    return is_plain and not real.requires_grad


def _moved(whole: Tensor, layout: tuple[Any, ...], is_view: bool, *indices: int) -> Tensor:
    sizes, strides, offset, steps = layout
    start = whole.storage_offset() + offset + sum(map(operator.mul, indices, steps))
    view = whole.as_strided(sizes, strides, start)
    return view if is_view else view.detach()


def is_relative(tensor: Tensor, other: Tensor) -> bool:
    """Return whether a tensor shares another's version counter, and `view_like` can make it."""
    is_plain = other.dtype is tensor.dtype and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and counter_of(other) == counter_of(tensor)


def view_like(base: Tensor, alias: Tensor, is_view: bool = False) -> Tensor:
    """Return `alias`, which lies in the memory of `base`, with the version counter of `base`."""
    if is_view or base.is_inference() or alias.is_inference():
        view = base.as_strided(alias.shape, alias.stride(), alias.storage_offset())
        return view if is_view else view.detach()
    view = base.detach()
    view.data = alias  # This keeps the counter, and takes a third of the time.
    return view


def _partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Return a `partial` with exactly these parts, where its constructor would copy or merge."""
    made: Any = functools.partial(len)
    made.__setstate__((function, args, keywords, None))
    return made

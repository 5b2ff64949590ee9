"""One object of the program's state, as it was before a call."""

import collections
import enum
import logging
import re
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ostinato._torch.opaque import is_sparse
from ostinato._torch.recording import version_of
from ostinato.ir.evaluator import is_plain, items
from ostinato.ir.graph import Type
from ostinato.record.bytecode.names import Use
from ostinato.record.state.kinds import Kind, kind_of

GRAD: Any = torch.Tensor.grad
_VARIABLE = re.compile(r"\.<(\w+)>|\.__globals__\.(\w+)")


@dataclass(frozen=True, slots=True)
class TensorState:
    """A tensor's metadata before the call."""

    type: Type
    requires_grad: bool
    inference: bool
    version: int
    grad_fn: Any
    offset: int


@dataclass(eq=False, slots=True)
class TrackedObject:
    """An object that the walk reached, with what the call can read of it."""

    thing: Any
    kind: Kind
    parent: "TrackedObject | None"
    label: str
    #: Whether the object is guarded by identity, rather than by type and contents.
    fixed: bool = False
    #: False if the code can at most replace the object, or see that it is there.
    read: bool = False
    applied: list[Use] = field(default_factory=list)
    namespace: "TrackedObject | None" = None
    members: dict[Any, "TrackedObject"] = field(default_factory=dict)
    probes: dict[Callable[[Any], Any], "TrackedObject"] = field(default_factory=dict)
    #: For a container: a shallow copy, and the elements that were reached, by key or index.
    contents: Any = None
    children: dict[Any, "TrackedObject"] = field(default_factory=dict)
    #: Whether the code could see which elements there are. A dict's keys are then reached too.
    whole: bool = False
    keys: list["TrackedObject"] = field(default_factory=list)
    #: Whether the code could see how many there are.
    sized: bool = False
    #: Unless the container is whole, collections of the keys that the code could ask for.
    watched: list[Any] = field(default_factory=list)
    #: For the dict of an instance, a module or a class: that object.
    owner: Any = None
    tensor: TensorState | None = None
    #: What takes the object's place during the call: a proxy, or a tuple that holds one.
    proxy: Any = None
    #: For the arguments of a region, which are its function and its arrays: the name of each.
    names: tuple[str, ...] = ()

    @property
    def shown(self) -> Any:
        """The object, or the proxy that the call finds in its place."""
        return self.thing if self.proxy is None else self.proxy

    @property
    def root(self) -> "TrackedObject":
        tracked = self
        while tracked.parent:
            tracked = tracked.parent
        return tracked

    @property
    def path(self) -> str:
        """How the program reaches the object. A region's variables go by their own names."""
        labels, tracked = [], self
        while tracked.parent:
            labels.append(tracked.label)
            tracked = tracked.parent
        if not (tracked.names and labels):
            return tracked.label + "".join(reversed(labels))
        name, rest = tracked.names[int(labels.pop()[1:-1])], "".join(reversed(labels))
        variable = _VARIABLE.match(rest)
        return (variable[1] or variable[2]) + rest[variable.end() :] if variable else name + rest

    @property
    def is_globals(self) -> bool:
        return self.owner is self.thing or kind_of(self.owner) is Kind.MODULE

    def call_may_write(self, key: Any) -> bool:
        """Return whether a change at `key` counts as the call's. Others write to globals too."""
        return not self.is_globals or self.whole or any(key in keys for keys in self.watched)


def dict_base(mapping: Any) -> Any:
    """Return the type whose methods work on a dict without running a subclass's Python."""
    return collections.OrderedDict if issubclass(type(mapping), collections.OrderedDict) else dict


def list_base(sequence: Any) -> Any:
    return collections.deque if issubclass(type(sequence), collections.deque) else list


def entries(mapping: Any) -> list[tuple[Any, Any]]:
    return list(dict_base(mapping).items(mapping))


def elements(sequence: Any) -> list[Any]:
    is_deque = list_base(sequence) is collections.deque
    return list(collections.deque.__iter__(sequence)) if is_deque else items(sequence)


def tensor_state(tracked: TrackedObject) -> TensorState | None:
    """Return the tensor's state, or mark it UNKNOWN and return None if it cannot be an input."""
    tensor = tracked.thing
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not can_be_input(tensor):
        tracked.kind = Kind.UNKNOWN
        return None
    type_, flags = Type.of(tensor), (tensor.requires_grad, tensor.is_inference())
    state = version_of(tensor), tensor.grad_fn, 0 if type_.opaque else tensor.storage_offset()
    return TensorState(type_, *flags, *state)


def can_be_input(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) or is_sparse(tensor)


def is_fixed(tracked: TrackedObject) -> bool:
    """Return whether the object is guarded by identity."""
    if tracked.kind is Kind.FUNCTION:
        holder = tracked.parent and tracked.parent.owner
        is_defined = isinstance(holder, type | types.ModuleType)
        if tracked.parent and tracked.parent.names:  # A region is made anew for each call.
            return False
        return is_defined or "<" not in tracked.thing.__code__.co_qualname
    if type(tracked.thing) is types.GeneratorType:  # To resume a live one is to be refused.
        return tracked.thing.gi_frame is None
    is_builtin = type(tracked.thing) in (types.BuiltinMethodType, types.MethodWrapperType)
    is_unique = issubclass(type(tracked.thing), enum.Enum | logging.Logger)
    return is_builtin or is_unique or tracked.kind in (Kind.INERT, Kind.CLASS, Kind.MODULE)

"""One object of the program's state, as it was before a call."""

import collections
import enum
import logging
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ostinato._torch.opaque import is_sparse
from ostinato._torch.recording import version_of
from ostinato.ir.evaluator import is_plain, items
from ostinato.ir.graph import Type
from ostinato.record.bytecode.names import Use
from ostinato.record.sources import is_users_function
from ostinato.record.state.kinds import ATOM, CLASS, FUNCTION, INERT, MODULE, TUPLE, Kind, kind_of
from ostinato.record.state.spelling import Spelling

GRAD: Any = torch.Tensor.grad
#: Stands for each of a tracked object's dicts until that has an entry. Most never do.
NOTHING: Any = types.MappingProxyType({})
# Beyond this length a route loses its middle, or a long chain of objects would cost its square.
_LONGEST_PATH = 2000
_BUILT_IN = (types.BuiltinMethodType, types.MethodWrapperType)
_UNIQUE, _DEFINERS = (enum.Enum, logging.Logger), (type, types.ModuleType)


@dataclass(frozen=True, slots=True)
class TensorState:
    """A tensor's metadata before the call."""

    type: Type
    requires_grad: bool
    inference: bool
    version: int
    grad_fn: Any
    offset: int


class TrackedObject:
    """An object that the walk reached, with what the call can read of it."""

    __slots__ = (
        *("thing", "kind", "parent", "label", "route", "fixed", "read", "applied"),
        *("namespace", "members", "probes", "contents", "children", "whole", "keys", "sized"),
        *("watched", "owner", "tensor", "proxy", "holds_proxy", "spelling", "cls"),
    )

    def __init__(
        self, thing: Any, kind: Kind, parent: "TrackedObject | None", label: str, spelling: Spelling
    ) -> None:
        self.thing = thing
        #: Its class before the call.
        self.cls = type(thing)
        self.kind = kind
        self.place(parent, label)
        #: Whether the object is guarded by identity, rather than by type and contents.
        self.fixed = False
        #: False if the code can at most replace the object, or see that it is there.
        self.read = False
        self.applied: tuple[Use, ...] = ()
        self.namespace: TrackedObject | None = None
        self.members: dict[Any, TrackedObject] = NOTHING
        self.probes: dict[Callable[[Any], Any], TrackedObject] = NOTHING
        #: For a container: a shallow copy, and the elements that were reached, by key or index.
        self.contents: Any = None
        self.children: dict[Any, TrackedObject] = NOTHING
        #: Whether the code could see which elements there are. A dict's keys are then reached too.
        self.whole = False
        self.keys: Sequence[TrackedObject] = ()
        #: Whether the code could see how many there are.
        self.sized = False
        #: Unless the container is whole, collections of the keys that the code could ask for.
        self.watched: tuple[Any, ...] = ()
        #: For the dict of an instance, a module or a class: that object.
        self.owner: Any = None
        self.tensor: TensorState | None = None
        #: What takes the object's place during the call: a proxy, or a tuple that holds one.
        self.proxy: Any = None
        self.holds_proxy = False
        self.spelling = spelling

    def place(self, parent: "TrackedObject | None", label: str) -> None:
        """Say how the object is reached, before anything is reached through it."""
        self.parent = parent
        self.label = label
        route: str = parent.route + label if parent else label
        #: The steps by which the walk first reached it.
        self.route: str = route if len(route) < _LONGEST_PATH else f"{route[:300]}...{route[-700:]}"

    def add_member(self, descriptor: Any, member: "TrackedObject") -> None:
        if self.members:
            self.members[descriptor] = member
        else:
            self.members = {descriptor: member}

    @property
    def shown(self) -> Any:
        """The object, or the proxy that the call finds in its place."""
        return self.thing if self.proxy is None else self.proxy

    @property
    def path(self) -> str:
        """What a person would call the object, for messages. `route` is cheaper."""
        return self.spelling(self.route)

    def step_to(self, key: Any) -> str | None:
        """Return what a route adds to reach an element, unless its key is an object."""
        if self.owner is not None and isinstance(key, str):
            return f".{key}"
        return (
            f"[{key!r}]" if type(key) is str or type(key) is int or kind_of(key) is ATOM else None
        )

    @property
    def is_globals(self) -> bool:
        return self.owner is self.thing or kind_of(self.owner) is MODULE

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


def is_as_copied(tracked: TrackedObject) -> bool:
    """Return whether a dict holds the very keys and values that the walk found, in that order."""
    now, before = tracked.thing, tracked.contents
    base = dict if type(now) is dict else dict_base(now)
    if base.__len__(now) != len(before):
        return False
    return not before or (
        all(map(operator.is_, base.values(now), before.values()))
        and all(map(operator.is_, base.__iter__(now), before))
    )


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
    if tracked.kind is FUNCTION:
        holder = tracked.parent and tracked.parent.owner
        is_defined = isinstance(holder, _DEFINERS)
        if tracked.spelling.is_region and (given := tracked.parent) and given.route == "args":
            if given.kind is TUPLE:  # A region is made anew for each call.
                return False
        if not tracked.parent and is_users_function(tracked.thing):  # as is a step in a sweep
            return False
        return is_defined or "<" not in tracked.thing.__code__.co_qualname
    if type(tracked.thing) is types.GeneratorType:  # To resume a live one is to be refused.
        return tracked.thing.gi_frame is None
    kind = type(tracked.thing)
    return tracked.kind in (INERT, CLASS, MODULE) or kind in _BUILT_IN or issubclass(kind, _UNIQUE)

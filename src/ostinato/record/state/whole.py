"""Saves all the state that a function can reach, for calls that must leave no trace."""

import array
import contextlib
import inspect
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from ostinato._torch.autograd import set_version, versions_of
from ostinato._torch.recording import unseen
from ostinato.ir.evaluator import attribute
from ostinato.ir.graph import Type
from ostinato.ir.recipe import ABSENT
from ostinato.record.sources import Owner, is_users_class, owner_of
from ostinato.record.state.reachable import Scope, contents_of, holds, named_by, reachable, refill
from ostinato.record.state.undo import Undo

Action = Callable[[], Any]


class Saved(Undo):
    """Everything that `root` leads to, but for files, iterators and other state held in C."""

    def __init__(self, root: Any) -> None:
        super().__init__()
        self.keep_python_generators()
        #: The objects, which are held so that their ids stay their own.
        self.things: list[Any] = []
        self._seen: set[int] = set()
        self._globals: set[tuple[int, str]] = set()
        self._codes: set[types.CodeType] = set()
        for thing, contents in self._save(root):
            self.add(partial(refill, thing, contents))

    @contextlib.contextmanager
    def with_libraries(self) -> Iterator[None]:
        """Also save the globals of each installed function, just before it first runs in here."""
        containers: list[_OfLibrary] = []

        def hook(frame: types.FrameType, event: str, arg: Any) -> None:
            if event == "call" and (code := frame.f_code) not in self._codes:
                self._codes.add(code)
                is_function = code.co_flags & inspect.CO_OPTIMIZED
                if is_function and owner_of(code.co_filename) >= Owner.LIBRARY:
                    found = self._save(tuple(self._one_by_one(named_by(code, frame.f_globals))))
                    containers.extend(_OfLibrary(*each) for each in found)

        earlier = sys.getprofile()
        try:
            sys.setprofile(hook)
            yield
        finally:
            sys.setprofile(earlier)
            for container in containers:
                self.add(container.note_first_change())

    def _one_by_one(self, named: list[Any]) -> Iterator[Any]:
        """Yield these, with a scope for each new global, so that a counter is told from a flag."""
        for each in named:
            if type(each) is not Scope:
                yield each
                continue
            for name in each.names & each.scope.keys():
                if (key := (id(each.scope), name)) not in self._globals:
                    self._globals.add(key)
                    yield Scope(each.scope, frozenset({name}))

    def _save(self, root: Any) -> list[tuple[Any, list[Any]]]:
        """Save what is new, but for containers. Return those, with their contents."""
        self.things += (things := list(reachable(root, self._seen)))
        tensors = {id(thing): thing for thing in things if issubclass(type(thing), Tensor)}
        with unseen():
            grads = [x.grad for x in tensors.values() if x.is_leaf and x.grad is not None]
            for tensor in (tensors | {id(grad): grad for grad in grads}).values():
                if not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta):
                    self.add(_SavedTensor(tensor).restore)
        for thing in things:
            if type(thing) is torch.Generator:
                self.keep_generator(thing)
            for action in _restorers(thing):
                self.add(action)
        return [(thing, found) for thing in things if (found := contents_of(thing)) is not None]


class _OfLibrary:
    """A library's container. It is put back if it keeps changing, or has gained a tensor.

    Any other change sets the library up, as an import fills a registry, and must not be undone.
    """

    def __init__(self, thing: Any, contents: list[Any]) -> None:
        self._thing, self._contents = thing, contents

    def note_first_change(self) -> Action:
        """Take what it holds now for the result of setting up. Return what puts it back."""
        self._first = contents_of(self._thing) or []
        old = set(map(id, self._contents))
        self._is_state = any(issubclass(type(x), Tensor) and id(x) not in old for x in self._first)
        return self._restore

    def _restore(self) -> None:
        self._is_state = self._is_state or not holds(self._thing, self._first)
        if self._is_state:
            refill(self._thing, self._contents)


class _SavedTensor:
    """A tensor's memory, contents, gradient, flags and version."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._is_opaque = tensor, bool(Type.of(tensor).opaque)
        self._alias = tensor if self._is_opaque else _without_repeats(tensor.data)
        self._data, self._contents = tensor.data, self._alias.detach().clone()
        self._is_leaf, self._requires_grad = tensor.is_leaf, tensor.requires_grad
        self._grad = tensor.grad if tensor.is_leaf else None
        self._version = self._version_now()

    def restore(self) -> None:
        tensor = self._tensor
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if self._is_opaque:
                if self._version != self._version_now():
                    tensor.copy_(self._contents)
            else:
                if _place(tensor) != _place(self._data):
                    tensor.data = self._data
                # What has not changed is not written, as its memory may be read-only or shared.
                if not torch.equal(_bytes(self._alias), _bytes(self._contents)):
                    self._alias.copy_(self._contents)
            if self._is_leaf:
                if not tensor.is_leaf:
                    tensor.detach_()
                if tensor.requires_grad != self._requires_grad:
                    tensor.requires_grad_(self._requires_grad)
                tensor.grad = self._grad
            if self._version is not None:
                set_version(tensor, self._version)

    def _version_now(self) -> int | None:
        return None if self._tensor.is_inference() else versions_of([self._tensor])[0]


def _without_repeats(tensor: Tensor) -> Tensor:
    """Return a view of each element once, since an expanded tensor cannot be written."""
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride())):
        if size > 1 and not stride:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return Type.of(tensor), tensor.data_ptr()


def _bytes(tensor: Tensor) -> Tensor:
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _restorers(thing: Any) -> Iterator[Action]:
    """Yield what puts back the state that an object holds outside any container."""
    kind = type(thing)
    if issubclass(kind, type):
        if is_users_class(thing):
            yield partial(_refill_class, thing, dict(vars(thing)))
        return
    if issubclass(kind, numpy.ndarray) and thing.flags.writeable:
        yield partial(_refill_array, thing, numpy.array(thing))
    elif issubclass(kind, bytearray | array.array):
        yield partial(operator.setitem, thing, slice(None), thing[:])
    elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        yield partial(thing.setstate, thing.getstate())
    elif issubclass(kind, numpy.random.RandomState):
        yield partial(thing.set_state, thing.get_state(legacy=False))
    elif issubclass(kind, numpy.random.BitGenerator):
        yield partial(setattr, thing, "state", thing.state)
    elif issubclass(kind, numpy.random.SeedSequence):  # It counts the children that it spawns.
        yield partial(thing.__setstate__, thing.__reduce__()[2])
    for slot in _slots(kind):
        yield partial(_refill_slot, thing, slot, attribute(thing, slot))


def _refill_array(array: Any, contents: Any) -> None:
    if array.tobytes() != contents.tobytes():
        numpy.copyto(array, contents)


def _refill_class(kind: type, members: dict[str, Any]) -> None:
    for name, value in (dict.fromkeys(vars(kind), ABSENT) | members).items():
        if vars(kind).get(name, ABSENT) is not value and not name.startswith("__"):
            type.__delattr__(kind, name) if value is ABSENT else type.__setattr__(kind, name, value)


def _slots(kind: type) -> list[Any]:
    declared = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (each for base in declared for each in vars(base).values())
    return [each for each in members if type(each) is types.MemberDescriptorType]


def _refill_slot(thing: Any, slot: Any, value: Any) -> None:
    if attribute(thing, slot) is not value:
        slot.__delete__(thing) if value is ABSENT else slot.__set__(thing, value)

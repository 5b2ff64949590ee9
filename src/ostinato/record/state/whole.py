"""Saves all the state that a function can reach, for calls that must leave no trace."""

import array
import collections
import contextlib
import contextvars
import functools
import gc
import inspect
import operator
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from ostinato._torch.autograd import base_of, hooks_on, set_version, versions_of
from ostinato._torch.recording import unseen
from ostinato.ir.evaluator import attribute
from ostinato.ir.graph import Type
from ostinato.ir.recipe import ABSENT
from ostinato.record.sources import Owner, is_users, is_users_class, owner_of
from ostinato.record.state.reachable import (
    Scope,
    contents_of,
    holds,
    named_by,
    reachable,
    refill,
    visible_children,
)
from ostinato.record.state.undo import Undo

Action = Callable[[], Any]

_CACHED = type(functools.cache(len))
#: The packages whose objects keep step with other threads, other processes or the system.
_CONCURRENT = frozenset(
    "asyncio _asyncio concurrent logging multiprocessing queue sched selectors socket socketserver "
    "subprocess threading".split()
)


class Saved(Undo):
    """Everything that `root` leads to, but for what is `_running`, and state that is held in C."""

    def __init__(self, root: Any) -> None:
        super().__init__()
        self.keep_python_generators()
        #: The objects, which are held so that their ids stay their own.
        self.things: list[Any] = []
        self._seen: set[int] = set()
        self._globals: set[tuple[int, str]] = set()
        self._codes: set[types.CodeType] = set()
        #: The code of the user's functions whose results `functools` keeps.
        self._cached: set[types.CodeType] = set()
        self._is_running: Callable[[type], bool] = functools.cache(_running)
        self._keep(root)

    def restore(self) -> None:
        """Put back all that can be put back, even if one part fails or Ctrl-C comes."""
        try:
            super().restore()
        except BaseException:
            with unseen():
                for action in reversed(self._actions):
                    with contextlib.suppress(Exception):
                        action()
            raise

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Also save what only a run shows: a library's globals, and a new result in a cache."""
        libraries: dict[int, _Library] = collections.defaultdict(_Library)

        def hook(frame: types.FrameType, event: str, arg: Any) -> None:
            code = frame.f_code
            if event == "return" and code in self._cached:
                self._keep((arg,))
            elif event == "call" and code not in self._codes:
                self._codes.add(code)
                is_function = code.co_flags & inspect.CO_OPTIMIZED
                if is_function and owner_of(code.co_filename) >= Owner.LIBRARY:
                    named = tuple(self._one_by_one(named_by(code, frame.f_globals)))
                    libraries[id(frame.f_globals)].containers += self._save(named)

        earlier = sys.getprofile()
        try:
            sys.setprofile(hook)
            yield
        finally:
            sys.setprofile(earlier)
            for library in libraries.values():
                self.add(library.note_first_changes())

    def _keep(self, root: Any) -> None:
        for thing, contents in self._save(root):
            self.add(partial(refill, thing, contents))

    def _children(self, thing: Any) -> list[Any]:
        children = visible_children(thing)
        if type(thing) is _CACHED and (code := _users_code(vars(thing).get("__wrapped__"))):
            self._cached.add(code)
            children += _cached_results(thing)
        elif issubclass(type(thing), weakref.ref):
            children.append(weakref.ref.__call__(thing))
        elif type(thing) in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError):
                if not self._is_running(thing.__class__):
                    children.append(getattr(thing, "__dict__", None))
        elif type(thing) is contextvars.ContextVar:
            children.append(thing.get(None))
        elif code := _users_code(thing):  # It may import a module of the user's as it runs.
            for module in filter(is_users, map(sys.modules.get, code.co_names)):
                children += named_by(code, vars(module))
        return [child for child in children if not self._is_running(type(child))]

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
        self.things += (things := list(reachable(root, self._seen, self._children)))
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


def _running(kind: type) -> bool:
    """Return whether such objects keep step with something that cannot be put back.

    To restore the rest of one would break it: an event loop would lose its timers, and a loader
    would wait for a batch that has come.
    """
    if kind is types.CoroutineType or kind is types.AsyncGeneratorType:
        return True
    if kind in weakref.ProxyTypes:  # These have `__next__`, whatever they stand for.
        return False
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    advances = any("__next__" in vars(base) for base in kind.__mro__)
    return (advances or not packages.isdisjoint(_CONCURRENT)) and not is_users_class(kind)


def _users_code(thing: Any) -> types.CodeType | None:
    is_function = type(thing) is types.FunctionType
    is_own = is_function and owner_of(thing.__code__.co_filename) is Owner.USER
    return thing.__code__ if is_own else None


def _cached_results(cached: Any) -> list[Any]:
    """Return what a cache of `functools` holds, without the table that its C code points into."""
    held = [each for each in gc.get_referents(cached) if each is not vars(cached)]
    table = next(each for each in reversed(held) if type(each) is dict)
    return [*(each for each in held if each is not table), *table.values()]


class _Library:
    """The containers and globals that the functions of one installed module name.

    One is state if it keeps changing, or has gained a tensor. Any other change sets the library
    up, as an import fills a registry, and stays. But where state is put back, so are the module's
    other globals, since a flag among them may say that the state has been made.
    """

    def __init__(self) -> None:
        self.containers: list[tuple[Any, list[Any]]] = []
        self._first: list[list[Any]] = []
        self._state: set[int] = set()

    def note_first_changes(self) -> Action:
        """Take what they hold now for the result of setting up. Return what puts them back."""
        for at, (thing, contents) in enumerate(self.containers):
            self._first.append(first := contents_of(thing) or [])
            old = set(map(id, contents))
            if any(issubclass(type(x), Tensor) and id(x) not in old for x in first):
                self._state.add(at)
        return self._restore

    def _restore(self) -> None:
        numbered = list(enumerate(self.containers))
        self._state.update(at for at, (thing, _) in numbered if not holds(thing, self._first[at]))
        for at, (thing, contents) in numbered:
            if at in self._state or (self._state and type(thing) is Scope):
                refill(thing, contents)


class _SavedTensor:
    """A tensor's memory, contents, gradient, hooks, flags and version."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._is_opaque = tensor, bool(Type.of(tensor).opaque)
        self._alias = tensor if self._is_opaque else _without_repeats(tensor.data)
        self._data, self._contents = tensor.data, self._alias.detach().clone()
        self._is_leaf, self._requires_grad = tensor.is_leaf, tensor.requires_grad
        self._grad = tensor.grad if tensor.is_leaf else None
        self._version, self._hooks = self._version_now(), hooks_on(tensor)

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
            for before, now in zip(self._hooks, hooks_on(tensor)):
                if before is None and now:  # A table that it had already is refilled.
                    now.clear()
            if self._is_leaf:
                if not tensor.is_leaf:
                    if base_of(tensor) is not None:
                        raise RuntimeError(
                            "the call gave a view an autograd history, which cannot be taken back"
                        )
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
    elif kind is contextvars.ContextVar:
        with contextlib.suppress(LookupError):  # One that has no value cannot lose it again.
            yield partial(thing.set, thing.get())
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

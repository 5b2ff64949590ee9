"""Notices whether a custom operator does more than compute its results.

Its Python runs again at each replay, which is right unless the call then exits and starts over. So
nothing that can fail may follow an effect. Native code inside an operator cannot be watched, and is
taken at the word of the operator's schema unless a check follows it.
"""

import dis
import logging
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import distributed, opaque
from ostinato._torch import recording as private
from ostinato._torch.modes import DispatchMode, decomposed, is_composite
from ostinato._torch.ops import OpOverload
from ostinato._torch.schemas import aten_name
from ostinato.diagnostics import Unsupported
from ostinato.ir import prims
from ostinato.ir.evaluator import namespace
from ostinato.ir.graph import Node, Type, leaves
from ostinato.record.heap import without_collections
from ostinato.record.sources import Owner, owner_of
from ostinato.record.state import calls, kinds
from ostinato.record.state.kinds import Kind
from ostinato.record.state.tracked import elements, entries
from ostinato.record.tape import Tape

_MAX_WATCHED = 1000
_ADVICE = "Move what it does besides computing out of the operator."
# Besides views, pointwise operators and reductions, those that no value of an operand makes fail.
_SAFE = frozenset(
    """_local_scalar_dense _log_softmax _softmax _to_copy _unsafe_view addmm arange bmm cat clone
    copy cumsum dot empty empty_like fill flip full full_like lift_fresh mm mv ones
    ones_like native_batch_norm native_layer_norm new_ones new_zeros rand randn scalar_tensor sort
    stack zero zeros zeros_like""".split()
)
_IO = {
    "builtins": ("print",),
    "_io": ("write", "writelines", "truncate"),
    "posix": ("write", "system", "mkdir", "remove", "unlink", "rename", "replace", "putenv"),
    "_socket": ("send", "sendall", "sendto"),
}
_LOGS, _RAISE = logging.Logger.handle.__code__, dis.opmap["RAISE_VARARGS"]
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
#: The operators that have been seen to have effects, and whose own operators are therefore watched.
_known_for_effects: set[OpOverload] = set()


@dataclass
class CustomOps:
    """Runs the custom operators of one recording, and keeps what each did besides computing."""

    tape: Tape
    #: By the position of its node, each call that had effects or ran native code.
    calls: dict[int, "_Watcher"] = field(default_factory=dict)
    #: Ids of the containers that they changed.
    changed: set[int] = field(default_factory=set)

    def run(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        watcher, earlier = _Watcher(op), sys.getprofile()
        objects = filter(opaque.is_script_object, leaves((args, tuple(kwargs.values()))))
        watcher.has_effects = not all(map(opaque.is_packed_weight, objects))  # No schema says.
        collectives = distributed.collectives_so_far()
        try:
            with without_collections():  # A finaliser or a callback would pass for an effect.
                sys.setprofile(watcher.hook)
                return op(*args, **kwargs)
        finally:
            sys.setprofile(earlier if callable(earlier) else None)
            self.changed |= watcher.changed
            if watcher.has_effects:
                _known_for_effects.add(op)
            if watcher.has_effects or watcher.runs_native_code:
                self.calls[len(self.tape.nodes)] = watcher
            if collectives != distributed.collectives_so_far():
                self.tape.refuse(f"{op} calls a collective, which cannot be undone or repeated")

    def require_repeatable(self, nodes: Sequence[Node], changed: set[int]) -> None:
        """Refuse if an exit could follow an effect, or if the recipe also `changed` a container."""
        first = effect = None
        for position, node in enumerate(nodes if self.calls else ()):
            call = self.calls.get(position)
            if first and node.op is prims.check:
                reason = f"it depends on a value after calling {first}"
                raise Unsupported(f"{reason}, whose effects cannot be undone", node.source, _ADVICE)
            first = first or (call and call.op)
            if call and call.has_effects:
                effect = call.op
                if changed & self.changed:
                    reason = f"{effect} changes Python state that the function also uses"
                    raise Unsupported(reason, node.source, _ADVICE)
            if effect and (call.can_fail if call else _can_fail(node)):
                reason = f"{node.op} can fail once {effect} has had effects, which cannot be undone"
                raise Unsupported(reason, node.source, _ADVICE)


def _can_fail(node: Node) -> bool:
    dtypes = [result.type.dtype for result in node.results if result]
    return isinstance(node.op, OpOverload) and _fails_on_some_values(node.op, dtypes)


def _fails_on_some_values(op: OpOverload, dtypes: Sequence[torch.dtype]) -> bool:
    """Return whether some values could make `op` fail, given the dtypes of its results."""
    name = aten_name(op).removesuffix("_")
    if name in _DIVISIONS:
        return not all(dtype.is_floating_point for dtype in dtypes)
    is_tagged = any(tag.name in ("pointwise", "reduction") for tag in op.tags)
    return not (name and (name in _SAFE or op.is_view or is_tagged))


class _Inside(DispatchMode):
    """Notes whether one of a custom operator's own operators can fail."""

    supports_higher_order_operators = True
    can_fail = False

    def dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(func, OpOverload):
            self.can_fail = True
            return func(*args, **kwargs)
        if is_composite(func):
            with self:
                return decomposed(func, args, kwargs)
        returned = func(*args, **kwargs)
        dtypes = [leaf.dtype for leaf in leaves(returned) if isinstance(leaf, Tensor)]
        self.can_fail |= _fails_on_some_values(func, dtypes)
        return returned


class _Watcher:
    """Compares what the frames of users and libraries name, as each begins and as it ends."""

    def __init__(self, op: OpOverload) -> None:
        self.op = op
        self.has_effects = self.runs_native_code = self._raises = False
        self._inside = _Inside() if op in _known_for_effects else None
        self.changed: set[int] = set()
        self._before: dict[FrameType, dict[Any, Any]] = {}

    @property
    def can_fail(self) -> bool:
        return self._raises or self._inside is None or self._inside.can_fail

    def hook(self, frame: FrameType, event: str, arg: Any) -> None:
        code = frame.f_code
        if event == "call" and code is _LOGS:
            self.has_effects = True
        owner = owner_of(code.co_filename)
        if event == "c_call" and owner is Owner.PYTHON and _is_io(arg):
            self.has_effects = True
        if owner < Owner.LIBRARY:
            return
        if event == "c_call":
            self.has_effects |= _is_io(arg)
            is_native = calls.home_of(arg) != "torch" and not calls.is_harmless(arg)
            self.runs_native_code |= is_native and owner is Owner.USER
        elif event == "call":
            if self._inside and not self._before:
                self._inside.__enter__()
            self._before[frame] = _state(frame)
            self._raises |= _RAISE in code.co_code[::2]
        elif event == "return":
            before, after = self._before.pop(frame, {}), _state(frame)
            if self._inside and not self._before:
                self._inside.__exit__()
            for key, earlier in before.items():
                if key in after and not _same(earlier, after[key]):
                    self.has_effects = True
                    self.changed.add(key)


def _is_io(function: Any) -> bool:
    return function.__name__ in _IO.get(calls.home_of(function), ())


def _state(frame: FrameType) -> dict[Any, list[Any]]:
    """Return what a frame's outer variables hold, and the containers and objects beyond them."""
    code, scope, variables = frame.f_code, frame.f_globals, frame.f_locals
    named = [scope.get(name) for name in code.co_names]
    cells = [variables.get(name) for name in code.co_freevars]
    state: dict[Any, list[Any]] = {id(scope): named, "cells": cells}
    pending = [*named, *cells]
    while pending and len(state) < _MAX_WATCHED:
        thing = pending.pop()
        kind = kinds.kind_of(thing)
        if id(thing) in state:
            continue
        if kind is Kind.DICT:
            state[id(thing)] = found = [value for _, value in entries(thing)]
            pending += found
        elif kind is Kind.LIST:
            state[id(thing)] = elements(thing)
        elif kind is Kind.OBJECT and type(thing).__dictoffset__:
            pending.append(namespace(thing))
        elif type(thing) is types.ModuleType:
            pending += [vars(thing)[name] for name in code.co_names if name in vars(thing)]
            state[id(thing)] = []
        elif type(thing) is types.MethodType:
            pending.append(thing.__self__)
        elif kind is Kind.TENSOR:
            state[id(thing)] = [_digest(thing)]
        elif read := kinds.stream_state(thing):
            state[id(thing)] = [hash(read(thing))]
    return state


def _digest(tensor: Any) -> int:
    """Return a number that changes when `tensor` is written, unlike its version in a kernel."""
    with private.unseen():
        is_plain = tensor.is_cpu and not Type.of(tensor).opaque and tensor.itemsize != 1
        return hash(repr(tensor.detach().sum().item())) if is_plain else 0


def _same(before: list[Any], after: list[Any]) -> bool:
    pairs = zip(before, after)
    return len(before) == len(after) and all(
        a is b or (type(a) is int and a == b) for a, b in pairs
    )

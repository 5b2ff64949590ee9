"""Notices whether a custom operator does more than compute its results.

Its Python runs again at each replay, which is right unless the call then exits and starts over.
"""

import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ostinato._torch import elsewhere
from ostinato.diagnostics import Unsupported
from ostinato.ir import prims
from ostinato.ir.evaluator import namespace
from ostinato.ir.graph import Node
from ostinato.record.sources import Owner, owner_of
from ostinato.record.state import calls, kinds
from ostinato.record.state.kinds import Kind
from ostinato.record.state.seen import elements, entries
from ostinato.record.tape import Tape

_MAX_WATCHED = 1000


@dataclass
class Opaque:
    """What the custom operators of one recording have done."""

    tape: Tape
    #: The first that had effects, with the number of nodes before it.
    first: tuple[Any, int] | None = None
    #: Ids of the containers that they changed.
    changed: set[int] = field(default_factory=set)

    def run(self, op: Any, call: Callable[[], Any]) -> Any:
        watcher, earlier = _Watcher(), sys.getprofile()
        collectives = elsewhere.collectives_so_far()
        sys.setprofile(watcher.hook)
        try:
            return call()
        finally:
            sys.setprofile(earlier if callable(earlier) else None)
            self.changed |= watcher.changed
            if watcher.has_effects and not self.first:
                self.first = op, len(self.tape.nodes)
            if collectives != elsewhere.collectives_so_far():
                self.tape.refuse(f"{op} calls a collective, which cannot be undone or repeated")

    def require_repeatable(self, nodes: list[Node], changed: set[int]) -> None:
        """`changed` has the ids of the containers whose changes the recipe will repeat."""
        if self.first is None:
            return
        op, position = self.first
        advice = "Move what it does besides computing out of the operator."
        if changed & self.changed:
            reason = f"{op} changes Python state that the function also uses"
            raise Unsupported(reason, nodes[position].source, advice)
        if check := next((node for node in nodes[position:] if node.op is prims.check), None):
            reason = f"it depends on a value after calling {op}, whose effects cannot be undone"
            raise Unsupported(reason, check.source, advice)


class _Watcher:
    """Compares what the user's frames name, as each begins and as it ends."""

    def __init__(self) -> None:
        self.has_effects = False
        self.changed: set[int] = set()
        self._before: dict[FrameType, dict[Any, Any]] = {}

    def hook(self, frame: FrameType, event: str, arg: Any) -> None:
        if owner_of(frame.f_code.co_filename) is not Owner.USER:
            return
        if event == "c_call":
            self.has_effects |= calls.home_of(arg) != "torch" and not calls.is_harmless(arg)
        elif event == "call":
            self._before[frame] = _state(frame)
        elif event == "return":
            before, after = self._before.pop(frame, {}), _state(frame)
            for key, earlier in before.items():
                if key in after and not _same(earlier, after[key]):
                    self.has_effects = True
                    self.changed.add(key)


def _state(frame: FrameType) -> dict[Any, list[Any]]:
    """The contents of its outer variables, and of the containers and objects that they lead to."""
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
        elif read := kinds.stream_state(thing):
            state[id(thing)] = [hash(read(thing))]
    return state


def _same(before: list[Any], after: list[Any]) -> bool:
    pairs = zip(before, after)
    return len(before) == len(after) and all(
        a is b or (type(a) is int and a == b) for a, b in pairs
    )

"""Watches a traced program's Python for what no mode of torch's sees.

That is which settings it reads, which tensors it tells apart with `is`, and which C functions it
calls that a trace would not.
"""

import builtins
import contextlib
import logging
import math
import operator
import random
import types
import warnings
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ostinato._torch.tracing import BACKEND_FLAGS, SETTINGS_READ
from ostinato.diagnostics import Unsupported
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import leaves
from ostinato.patches import Assigned
from ostinato.record.bytecode.sites import Action, Site, sites_in
from ostinato.record.bytecode.stack import NULL, Slots
from ostinato.record.heap import Collections
from ostinato.record.hooks import PythonHooks, is_import
from ostinato.record.sources import Owner, owner_of, user_line
from ostinato.record.state import calls
from ostinato.tracing.notes import Notes, current_notes
from ostinato.tracing.stores import Stores, StoreSite, sites_and_stores_in

#: These only look at Python's state, or change what a comparison of that state shows.
_REFLECTION = {
    id(getattr(builtins, name))
    for name in "getattr hasattr setattr delattr vars dir id globals eval exec compile".split()
} | {id(warnings.warn), id(warnings.warn_explicit), id(operator.call)}
#: These call their first argument from C, where nothing sees it.
_CALLS_FIRST = {id(each) for each in (map, filter, iter, operator.call)}
#: Packages that only report, or that compute on a symbolic run's symbols.
_IGNORED = ("logging", "warnings", "sympy", "mpmath")
_FLAGS = {id(getter): name for name, getter in BACKEND_FLAGS.items()}
_LOGS = vars(logging.Logger)["_log"].__code__
_HASHES = Tensor.__hash__.__code__
_GLOBAL_STREAM = getattr(random.random, "__self__", None)


class Observer(PythonHooks):
    """Runs one call under Python's hooks. In a symbolic run it makes sizes pass for numbers."""

    unheard = replaced = "a profiler or a debugger is in the way"

    def __init__(
        self, notes: Notes, given: Sequence[Tensor], containers: Sequence[Any], is_real: bool
    ) -> None:
        """The call is `given` tensors, some of which lie in `containers`."""
        super().__init__(Collections(self.paused), self._noting_errors, self._note_blindness)
        self._notes, self._is_real = notes, is_real
        self._given, self._containers = set(map(id, given)), set(map(id, containers))
        self.stores = Stores()
        #: Why the observer may have missed something; empty if it saw all.
        self.blindness = ""
        self._watched: set[FrameType] = set()
        self._identified: dict[int, Tensor] = {}
        self._seeded: dict[int, Any] = {}
        self._is_paused = False

    def paused(self) -> Assigned:
        """Ignore events, as inside a custom operator, whose Python runs at each later call too."""
        return Assigned(self, _is_paused=True)

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reraise_interrupt(error)
            self._note_blindness(str(error) if isinstance(error, Unsupported) else repr(error))

    def _note_blindness(self, why: str) -> None:
        self.blindness = self.blindness or why
        self._notes.freeze(f"the trace may miss what the program reads or does, because {why}")

    def _clean_up(self) -> None:
        self._watched.clear()
        self._collections.release()

    def _hook(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "call":
            if not (self._is_paused or self._passed_over):
                self._begin(frame)
        elif event == "c_call":
            if id(arg) in _FLAGS and (frame in self._watched or frame.f_back in self._watched):
                self._notes.ask("backend", _FLAGS[id(arg)])
        elif event == "return":
            self._watched.discard(frame)
            if frame is self._passed_over:
                self._passed_over = None

    def _begin(self, frame: FrameType) -> None:
        code, is_called = frame.f_code, frame.f_back in self._watched
        owner = owner_of(code.co_filename)
        if is_import(code):
            self._passed_over = frame
        elif code is _HASHES and is_called:
            self._identify(frame.f_locals["self"])
        elif code is _LOGS and frame.f_back and _is_users(frame.f_back.f_back):
            self._note_call("writes to a log")
        elif owner >= Owner.LIBRARY or (owner is Owner.PYTHON and is_called):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _IGNORED and current_notes() is self._notes:
                self._watched.add(frame)
                with self._noting_errors():
                    self._tracer.watch(
                        frame, (sites_and_stores_in if self._is_real else sites_in)(code)
                    )

    def _site(self, frame: FrameType, site: Site) -> None:
        if frame not in self._watched:
            return
        with self._noting_errors():
            if type(site) is StoreSite:
                self.stores.visit(frame, site)
                return
            if not self._is_real:
                # Only a symbolic run pays for this import.
                from ostinato.record.sizes.as_numbers import hide_type

                hide_type(frame, site)
            slots = Slots(frame, site.first, site.count)
            if site.action is Action.CALL or site.action is Action.UNPACKED_CALL:
                args: list[Any]
                outer, *args = [value for value in slots.values if value is not NULL]
                if site.action is Action.UNPACKED_CALL:
                    args = [*args[0]] if isinstance(args[0], tuple | list) else []
                if self._is_real:
                    self._call(frame, *calls.innermost(outer, args))
                elif outer is math.sqrt and args and _is_symbol(args[0]):
                    slots.replace(int(slots.values[0] is NULL), torch.sym_sqrt)
            elif site.action is Action.IDENTITY:
                self._compare(*slots.values)
            elif site.action is Action.ITEM:
                self.stores.touch(frame, slots.values[0])

    def _call(self, frame: FrameType, callee: Any, args: list[Any]) -> None:
        notes = self._notes
        if question := SETTINGS_READ.get(id(callee)):
            devices = [arg for arg in args if type(arg) is str] or ["cpu", "cuda"]
            for operands in [(each,) for each in devices] if question == "autocast" else [()]:
                notes.ask(question, *operands)
        elif type(callee) is types.FunctionType:
            if callee.__module__ == "torch.random":
                self._note_call(f"calls torch.{callee.__name__}()")
        elif callable(callee) and calls.is_in_c(callee):
            if type(callee) is types.BuiltinMethodType and calls.owner_type(callee):
                args = [callee.__self__, *args]
            if args:
                self._look_at(frame, callee, *args)
            self._judge(callee, args)
            if id(callee) in _CALLS_FIRST and args and callable(args[0]):
                self._call(frame, *calls.innermost(args[0], []))

    def _look_at(self, frame: FrameType, callee: Any, first: Any, *rest: Any) -> None:
        """Note what a built-in function tells of a tensor without calling it."""
        if callee is setattr and len(rest) == 2 and type(rest[0]) is str:
            self.stores.assign(frame, id(first), *rest)
        elif not _is_tensor(first):
            if calls.owner_type(callee):
                self.stores.touch(frame, first, callee.__name__)
            elif callee is type or (
                callee is isinstance and len({list, tuple} & _classes_in(rest)) == 1
            ):
                self._notes.kinds_seen.add(id(first))
        elif callee is id:
            self._identify(first)
        elif (callee is operator.is_ or callee is operator.is_not) and rest:
            self._compare(first, rest[0])
        elif id(first) not in self._given:
            return
        elif callee is type or (callee is isinstance and nn.Parameter in _classes_in(rest)):
            self._notes.ask("is_parameter", first)
        elif (callee is getattr or callee is hasattr) and rest and type(rest[0]) is str:
            if not hasattr(Tensor, rest[0]):
                self._notes.ask("attribute", first, rest[0])

    def _judge(self, callee: Any, args: list[Any]) -> None:
        home, owner = calls.home_of(callee), calls.owner_type(callee)
        if torch.Generator in (owner, callee):
            is_harmless = False
        elif owner and issubclass(Tensor, owner):  # The function mode sees these.
            is_harmless = True
        elif home == "_random" and owner:
            is_harmless = self._is_seeded(callee, args)
        else:
            is_harmless = id(callee) in _REFLECTION or calls.is_harmless(callee)
        if not is_harmless:
            self._note_call(f"calls {calls.describe(callee)}()")

    def _is_seeded(self, method: Any, args: list[Any]) -> bool:
        """Return whether this method is of a `random.Random` that the call itself has seeded."""
        generator, *rest = args or [None]
        if method.__name__ == "seed" and rest and rest[0] is not None:
            self._seeded[id(generator)] = generator
        return generator is not _GLOBAL_STREAM and id(generator) in self._seeded

    def _note_call(self, what: str) -> None:
        message = f"the program {what}, which the trace will not do again"
        self._notes.calls[user_line(), message] = None

    def _compare(self, one: Any, other: Any) -> None:
        if _is_tensor(one) and _is_tensor(other) and self._given & {id(one), id(other)}:
            self._notes.ask("same", one, other)
        elif one is not other and {id(one), id(other)} <= self._containers:
            self._notes.freeze("the trace cannot check whether two arguments are one container")

    def _identify(self, tensor: Tensor) -> None:
        """Note that a tensor's id or hash was taken, which compares it with each other such one."""
        if self._is_real and id(tensor) not in self._identified:
            for other in self._identified.values():
                self._compare(other, tensor)
            self._identified[id(tensor)] = tensor


def _is_users(frame: FrameType | None) -> bool:
    """Return whether `frame` runs the user's code, or the logging that the user's code called."""
    while frame and owner_of(frame.f_code.co_filename) is Owner.PYTHON:
        frame = frame.f_back
    return frame is not None and owner_of(frame.f_code.co_filename) is Owner.USER


def _is_tensor(thing: Any) -> bool:
    return issubclass(type(thing), Tensor)


def _is_symbol(thing: Any) -> bool:
    return type(thing) is torch.SymInt or type(thing) is torch.SymFloat


def _classes_in(classes: Any) -> set[type]:
    """Return the classes that the second argument of `isinstance` names."""
    unions = [each.__args__ if type(each) is types.UnionType else each for each in leaves(classes)]
    return {each for each in leaves(unions) if isinstance(each, type)}

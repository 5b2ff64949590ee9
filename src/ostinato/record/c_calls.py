"""Judges each call of a C function: it is harmless, or is noted for the guards, or is refused."""

import collections
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import numpy
import torch

from ostinato._torch import allowed
from ostinato._torch import recording as private
from ostinato.diagnostics import Source, Unsupported
from ostinato.record.sources import Owner, owner_of, user_line
from ostinato.record.state import calls, iterators, kinds, obstacles
from ostinato.record.state.code_profile import CodeProfile
from ostinato.record.state.walk import Walk

_UNCOUNTED = 1 << 40
_NUMPY_GENERATOR = numpy.random.rand.__self__  # type: ignore[attr-defined]
#: For each function that reads the thread's state, one that a guard can ask.
_AMBIENT: dict[Any, Callable[[], Any]] = {
    **{same: same for same in (threading.get_ident, sys.getrecursionlimit, sys.exception)},
    sys.exc_info: sys.exception,
}


class CCalls:
    """Notes what the C functions of one call do that no comparison of its state would show."""

    def __init__(self, code_profile: CodeProfile, walk: Walk | None) -> None:
        self.code_profile, self._walk = code_profile, walk
        #: How many items were appended to each deque, by id: a full one does not show it.
        self.appended: collections.Counter[int] = collections.Counter()
        #: Where a hook was put on a tensor or on a node of autograd.
        self.hooked: Source | None = None
        #: Getters of ambient state that the code consulted.
        self.asked: dict[Callable[[], Any], None] = {}
        #: A call of `getattr` or its kin whose operands have been seen, and that is about to start.
        self.understood: Any = None
        self._settled: set[Any] = set()

    def judge(self, frame: FrameType, function: Any) -> None:
        """Note a call of a built-in function or method from `frame`, or raise `Unsupported`."""
        owner, name = function.__self__, function.__name__
        is_method = function.__module__ is None and not issubclass(type(owner), type)
        key = (type(owner), function.__qualname__) if is_method else function
        if key in self._settled:
            return
        if function == self.understood:  # A method is bound anew at each call.
            self.understood = None
            return
        is_torchs = calls.home_of(function) == "torch"
        if is_torchs:
            allowed.refuse_call(function)
        if not calls.is_harmless(function):
            raise obstacles.impure_call(function)
        if name == "run_backward":
            raise Unsupported("it calls the autograd engine directly")
        if issubclass(type(owner), collections.deque):
            self.appended[id(owner)] += 1 if name == "append" else _UNCOUNTED
        elif type(owner) in kinds.LOCKS:
            self.require_unshared(frame, owner)
        elif name in iterators.SHOWS_POSITION or function is operator.length_hint:
            self._require_no_iterator(None if function is operator.length_hint else owner)
        elif name in calls.ADDS_HOOK:
            self.hooked = self.hooked or user_line() or Source("<unknown>", 0)
        elif name == "tolist" and issubclass(type(owner), torch.Tensor):
            if not private.function_mode_is_on():
                raise Unsupported("it calls tolist() where the recorder cannot see it")
        elif name in calls.FORMATS and issubclass(type(owner), str):
            self.code_profile.may_read(calls.FORMAT_FIELD.findall(owner))
        else:
            self._settled.add(key)
            if function in _AMBIENT:
                self.asked[_AMBIENT[function]] = None
            elif is_torchs:
                self.asked |= dict.fromkeys(allowed.settings_read_by(function))

    def _require_no_iterator(self, asked: Any) -> None:
        """Refuse to ask where an iterator from before the call stands. None may be any of them."""
        for tracked in self._walk.iterators if self._walk else ():
            if asked is None or asked is tracked.thing:
                raise obstacles.advances(tracked)

    def hands_over(self, things: Iterable[Any]) -> None:
        """Note that code is given these, though the walk may have taken them for unread lists."""
        for thing in things if self._walk else ():
            tracked = self._walk and self._walk.by_id.get(id(thing))
            if tracked and type(thing) is list and not tracked.whole:
                self.code_profile.finds(thing)

    def require_own_generator(self, thing: Any, may_give_seed: bool) -> None:
        """Refuse a call on a generator from before the call now, and not only once it has moved.

        A call that is only watched has yet to show whether it seeds.
        """
        if thing is _NUMPY_GENERATOR and (self._walk or not may_give_seed):
            raise obstacles.draws()
        if self._walk and (tracked := self._walk.by_id.get(id(thing))):
            if kinds.stream_state(thing):
                raise obstacles.draws(tracked.path)

    def require_unshared(self, frame: FrameType, thing: Any) -> None:
        """Refuse the use of a lock that other threads may have.

        Those of torch and of `functools` only protect caches.
        """
        if type(thing) in kinds.LOCKS and self._walk and id(thing) in self._walk.by_id:
            file = frame.f_code.co_filename
            if owner_of(file) is not Owner.TORCH and file != functools.__file__:
                reason = "it uses a lock, which a replay would not"
                raise Unsupported(reason, advice="Take the lock outside the function.")

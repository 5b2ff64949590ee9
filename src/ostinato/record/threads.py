"""Pauses the other threads of the process while the recorder holds state that they could share.

Without that, one could meet a proxy, have its own change taken for the call's, or lose it when a
symbolic run puts the state back. Each waits in a trace function, before its next instruction.
"""

import ctypes
import functools
import itertools
import logging
import math
import os
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from ostinato import workers
from ostinato.diagnostics import Unsupported
from ostinato.record.bytecode.sites import IDLE
from ostinato.record.sources import Owner, owner_of

#: The threads go on if the recorder uses no processor for this long, as it may be waiting for one.
STALL_SECONDS = 0.5
#: They also go on after this long in a real call, which may be polling for what one of them does.
MAX_SECONDS = 10.0

# These hold locks that the recorder needs too.
_RUNS_ON = ("<frozen importlib", logging.__file__, threading.__file__)


class _Pause:
    """One pause of the other threads, with the trace functions to put back when it ends."""

    def __init__(self, without_deadline: bool) -> None:
        self.thread, self.ended = threading.get_ident(), threading.Event()
        self.deadline = math.inf if without_deadline else time.monotonic() + MAX_SECONDS
        #: Whether a thread has given up waiting.
        self.is_broken = False
        self.earlier = threading.gettrace()
        self.frames: list[tuple[FrameType, Any, bool]] = []

    def begin(self) -> None:
        threading.settrace(self.wait)
        running = sys._current_frames()
        del running[self.thread]  # This frame would hold itself, and all that its callers hold.
        for thread, innermost in running.items():
            if thread not in workers.threads:
                for frame, _ in traceback.walk_stack(innermost):
                    self.frames.append((frame, frame.f_trace, frame.f_trace_opcodes))
                    frame.f_trace, frame.f_trace_opcodes = self.wait, True
        _trace_other_threads(self.wait)

    def end(self) -> None:
        threading.settrace(self.earlier)
        for frame, trace, traces_opcodes in self.frames:
            frame.f_trace, frame.f_trace_opcodes = trace, traces_opcodes
        _trace_other_threads(self.earlier)
        self.frames.clear()
        self.ended.set()

    def wait(self, frame: FrameType, event: str, arg: Any) -> None:
        file = frame.f_code.co_filename
        if self.is_broken or file.startswith(_RUNS_ON) or owner_of(file) is Owner.OSTINATO:
            return
        if threading.get_ident() in workers.threads:  # It shares nothing with the call.
            return
        used = time.process_time()
        while not (self.ended.wait(STALL_SECONDS) or self.is_broken):
            before, used = used, time.process_time()
            if used - before < STALL_SECONDS / 50 or time.monotonic() > self.deadline:
                self.is_broken = True
                self.ended.wait(STALL_SECONDS)  # This gives the recorder time to step aside.


_pause: _Pause | None = None


def pause(without_deadline: bool = False) -> bool:
    """Pause the other threads until `resume`. Return whether any could run until now.

    With `without_deadline`, they wait for as long as the recorder is at work.
    """
    global _pause
    if _pause and without_deadline:
        _pause.deadline = math.inf
    if _pause or len(sys._current_frames().keys() - workers.threads) == 1:
        return False
    _pause = _Pause(without_deadline)
    _pause.begin()
    return True


def resume() -> None:
    global _pause
    if _pause:
        _pause.end()
        _pause = None


def require_paused() -> None:
    """Raise `Unsupported` if a thread has stopped waiting."""
    if _pause and _pause.is_broken:
        raise Unsupported("another thread, which may share its state, could not be kept waiting")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=resume)


def _trace_other_threads(hook: Any) -> None:
    own = sys.gettrace()
    if sys.version_info >= (3, 12):
        sys._settraceallthreads(hook)
    else:
        _settraceallthreads(hook)
    sys.settrace(own)


def _settraceallthreads(hook: Any) -> None:
    """Do on Python 3.11 what later releases have a function for."""

    def function(name: str, *takes: Any) -> Any:
        return ctypes.PYFUNCTYPE(ctypes.c_void_p, *takes)((name, ctypes.pythonapi))

    pointer = ctypes.c_void_p
    interpreter = function("PyInterpreterState_Get")()
    first = map(function("PyInterpreterState_ThreadHead", pointer), [interpreter])
    following = function("PyThreadState_Next", pointer, pointer)
    states = itertools.accumulate(itertools.chain(first, itertools.repeat(None)), following)
    given = (_trampoline(), id(hook)) if hook else (None, None)
    install = function("_PyEval_SetTrace", pointer, pointer, pointer)
    # No bytecode runs inside this line, so no thread can end and free its state meanwhile.
    list(map(install, itertools.takewhile(bool, states), *map(itertools.repeat, given)))


@functools.cache
def _trampoline() -> int:
    """Return the address of the C function through which `sys.settrace` calls Python."""
    state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()
    sys.settrace(IDLE)
    words = list((ctypes.c_size_t * 16).from_address(state))
    return words[words.index(id(IDLE)) - 2]  # The profiler's object lies between the two.

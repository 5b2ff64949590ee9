"""Tells an exception that a signal handler raised from a failure of the code that it interrupted.

Python runs a handler between any two instructions, so a timeout can surface inside the recorder or
the compiler. Such an exception belongs to the caller. Each `except` that turns a failure into a
fallback therefore begins with `reraise_interrupt`.
"""

import _signal  # type: ignore[import-not-found]
import functools
import inspect
import itertools
import signal
import sys
import traceback
from types import CodeType, FrameType
from typing import Any


def reraise_interrupt(error: BaseException) -> None:
    """Raise `error`, or the exception that it wraps, if that came from outside the running code."""
    if found := interrupt_in(error):
        raise found


def interrupt_in(error: BaseException) -> BaseException | None:
    """Return the interrupt that `error` is or was raised from, if any."""
    handlers = _handlers()
    # Reading the variables of a running frame would tie the error into a cycle with it.
    running = {frame for frame, _ in traceback.walk_stack(sys._getframe(1))}
    cause: BaseException | None = error
    met = set()
    while cause is not None and id(cause) not in met:
        met.add(id(cause))
        frames = {frame for frame, _ in traceback.walk_tb(cause.__traceback__)} - running
        if isinstance(cause, KeyboardInterrupt | SystemExit) or any(
            frame.f_code in handlers or _was_given_a_signal(frame) for frame in frames
        ):
            return cause
        cause = cause.__cause__
    return None


def is_in_a_handler() -> bool:
    """Return whether this thread is running a signal handler."""
    handlers = _handlers()
    return any(frame.f_code in handlers for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _handlers() -> set[CodeType | None]:
    installed = map(_signal.getsignal, range(1, signal.NSIG))  # `signal`'s own is far slower.
    return {_code_of(handler) for handler in installed if callable(handler)}


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _was_given_a_signal(frame: FrameType) -> bool:
    """Return whether a frame has a handler's arguments, which finds an uninstalled handler."""
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest and type(values.get(rest)) is tuple:
        given += values[rest]
    return frame.f_back is not None and any(
        type(number) is int and interrupted is frame.f_back
        for number, interrupted in itertools.pairwise(given)
    )

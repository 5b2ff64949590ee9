"""Keeps the recorder's own small objects from costing time or memory out of proportion."""

import collections
import contextlib
import gc
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ostinato import workers
from ostinato.housekeeping import trim_heap

_TRIM_EVERY = 32 << 20
_NEVER = 2**31 - 1
_MOST_POSTPONEMENTS = 8
# Python 3.12 starts with a few hundred frozen objects. A program's `gc.freeze` takes thousands.
_FROZEN_AT_START = 1000
#: By the number of full collections so far, how often the next has been postponed.
_postponed: collections.Counter[int] = collections.Counter()


class Heap:
    """Trims the C heap. Nodes lodge in the holes of freed tensors, so glibc cannot reuse those."""

    def __init__(self) -> None:
        self._allocated = 0

    def note(self, size: int) -> None:
        self._allocated += size
        if self._allocated >= _TRIM_EVERY:
            self.trim()

    def trim(self) -> None:
        """Give the holes back to the system, unless they can only be small."""
        if self._allocated >= _TRIM_EVERY // 4:
            trim_heap()
        self._allocated = 0


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Turn the cycle collector off. It would run finalisers, and scan a heap that only grows.

    The background leaves it on for the other threads, and has `Ageing` instead.
    """
    was_enabled = gc.isenabled() and threading.get_ident() not in workers.threads
    try:
        if was_enabled:
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Collect only young objects. A scan of the whole heap can take half a second."""
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(*thresholds[:2], _NEVER)
        yield
        if gc.isenabled() and gc.get_count()[2] >= thresholds[2]:
            gc.collect(1)
            _postpone_full_collection()
    finally:
        gc.set_threshold(*thresholds)


def preload(module: str) -> None:
    """Import a large part of the package at its first use, with no collection in the midst."""
    if module not in sys.modules and gc.isenabled():
        with without_collections():
            importlib.import_module(module)
            gc.collect(1)
            _postpone_full_collection()


def _postpone_full_collection() -> bool:
    """Restart the count that leads to a scan of the whole heap, which a recording would set off.

    Freezing does that, and with the young generations empty it moves nothing. The scan comes once
    the program has allocated enough itself, or once recordings have put it off a few times.
    Return whether this one did.
    """
    done = gc.get_stats()[2]["collections"]
    if _postponed[done] >= _MOST_POSTPONEMENTS or gc.get_freeze_count() >= _FROZEN_AT_START:
        return False
    _postponed[done] += 1
    _make_all_old()
    return True


def _make_all_old() -> None:
    try:
        gc.freeze()
    finally:
        gc.unfreeze()


class Ageing:
    """Keeps a compile in the background from setting off a full collection, if called often.

    To turn the collector off would race with the other threads that do so. In a program that has
    frozen its heap this does nothing, as a full collection is quick there.
    """

    def __init__(self) -> None:
        self._is_frozen = False

    def __call__(self) -> None:
        if not self._is_frozen and gc.get_count()[2]:
            self._is_frozen = gc.get_freeze_count() >= _FROZEN_AT_START
            if not self._is_frozen:
                _make_all_old()


class Collections:
    """Lets the cycle collector free the garbage of one recorded call, and nothing older.

    The finaliser of an older object would pass for a part of the call.
    """

    def __init__(self, unseen: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        """The recorder ignores the code that runs inside `unseen()`."""
        self._hiding, self._thresholds = AroundCollections(unseen), gc.get_threshold()
        self._is_held = self._has_postponed = False

    def hold(self) -> None:
        """Turn the collector off, once all that exists has moved to the oldest generation."""
        if gc.isenabled() and not self._is_held:
            gc.collect(1)
            self._has_postponed = _postpone_full_collection()
            self._is_held = True
            gc.disable()
            gc.set_threshold(*self._thresholds[:2], _NEVER)
            self._hiding.install()

    def __enter__(self) -> None:
        """Turn the collector on for the young generations."""
        if self._is_held:
            if self._has_postponed:  # Only the walk is young, and a scan of it would free nothing.
                _make_all_old()
            gc.enable()

    def __exit__(self, *_: object) -> None:
        if self._is_held:
            gc.disable()

    def release(self) -> None:
        """Leave the collector as it was found."""
        if self._is_held:
            self._hiding.remove()
            gc.set_threshold(*self._thresholds)
            gc.enable()
            self._is_held = False


class AroundCollections:
    """Puts each collection on this thread, with its finalisers and callbacks, inside a context."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._context, self._thread = context, threading.get_ident()
        self._entered: contextlib.AbstractContextManager[Any] | None = None

    def install(self) -> None:
        gc.callbacks[:] = [self._before, *gc.callbacks, self._after]

    def remove(self) -> None:
        gc.callbacks[:] = [f for f in gc.callbacks if f not in (self._before, self._after)]

    def _before(self, phase: str, info: Any) -> None:
        if phase == "start" and threading.get_ident() == self._thread:
            self._entered = self._context()
            self._entered.__enter__()

    def _after(self, phase: str, info: Any) -> None:
        if phase == "stop" and self._entered:
            self._entered.__exit__(None, None, None)
            self._entered = None

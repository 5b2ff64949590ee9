"""A thread that gives unused memory back to the system. It exists only while a chore is waiting.

No call could do that work, since memory should also go back when calls have stopped coming.
"""

import atexit
import ctypes
import logging
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from time import monotonic

from ostinato import workers
from ostinato.locks import new_lock

Chore = Callable[[], None]

_log = logging.getLogger("ostinato")
_lock = new_lock()
_due: dict[Chore, float] = {}
_thread: threading.Thread | None = None
_changes: queue.SimpleQueue[None] = queue.SimpleQueue()
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def schedule(chore: Chore, delay: float) -> None:
    """Have a chore done once, in `delay` seconds. This replaces any time that it already has.

    A chore touches none of a user's objects, and takes no lock that a forking thread may hold.
    """
    global _thread
    with _lock:
        earlier = _due.get(chore)
        _due[chore] = when = monotonic() + delay
        if _thread and _thread.is_alive():
            if earlier is None or when < earlier:
                _changes.put(None)
        elif workers.are_available():
            _thread = threading.Thread(target=_serve, name="ostinato housekeeping", daemon=True)
            try:
                _thread.start()
            except RuntimeError:  # The process is at a limit, so the chore waits for the next one.
                _thread = None


def finish() -> None:
    """Do each waiting chore now, and end the thread unless one of them schedules another."""
    with _lock:
        chores = list(_due)
        _due.clear()
    _stop()
    for chore in chores:
        _do(chore)


def trim_heap() -> None:
    """Give the holes in the C heap back to the system."""
    if _trim:
        _trim(0)


def _serve() -> None:
    workers.threads.add(threading.get_ident())
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are the program's.
    while chore := _next_chore():
        _do(chore)
    workers.threads.discard(threading.get_ident())


def _next_chore() -> Chore | None:
    """Wait until a chore is due. Return None if this thread is to end."""
    global _thread
    while True:
        with _lock:
            if _thread is not threading.current_thread():
                return None
            if not _due:
                _thread = None
                return None
            chore = min(_due, key=_due.__getitem__)
            if (wait := _due[chore] - monotonic()) <= 0:
                del _due[chore]
                return chore
        try:
            _changes.get(timeout=wait)
        except queue.Empty:
            continue


def _do(chore: Chore) -> None:
    try:
        chore()
    except (MemoryError, OSError) as error:
        _log.debug("some memory cannot be given back: %s", error)


@atexit.register
def _stop() -> None:
    """End the thread, which an exit or a fork must not catch inside a library."""
    global _thread
    with _lock:
        thread, _thread = _thread, None
    if thread and thread.is_alive() and thread is not threading.current_thread():
        _changes.put(None)
        thread.join()


def _forget() -> None:
    """Start afresh in a forked child, in case another thread scheduled a chore at the last."""
    global _thread, _changes
    _thread, _changes = None, queue.SimpleQueue()
    _due.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=finish, after_in_child=_forget)

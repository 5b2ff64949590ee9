"""Runs whole compiles on a thread of their own, one at a time, without stalling the other threads.

Most of a compile is Python. An eager call lets go of the GIL at each operator, and beside a busy
thread it would wait 5 ms to get it back each time. So the compile works in short turns, and rests
between them.
"""

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ostinato import workers
from ostinato._torch import ambient
from ostinato.locks import new_lock
from ostinato.record import heap

T = TypeVar("T")

#: In seconds: how long a compile keeps the GIL, and how long it then leaves it to others.
TURN, REST = 0.0003, 0.0005

#: Weak, since a job holds its result, and with that an entry.
_jobs: dict[threading.Thread, weakref.ref[workers.Job[Any]]] = {}
#: The threads that wait for the compiles to end. While there are any, a compile does not rest.
_waiting: set[int] = set()
_starting, _compiling = new_lock(), new_lock()


def start(work: Callable[[], T]) -> workers.Job[T]:
    """Start `work` under this thread's settings. If no thread can start, do it now."""
    job = workers.Job(ambient.with_these_settings(work), lasting=False)
    thread = threading.Thread(target=_serve, args=(job,), name="ostinato background", daemon=True)
    with _starting:
        for ended in [each for each in _jobs if not each.is_alive()]:
            del _jobs[ended]
        if workers.are_available():
            try:
                _jobs[thread] = weakref.ref(job)
                thread.start()
                return job
            except RuntimeError:  # The process is at a limit, or is exiting.
                del _jobs[thread]
    job.run()
    return job


def finish() -> None:
    """Wait until every compile has ended, and all code is optimised."""
    try:
        _waiting.add(threading.get_ident())
        for thread, held in _jobs.copy().items():
            if thread.is_alive():
                if job := held():
                    job.wait()  # Ctrl-C in `join` would mark a thread that still runs as ended.
                thread.join()
    finally:
        _waiting.discard(threading.get_ident())
    workers.finish()


def _serve(job: workers.Job[Any]) -> None:
    workers.threads.add(threading.get_ident())
    with _compiling:
        sys.setprofile(_pacer())
        job.run()
        sys.setprofile(None)
    workers.threads.discard(threading.get_ident())


def _pacer() -> Callable[..., None]:
    """Return a profile hook that ends each turn."""
    clock, age = time.perf_counter, heap.Ageing()
    end = 0.0

    def pace(frame: Any, event: str, arg: Any) -> None:
        nonlocal end
        if clock() > end:
            age()
            if not _waiting:
                time.sleep(REST)
            end = clock() + TURN

    return pace


@atexit.register
def _close() -> None:
    """Stop the compiles, which would otherwise be inside LLVM while its globals are destroyed."""
    try:
        workers.close()
    finally:
        _finish_anyway()


def _before_fork() -> None:
    """Give a child whole entries, and no module that is half imported.

    This runs before the linker's own hook, which takes a lock that a compile needs.
    """
    _starting.acquire()
    _finish_anyway()


def _finish_anyway() -> None:
    """Wait again after a Ctrl-C, which stops neither a fork nor an exit."""
    try:
        finish()
    finally:
        finish()


if hasattr(os, "register_at_fork"):
    import ostinato.cpu.linker  # noqa: F401

    os.register_at_fork(
        before=_before_fork, after_in_parent=_starting.release, after_in_child=_starting.release
    )

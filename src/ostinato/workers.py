"""Threads that do the compiler's work on other cores. They exist only while there is work.

A `ThreadPoolExecutor` would keep its threads for ever, and would hang in a forked child.
"""

import atexit
import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

#: The identifiers of the threads. None of them touches a user's objects.
threads: set[int] = set()


class Job(Generic[T]):
    """Work that a thread will do, unless it is dropped at exit for not being `lasting`."""

    def __init__(self, work: Callable[[], T], lasting: bool) -> None:
        self._work: Any = work
        self.lasting = lasting
        self._outcome: tuple[Any, BaseException | None] | None = None
        # A bare lock is taken in one step, so a signal handler's exception cannot leave it held.
        self._running = threading.Lock()
        self._running.acquire()

    @property
    def is_done(self) -> bool:
        return self._outcome is not None

    @property
    def was_stopped(self) -> bool:
        """Whether the interpreter's exit ended the work early."""
        return self._outcome is not None and isinstance(self._outcome[1], SystemExit)

    def result(self) -> T:
        """Wait for the work, and return its result or raise its error."""
        value, error = self.wait()
        if error:
            raise error
        return value

    def wait(self) -> tuple[Any, BaseException | None]:
        """Wait until the work is done or dropped, and return its result and its error."""
        while self._outcome is None:
            if self._running.acquire(timeout=0.1):
                self._running.release()
        return self._outcome

    def run(self) -> None:
        try:
            self._end(self._work(), None)
        except BaseException as error:
            self._end(None, error)

    def _end(self, value: Any, error: BaseException | None) -> None:
        self._outcome, self._work = (value, error), None
        _unfinished.discard(self)
        self._running.release()


_queue: collections.deque[Job[Any]] = collections.deque()
_unfinished: set[Job[Any]] = set()
_alive: list[threading.Thread] = []
_lock = threading.RLock()
_this_thread = threading.local()
_is_closed = False


def are_available() -> bool:
    """Return whether jobs are still taken. They are not once the interpreter has begun to exit."""
    return not _is_closed


def stop_if_closed() -> None:
    """Mark a point at which a compile in the background ends, if the interpreter is exiting."""
    if _is_closed and threading.get_ident() in threads:
        raise SystemExit


def submit(work: Callable[[], T], lasting: bool = True) -> Job[T]:
    """Put `work` in the queue. It waits there until threads are hired."""
    job = Job(work, lasting)
    with _lock:
        _queue.append(job)
        _unfinished.add(job)
    return job


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Keep `hire_soon` from taking a core, or the GIL, until this block has ended."""
    outer = vars(_this_thread).get("wanted")
    wanted = _this_thread.wanted = [] if outer is None else outer
    try:
        yield
    finally:
        _this_thread.wanted = outer
        if outer is None and wanted:
            hire(max(wanted))


def hire_soon(most_threads: int) -> None:
    """Call `hire`, but not inside a `postponed` block."""
    with postponed():
        _this_thread.wanted.append(most_threads)


def hire(most_threads: int) -> None:
    """Start threads for the jobs that wait, up to this many in all. If none starts, do them."""
    with _lock:
        _alive[:] = [thread for thread in _alive if thread.is_alive()]
        for _ in range(min(most_threads - len(_alive), len(_queue))):
            thread = threading.Thread(target=_serve, name="ostinato compiler", daemon=True)
            _alive.append(thread)
            try:
                thread.start()
            except RuntimeError:  # The process is at a limit, or is exiting.
                _alive.remove(thread)
                break
        while _queue and not _alive:
            _queue.popleft().run()


def finish() -> None:
    """Wait until all jobs are done, and their threads have ended."""
    hire(1)
    for job in _unfinished.copy():
        job.wait()
    for thread in _alive[:]:
        if thread.is_alive():
            thread.join()


def _serve() -> None:
    threads.add(threading.get_ident())
    while job := _next_job():
        job.run()
    threads.discard(threading.get_ident())


def _next_job() -> Job[Any] | None:
    with _lock:
        if _queue:
            return _queue.popleft()
        _alive[:] = [thread for thread in _alive if thread is not threading.current_thread()]
        return None


def _drop(is_unwanted: Callable[[Job[Any]], bool]) -> None:
    with _lock:
        for job in [job for job in _queue if is_unwanted(job)]:
            _queue.remove(job)
            job._end(None, RuntimeError("the interpreter is exiting"))


@atexit.register
def close() -> None:
    """Let no thread be inside a library whose globals the exit is about to destroy."""
    global _is_closed
    _is_closed = True
    _drop(lambda job: not job.lasting)
    try:
        finish()
    except BaseException:  # Ctrl-C
        _drop(lambda job: True)
        finish()
        raise


def _forget() -> None:
    """Start afresh in a forked child, which has none of the threads."""
    global _lock
    _lock = threading.RLock()
    for job in _unfinished.copy():
        job._end(None, RuntimeError("the process has forked"))
    for each in (_queue, _alive, threads):
        each.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)

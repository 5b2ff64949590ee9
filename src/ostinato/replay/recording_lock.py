"""Lets one call in the process be recorded at a time, since recording patches shared globals."""

import os
import threading

from ostinato.record.guarded_recorder import GuardedRecorder


class RecordingLock:
    """The lock, the thread that holds it, and that thread's recorder if it watches Python."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread: int | None = None
        self.recorder: GuardedRecorder | None = None


current = RecordingLock()


def enclosing_recorder() -> GuardedRecorder | None:
    """Return the recorder of the call that this thread is inside, if any."""
    return current.recorder if current.thread == threading.get_ident() else None


def _after_fork() -> None:
    if current.thread != threading.get_ident():
        current.__init__()  # type: ignore[misc]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

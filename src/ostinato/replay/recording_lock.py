"""Lets one call in the process be recorded at a time, since recording patches shared globals."""

import os
import threading
from typing import TYPE_CHECKING

from ostinato._torch.tracing import in_a_trace

if TYPE_CHECKING:
    from ostinato.record.guarded_recorder import GuardedRecorder


class RecordingLock:
    """The lock, the thread that holds it, and that thread's recorder if it watches Python."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread: int | None = None
        self.recorder: GuardedRecorder | None = None


class _Thread(threading.local):
    #: Whether it is in a call for which another wrapper's recording stands.
    is_recognised = False


current, this_thread = RecordingLock(), _Thread()


def enclosing_recorder() -> "GuardedRecorder | None":
    """Return the recorder of the call that this thread is inside, if any."""
    return current.recorder if current.thread == threading.get_ident() else None


def is_being_recorded() -> bool:
    """Return whether this thread is inside a recording or a trace, which a call is then part of."""
    return bool(enclosing_recorder() or in_a_trace() or this_thread.is_recognised)


def _after_fork() -> None:
    if current.thread != threading.get_ident():
        current.__init__()  # type: ignore[misc]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

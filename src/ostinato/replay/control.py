"""What the user has said about when a wrapper may record and compile."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ostinato import workers

T = TypeVar("T")


class _Thread(threading.local):
    #: How many eager calls of closed wrappers it is inside. Those close the wrappers they call.
    depth = 0
    #: Whether it is inside `warm_up`, which records and compiles at once, at any cost.
    is_warming = False
    #: How many times it has surveyed, recorded or compiled.
    efforts = 0


this_thread = _Thread()


class Control:
    """Says whether a wrapper and its regions compile in a call, in the background, or never."""

    def __init__(self, in_background: bool = False) -> None:
        self.in_background, self.is_sealed = in_background, False
        self._job: workers.Job[Any] | None = None

    @property
    def is_closed(self) -> bool:
        """Whether a call must now neither record nor compile."""
        return self.is_sealed or this_thread.depth > 0 or (self._job is not None and self.is_busy)

    @property
    def is_busy(self) -> bool:
        """Whether another thread is compiling for it."""
        if (job := self._job) and job.is_done and self._job is job:
            self._job = job = None
        return job is not None

    @property
    def defers(self) -> bool:
        """Whether a compile that is due now belongs in the background."""
        return self.in_background and not this_thread.is_warming

    def defer(self, work: Callable[[], T]) -> workers.Job[T]:
        """Start a compile in the background. The wrapper is closed until that has ended."""
        from ostinato.replay import background

        self._job = job = background.start(work)
        return job

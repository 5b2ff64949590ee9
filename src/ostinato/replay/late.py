"""The compiles that an entry puts off until a call needs them: for other sizes, or a backward."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ostinato import workers
from ostinato.ir.prims import Exit
from ostinato.replay.control import Control, this_thread

T = TypeVar("T")

#: The most results of the background that wait for another call to need them.
_MAX_WAITING = 32


class Declined(Exit):
    """A call needs a compile that it may not wait for."""


class LateCompiles:
    """Decides when one entry's late compiles happen.

    Siblings share an entry, and a compile cannot tell whose call it serves. So if only some of them
    are sealed, it goes to the background.
    """

    def __init__(self) -> None:
        #: Those of the wrappers that hold the entry.
        self._controls: list[weakref.ref[Control]] = []
        self._jobs: dict[Hashable, workers.Job[Any]] = {}

    def add(self, control: Control) -> None:
        self._controls = [each for each in self._controls if each()] + [weakref.ref(control)]

    def run(self, key: Hashable, work: Callable[[], T]) -> T:
        """Return the result of `work`, which `key` names, or raise `Declined`."""
        if (job := self._jobs.get(key)) and job.is_done:
            self._jobs.pop(key, None)
            if job.was_stopped:
                raise Declined
            return job.result()
        controls = [control for each in self._controls if (control := each())]
        free = [control for control in controls if not control.is_closed]
        if job or this_thread.depth or (controls and not free):
            raise Declined
        this_thread.efforts += 1
        is_clear = len(free) == len(controls) and not any(each.defers for each in controls)
        if is_clear or this_thread.is_warming:
            return work()
        if len(self._jobs) >= _MAX_WAITING:
            self._jobs.clear()
        self._jobs[key] = free[0].defer(work)
        raise Declined

"""When to stop recording a function that gets nowhere, and when to try again."""

import math
import time

from ostinato.diagnostics import Refusal

#: A backoff begins after this many recordings in a row that lead to nothing, or this many refusals.
MAX_FRUITLESS, MAX_REFUSALS = 12, 3
#: The first backoff, in calls. Each is twice the last, so that recording costs a vanishing share.
FIRST_LENGTH = 1000
#: A backoff also lasts at least this many times as long as the recordings that led to it.
TIME_RATIO = 30


class Backoff:
    """Counts the recordings that lead to nothing, and the eager calls that follow too many."""

    def __init__(self) -> None:
        self.fruitless = self.refusals = 0
        self.wasted_seconds = 0.0
        #: Why it backs off, how many calls remain, and how many are not yet in the cache's counts.
        self.reason, self.calls_left, self.uncounted = Refusal(""), 0.0, 0
        self._next_length, self._ends = FIRST_LENGTH, 0.0

    @property
    def is_due(self) -> bool:
        return self.fruitless >= MAX_FRUITLESS

    @property
    def is_refused_too_often(self) -> bool:
        return self.refusals >= MAX_REFUSALS or self.is_due

    def extend(self) -> bool:
        """Extend the backoff if its time has not passed. Return whether it goes on."""
        if time.perf_counter() < self._ends:
            self.calls_left = FIRST_LENGTH
        return self.calls_left > 0

    def begin(self, reason: Refusal, forever: bool) -> None:
        """Start a backoff, and double the length of the next."""
        self.reason = reason
        self.calls_left = math.inf if forever else self._next_length
        self._ends = time.perf_counter() + TIME_RATIO * self.wasted_seconds
        self._next_length *= 2
        # Afterwards there is room for a recording to be made twice, and for little more.
        self.fruitless, self.refusals = MAX_FRUITLESS - 4, MAX_REFUSALS - 1
        self.wasted_seconds = 0.0

    def reset(self) -> None:
        """Forget the fruitless recordings, and make the next backoff as short as a first one."""
        self.fruitless, self.wasted_seconds, self._next_length = 0, 0.0, FIRST_LENGTH

"""When to stop recording a function that gets nowhere, and when to try again."""

import math
import time

from ostinato.diagnostics import Refusal

#: After this many recordings in a row that lead to nothing, or this many refusals, it rests.
PATIENCE, REFUSALS = 12, 3
#: The first rest, in calls. Each is twice the last, so that recording costs a vanishing share.
FIRST_REST = 1000
#: A rest also lasts at least this many times as long as the recordings that led to it.
REST_RATIO = 30


class Backoff:
    def __init__(self) -> None:
        self.fruitless = self.refusals = 0
        self.wasted_seconds = 0.0
        #: Why it rests, how many calls of the rest remain, and how many are yet to be reported.
        self.reason, self.calls_left, self.rested = Refusal(""), 0.0, 0
        self._next_rest, self._rest_ends = FIRST_REST, 0.0

    @property
    def is_spent(self) -> bool:
        return self.fruitless >= PATIENCE

    @property
    def is_refused_too_often(self) -> bool:
        return self.refusals >= REFUSALS or self.is_spent

    def rests_on(self) -> bool:
        """For when the calls of a rest have run out, but perhaps not its time."""
        if time.perf_counter() < self._rest_ends:
            self.calls_left = FIRST_REST
        return self.calls_left > 0

    def rest(self, reason: Refusal, forever: bool) -> None:
        self.reason = reason
        self.calls_left = math.inf if forever else self._next_rest
        self._rest_ends = time.perf_counter() + REST_RATIO * self.wasted_seconds
        self._next_rest *= 2
        # After the rest there is time for a recording to be made twice, and for little more.
        self.fruitless, self.refusals, self.wasted_seconds = PATIENCE - 4, REFUSALS - 1, 0.0

    def renew(self) -> None:
        self.fruitless, self.wasted_seconds, self._next_rest = 0, 0.0, FIRST_REST

"""When to stop recording a function that gets nowhere, and when to try again."""

import math

from ostinato.diagnostics import Refusal
from ostinato.replay.call_stats import Tally
from ostinato.replay.policy import Policy

#: The first back-off, in calls. Each is twice the last, so that recording costs a vanishing share.
FIRST_LENGTH = 1000
#: A back-off runs in stretches of this many calls, between which the cache does its accounts.
STRETCH = 100


class Backoff:
    """Counts the recordings that lead to nothing, and the eager calls that follow too many."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.fruitless = self.refusals = 0
        #: Why it backs off, or None if it does not.
        self.reason: Refusal | None = None
        #: Counts the eager calls under that reason.
        self.tally: Tally
        #: How many calls remain of this stretch, and how many are not yet in the cache's account.
        self.calls_left = self.uncredited = 0
        self._calls_after, self._next_length = 0.0, FIRST_LENGTH

    @property
    def is_due(self) -> bool:
        return self.fruitless >= self._policy.max_fruitless

    @property
    def is_final(self) -> bool:
        return self._calls_after == math.inf

    @property
    def is_refused_too_often(self) -> bool:
        return self.refusals >= self._policy.max_refusals or self.is_due

    def begin(self, reason: Refusal, length: float | None = None) -> None:
        """Start a back-off of at least `length` calls, or else of twice as many as the last."""
        if length is None:
            length, self._next_length = self._next_length, 2 * self._next_length
        self.reason, self.calls_left = reason, STRETCH
        self._calls_after = max(self._calls_after, length - STRETCH)
        # Afterwards there is room for a recording to be made twice, and for little more.
        self.fruitless = max(self._policy.max_fruitless - 4, 0)
        self.refusals = self._policy.max_refusals - 1

    def extend(self, is_in_debt: bool) -> bool:
        """Start another stretch, unless the calls have passed and repaid the function's debt."""
        if self._calls_after > 0 or is_in_debt:
            self.calls_left, self._calls_after = STRETCH, self._calls_after - STRETCH
        else:
            self.reason = None
        return self.reason is not None

    def end(self) -> None:
        """End a back-off now, unless it is for ever."""
        if not self.is_final:
            self.reason, self.calls_left, self._calls_after = None, 0, 0.0

    def reset(self) -> None:
        """Forget the fruitless recordings, and make the next back-off as short as a first one."""
        self.fruitless, self._next_length = 0, FIRST_LENGTH

"""The budget that all the regions of a wrapper or a script share.

Each region's cache has an account of its own, but a program can have any number of regions.
"""

from collections.abc import Callable, Iterable

from ostinato.replay import budget
from ostinato.wrappers.regions.region import Region

# The work of surveying one event, and of gating one statement or expression.
_SURVEYED_EVENT, _GATE = 5, 400
#: Once the allowance is spent, the accounts are added up again at every so many questions.
_QUESTIONS = 64


class SharedAccount:
    """The work spent on finding, recording and compiling regions, less what their runs repay."""

    def __init__(self, allowance: float, active: Callable[[], Iterable[Region]]) -> None:
        self._allowance, self._active = allowance, active
        self._settled, self._refusals_left = 0.0, 0

    def surveyed(self, events: int) -> None:
        self._settled += _SURVEYED_EVENT * events

    def gated(self, gates: int) -> None:
        self._settled += _GATE * gates

    def retire(self, region: Region) -> None:
        self._settled += _debt(region)

    def has_room(self) -> bool:
        """Return whether a region may be recorded. With none under way, there is twice the room."""
        if self._refusals_left:
            self._refusals_left -= 1
            return False
        active = list(self._active())
        is_first = not any(region.cache for region in active)
        allowance = min(self._allowance, budget.process.allowance) * (1 + is_first)
        if self._settled + sum(map(_debt, active)) > allowance:
            self._refusals_left = _QUESTIONS
        return not self._refusals_left


def _debt(region: Region) -> float:
    cache = region.cache
    entries = cache.entries[:1] if cache else []
    saved = sum(region.replays * entry.saves for entry in entries)
    eager = (region.waited + region.declined) * budget.OPERATOR * region.work.operators
    spent = cache.account.spent if cache else 0.0
    return spent - budget.SAVED_SHARE * saved - budget.EAGER_SHARE * eager

"""The budget that all the regions of a wrapper or a script share.

Each region's cache has an account of its own, but a program can have any number of regions.
"""

from collections.abc import Callable, Iterable

from ostinato.replay import budget
from ostinato.replay.policy import AUTO
from ostinato.wrappers.regions.region import Region

# The work of surveying one event, and of gating one statement or expression.
_SURVEYED_EVENT, _GATE = 5, 400
#: Beside a region that is this many times as heavy, one waits until that is compiled, and until it
#: has itself run as many operators as it would need to in a script.
_LIGHT = 4
#: A region that must wait is considered again after this many runs.
_QUESTIONS = 8


class SharedAccount:
    """The work spent on finding, recording and compiling regions, less what their runs repay."""

    def __init__(self, allowance: float, active: Callable[[], Iterable[Region]]) -> None:
        self._allowance, self._active = allowance, active
        self._settled = 0.0
        self._refusals_left: dict[Region, int] = {}

    def surveyed(self, events: int) -> None:
        self._settled += _SURVEYED_EVENT * events

    def gated(self, gates: int) -> None:
        self._settled += _GATE * gates

    def retire(self, region: Region) -> None:
        self._settled += _debt(region)
        self._refusals_left.pop(region, None)

    def has_room(self) -> bool:
        return self._settled + sum(map(_debt, self._active())) <= self._allowance

    def admits(self, region: Region) -> bool:
        """Return whether a region may be recorded now. The heaviest come first."""
        if self._refusals_left.get(region):
            self._refusals_left[region] -= 1
            return False
        hot = [each for each in self._active() if each.is_hot]
        if _weight(region) >= max(map(_weight, hot), default=0):
            # Its own account is limit enough, unless others have come and gone before it.
            is_admitted = self._settled <= 2 * self._allowance
        elif _weight(region) < min(max(map(_weight, hot)) / _LIGHT, AUTO.cold_operators):
            is_admitted = False
        else:
            waiting = (_weight(each) for each in hot if not each.is_compiled)
            is_admitted = _LIGHT * _weight(region) >= max(waiting, default=0) and self.has_room()
        self._refusals_left[region] = 0 if is_admitted else _QUESTIONS
        return is_admitted


def _weight(region: Region) -> int:
    return region.work.weight * region.runs


def _debt(region: Region) -> float:
    cache = region.cache
    entries = cache.entries[:1] if cache else []
    saved = sum(region.replays * entry.saves for entry in entries)
    eager = (region.runs - region.replays) * budget.OPERATOR * region.work.weight
    spent = cache.account.spent if cache else 0.0
    return spent - budget.SAVED_SHARE * saved - budget.EAGER_SHARE * eager

"""The budget that all the regions of a wrapper or a script share.

Each region's cache has an account of its own, but a program can have any number of regions.
"""

from collections.abc import Callable, Iterable

from ostinato.replay import budget
from ostinato.replay.control import this_thread
from ostinato.replay.policy import AUTO
from ostinato.wrappers.regions.region import Region

# The work of surveying one event, and of gating one statement or expression.
_SURVEYED_EVENT, _GATE = 5, 400
#: Beside a region that is this many times as heavy, one waits until that is compiled, and until it
#: has itself run as many operators as it would need to in a script.
_LIGHT = 4
#: The heaviest region may compile this often at once: for its first sizes, and then for any.
_FIRST_COMPILES = 2
#: A light region may spend this much work, plus that of its runs so far.
_SMALL_COMPILE = budget.SECOND / 5
#: After this many replays, it may again spend as much as on a first compile.
_PROVEN = 1_000
#: A region that must wait is considered again after this many runs.
_QUESTIONS = 8


class SharedAccount:
    """The work spent on finding, recording and compiling regions, less what their runs repay."""

    def __init__(self, allowance: float, active: Callable[[], Iterable[Region]]) -> None:
        self._allowance, self._active = allowance, active
        self._other = 0.0
        #: A region is retired during its last recording, which its account has yet to hear of.
        self._retired: list[budget.Account] = []
        self._refusals_left: dict[Region, int] = {}

    def surveyed(self, events: int) -> None:
        self._other += _SURVEYED_EVENT * events

    def gated(self, gates: int) -> None:
        self._other += _GATE * gates

    def retire(self, region: Region) -> None:
        self._other -= _repaid(region)
        self._retired += [region.cache.account] if region.cache else []
        self._refusals_left.pop(region, None)

    @property
    def _settled(self) -> float:
        """The debt for all but the active regions."""
        return self._other + sum(account.spent for account in self._retired)

    def has_room(self, allowances: int = 1) -> bool:
        active = list(self._active())
        spent = sum(region.cache.account.spent for region in active if region.cache)
        return self._settled + spent - sum(map(_repaid, active)) <= allowances * self._allowance

    def admits(self, region: Region) -> bool:
        """Return whether a region may be recorded now."""
        if this_thread.is_warming:
            return True
        if self._refusals_left.get(region):
            self._refusals_left[region] -= 1
            return False
        is_admitted = self._is_next(region, [each for each in self._active() if each.is_hot])
        self._refusals_left[region] = 0 if is_admitted else _QUESTIONS
        return is_admitted

    def is_light(self, region: Region) -> bool:
        return _LIGHT * _weight(region) < max(map(_weight, self._active()), default=0)

    def _is_next(self, region: Region, hot: list[Region]) -> bool:
        """Return whether there is room for a region, given that the heavy ones come first."""
        weight, most = _weight(region), max(map(_weight, hot), default=0)
        if weight >= most and region.compiles < _FIRST_COMPILES:
            # Its own account limits it, unless others have failed before it.
            return self._settled - sum(map(_repaid, hot)) <= 2 * self._allowance
        if _LIGHT * weight >= most:
            is_under_way = bool(region.cache) and not region.compiles
            is_proven = weight >= most and region.replays >= _PROVEN
            return is_under_way or self.has_room(2 if is_proven or not region.compiles else 1)
        if region.cache and region.cache.account.spent > _SMALL_COMPILE + budget.OPERATOR * weight:
            return False
        waiting = max((_weight(each) for each in hot if not each.is_compiled), default=0)
        return weight >= max(waiting / _LIGHT, AUTO.cold_operators) and self.has_room()


def _weight(region: Region) -> int:
    return region.work.weight * region.runs


def _repaid(region: Region) -> float:
    cache = region.cache
    entries = cache.entries[:1] if cache else []
    saved = sum(region.replays * entry.saves for entry in entries)
    eager = (region.runs - region.replays) * budget.OPERATOR * region.work.weight
    return budget.SAVED_SHARE * saved + budget.EAGER_SHARE * eager

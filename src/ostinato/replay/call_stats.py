"""What has become of a function's calls: counts for reports, and warnings for the user."""

import functools
import itertools
import logging
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ostinato.diagnostics import EagerWarning, Refusal, ReplayError, Source
from ostinato.record.state.spelling import SUBSCRIPT

if TYPE_CHECKING:  # A script that is only gated has no need of the recorder.
    from ostinato.replay.misses import Miss

_MAX_REASONS = 32
_OTHERS = Refusal("other reasons", warns=False)
# What varies in a reason: a closing remark in brackets, a line's text, a key, a string or a number.
_DETAIL = re.compile(r" \(.*\)$|(?<=\d)  .*", re.DOTALL)
_KEY = re.compile(rf"(?<=[\w\])])(?<!\bargs){SUBSCRIPT}")
_VALUE = re.compile(
    r"""(?<!\w)(['"]).*\1|(?<= )(?![01]\b(?![.,]\d))-?\d(?:[\d.,]*\d)?""", re.DOTALL
)

_log = logging.getLogger("ostinato")


@dataclass(slots=True, eq=False)
class Tally:
    """The calls that have had one reason. No thread can run in the middle of `calls += 1`."""

    #: The last of them, with its values.
    latest: Refusal
    calls: int = 0
    #: For a guard that was missed, the path of what it tests.
    path: str = ""


class Reasons:
    """Counts calls by their reasons. Those that differ only in values or sizes count as one."""

    def __init__(self, name: str, message: str) -> None:
        """`message` is logged, with the function's `name`, at the first call of each reason."""
        self._name, self._message = name, message
        self._tallies: dict[str, Tally] = {}

    def tally(self, latest: Refusal, reason: str | None = None) -> Tally:
        """Return the tally for a call. `reason` is what to count it as, if not its own."""
        key = without_values(reason or latest.reason)
        if source := latest.source:
            key = f"{key} ({os.path.basename(source.file)}:{source.line})"
        if tally := self._tallies.get(key):
            tally.latest = latest
            return tally
        if len(self._tallies) >= _MAX_REASONS:
            return self._tallies.setdefault(_OTHERS.reason, Tally(_OTHERS))
        where = f" ({source})" if source else ""
        _log.info(self._message, self._name, latest.reason + where)
        return self._tallies.setdefault(key, Tally(latest))

    def counts(self) -> dict[str, int]:
        """Return the calls by reason, with no values, the commonest first."""
        return {key: calls for key, _, calls in self._commonest()}

    def examples(self) -> dict[Refusal, int]:
        """Return the calls by the latest of each reason, the commonest first."""
        return {latest: calls for _, latest, calls in self._commonest()}

    def paths(self) -> dict[Refusal, str]:
        """Return the `Tally.path` of each of the `examples`."""
        return {each.latest: each.path for each in self._tallies.copy().values()}

    def _commonest(self) -> list[tuple[str, Refusal, int]]:
        found = [(key, each.latest, each.calls) for key, each in self._tallies.copy().items()]
        return sorted((row for row in found if row[2]), key=lambda row: -row[2])


@functools.lru_cache(maxsize=256)
def without_values(reason: str) -> str:
    """Return a reason without the values, sizes and keys that it quotes."""
    return _VALUE.sub("...", _DETAIL.sub("", _KEY.sub("[...]", reason)))


@dataclass(slots=True)
class Seconds:
    """The time on the clock that has gone on recording and on compiling."""

    recording: float = 0.0
    compiling: float = 0.0


class CallStats:
    """The counts of one cache, but for its replays, which native code counts."""

    def __init__(self, name: str, source: Source | None) -> None:
        """`source` is the line to show for a refusal that has none of its own."""
        self.name, self.source = name, source
        self.recordings = self.compiles = self.cache_hits = self.exits = 0
        self.seconds = Seconds()
        #: How many entries came from other wrappers of the same code.
        self.adopted = 0
        #: Gives the numbers by which reports know its entries.
        self.numbers = itertools.count(1)
        self.last_miss: str | None = None
        self.last_refusal: Refusal | None = None
        #: The calls that have missed, and those that have run eagerly.
        self.misses = Reasons(name, "%s missed a guard: %s")
        self.refusals = Reasons(name, "%s ran eagerly: %s")
        self._warned: set[Source | None] = set()

    @property
    def eager_calls(self) -> int:
        return sum(self.refusals.counts().values())

    def located(self, refusal: Refusal) -> Refusal:
        """Return the refusal with a source line."""
        return refusal if refusal.source else replace(refusal, source=self.source)

    def count_miss(self, why: "Miss | str") -> None:
        self.last_miss = text = str(why)
        reason, path = (None, "") if isinstance(why, str) else (why.reason, why.path)
        tally = self.misses.tally(Refusal(text), reason)
        tally.calls += 1
        tally.path = "" if tally.latest is _OTHERS else path

    def count_eager(self, refusal: Refusal) -> None:
        self.last_refusal = refusal
        self.refusals.tally(refusal).calls += 1

    @property
    def programs(self) -> int:
        """How many were compiled or found. Unlike either count, no cache's state changes this."""
        return self.compiles + self.cache_hits

    def count_program(self, was_cached: bool, seconds: float = 0.0) -> None:
        self.seconds.compiling += seconds
        if was_cached:
            self.cache_hits += 1
        else:
            self.compiles += 1

    def report(
        self, refusal: Refusal, strict: bool, intercept: Callable[[Refusal], Refusal | None]
    ) -> None:
        """Raise `ReplayError` if `strict`, or warn of what `intercept` gives, once for a line."""
        self.last_refusal = refusal
        if strict:
            raise ReplayError(refusal.message(self.name).replace("runs", "would run", 1))
        if not (shown := intercept(refusal)):
            return
        if refusal.source not in self._warned and len(self._warned) < _MAX_REASONS:
            self._warned.add(refusal.source)
            message, where = shown.message(self.name), refusal.source or Source("<unknown>", 0)
            warnings.warn_explicit(message, EagerWarning, where.file, where.line)

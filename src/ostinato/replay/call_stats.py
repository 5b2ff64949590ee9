"""What has become of a function's calls: counts for reports, and warnings for the user."""

import collections
import logging
import warnings
from collections.abc import Callable
from dataclasses import replace

from ostinato.diagnostics import EagerWarning, Refusal, ReplayError, Source

_MAX_REASONS = 32

_log = logging.getLogger("ostinato")


class CallStats:
    """The counts of one cache, but for its replays, which native code counts."""

    def __init__(self, name: str, source: Source | None) -> None:
        """`source` is the line to show for a refusal that has none of its own."""
        self.name, self.source = name, source
        self.recordings = self.eager_calls = self.compiles = self.cache_hits = self.exits = 0
        self.compile_seconds = 0.0
        #: How many entries came from other wrappers of the same code.
        self.adopted = 0
        self.last_miss: str | None = None
        self.last_refusal: Refusal | None = None
        #: How many calls have missed, and how many have run eagerly, for each reason.
        self.misses: collections.Counter[str] = collections.Counter()
        self.refusals: collections.Counter[Refusal] = collections.Counter()
        self._warned: set[Source | None] = set()

    def located(self, refusal: Refusal) -> Refusal:
        """Return the refusal with a source line."""
        return refusal if refusal.source else replace(refusal, source=self.source)

    def count_miss(self, why: str) -> None:
        if why not in self.misses:
            _log.info("%s missed a guard: %s", self.name, why)
        self.last_miss = why
        if why in self.misses or len(self.misses) < _MAX_REASONS:
            self.misses[why] += 1

    def count_eager(self, refusal: Refusal) -> None:
        if refusal not in self.refusals:
            _log.info("%s ran eagerly: %s (%s)", self.name, refusal.reason, refusal.source)
        self.eager_calls += 1
        self.last_refusal = refusal
        if refusal in self.refusals or len(self.refusals) < _MAX_REASONS:
            self.refusals[refusal] += 1

    @property
    def programs(self) -> int:
        """How many were compiled or found. Unlike either count, no cache's state changes this."""
        return self.compiles + self.cache_hits

    def count_program(self, was_cached: bool) -> None:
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

"""What has become of a wrapped function's calls, kept for reports and told in warnings."""

import collections
import logging
import warnings
from typing import Any

from ostinato.diagnostics import EagerWarning, Refusal, ReplayError, Source

_MAX_REASONS = 32

_log = logging.getLogger("ostinato")


class CallStats:
    def __init__(self, name: str, source: Source | None, strict: bool) -> None:
        self.name, self.source, self.strict = name, source, strict
        self.recordings = self.eager_calls = self.compiles = 0
        self.compile_seconds = 0.0
        self.last_miss: str | None = None
        #: How many calls have missed for each reason.
        self.misses: collections.Counter[str] = collections.Counter()
        self.last_refusal: Refusal | None = None
        self._reasons: collections.Counter[Refusal] = collections.Counter()
        self._warned: set[Any] = set()

    def _located(self, refusal: Refusal) -> Refusal:
        return Refusal(refusal.reason, refusal.source or self.source, refusal.advice)

    def _missed(self, why: str) -> None:
        if why not in self.misses:
            _log.info("%s missed a guard: %s", self.name, why)
        self.last_miss = why
        if why in self.misses or len(self.misses) < _MAX_REASONS:
            self.misses[why] += 1

    def _count(self, refusal: Refusal) -> None:
        if refusal not in self._reasons:
            _log.info("%s ran eagerly: %s (%s)", self.name, refusal.reason, refusal.source)
        self.last_refusal = refusal
        if refusal in self._reasons or len(self._reasons) < _MAX_REASONS:
            self._reasons[refusal] += 1

    def _report(self, refusal: Refusal) -> None:
        """Raise under `strict`; otherwise warn, once for each line."""
        message = refusal.message(self.name)
        if self.strict:
            raise ReplayError(message.replace("runs", "would run", 1))
        if refusal.source not in self._warned and len(self._warned) < _MAX_REASONS:
            self._warned.add(refusal.source)
            where = refusal.source or Source("<unknown>", 0)
            warnings.warn_explicit(message, EagerWarning, where.file, where.line)

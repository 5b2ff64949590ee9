"""What became of a wrapped function's calls, as plain data."""

import sys
from typing import Any, cast

from ostinato.diagnostics import Refusal
from ostinato.replay.cache import Cache
from ostinato.report.regions import Split, as_data


class SummarisedCache(Cache):
    """A cache that writes its summary as it dies, so a model that a script frees is reported."""

    _summary: dict[str, Any]

    @classmethod
    def convert(cls, cache: Cache, into: dict[str, Any]) -> "SummarisedCache":
        """Make a cache one of these. A finaliser that held it instead would keep its model."""
        converted = cast(SummarisedCache, cache)
        converted._summary, converted.__class__ = into, cls
        return converted

    def summarise(self) -> None:
        self._summary.update(summary(self))

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.summarise()


def summary(cache: Cache) -> dict[str, Any]:
    return {
        "name": cache.stats.name,
        "source": cache.stats.source and cache.stats.source.as_data(),
        "replays": cache.replays,
        "recordings": cache.stats.recordings,
        "eager_calls": cache.stats.eager_calls,
        "compiles": cache.stats.compiles,
        "cache_hits": cache.stats.cache_hits,
        "compile_seconds": cache.stats.seconds.compiling,
        "misses": [
            {"why": m.reason, "calls": calls} for m, calls in cache.stats.misses.examples().items()
        ],
        "refusals": [
            {
                "why": r.reason,
                "calls": calls,
                "source": r.source and r.source.as_data(),
                "advice": r.advice,
            }
            for r, calls in refusals(cache).items()
        ],
        **as_data(split_of(cache)),
    }


def split_of(cache: Cache) -> Split:
    """Return the regions in which a wrapper's eager calls run."""
    return cache.frontend.split() or Split()


def refusals(cache: Cache) -> dict[Refusal, int]:
    """Return how many calls ran eagerly for each reason, with 0 for one that stops later calls."""
    reasons = cache.stats.refusals.examples()
    if final := cache.stats.last_refusal if cache.strict else cache.backed_off:
        reasons.setdefault(final, 0)
    return reasons

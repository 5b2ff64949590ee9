"""What became of a wrapped function's calls, as plain data."""

import linecache
from typing import Any

from ostinato.diagnostics import Refusal, Source
from ostinato.replay.cache import Cache


def summary(cache: Cache) -> dict[str, Any]:
    return {
        "name": cache.stats.name,
        "source": _source(cache.stats.source),
        "replays": cache.replays,
        "recordings": cache.stats.recordings,
        "eager_calls": cache.stats.eager_calls,
        "compiles": cache.stats.compiles,
        "compile_seconds": cache.stats.compile_seconds,
        "misses": [{"why": why, "calls": calls} for why, calls in cache.stats.misses.most_common()],
        "refusals": [
            {"why": r.reason, "calls": calls, "source": _source(r.source), "advice": r.advice}
            for r, calls in refusals(cache).items()
        ],
    }


def refusals(cache: Cache) -> dict[Refusal, int]:
    """Return how many calls ran eagerly for each reason, with 0 for one that stops later calls."""
    reasons = dict(cache.refusals.most_common())
    if cache.stats.last_refusal:
        reasons.setdefault(cache.stats.last_refusal, 0)
    return reasons


def _source(source: Source | None) -> dict[str, Any] | None:
    if source is None:
        return None
    text = linecache.getline(source.file, source.line).strip()
    return {"file": source.file, "line": source.line, "text": text}

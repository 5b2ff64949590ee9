"""What became of a wrapped function's calls, as plain data."""

import linecache
from typing import Any

from ostinato.diagnostics import Refusal, Source
from ostinato.replay.cache import Cache


def summary(cache: Cache) -> dict[str, Any]:
    return {
        "name": cache.name,
        "source": _source(cache.source),
        "replays": cache.replays(),
        "recordings": cache.recordings,
        "eager_calls": cache.eager_calls,
        "compiles": cache.compiles,
        "compile_seconds": cache.compile_seconds,
        "misses": [{"why": why, "calls": calls} for why, calls in cache.misses.most_common()],
        "refusals": [
            {"why": r.reason, "calls": calls, "source": _source(r.source), "advice": r.advice}
            for r, calls in refusals(cache).items()
        ],
    }


def refusals(cache: Cache) -> dict[Refusal, int]:
    """How many calls ran eagerly for each reason; 0 for one that stops further calls."""
    reasons = dict(cache.reasons.most_common())
    if cache.last_refusal:
        reasons.setdefault(cache.last_refusal, 0)
    return reasons


def _source(source: Source | None) -> dict[str, Any] | None:
    if source is None:
        return None
    text = linecache.getline(source.file, source.line).strip()
    return {"file": source.file, "line": source.line, "text": text}

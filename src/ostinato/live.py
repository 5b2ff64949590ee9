"""`ostinato.stats`: the figures of all the wrappers in a process. It imports none of torch."""

from typing import TYPE_CHECKING

from ostinato.diagnostics import live_caches

if TYPE_CHECKING:
    from ostinato.wrappers.function import WrapperStats


def stats() -> list["WrapperStats"]:
    """Return the `stats` of every live wrapper, with its name and line, the oldest first.

    Those are wrapped functions and modules, traced methods and the graphs of the backend.
    """
    caches = [cache for each in live_caches.valuerefs() if (cache := each())]
    if not caches:
        return []
    from ostinato.wrappers.function import WrapperStats

    found = []
    for cache in caches:
        name, source = cache.stats.name, cache.stats.source
        file, line = (source.file, source.line) if source else (None, None)
        found.append(WrapperStats.of(cache, name=name, file=file, line=line))
    return found

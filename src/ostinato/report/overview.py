"""What the text and the page both say of a wrapper: the verdict, and what each recording is for.

Nothing here is redacted. Strings appear as their `repr`, so a `Redactor` can hide them.
"""

import functools
from dataclasses import dataclass

from ostinato.diagnostics import Refusal, Source
from ostinato.ir.wording import conditions
from ostinato.record.recording import Recording
from ostinato.replay.cache import Cache
from ostinato.replay.entry import Entry
from ostinato.report import differences
from ostinato.report.arguments import arguments
from ostinato.report.table import count

#: A condition in words, and the line that it comes from, if that is known.
Condition = tuple[str, Source | None]


@dataclass(frozen=True)
class Listed:
    """One of a wrapper's compiled recordings, as a person would know it."""

    entry: Entry
    #: It keeps this number for as long as it lives, and no other recording of the wrapper gets it.
    number: int
    #: How many calls it has replayed.
    uses: int
    _cache: Cache
    _every: list[differences.Facts]
    _facts: differences.Facts

    @property
    def label(self) -> str:
        """The arguments that it takes, as in `x: f32[8, 4], causal=True`."""
        return arguments(self.entry.recording)

    @property
    def sizes(self) -> list[Condition]:
        """The conditions under which it serves other sizes. There are none if sizes are fixed."""
        return size_conditions(self.entry.recording)

    @functools.cached_property
    def apart(self) -> list[Condition]:
        """A few guards or sides of branches that together tell it from the other recordings."""
        found = differences.telling(self._facts, self._every)
        line_naming = self._cache.frontend.line_naming
        return [(text, line_naming(path) if path else source) for text, path, source in found]


def recordings(cache: Cache) -> list[Listed]:
    """Return the compiled recordings, the oldest first."""
    entries = sorted(cache.entries[:], key=lambda entry: entry.serial)
    every = [differences.Facts(entry.recording) for entry in entries]
    for entry in entries:
        entry.number = entry.number or next(cache.stats.numbers)
    return [Listed(e, e.number, e.replays, cache, every, facts) for e, facts in zip(entries, every)]


def size_conditions(recording: Recording) -> list[Condition]:
    """Return what a recording with symbolic sizes assumes, such as `2 <= x.shape[1] <= 512`."""
    if not recording.sizer:
        return []
    return conditions(recording.sizer.signature.assumptions, recording.size_names)


def verdict(cache: Cache) -> str:
    """Return in a few sentences whether the calls replay and, where they do not, why."""
    stats, replays, eager = cache.stats, cache.replays, cache.stats.refusals.examples()
    commonest, in_regions = next(iter(eager), None), cache.frontend.region_replays
    regions = f"replays in regions, {count(in_regions, 'time')} so far"
    said = None
    if replays:
        calls = replays + stats.recordings + sum(eager.values())
        state = f"replayed {replays:,} of its {count(calls, 'call')}"
    elif cache.entries:
        state = "is compiled, but has replayed no call yet"
    elif in_regions:
        said = commonest
        state = regions + (f". It cannot replay whole: {said.reason}" if said else "")
    else:
        state, said = _uncompiled(cache)
    found = [f"`{stats.name}` {state}."]
    if commonest and commonest != said:
        mostly = ", most often" * (len(eager) > 1)
        ran = count(sum(eager.values()), "call")
        found.append(f"{ran} ran eagerly{mostly} because {commonest.reason}.")
    if in_regions and (replays or cache.entries):
        found.append(f"It also {regions}.")
    return " ".join(found + _outlook(cache, said, commonest))


def _uncompiled(cache: Cache) -> tuple[str, Refusal | None]:
    """Return the state of a wrapper that replays nothing, and the reason that this gives."""
    stats = cache.stats
    if cache.control.is_sealed:
        return "runs eagerly, and will not be compiled while it is sealed", cache.stopped
    if why := cache.stopped:
        return f"runs eagerly, and will not be compiled: {why.reason}", why
    if cache.strict and (why := stats.last_refusal) and why.warns:
        return f"cannot be replayed, and is strict: {why.reason}", why
    if why := cache.backed_off:
        return f"runs eagerly: {why.reason}", why
    if not (stats.recordings or stats.eager_calls or stats.programs):
        return "has not been called yet", None
    if stats.eager_calls or stats.programs or cache.has_pending:
        return "has replayed no call", None
    if why := cache.frontend.size_obstacle():
        return f"is not compiled: its sizes keep changing, and {why.reason}", None
    return "is not compiled yet: that needs two recordings that agree", None


def _outlook(cache: Cache, said: Refusal | None, commonest: Refusal | None) -> list[str]:
    """Return what is to become of calls that miss, unless they will simply be recorded."""
    if cache.control.is_sealed:
        return ["It is sealed, so nothing more will be compiled."] * (said != cache.stopped)
    if cache.control.is_busy:
        return ["It is compiling in the background."]
    if cache.has_pending:
        return ["The background has finished a compile, for its next call to use."]
    if not (why := cache.stopped or cache.backed_off) or why == said:
        return []
    now = "Nothing more will be compiled" if cache.stopped else "It has backed off for now"
    return [f"{now}." if why == commonest else f"{now}: {why.reason}."]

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
from ostinato.report.summary import split_of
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
        return [(f.text, f.source or self._cache.frontend.line_naming(f.path)) for f in found]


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
    """Return in a sentence or two whether the calls replay and, if they do not, why."""
    stats, replays = cache.stats, cache.replays
    eager, name = stats.refusals.examples(), f"`{stats.name}`"
    calls, commonest = replays + stats.recordings + sum(eager.values()), next(iter(eager), None)
    if replays:
        share = f"{replays:,} of its {count(calls, 'call')}"
        found = [f"{name} replayed {share}."]
        if commonest:
            mostly = "mostly " * (len(eager) > 1)
            ran = f"{sum(eager.values()):,} ran eagerly"
            found.append(f"{ran}, {mostly}because {commonest.reason}.")
        return " ".join(found + _outlook(cache, commonest))
    if in_regions := cache.frontend.region_replays:
        regions = count(sum(bool(each.replays) for each in split_of(cache).regions), "region")
        why = cache.stopped or commonest
        found = [f"{name} replays in {regions}, {count(in_regions, 'time')} so far."]
        return " ".join(found + ([f"It is not replayed whole: {why.reason}."] if why else []))
    if cache.entries:
        return f"{name} is compiled, but no call has replayed yet. " + " ".join(
            _outlook(cache, None) or ["The next call like a recorded one will."]
        )
    if why := cache.stopped:
        return f"{name} runs eagerly, and will not be compiled: {why.reason}."
    if why := cache.backed_off or (commonest if sum(eager.values()) > stats.recordings else None):
        return f"{name} runs eagerly: {why.reason}."
    if not calls:
        return f"{name} has not been called yet."
    waits = f"{name} is not compiled yet, after {count(calls, 'call')}."
    if stats.programs or stats.adopted:
        return f"{name} has replayed no call, and has dropped what it compiled."
    return f"{waits} That happens once two recordings agree."


def _outlook(cache: Cache, said: Refusal | None) -> list[str]:
    """Return what becomes of a call that no recording takes, unless it is simply recorded."""
    if not (why := cache.stopped or cache.backed_off):
        return []
    because = "" if why == said else f": {why.reason}"
    if cache.stopped:
        return [f"Nothing more will be compiled{because}."]
    return [f"Calls that miss run eagerly for now{because}."]

"""What the text and the page both say of a wrapper: the verdict, and what each recording is for.

Nothing here is redacted. Strings appear as their `repr`, so a `Redactor` can hide them.
"""

import functools
from dataclasses import dataclass

from ostinato.diagnostics import Source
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
    name, commonest = f"`{stats.name}`", next(iter(eager), None)
    calls, in_regions = replays + stats.recordings + sum(eager.values()), _in_regions(cache)
    if in_regions and not (replays or cache.entries):
        why = commonest or cache.stopped
        return f"{name} {in_regions}." + (f" It cannot replay whole: {why.reason}." if why else "")
    if replays:
        found = [f"{name} replayed {replays:,} of its {count(calls, 'call')}."]
    elif cache.entries:
        found = [f"{name} is compiled, but has replayed no call yet."]
    elif why := cache.stopped:
        return f"{name} runs eagerly, and will not be compiled: {why.reason}."
    elif why := cache.backed_off:
        return f"{name} runs eagerly: {why.reason}."
    elif not calls:
        found = [f"{name} has not been called yet."]
    elif eager or stats.programs:
        found = [f"{name} has replayed no call."]
    elif why := cache.frontend.size_obstacle():
        found = [f"{name} is not compiled: its sizes keep changing, and {why.reason}."]
    else:
        found = [f"{name} is not compiled yet: that needs two recordings that agree."]
    if commonest:
        mostly = ", most often" * (len(eager) > 1)
        ran = count(sum(eager.values()), "call")
        found.append(f"{ran} ran eagerly{mostly} because {commonest.reason}.")
    if in_regions:
        found.append(f"It also {in_regions}.")
    if why := cache.stopped or cache.backed_off:
        now = "Nothing more will be compiled" if cache.stopped else "It has backed off for now"
        found.append(f"{now}." if why == commonest else f"{now}: {why.reason}.")
    return " ".join(found)


def _in_regions(cache: Cache) -> str:
    if not (replays := cache.frontend.region_replays):
        return ""
    return f"replays in regions, {count(replays, 'time')} so far"

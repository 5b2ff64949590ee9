"""The report of `warm_up`: which calls would replay now, and which would not."""

import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ostinato.diagnostics import Refusal, Source
from ostinato.ir.expressions import apply, symbol
from ostinato.ir.sizes import Assumption
from ostinato.ir.to_polynomials import conditions_of
from ostinato.ir.wording import conditions
from ostinato.replay.cache import Cache
from ostinato.replay.entry import Entry
from ostinato.replay.forks import outcomes
from ostinato.replay.symbolic.executable import SymbolicExecutable
from ostinato.report.arguments import arguments
from ostinato.report.table import count

_LISTED = 20
_OTHER_SIDE = {"True": "False", "False": "True"}
_UNSETTLED = Refusal("it needed a new recording at every call")


@dataclass(frozen=True)
class Gap:
    """Something that a warm-up has not covered, and its line."""

    what: str
    source: Source | None = None


@dataclass(frozen=True)
class Served:
    """The arguments that a compiled program takes, with the conditions on sizes that vary."""

    arguments: str
    conditions: tuple[Gap, ...] = ()


@dataclass(frozen=True, repr=False)
class Coverage:
    """What a warm-up has left uncovered, and what it serves. Printing it gives the text."""

    name: str
    examples: int
    #: By their places, the examples that do not replay whole, and why.
    eager: Mapping[int, Gap]
    #: The sides of branches on tensors' values that no compiled recording takes.
    branches: tuple[Gap, ...]
    served: tuple[Served, ...]
    #: Whether some result has a gradient whose backward has never run, and so is not compiled.
    lacks_backward: bool = False

    def __repr__(self) -> str:
        replaying, every = self.examples - len(self.eager), count(self.examples, "example")
        lines = [f"`{self.name}` replays {replaying:,} of {every}."]
        places = collections.defaultdict(list)
        for at, gap in self.eager.items():
            places[gap].append(at)
        refused = [Gap(f"examples{at}: {gap.what}", gap.source) for gap, at in places.items()]
        lines += _section("Not replayed whole:", [_lines(gap) for gap in refused])
        lines += _section("Branches not seen:", [_lines(gap) for gap in self.branches])
        lines += _section("Served:", [_served_lines(each) for each in self.served])
        if self.lacks_backward:
            lines.append("No backward is compiled. Run one before sealing, or use torch.no_grad().")
        return "\n".join(lines)


def coverage(
    caches: Sequence[Cache], examples: int, eager: Mapping[int, Refusal | None]
) -> Coverage:
    """Return the report on some caches and their regions."""
    every = [each for cache in caches for each in (cache, *cache.frontend.region_caches())]
    entries = [sorted(cache.entries, key=lambda entry: entry.serial) for cache in every]
    refusals = {at: refusal or _UNSETTLED for at, refusal in eager.items()}
    served = (
        Served(
            f"{each.arguments} (in {cache.stats.name})" if len(every) > 1 else each.arguments,
            each.conditions,
        )
        for cache, own in zip(every, entries)
        for entry in own
        for each in _served(entry)
    )
    return Coverage(
        caches[0].stats.name,
        examples,
        {at: Gap(refusal.reason, refusal.source) for at, refusal in refusals.items()},
        tuple(dict.fromkeys(gap for own in entries for gap in _unseen_sides(own))),
        tuple(dict.fromkeys(served)),
        any(e.recording.derivative and len(e.executables) == 1 for own in entries for e in own),
    )


def _unseen_sides(entries: Sequence[Entry]) -> Iterator[Gap]:
    """Yield each way in which a call could leave the paths of the entries for its arguments."""
    ways: dict[tuple[Source | None, str, str, int], list[str]] = {}
    seen: dict[tuple[Source | None, str], set[str]] = collections.defaultdict(set)
    places: dict[Hashable, int] = {}
    for entry in entries:
        label, place = arguments(entry.recording), -1
        for (source, subject), outcome in outcomes(entry.recording.graph):
            ways.setdefault(fork := (source, subject, label, place), []).append(outcome)
            seen[source, label].add(outcome)
            place = places.setdefault((fork, outcome), len(places))
    has_one_label = len({label for _, label in seen}) == 1
    for (source, _, label, _), taken in ways.items():
        if not (other := _OTHER_SIDE.get(taken[0])):
            what = f"the number read is not {' or '.join(dict.fromkeys(taken))}"
        elif other not in taken:
            what = f"the condition is {other}" + ", on some paths" * (other in seen[source, label])
        else:
            continue
        yield Gap(what if has_one_label else f"{what}, for {label}", source)


def _served(entry: Entry) -> Iterator[Served]:
    recording, executable = entry.recording, entry.executables[0]
    label = arguments(recording)
    if not recording.sizer:
        yield Served(label)
        return
    ranges: list[list[object]] = [[]]
    if isinstance(executable, SymbolicExecutable):
        example = recording.sizer.example.bindings
        plans = executable.ranges.copy().items()
        ranges = [
            _equal(fixed.items()) + conditions_of(plan.domain, example) for plan, fixed in plans
        ]
        ranges += map(_equal, list(executable.specialised))
    for found in ranges:
        assumed = [*recording.sizer.signature.assumptions, *map(Assumption, found)]
        yield Served(label, tuple(Gap(*each) for each in conditions(assumed, recording.size_names)))


def _equal(sizes: Iterable[tuple[str, int]]) -> list[object]:
    return [apply("eq", symbol(name), size) for name, size in sizes]


def _lines(gap: Gap) -> list[str]:
    return [gap.what, *([f"  {gap.source}"] if gap.source else [])]


def _served_lines(served: Served) -> list[str]:
    where = [
        f"  where {gap.what}" + f"  ({gap.source})" * bool(gap.source) for gap in served.conditions
    ]
    return [served.arguments or "no arguments", *where]


def _section(heading: str, items: list[list[str]]) -> list[str]:
    more = [[f"and {len(items) - _LISTED:,} more"]] * (len(items) > _LISTED)
    return [heading] * bool(items) + [
        f"  {line}" for item in items[:_LISTED] + more for line in item
    ]

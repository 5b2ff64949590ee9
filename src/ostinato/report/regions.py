"""How a function or a script is split into regions, as data and as text."""

import os
from dataclasses import dataclass

from ostinato.diagnostics import Refusal, Source
from ostinato.replay.cache import Cache

# What an operator costs in eager, in calls and subscripts of Python.
_EVENTS_PER_OPERATOR = 20


@dataclass(frozen=True)
class RegionSummary:
    """One region. Its operators are those that Python calls in one run, and their gradients."""

    function: str
    source: Source
    last_line: int
    operators: int
    replays: int
    #: The runs that were recorded or that ran in place.
    other_runs: int
    #: None until it is hot enough to record.
    cache: Cache | None

    @property
    def place(self) -> str:
        last = f"-{self.last_line}" if self.last_line > self.source.line else ""
        return f"{os.path.basename(self.source.file)}:{self.source.line}{last}"


@dataclass(frozen=True)
class PythonLine:
    """A line that stays Python, with what one run of it does outside any region."""

    source: Source
    runs: int
    operators: int
    events: int
    #: None if it merely has too little to do with tensors.
    reason: Refusal | None

    @property
    def cost(self) -> int:
        """An estimate of its time over all runs, from counts and in no particular unit."""
        return self.runs * (self.events + _EVENTS_PER_OPERATOR * self.operators)


@dataclass(frozen=True)
class Split:
    """The regions of a program, and the lines between them, the costliest first."""

    regions: tuple[RegionSummary, ...] = ()
    lines: tuple[PythonLine, ...] = ()

    @property
    def replayed_share(self) -> float:
        """The share of the operators in hot code that have been replayed."""
        replayed = sum(each.replays * each.operators for each in self.regions)
        others = sum(each.other_runs * each.operators for each in self.regions)
        others += sum(each.runs * each.operators for each in self.lines)
        return replayed / max(replayed + others, 1)


def describe(split: Split, listed: int) -> list[str]:
    """Return lines of text on the regions, and on the `listed` lines of Python that cost most."""
    found = [
        f"  {each.place}  {each.operators} operators, {each.replays:,} replays, {each.other_runs}"
        for each in split.regions
    ]
    total = sum(line.cost for line in split.lines)
    for line in split.lines[:listed]:
        found.append(f"  {line.cost / max(total, 1):4.0%}  {line.source}")
        found += [f"          {line.reason.reason}"] if line.reason else []
    return found

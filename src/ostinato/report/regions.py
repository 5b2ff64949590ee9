"""How a function or a script is split into regions, and what the lines between them cost."""

import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ostinato.diagnostics import Refusal, Source
from ostinato.record.sources import Owner, owner_of

if TYPE_CHECKING:
    from ostinato.replay.cache import Cache

# What an operator costs in eager, in calls and subscripts of Python.
_EVENTS_PER_OPERATOR = 20
#: What a replay costs in the same unit, beside one for each of its operators.
_EVENTS_PER_REPLAY = 30
#: With this many events and hardly an operator, a line is busy outside torch, as `env.step` is.
_BUSY_EVENTS = 60
#: A line with a smaller share of the cost is left out of reports.
_LEAST_SHARE = 0.005

_FOR_A_WRAPPER = re.compile(r"(?i)the function|\bwrap\b")
_LESS_OFTEN = "Run it less often, or do its work before the loop."
_OUTSIDE = "Its time is spent outside torch. Make that work cheaper, or do it less often."
_TOGETHER = "Move its tensor work next to other tensor work, so that it can join a region."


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
    cache: "Cache | None"

    @property
    def cost(self) -> int:
        """An estimate of its time over all runs, in the unit of `PythonLine.cost`."""
        replayed = self.replays * (_EVENTS_PER_REPLAY + self.operators)
        return replayed + self.other_runs * _EVENTS_PER_OPERATOR * self.operators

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

    @property
    def why(self) -> str:
        if self.reason:
            return self.reason.reason
        return "it has too few operators for a region" if self.operators else "it is plain Python"

    @property
    def advice(self) -> str:
        """What to try. Advice on a wrapped function does not suit a line outside any region."""
        if self.events >= _BUSY_EVENTS and self.operators < 3:
            return _OUTSIDE
        advice = self.reason.advice if self.reason else ""
        if advice and not _FOR_A_WRAPPER.search(advice):
            return advice
        is_apart = "inside the function" in advice or self.operators > bool(self.reason)
        return _TOGETHER if is_apart else _LESS_OFTEN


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


def as_data(split: Split) -> dict[str, Any]:
    """Return a split as JSON can hold it, with one item for each line that costs anything much."""
    by_line: dict[Source, list[PythonLine]] = {}
    for line in split.lines:
        by_line.setdefault(line.source, []).append(line)
    total = sum(line.cost for line in split.lines) + sum(each.cost for each in split.regions)
    lines = [_line(each, total) for each in by_line.values()]
    lines.sort(key=lambda line: -line["share"])
    return {
        "replayed_share": split.replayed_share,
        "regions": [_region(each) for each in split.regions],
        "lines": [line for line in lines if line["share"] >= _LEAST_SHARE],
    }


def _region(region: RegionSummary) -> dict[str, Any]:
    return {
        "function": region.function,
        "source": region.source.as_data(),
        "last_line": region.last_line,
        "operators": region.operators,
        "replays": region.replays,
        "other_runs": region.other_runs,
        "last_miss": region.cache and region.cache.stats.last_miss,
    }


def _line(statements: list[PythonLine], total: int) -> dict[str, Any]:
    main = next((each for each in statements if each.reason), statements[0])
    return {
        "source": main.source.as_data(),
        "is_users": owner_of(main.source.file) is Owner.USER,
        "share": sum(each.cost for each in statements) / max(total, 1),
        "runs": max(each.runs for each in statements),
        "operators": main.operators,
        "why": main.why,
        "advice": main.advice,
    }

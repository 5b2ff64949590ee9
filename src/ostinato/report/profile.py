"""Where a replay's time goes: each kernel with its source lines, arithmetic and memory traffic."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ostinato.diagnostics import Source
from ostinato.replay.cache import Cache
from ostinato.replay.entry import Entry
from ostinato.report import work
from ostinato.report.table import table
from ostinato.report.timing import StepTimes, time_call
from ostinato.runtime.executable import Executable

_ROWS, _LINES, _SLOWEST_LINES = 20, 3, 5


@dataclass(frozen=True, slots=True)
class Row:
    """One kernel or ATen call, with totals over its `calls` in one replay.

    `flops` counts a multiply-add as two and a function such as `exp` as one, and is None for an
    ATen call. `bytes` counts each element that a call reads or writes once. The time belongs to
    the first of `sources`, and the others are lines whose work is fused into it.
    """

    name: str
    calls: int
    seconds: float
    flops: int | None
    bytes: int
    sources: tuple[Source, ...]

    @property
    def is_backward(self) -> bool:
        """Whether it computes gradients for its line."""
        return bool(self.sources) and self.sources[0].backward


class Line(NamedTuple):
    """The time of the kernels that belong to one line. `backward` is the part for its gradients."""

    source: Source
    seconds: float
    backward: float


@dataclass(frozen=True, repr=False)
class Profile:
    """The kernels of one replay, slowest first. Printing it shows the slowest as a table."""

    rows: tuple[Row, ...]
    #: Which part of a backward the times leave out, if any.
    note: str = ""

    @property
    def lines(self) -> tuple[Line, ...]:
        """The time of each line, slowest first."""
        found: dict[Source, list[Row]] = defaultdict(list)
        for row in self.rows:
            for source in row.sources[:1]:
                found[source.forward].append(row)
        lines = (
            Line(
                source,
                math.fsum(row.seconds for row in rows),
                math.fsum(row.seconds for row in rows if row.is_backward),
            )
            for source, rows in found.items()
        )
        return tuple(sorted(lines, key=lambda line: -line.seconds))

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    @property
    def flops(self) -> int:
        return sum(row.flops or 0 for row in self.rows)

    @property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.rows)

    def table(self, rows: int | None = _ROWS) -> str:
        """Return the slowest `rows` kernels (all, if None) and the slowest lines, as tables."""
        shown, blank = self.rows[:rows], [""] * 6
        lines = [["time", "share", "calls", "GFLOP/s", "bytes", "GB/s", ""]]
        for row in shown:
            lines.append(self._cells(row))
            lines += [[*blank, f"  {source}"] for source in row.sources[:_LINES]]
            if len(row.sources) > _LINES:
                lines.append([*blank, f"  and {len(row.sources) - _LINES} more"])
        if rest := self.rows[len(shown) :]:
            lines.append(self._cells(_total(f"{len(rest)} others", rest)))
        lines.append(self._cells(_total("total", self.rows)))
        parts = table(lines, ">10 >6 >6 >8 >9 >6 <"), self._line_table(), [self.note]
        return "\n\n".join(filter(None, map("\n".join, parts)))

    def __repr__(self) -> str:
        return self.table()

    def _line_table(self) -> list[str]:
        slowest = self.lines[:_SLOWEST_LINES]
        if len(slowest) < 2 and not any(line.backward for line in slowest):
            return []
        cells = [["time", "share", "backward", "slowest lines"]]
        for source, seconds, backward in slowest:
            part = _duration(backward) if backward else "-"
            cells.append([_duration(seconds), self._share(seconds), part, str(source)])
        return table(cells, ">10 >6 >9 <")

    def _share(self, seconds: float) -> str:
        return f"{seconds and seconds / self.seconds:.1%}"

    def _cells(self, row: Row) -> list[str]:
        def rate(amount: float | None) -> str:
            return f"{amount / row.seconds / 1e9:.1f}" if amount and row.seconds else "-"

        size = _scaled(row.bytes, ("B", "kB", "MB", "GB"))
        speeds = rate(row.flops), size, rate(row.bytes)
        return [_duration(row.seconds), self._share(row.seconds), str(row.calls), *speeds, row.name]


def profile(cache: Cache, args: Any, kwargs: Any) -> Profile:
    """Return the profile of the replay that a call with these arguments would make."""
    timing = time_call(cache, args, kwargs)
    steps = [
        row
        for executable, times in timing.programs.items()
        for row in step_rows(timing.entry, executable, times)
    ]
    return totalled(steps, timing.note)[0]


def step_rows(entry: Entry, executable: Executable, times: StepTimes) -> list[Row]:
    """Return a row for each step of one of the entry's executables."""
    is_forward = executable is entry.executables[0]
    writers = work.writers(entry.recording.graph) if is_forward else {}
    known: dict[Hashable, tuple[str, int | None, int]] = {}
    rows = []
    for step, seconds in zip(times.plan.steps, times.seconds, strict=True):
        if (key := work.identity(step)) not in known:
            known[key] = work.name(step), work.flops(step), work.traffic(step)
        name, flops, traffic = known[key]
        rows.append(Row(name, 1, seconds, flops, traffic, work.lines(step, writers)))
    return rows


def totalled(steps: Sequence[Row], note: str = "") -> tuple[Profile, list[list[int]]]:
    """Return the profile of some steps, and the positions of the steps in each of its rows.

    Steps share a row if they do the same work for the same line.
    """
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for at, row in enumerate(steps):
        groups[row.name, row.flops, row.bytes, row.sources[:1]].append(at)
    ordered = sorted(groups.values(), key=lambda group: -sum(steps[at].seconds for at in group))
    rows = (_total(steps[group[0]].name, [steps[at] for at in group]) for group in ordered)
    return Profile(tuple(rows), note), ordered


def _total(name: str, rows: Sequence[Row]) -> Row:
    counted = [row.flops for row in rows if row.flops is not None]
    return Row(
        name,
        sum(row.calls for row in rows),
        math.fsum(row.seconds for row in rows),
        sum(counted) if counted else None,
        sum(row.bytes for row in rows),
        tuple(dict.fromkeys(source for row in rows for source in row.sources)),
    )


def _duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("us", "ms", "s"))


def _scaled(amount: float, units: Sequence[str]) -> str:
    power = min(int(math.log(max(amount, 1), 1000)), len(units) - 1)
    return f"{amount / 1000**power:.1f} {units[power]}"

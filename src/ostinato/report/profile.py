"""Where a replay's time goes: each kernel with its source lines, arithmetic and memory traffic."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ostinato.diagnostics import ReplayError, Source
from ostinato.ir.graph import leaves
from ostinato.ir.prims import Exit
from ostinato.plan.steps import Call, Plan, Step
from ostinato.record.state.undo import Undo
from ostinato.report import work
from ostinato.report.table import table
from ostinato.runtime.executable import Timed
from ostinato.runtime.plans.copies import private_copy

_ROWS, _LINES = 20, 3


@dataclass(frozen=True, slots=True)
class Row:
    """One kernel or ATen call, with totals over its `calls` in one replay.

    `flops` counts a multiply-add as two and a function such as `exp` as one, and is None for an
    ATen call. `bytes` counts each element that a call reads or writes once.
    """

    name: str
    calls: int
    seconds: float
    flops: int | None
    bytes: int
    sources: tuple[Source, ...]


@dataclass(frozen=True, repr=False)
class Profile:
    """The kernels of one replay, slowest first. Printing it shows the slowest as a table."""

    rows: tuple[Row, ...]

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
        """Return the slowest `rows` kernels as a table, or all of them if `rows` is None."""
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
        return "\n".join(table(lines, ">10 >6 >6 >8 >9 >6 <"))

    def __repr__(self) -> str:
        return self.table()

    def _cells(self, row: Row) -> list[str]:
        def rate(amount: float | None) -> str:
            return f"{amount / row.seconds / 1e9:.1f}" if amount and row.seconds else "-"

        share = row.seconds / self.seconds if row.seconds else 0
        time = _scaled(row.seconds * 1e6, ("us", "ms", "s"))
        size = _scaled(row.bytes, ("B", "kB", "MB", "GB"))
        speeds = rate(row.flops), size, rate(row.bytes)
        return [time, f"{share:.1%}", str(row.calls), *speeds, row.name]


def profile(timed: Timed, inputs: Sequence[Any], runs: int = 10) -> Profile:
    """Time each step, as the median of `runs` runs. No input changes, and no generator moves."""
    plan, timings = timed.plan, []
    for _ in range(runs + 1):
        given = list(inputs)
        for buffer in plan.written:
            given[buffer.index] = private_copy(given[buffer.index])
        try:
            with Undo(generators=_generators(plan)):
                timings.append(timed.profile(*given))
        except Exit as exit_:
            raise ReplayError(f"these arguments leave the recorded path: {exit_}") from None
    # The first run pays for touching memory.
    medians = [statistics.median(times) for times in zip(*timings[1:])]
    groups: dict[Hashable, list[Row]] = defaultdict(list)
    for step, seconds in zip(plan.steps, medians):
        row = _row(step, seconds)
        groups[row.name, row.flops, row.bytes].append(row)
    rows = [_total(group[0].name, group) for group in groups.values()]
    return Profile(tuple(sorted(rows, key=lambda row: -row.seconds)))


def _generators(plan: Plan) -> list[torch.Generator]:
    calls = (step for step in plan.steps if isinstance(step, Call))
    arguments = leaves([(call.args, list(call.kwargs.values())) for call in calls])
    return [argument for argument in arguments if isinstance(argument, torch.Generator)]


def _row(step: Step, seconds: float) -> Row:
    return Row(work.name(step), 1, seconds, work.flops(step), work.traffic(step), step.sources)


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


def _scaled(amount: float, units: Sequence[str]) -> str:
    power = min(int(math.log(max(amount, 1), 1000)), len(units) - 1)
    return f"{amount / 1000**power:.1f} {units[power]}"

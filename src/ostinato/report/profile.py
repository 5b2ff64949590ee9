"""Where a replay's time goes: each kernel with its source lines, arithmetic and memory traffic."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ostinato import workers
from ostinato.diagnostics import ReplayError, Source
from ostinato.ir import evaluator
from ostinato.ir.prims import Exit
from ostinato.plan.steps import Plan
from ostinato.record.state.undo import Undo
from ostinato.replay.cache import Cache
from ostinato.replay.entry import Entry
from ostinato.report import work
from ostinato.report.table import table
from ostinato.runtime.plans.copies import private_copy

_ROWS, _LINES, _RUNS = 20, 3, 10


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


def profile(cache: Cache, args: Any, kwargs: Any) -> Profile:
    """Return the profile of the replay that a call with these arguments would make."""
    entry, inputs = entry_for(cache, args, kwargs)
    if entry is None:
        raise ReplayError(
            f"no compiled recording of `{cache.stats.name}` takes these arguments. "
            "Call it with them a few times first; explain() says what has happened so far."
        )
    return time_forward(entry, inputs)[1]


def entry_for(cache: Cache, args: Any, kwargs: Any) -> tuple[Entry | None, list[Any]]:
    """Return the entry that a call would replay and its inputs, without making the call."""
    for entry in cache.entries:
        recipe = entry.recording.recipe
        slots = evaluator.start(recipe, args, kwargs)
        if evaluator.first_miss(recipe.before, slots) is None:
            return entry, [slots[slot] for slot in recipe.inputs]
    return None, []


def time_forward(entry: Entry, inputs: Sequence[Any]) -> tuple[Plan, Profile]:
    """Return the forward plan, and its steps' median times. No input or generator changes."""
    inputs, sizes = (inputs[:-1], inputs[-1]) if entry.recording.sizer else (inputs, None)
    timed = entry.executables[0].timed(sizes)
    if timed is None:
        raise ReplayError("profile() times CPU kernels only; use torch.profiler on a GPU.")
    workers.finish()  # The code may still be being optimised.
    plan, timings = timed.plan, []
    for _ in range(_RUNS + 1):
        given = list(inputs)
        for buffer in plan.written:
            given[buffer.index] = private_copy(given[buffer.index])
        try:
            with Undo(generators=entry.recording.graph.generators):
                timings.append(timed.profile(*given))
        except Exit as exit_:
            raise ReplayError(f"these arguments leave the recorded path: {exit_}") from None
    # The first run pays for touching memory.
    medians = [statistics.median(times) for times in zip(*timings[1:])]
    groups: dict[Hashable, list[Row]] = defaultdict(list)
    for step, seconds in zip(plan.steps, medians):
        row = Row(work.name(step), 1, seconds, work.flops(step), work.traffic(step), step.sources)
        groups[row.name, row.flops, row.bytes].append(row)
    rows = [_total(group[0].name, group) for group in groups.values()]
    return plan, Profile(tuple(sorted(rows, key=lambda row: -row.seconds)))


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

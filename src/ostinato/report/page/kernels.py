"""The page's data on what an entry runs: its steps, their totals and its arena."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ostinato.diagnostics import Source
from ostinato.ir.printer import Printer
from ostinato.plan.printer import show_kernel
from ostinato.plan.steps import ArenaSlice, Call, Draw, Loop, Plan, Product, Step
from ostinato.replay.entry import Entry
from ostinato.report import work
from ostinato.report.profile import Row, step_rows, totalled
from ostinato.report.timing import StepTimes, Timing

#: Gives the page's index for a line.
LineIndex = Callable[[Source], int | None]


def kernels(entry: Entry, timing: Timing | None, index: LineIndex) -> dict[str, Any]:
    """Return the steps of each executable, and the totals that `profile()` gives for them.

    The totals refer to a step by its position among those of all the executables.
    """
    measured, sizer = timing.programs if timing else {}, entry.recording.sizer
    executables: list[dict[str, Any]] = []
    timed: list[Row] = []
    positions: list[int] = []
    for number, executable in enumerate(list(entry.executables)):
        first = sum(len(each["steps"]) for each in executables)
        shown: dict[str, Any] = {"title": f"backward {number}" if number else "forward"}
        executables.append(shown)
        if not (times := measured.get(executable)):
            if not (example := executable.timed(sizer and sizer.example)):
                shown.update(steps=[], text=executable.explain())
                continue
            times = StepTimes(example.plan, [0.0] * len(example.plan.steps))
        rows = step_rows(entry, executable, times)
        if executable in measured:
            timed += rows
            positions += range(first, first + len(rows))
        shown |= _plan(times.plan, rows, index) | {"timed": executable in measured}
    profile, groups = totalled(timed)
    slowest_first = (sorted(group, key=lambda at: -timed[at].seconds) for group in groups)
    return {
        "executables": executables,
        "seconds": profile.seconds,
        "kernels": [
            _row(row, index) | {"steps": [positions[at] for at in group]}
            for row, group in zip(profile.rows, slowest_first)
        ],
        "times": [line._asdict() | {"line": index(line.source)} for line in profile.lines],
    }


def _row(row: Row, index: LineIndex) -> dict[str, Any]:
    return {
        "name": row.name,
        "seconds": row.seconds,
        "lines": list(dict.fromkeys(map(index, row.sources))),
        "backward": row.is_backward,
    }


def _plan(plan: Plan, rows: Sequence[Row], index: LineIndex) -> dict[str, Any]:
    texts: dict[str, int] = {}
    codes: dict[Hashable, int] = {}
    steps = []
    for step, row in zip(plan.steps, rows):
        if (key := work.identity(step)) not in codes:
            codes[key] = texts.setdefault(_text(step), len(texts))
        figures = {"flops": row.flops, "bytes": row.bytes, "native": not isinstance(step, Call)}
        steps.append(_row(row, index) | figures | {"code": codes[key]})
    return {"steps": steps, "code": list(texts), "blocks": _blocks(plan)}


def _text(step: Step) -> str:
    match step:
        case Loop():
            return show_kernel(step.kernel)
        case Product():
            return show_kernel(step.epilogue, form=step.form)
        case Call():
            return f"ATen runs {Printer(literals=False).node(step.node)}"
        case Draw():
            return f"{step.name}, from torch's generator"


def _blocks(plan: Plan) -> list[list[int]]:
    """Return the start, the size, and the first and last step of each slice of the arena."""
    blocks: dict[ArenaSlice, list[int]] = {}
    for at, step in enumerate(plan.steps):
        for ref in work.references(step):
            if isinstance(part := ref.buffer, ArenaSlice):
                blocks.setdefault(part, [part.start, part.size, at, at])[3] = at
    return list(blocks.values())

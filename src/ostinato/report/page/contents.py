"""What the page shows, as JSON. Everything refers to a line of source by its index in `lines`."""

import linecache
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ostinato.diagnostics import ReplayError, Source
from ostinato.ir import recipe as r
from ostinato.ir.printer import Printer
from ostinato.plan.printer import show_kernel
from ostinato.plan.steps import ArenaSlice, Call, Draw, Loop, Plan, Product, Ref, Step
from ostinato.record.recording import Recording
from ostinato.record.sources import owner_of
from ostinato.replay.cache import Cache
from ostinato.replay.entry import Entry
from ostinato.report import work
from ostinato.report.differences import demand
from ostinato.report.overview import size_conditions
from ostinato.report.profile import entry_for, time_forward
from ostinato.report.redaction import Redactor
from ostinato.report.regions import as_data
from ostinato.report.summary import refusals, split_of, summary

#: Lines around each that the page refers to. The rest of a file stays out of it.
_CONTEXT = 3
_MAX_RECORDINGS, _MAX_TEXT = 8, 400
_UNTIMED = "For times, give explain() the arguments of a call."
_REGION_UNTIMED = "A region is not timed."

#: The mean seconds of the steps that have one name, arithmetic and traffic.
Times = dict[Hashable, float]


class _Lines:
    """Numbers the lines of source that are referred to."""

    def __init__(self) -> None:
        self.numbers: dict[Source, int] = {}
        #: Those that a recording has met, whose strings it would have guarded if they mattered.
        self.recorded: set[Source] = set()

    def __call__(self, source: Source | None) -> int | None:
        if source is None:
            return None
        self.recorded.add(source)
        return self.number(source)

    def number(self, source: Source) -> int:
        return self.numbers.setdefault(source, len(self.numbers))

    def listing(self, redactor: Redactor) -> list[dict[str, Any]]:
        """Return each file's lines with their context. The user's own files come first."""
        files: dict[str, set[int]] = {}
        for source in self.numbers:
            last = max(source.line, len(linecache.getlines(source.file)))
            around = range(max(source.line - _CONTEXT, 1), min(source.line + _CONTEXT, last) + 1)
            files.setdefault(source.file, set()).update(around)

        def line(source: Source) -> tuple[int, str, int | None]:
            return source.line, _short(redactor.line(source)), self.numbers.get(source)

        return [
            {
                "file": redactor.name(os.path.basename(file)),
                "lines": [line(Source(file, number)) for number in sorted(files[file])],
            }
            for file in sorted(files, key=owner_of, reverse=True)
        ]


def contents(cache: Cache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the page's data, all of whose text has been redacted."""
    lines, data = _Lines(), summary(cache)
    data |= as_data(split := split_of(cache))
    lines(cache.stats.source)
    for shown, refusal in zip(data["refusals"], refusals(cache)):
        shown.update(line=lines(refusal.source), source=refusal.source)
    timed, inputs = entry_for(cache, args, kwargs)
    entries = sorted(cache.entries, key=lambda entry: entry is not timed)[:_MAX_RECORDINGS]
    recordings = []
    for entry in entries:
        first, times, note = _timing(entry, inputs) if entry is timed else (None, {}, _UNTIMED)
        recordings.append(_recording(entry, first, times, lines) | {"note": note})
    data.update(
        source=cache.stats.source, compiled=recordings, omitted=len(cache.entries) - len(entries)
    )
    every = list(cache.entries)
    for number, (shown, region) in enumerate(zip(data["regions"], split.regions), 1):
        numbers = range(region.source.line, region.last_line + 1)
        shown.update(source=None, place=region.place, recording=None)
        shown["lines"] = [lines.number(Source(region.source.file, at)) for at in numbers]
        every += (own := list(region.cache.entries) if region.cache else [])
        if own and number <= _MAX_RECORDINGS:
            shown["recording"] = len(recordings)
            notes = {"note": _REGION_UNTIMED, "region": number}
            recordings.append(_recording(own[0], None, {}, lines) | notes)
    for shown in data["lines"]:
        source = Source(shown["source"]["file"], shown["source"]["line"])
        shown.update(source=source, line=lines.number(source))
    redactor = Redactor((entry.recording.recipe for entry in every), lines.recorded)
    named = {"name": redactor.name(cache.stats.name), "files": lines.listing(redactor)}
    return {key: _redacted(part, redactor) for key, part in data.items()} | named


def _redacted(part: Any, redactor: Redactor) -> Any:
    match part:
        case str():
            return "\n".join(_short(line) for line in redactor.message(part).split("\n"))
        case Source():
            return {"line": part.line, "text": _short(redactor.line(part).strip())}
        case dict():
            return {key: _redacted(each, redactor) for key, each in part.items()}
        case list() | tuple():
            return [_redacted(each, redactor) for each in part]
    return part


def _timing(entry: Entry, inputs: Sequence[Any]) -> tuple[Plan | None, Times, str]:
    """Return the forward plan for these inputs and its times, or why there are none."""
    try:
        plan, profile = time_forward(entry, inputs)
    except ReplayError as error:
        return None, {}, f"There are no times: {error}"
    times: Times = {}
    for row in profile.rows:  # Its totals are over steps that do the same work.
        flops = row.flops and row.flops // row.calls
        times[row.name, flops, row.bytes // row.calls] = row.seconds / row.calls
    return plan, times, ""


def _recording(entry: Entry, first: Plan | None, times: Times, lines: _Lines) -> dict[str, Any]:
    recording, printer = entry.recording, Printer(literals=False)
    graph, recipe = recording.graph, recording.recipe
    nodes: list[tuple[str, int | None]] = [
        (f"{printer.declare(value)} = {recording.path(slot)}", None)
        for slot, value in zip(recipe.inputs, graph.inputs)
    ]
    nodes += [(printer.node(node), lines(node.source)) for node in graph.nodes]
    nodes.append((f"return {', '.join(map(printer.name, graph.outputs))}", None))
    guards = [(text, None) for text in _guards(recording)]
    sizes = [(f"sizes: {text}", lines(source)) for text, source in size_conditions(recording)]
    executables = []
    for index, executable in enumerate(entry.executables):
        title = f"backward {index}" if index else "forward"
        timed = executable.timed(recording.sizer and recording.sizer.example)
        if timed is None:
            executables.append({"title": title, "steps": [], "text": executable.explain()})
            continue
        plan = first if first and not index else timed.plan
        executables.append({"title": title} | _plan(plan, {} if index else times, lines))
    return {
        "inputs": len(graph.inputs),
        "nodes": nodes,
        "guards": sizes + guards,
        "executables": executables,
    }


def _guards(recording: Recording) -> Iterator[str]:
    """Return what each guard demands, in words."""
    return (demand(s, recording) for s in recording.recipe.before if isinstance(s, r.Guard))


def _plan(plan: Plan, times: Times, lines: _Lines) -> dict[str, Any]:
    texts: dict[str, int] = {}
    known: dict[Hashable, dict[str, Any]] = {}
    steps = []
    for step in plan.steps:
        # The loops of one kernel share a description. An unrolled program has thousands.
        key = step.kernel if isinstance(step, Loop) else step
        if key not in known:
            name, flops, traffic = work.name(step), work.flops(step), work.traffic(step)
            known[key] = {
                "name": name,
                "native": not isinstance(step, Call),
                "seconds": times.get((name, flops, traffic)),
                "flops": flops,
                "bytes": traffic,
                "code": texts.setdefault(_text(step), len(texts)),
            }
        steps.append(known[key] | {"lines": [lines(source) for source in step.sources]})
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
        for ref in _references(step):
            if isinstance(part := ref.buffer, ArenaSlice):
                blocks.setdefault(part, [part.start, part.size, at, at])[3] = at
    return list(blocks.values())


def _references(step: Step) -> Sequence[Ref]:
    if isinstance(step, Draw):
        return [each for each in (*step.args, step.out) if isinstance(each, Ref)]
    return step.refs if isinstance(step, Call) else step.operands


def _short(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 3]}..."

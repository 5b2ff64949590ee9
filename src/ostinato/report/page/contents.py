"""What the page shows, as JSON. Everything refers to a line of source by its index in `lines`."""

import linecache
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ostinato.diagnostics import Refusal, ReplayError, Source
from ostinato.export.errors import TraceInputError
from ostinato.ir import recipe as r
from ostinato.ir.parser import Quoted
from ostinato.ir.printer import Printer
from ostinato.record.sources import owner_of
from ostinato.replay.cache import Cache
from ostinato.replay.entry import Entry
from ostinato.report.arguments import NO_ARGUMENTS
from ostinato.report.differences import demand
from ostinato.report.overview import Listed, recordings, size_conditions, verdict
from ostinato.report.page.kernels import kernels
from ostinato.report.redaction import Redactor
from ostinato.report.regions import as_data
from ostinato.report.summary import refusals, split_of, summary
from ostinato.report.table import count
from ostinato.report.timing import Timing, time_call

#: Lines around each that the page refers to. The rest of a file stays out of it.
_CONTEXT = 3
_MAX_RECORDINGS, _MAX_TEXT = 8, 400
_UNTIMED = "For times, give explain() the arguments of a call."
_REGION_UNTIMED = "A region is not timed."


class _Lines:
    """Numbers the lines of source that are referred to."""

    def __init__(self) -> None:
        self.numbers: dict[Source, int] = {}
        #: Those that a recording has met, whose strings it would have guarded if they mattered.
        self.recorded: set[Source] = set()

    def __call__(self, source: Source | None) -> int | None:
        if source is None:
            return None
        self.recorded.add(source.forward)
        return self.number(source)

    def number(self, source: Source) -> int:
        return self.numbers.setdefault(source.forward, len(self.numbers))

    def listing(self, redactor: Redactor) -> list[dict[str, Any]]:
        """Return each file's lines with their context. The user's own files come first."""
        files: dict[str, dict[int, Source]] = {}
        for source in self.numbers:
            shown = files.setdefault(source.file, {})
            shown[source.line] = source
            last = 0 if isinstance(source, Quoted) else len(linecache.getlines(source.file))
            for at in range(max(source.line - _CONTEXT, 1), min(source.line + _CONTEXT, last) + 1):
                shown.setdefault(at, Source(source.file, at))

        def line(source: Source) -> tuple[int, str, int | None]:
            return source.line, _short(redactor.line(source)), self.numbers.get(source)

        return [
            {
                "file": redactor.name(os.path.basename(file)),
                "lines": [line(files[file][number]) for number in sorted(files[file])],
            }
            for file in sorted(files, key=owner_of, reverse=True)
        ]


def contents(cache: Cache, as_cached: Callable[..., Any], calls: Sequence[Any]) -> dict[str, Any]:
    """Return the page's data, with the times of `calls`. All of its text has been redacted."""
    lines, data = _Lines(), summary(cache)
    data |= as_data(split := split_of(cache))
    lines(cache.stats.source)
    data |= {"source": cache.stats.source, "verdict": verdict(cache)}
    data |= _events(cache, lines) | _compiled(cache, as_cached, calls, lines)
    every = list(cache.entries)
    for number, (shown, region) in enumerate(zip(data["regions"], split.regions), 1):
        numbers = range(region.source.line, region.last_line + 1)
        shown.update(source=None, place=region.place, recording=None)
        shown["lines"] = [lines.number(Source(region.source.file, at)) for at in numbers]
        every += (own := list(region.cache.entries) if region.cache else [])
        if own and number <= _MAX_RECORDINGS:
            shown["recording"] = len(data["compiled"])
            notes = {"title": f"R{number}: {region.place}", "apart": [], "note": _REGION_UNTIMED}
            data["compiled"].append(_recording(own[0], None, lines) | notes)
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
            file, text = os.path.basename(part.file), redactor.line(part.forward).strip()
            return {"file": redactor.name(file), "line": part.line, "text": _short(text)}
        case dict():
            return {key: _redacted(each, redactor) for key, each in part.items()}
        case list() | tuple():
            return [_redacted(each, redactor) for each in part]
    return part


def _events(cache: Cache, lines: _Lines) -> dict[str, Any]:
    """Return why calls ran eagerly or missed, and why sizes are not symbolic, with lines."""

    def event(why: Refusal, calls: int = 0) -> dict[str, Any]:
        place = {"source": why.source, "line": why.source and lines.number(why.source)}
        return {"why": why.reason, "advice": why.advice, "calls": calls} | place

    eager, obstacle = refusals(cache), cache.frontend.size_obstacle()
    misses, paths = cache.stats.misses.examples(), cache.stats.misses.paths()
    lines.recorded.update(refusal.source.forward for refusal in eager if refusal.source)
    return {
        "refusals": [event(refusal, calls) for refusal, calls in eager.items()],
        "size_obstacle": obstacle and event(obstacle),
        "misses": [
            event(replace(miss, source=cache.frontend.line_naming(paths.get(miss, ""))), calls)
            for miss, calls in misses.items()
        ],
    }


def _compiled(
    cache: Cache, as_cached: Callable[..., Any], calls: Sequence[Any], lines: _Lines
) -> dict[str, Any]:
    """Return the recordings that are timed or most used, and the index of the one to open."""
    timings: dict[Entry, Timing] = {}
    failure = ""
    for args, kwargs in calls:
        try:
            timing = time_call(cache, *as_cached(args, kwargs))
            timings.setdefault(timing.entry, timing)
        except (ReplayError, TraceInputError) as error:
            failure = f"There are no times: {error}"
    listed = recordings(cache)
    ranked = sorted(listed, key=lambda each: (each.entry not in timings, -each.uses))
    shown = sorted(ranked[:_MAX_RECORDINGS], key=lambda each: each.number)

    def note(each: Listed) -> str:
        if each.entry in timings:
            return timings[each.entry].note
        if each.label != NO_ARGUMENTS and not any(args or kwargs for args, kwargs in calls):
            return _UNTIMED
        timed = " and ".join(str(other.number) for other in listed if other.entry in timings)
        return failure or f"There are no times, as the arguments given go to recording {timed}."

    def heading(each: Listed) -> dict[str, Any]:
        return {
            "title": f"Recording {each.number} ({each.label}): {count(each.uses, 'use')}",
            "apart": [{"text": text, "source": source} for text, source in each.apart],
            "note": note(each),
        }

    return {
        "compiled": [_recording(x.entry, timings.get(x.entry), lines) | heading(x) for x in shown],
        "opened": shown.index(ranked[0]) if shown else 0,
        "omitted": len(listed) - len(shown),
    }


def _recording(entry: Entry, timing: Timing | None, lines: _Lines) -> dict[str, Any]:
    recording, printer = entry.recording, Printer(literals=False)
    graph, recipe = recording.graph, recording.recipe
    nodes: list[tuple[str, int | None]] = [
        (f"{printer.declare(value)} = {recording.path(slot)}", None)
        for slot, value in zip(recipe.inputs, graph.inputs)
    ]
    nodes += [(printer.node(node), lines(node.source)) for node in graph.nodes]
    nodes.append((f"return {', '.join(map(printer.name, graph.outputs))}", None))
    guards = [(f"sizes: {text}", lines(source)) for text, source in size_conditions(recording)]
    guards += [(demand(s, recording), None) for s in recipe.before if isinstance(s, r.Guard)]
    shown = {"inputs": len(graph.inputs), "nodes": nodes, "guards": guards}
    return shown | kernels(entry, timing, lines)


def _short(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 3]}..."

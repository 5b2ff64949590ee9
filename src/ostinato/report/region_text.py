"""The text on a program's regions and the lines between them, from `regions.as_data`."""

import linecache
import os
import re
import textwrap
from collections.abc import Callable
from typing import Any

from ostinato.report.table import count, printable, table

Data = dict[str, Any]

_SOURCE_WIDTH, _SOURCE_LINES = 44, 12
#: A line of the user's is listed before a library's that costs up to this many times as much.
_PREFERENCE = 4
_LEAST_SHARE = 0.02
_REASON = re.compile(r"(?:it )?(.*?)(?:, which a replay would not\b.*| \((.*)\))?", re.DOTALL)

_COLD = (
    "Compiling pays only for tensor work that repeats hundreds of times, "
    "so try a longer run. Cold code runs as it always does."
)
_WARMING = "A region is compiled only once it has run often, so a longer run may replay more."
_LIBRARY = "A library's lines cost less if each run does more, as with larger batches."


def is_hot(data: Data) -> bool:
    """Return whether any tensor work ran often."""
    return bool(data["regions"]) or any(line["operators"] for line in data["lines"])


def describe(
    name: str,
    data: Data,
    listed: int,
    with_source: bool = False,
    name_of: Callable[[str], str] = os.path.basename,
) -> list[str]:
    """Return lines of text on up to `listed` regions, and as many lines of Python.

    `name_of` gives what to call a file.
    """
    replayed = [each for each in data["regions"] if each["replays"]]
    if replayed:
        share = min(data["replayed_share"], 0.99) if data["lines"] else data["replayed_share"]
        found = [
            f"{name} replayed about {share:.0%} of the operators in its hot code, "
            f"in {count(len(replayed), 'region')}."
        ]
    elif data["regions"]:
        found = [f"{name} replayed nothing, as no region has repeated often enough."]
    elif is_hot(data):
        found = [f"{name} replayed nothing, as none of its hot code could be made a region."]
    else:
        return [f"{name} replayed nothing, as none of its tensor work was hot.", _COLD]
    regions = replayed or data["regions"]
    for row, region in zip(_rows(regions[:listed], name_of), regions):
        found += [row, *(_source_of(region) if with_source else [])]
        if region["last_miss"] and (with_source or region["other_runs"] > region["replays"]):
            found.append(f"    Its last guard missed: {region['last_miss']}")
    if len(regions) > listed:
        found.append(f"  and {len(regions) - listed:,} more")
    if sum(each["operators"] * (3 * each["other_runs"] - each["replays"]) for each in regions) > 0:
        found.append(_WARMING)
    return [printable(line) for line in found + _python(data["lines"], listed, name_of)]


def _rows(regions: list[Data], name_of: Callable[[str], str]) -> list[str]:
    def row(region: Data) -> list[str]:
        source, runs = region["source"], region["replays"] + region["other_runs"]
        last = f"-{region['last_line']}" if region["last_line"] > source["line"] else ""
        return [
            f"  {name_of(source['file'])}:{source['line']}{last}",
            f"{region['function']}  ",
            f"{count(region['operators'], 'operator')},",
            f"replayed in {region['replays']:,} of {count(runs, 'run')}",
        ]

    return [
        line.replace(",  replayed", ", replayed") for line in table([*map(row, regions)], "< < > <")
    ]


def _source_of(region: Data) -> list[str]:
    file, first, last = region["source"]["file"], region["source"]["line"], region["last_line"]
    numbers = range(first, min(last + 1, first + _SOURCE_LINES))
    text = textwrap.dedent("".join(linecache.getline(file, at).expandtabs(4) for at in numbers))
    rows = [f"  {at:>5} | {line}".rstrip() for at, line in zip(numbers, text.split("\n"))]
    return rows + [f"  {'...':>5} |"] * (last > numbers[-1])


def _python(lines: list[Data], listed: int, name_of: Callable[[str], str]) -> list[str]:
    """Return the lines that cost most, the user's own first, each with why and what to try."""
    lines = [line for line in lines if line["share"] >= _LEAST_SHARE]
    lines.sort(key=lambda line: -line["share"] * (_PREFERENCE if line["is_users"] else 1))
    lines = sorted(lines[:listed], key=lambda line: not line["is_users"])
    rows, notes, last_advice = [], [], ""
    for line in lines:
        source, parts = line["source"], _REASON.fullmatch(line["why"])
        assert parts
        place = f"{name_of(source['file'])}:{source['line']}"
        rows.append([f"  {line['share']:4.0%}", place, _short(source["text"]), parts[1]])
        advice = line["advice"] if line["is_users"] and line["advice"] != last_advice else ""
        last_advice = line["advice"]
        notes.append([f"        {note}" for note in (parts[2], advice) if note])
    found = [each for row, more in zip(table(rows, "< < < <"), notes) for each in (row, *more)]
    found += [f"        {_LIBRARY}"] * any(not line["is_users"] for line in lines)
    heading = "These lines stay Python. Their shares of the hot code's time are rough estimates:"
    return [heading, *found] if found else []


def _short(text: str) -> str:
    text = printable(text.expandtabs(1))
    return text if len(text) <= _SOURCE_WIDTH else f"{text[: _SOURCE_WIDTH - 3]}..."

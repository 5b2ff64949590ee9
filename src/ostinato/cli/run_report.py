"""The report of `ostinato run`, as text."""

import os
import textwrap
from typing import Any

from ostinato.report.region_text import describe, is_hot
from ostinato.report.table import printable, table

_LISTED = 5


def text(data: dict[str, Any]) -> str:
    """Return the report. `data` has a rank under `torchrun`, and regions under `--auto`."""
    script, rank = os.path.basename(data["script"].rstrip(os.sep)), data.get("rank")
    heading = "ostinato: " if rank is None else f"ostinato, rank {rank}: "
    if data["disabled"]:
        return f"{heading}OSTINATO_DISABLE is set, so {script} ran eagerly."
    parts = [_functions(data["functions"])] if data["functions"] else []
    if "regions" in data and (is_hot(data) or not parts):
        first, *rest = describe(script, data, _LISTED)
        parts.insert(0, "\n".join([heading + first, *rest]))
    elif not parts:
        advice = "Run it with --auto, or put @ostinato.jit on its step."
        parts.append(f"{heading}{script} wrapped nothing. {advice}")
    elif rank is not None:
        parts[0] = f"{heading}{script}\n{parts[0]}"
    return "\n\n".join(parts)


def _functions(functions: list[dict[str, Any]]) -> str:
    rows = [["function", "replayed", "recorded", "eager", "compiles", "cached", "defined at"]]
    for each in functions:
        names = ("replays", "recordings", "eager_calls", "compiles", "cache_hits")
        counts = (each[name] for name in names)
        rows.append([each["name"], *(f"{count:,}" for count in counts), _place(each["source"])])
    lines = table(rows, "< >10 >10 >10 >10 >10 <")
    for each in functions:
        notes = [f"{miss['calls']:,} missed: {miss['why']}" for miss in each["misses"][:_LISTED]]
        if len(each["misses"]) > _LISTED:
            notes.append(f"and {len(each['misses']) - _LISTED} more kinds of miss")
        for refusal in each["refusals"]:
            notes.append(f"{refusal['calls']:,} eager: {refusal['why']}")
            if source := refusal["source"]:
                notes.append(f"  {_place(source)}  {source['text']}")
            notes += [f"  {refusal['advice']}"] * bool(refusal["advice"])
        if each["regions"]:
            notes += describe("It", each, _LISTED)
        if notes:
            lines += ["", f"{each['name']}:", textwrap.indent("\n".join(notes), "  ")]
    return printable("\n".join(lines))


def _place(source: dict[str, Any] | None) -> str:
    return f"{os.path.basename(source['file'])}:{source['line']}" if source else ""

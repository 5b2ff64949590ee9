"""The report of `ostinato run`, as text."""

import os
import textwrap
from typing import Any

from ostinato.report.table import table

_LISTED = 5


def text(script: str, functions: list[dict[str, Any]]) -> str:
    if not functions:
        return f"ostinato: {script} wrapped nothing. Put @ostinato.jit on its step."
    rows = [["function", "replayed", "recorded", "eager", "compiles", "defined at"]]
    for each in functions:
        counts = (each[name] for name in ("replays", "recordings", "eager_calls", "compiles"))
        rows.append([each["name"], *(f"{count:,}" for count in counts), _place(each["source"])])
    lines = table(rows, "< >10 >10 >10 >10 <")
    for each in functions:
        notes = [f"{miss['calls']:,} missed: {miss['why']}" for miss in each["misses"][:_LISTED]]
        if len(each["misses"]) > _LISTED:
            notes.append(f"and {len(each['misses']) - _LISTED} more kinds of miss")
        for refusal in each["refusals"]:
            notes.append(f"{refusal['calls']:,} eager: {refusal['why']}")
            if source := refusal["source"]:
                notes.append(f"  {_place(source)}  {source['text']}")
            notes += [f"  {refusal['advice']}"] * bool(refusal["advice"])
        if notes:
            lines += ["", f"{each['name']}:", textwrap.indent("\n".join(notes), "  ")]
    return "\n".join(lines)


def _place(source: dict[str, Any] | None) -> str:
    return f"{os.path.basename(source['file'])}:{source['line']}" if source else ""

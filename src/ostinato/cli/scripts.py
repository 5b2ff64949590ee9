"""`ostinato run`: a script as Python would run it, and then what became of each wrapper."""

import argparse
import os
import runpy
import sys
import textwrap
import traceback
import weakref
from typing import Any

from ostinato.cli.result import INTERRUPTED, CommandError, CommandResult
from ostinato.replay.cache import Cache, observers
from ostinato.report.summary import summary
from ostinato.report.table import table

_LISTED = 5


class _FinalSummary:
    """Summarises a cache when that dies, so a model that the script frees is still reported."""

    def __init__(self, cache: Cache, entry: dict[str, Any]) -> None:
        self._cache, self._entry = cache, entry

    def update(self) -> None:
        self._entry.update(summary(self._cache))

    __del__ = update


def run(options: argparse.Namespace) -> CommandResult:
    if not os.path.isfile(options.script):
        raise CommandError(f"there is no file {options.script}")
    entries: list[dict[str, Any]] = []
    summaries: weakref.WeakSet[_FinalSummary] = weakref.WeakSet()

    def note(cache: Cache) -> None:
        entries.append({})
        summaries.add(vars(cache).setdefault("_summary", _FinalSummary(cache, entries[-1])))

    observers.append(note)
    try:
        status = _execute(options.script, options.args)
    finally:
        observers.remove(note)
    for each in list(summaries):
        each.update()
    found = [dict(entry) for entry in entries if entry]
    data = {"script": options.script, "status": status, "functions": found}
    return CommandResult(_text(options.script, found), data, status)


def _execute(script: str, args: list[str]) -> int:
    """Run a script as `python` would, and return its exit status."""
    arguments, sys.argv = sys.argv, [script, *args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    finally:
        sys.argv = arguments
        sys.stdout.flush()
    return 0


def _text(script: str, functions: list[dict[str, Any]]) -> str:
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

"""`ostinato run`: a script as Python would run it, and then a report on what was replayed."""

import argparse
import ast
import atexit
import contextlib
import json
import os
import sys
import weakref
from types import CodeType
from typing import TYPE_CHECKING, Any

from ostinato import config
from ostinato.cli import interpreter, preamble, run_report
from ostinato.cli.result import INTERRUPTED, CommandError
from ostinato.diagnostics import observers
from ostinato.export.files import write_whole
from ostinato.record.heap import preload

if TYPE_CHECKING:
    from ostinato.replay.cache import Cache
    from ostinato.report.summary import SummarisedCache
    from ostinato.wrappers.regions.auto import Auto

_NOTHING_HOT: dict[str, Any] = {"replayed_share": 0.0, "regions": [], "lines": []}


def run(options: argparse.Namespace) -> None:
    """Run the script, and raise what it raises. The report follows when the process exits."""
    argv = options.argv[options.argv[:1] == ["--"] :]
    if not argv:
        raise CommandError("name a script, or a module after -m (see ostinato run --help)")
    running = _Run(argv[0], options)
    start = interpreter.run_module if options.is_module else interpreter.run_script
    try:
        start(argv[0], argv[1:], running.execute)
    except BaseException as error:
        running.status = _status(error)
        interpreter.hide_our_frames()
        raise


class _Run:
    """One run of a script, which lasts until its threads and its exit handlers have finished."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self._name, self._options, self._process = name, options, os.getpid()
        self.status = 0
        self._auto: Auto | None = None
        self._context = contextlib.ExitStack()
        self._has_started = False
        self._functions: list[dict[str, Any]] = []
        self._summaries: weakref.WeakSet[SummarisedCache] = weakref.WeakSet()
        observers.append(self._note)
        atexit.register(self._finish)  # It is the first handler, so it runs last.

    def execute(self, code: CodeType, scope: dict[str, Any], tree: ast.Module | None) -> None:
        self._has_started = True
        if self._options.auto and not config.is_disabled():
            if tree:
                tree, code = preamble.run(tree, code.co_filename, scope)
            preload("ostinato.wrappers.regions.auto")
            from ostinato.wrappers.regions.auto import Auto

            self._auto = self._context.enter_context(Auto())
            code = self._auto.gate(tree, code, scope) if tree else code
        exec(code, scope)

    def _note(self, cache: "Cache") -> None:
        from ostinato.report.summary import SummarisedCache

        self._functions.append({})
        self._summaries.add(SummarisedCache.convert(cache, self._functions[-1]))

    def _finish(self) -> None:
        """Report. An import here could make Python forget that it is to die of a Ctrl-C."""
        self._context.close()
        observers.remove(self._note)
        if not self._has_started or os.getpid() != self._process:
            return
        for each in list(self._summaries):
            each.summarise()
        functions = [dict(entry) for entry in self._functions if entry]
        data = {"script": self._name, "status": self.status, "disabled": config.is_disabled()}
        data |= {"functions": functions} | (_NOTHING_HOT if self._options.auto else {})
        data |= self._auto.summary() if self._auto else {}
        path = self._options.report
        if (rank := _rank()) is not None:
            data["rank"] = rank
            path = path and _own_file(path, rank)
        if self._options.json:
            _write(json.dumps(data, indent=2 if rank is None or path else None), path)
        else:
            text = run_report.text(data)
            _write(text.partition("\n")[0] if rank and not path and self._auto else text, path)


def _status(error: BaseException) -> int:
    if not isinstance(error, SystemExit):
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return int(error.code or 0) if isinstance(error.code, int | None) else 1


def _rank() -> int | None:
    """Return the number of this process, if a launcher such as `torchrun` has started several."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    return int(rank) if rank.isdecimal() and size != "1" else None


def _own_file(path: str, rank: int) -> str:
    stem, extension = os.path.splitext(path)
    is_device = os.path.exists(path) and not os.path.isfile(path)
    return f"{stem}.rank{rank}{extension}" if rank and not is_device else path


def _write(report: str, path: str | None) -> None:
    """Write the report to a file, or else to the process's own standard error in one piece."""
    if path:
        try:
            return write_whole(path, [f"{report}\n".encode(errors="backslashreplace")])
        except OSError as error:
            report = f"ostinato: {path}: {error.strerror}\n{report}"
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # The script may have closed or replaced it.
            stream.flush()
    encoding = getattr(sys.__stderr__, "encoding", "utf-8")
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as standard_error:
        standard_error.write(f"{report}\n".encode(encoding, "backslashreplace"))

"""What a command gives back, and how it shows that it is working."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

OK, FOUND_A_FAULT, COULD_NOT_RUN, INTERRUPTED = 0, 1, 2, 130


@dataclass(frozen=True)
class CommandResult:
    """A command's report and exit status. `--json` prints `data` in place of `text`."""

    text: str
    data: dict[str, Any]
    status: int = OK


class CommandError(Exception):
    """The command cannot do its work; the message is one line that says why."""


@contextlib.contextmanager
def progress(what: str) -> Iterator[None]:
    """Show `what` on a terminal for as long as the block runs."""
    stream = sys.stderr
    shows = stream.isatty()
    if shows:
        print(f"{what}...", end="\r", file=stream, flush=True)
    try:
        yield
    finally:
        if shows:
            print(" " * (len(what) + 3), end="\r", file=stream, flush=True)

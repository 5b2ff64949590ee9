"""What a command gives back, and how it shows that it is working."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

OK, FOUND_A_FAULT, COULD_NOT_RUN, INTERRUPTED = 0, 1, 2, 130


@dataclass(frozen=True)
class CommandResult:
    """`data` is what `--json` prints in place of `text`."""

    text: str
    data: dict[str, Any]
    status: int = OK


class CommandError(Exception):
    """The command cannot do its work; the message is one line that says why."""


@contextlib.contextmanager
def progress(what: str) -> Iterator[None]:
    """On a terminal, a line that lasts as long as the block."""
    stream = sys.stderr
    shows = stream.isatty()
    if shows:
        print(f"{what}...", end="\r", file=stream, flush=True)
    try:
        yield
    finally:
        if shows:
            print(" " * (len(what) + 3), end="\r", file=stream, flush=True)


def table(rows: list[tuple[str, Any]]) -> list[str]:
    width = max((len(name) for name, _ in rows), default=0)
    return [f"{name:{width}}  {value}" for name, value in rows]

"""Plain-text tables and counts, for profiles and the command line."""

import itertools
from collections.abc import Sequence


def table(rows: Sequence[Sequence[object]], columns: str) -> list[str]:
    """Return the rows as aligned lines. `columns` has an alignment and a least width for each.

    In `"< >10"`, the first is on the left, and the second on the right and at least 10 wide.
    """
    lines = [""] * len(rows)
    transposed = itertools.zip_longest(*(map(str, row) for row in rows), fillvalue="")
    for at, (spec, column) in enumerate(zip(columns.split(), transposed)):
        width = max(int(spec[1:] or 0), *map(len, column))
        gap = "" if at == 0 else "  " if spec[0] == "<" else " "
        lines = [f"{line}{gap}{cell:{spec[0]}{width}}" for line, cell in zip(lines, column)]
    return [line.rstrip() for line in lines]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)

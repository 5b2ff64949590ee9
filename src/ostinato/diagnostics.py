"""Errors, warnings and refusals, each tied to a line of the user's source."""

import linecache
import os
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Source:
    """A line of Python."""

    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{os.path.basename(self.file)}:{self.line}  {text}".rstrip()


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a call runs eagerly: what it does, where, and what to try."""

    reason: str
    source: Source | None = None
    advice: str = ""
    #: Whether the user is warned of it. One that is routine is only counted.
    warns: bool = True

    def message(self, name: str) -> str:
        where = f"\n  {self.source}" if self.source else ""
        advice = f"\n{self.advice}" if self.advice else ""
        return f"ostinato runs `{name}` eagerly: {self.reason}.{where}{advice}"


class Unsupported(Exception):
    """Raised for a program that cannot be replayed exactly. The user sees only its refusal."""

    def __init__(self, reason: str, source: Source | None = None, advice: str = "") -> None:
        super().__init__(reason)
        self.refusal = Refusal(reason, source, advice)


class EagerWarning(UserWarning):
    """A wrapped function runs eagerly; the message says why."""


class ReplayError(RuntimeError):
    """A call cannot be replayed under `strict=True`, or a verified replay differs."""

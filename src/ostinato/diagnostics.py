"""Errors, warnings and refusals, each tied to a line of the user's source."""

import linecache
import logging
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ostinato.interrupts import reraise_interrupt

#: The caches of the live wrappers, by their ids.
live_caches: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
#: Each is given the cache of every new wrapper, which is how `ostinato run` finds them.
observers: list[Callable[[Any], Any]] = [lambda cache: live_caches.setdefault(id(cache), cache)]

BACKWARD_OF = "backward of "


@dataclass(frozen=True, eq=False)
class Range:
    """One use of `torch.profiler.record_function` in a recorded call, and those inside it."""

    name: str
    inner: list["Range"] = field(default_factory=list)


@dataclass(frozen=True)
class Source:
    """A line of Python, or with `backward` the part of a backward pass that differentiates it."""

    file: str
    line: int
    backward: bool = field(default=False, kw_only=True)
    #: For an operator, a range that stands for its whole call, and then each that was open.
    ranges: tuple[Range, ...] = field(default=(), kw_only=True, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{BACKWARD_OF * self.backward}{self._name}:{self.line}  {self.text}".rstrip()

    def __setstate__(self, state: Any) -> None:
        """Take a pickle's state, which in earlier releases was a list."""
        vars(self).update(zip(("file", "line", "text"), state) if type(state) is list else state)

    @property
    def _name(self) -> str:
        return os.path.basename(self.file)

    @property
    def forward(self) -> "Source":
        """The line itself, whether or not this stands for its backward."""
        return replace(self, backward=False) if self.backward else self

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def as_data(self) -> dict[str, Any]:
        data = {"file": self.file, "line": self.line, "text": self.text}
        return data | {"backward": True} if self.backward else data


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


def refusal_for(error: Exception, stage: str = "the compiler") -> Refusal:
    """Return the refusal that an error of ours stands for. A signal handler's error is raised."""
    reraise_interrupt(error)
    if isinstance(error, Unsupported):
        return error.refusal
    logging.getLogger("ostinato").debug("%s failed", stage, exc_info=error)
    return Refusal(f"{stage} failed with {error!r}", advice="Please report this as a bug.")

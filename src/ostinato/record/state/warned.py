"""Warnings that the call gives, which a replay gives again after its program has run."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from ostinato.record.state.guards import Guards
from ostinato.record.state.rebuild import Rebuilder
from ostinato.record.tape import Tape

_WARN = warnings.warn


class Warned:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._given: list[tuple[Any, ...]] = []
        self._filters = list(warnings.filters)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Code that holds the built-in itself, or has replaced it, is refused as for any I/O."""
        if warnings.warn is not _WARN:
            yield
            return
        warnings.warn = self._warn
        try:
            yield
        finally:
            warnings.warn = _WARN

    def repeat(self, guards: Guards, build: Rebuilder) -> None:
        if self._given:
            guards.require("the filters that turn warnings into errors", _errors, _errors())
        for arguments in self._given:
            build.apply(_warn_at, *map(build.known, arguments))

    def _warn(
        self, message: Any, category: Any = None, stacklevel: int = 1, *rest: Any, **options: Any
    ) -> None:
        tape, level = self.tape, max(stacklevel, 1)
        if not tape.live or tape.busy:
            return _WARN(message, category, level + 1, *rest, **options)
        frame = sys._getframe(1)
        for _ in range(level - 1):
            frame = frame.f_back or frame
        kind = type(message) if isinstance(message, Warning) else category or UserWarning
        tape.busy = True
        try:
            if warnings.filters != self._filters:
                tape.refuse("it gives a warning under filters of its own", "Remove its cause.")
            self._given.append(
                (str(message), kind, frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
            )
            return _WARN(message, category, level + 1, *rest, **options)
        except Warning:
            tape.refuse("a warning inside it is raised as an error")
            raise
        finally:
            tape.busy = False


def _errors() -> tuple[Any, ...]:
    """If any could match, the call must raise part-way, as only its own Python can."""
    last = max((at for at, rule in enumerate(warnings.filters) if rule[0] == "error"), default=-1)
    return tuple(warnings.filters[: last + 1])


def _warn_at(text: str, kind: type[Warning], file: str, line: int, scope: dict[str, Any]) -> None:
    registry = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(text, kind, file, line, scope.get("__name__"), registry)

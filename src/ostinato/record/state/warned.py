"""Warnings that the call gives, which a replay gives again after its graph has run."""

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ostinato._torch.recording import is_plumbing
from ostinato.patches import patched
from ostinato.record.sources import Owner, owner_of
from ostinato.record.state.guards import Guards
from ostinato.record.state.rebuild import Rebuilder
from ostinato.record.tape import Tape

_WARN = warnings.warn


class _Filter(type):
    """The pattern and the category of a filter that hears each warning which C code gives.

    C does not call `warnings.warn`, but it does ask the filters: first about the text, and then
    about the category. The filter matches, and so ignores, a warning that `hear` has given anew.
    """

    hear: Callable[[str, type[Warning], FrameType], bool]
    _texts = threading.local()

    def match(cls, text: str) -> bool:
        cls._texts.latest = text
        return True

    def __subclasscheck__(cls, category: type) -> bool:
        return cls.hear(cls._texts.latest, category, sys._getframe(1))


class Warned:
    """The warnings of one recorded call."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._given: list[tuple[Any, ...]] = []
        self._filters: list[Any] = []

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Collect warnings. A call of the unpatched `warn` is refused, as any other I/O is."""
        filters: Any = warnings.filters
        listener = _Filter("Listener", (Warning,), {})
        listener.hear = self._hear
        entry = ("ignore", listener, listener, None, 0)
        is_plain = warnings.warn is _WARN
        self._filters = [entry, *filters]
        try:
            filters.insert(0, entry)
            with patched(warnings, "warn", self._warn) if is_plain else contextlib.nullcontext():
                yield
        finally:
            if entry in filters:
                filters.remove(entry)
            listener.hear = lambda *_: False  # The call may have copied the filters.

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
        give = functools.partial(_WARN, message, category, level + 2, *rest, **options)
        self._give(give, _arguments(str(message), kind, frame))

    def _hear(self, text: str, kind: type[Warning], frame: FrameType) -> bool:
        """Give a warning from C code at the line where eager does. Return whether it was given."""
        if self.tape.busy or not self.tape.live:  # A custom operator warns again in a replay.
            return False
        while frame.f_back and _only_passes_on(frame.f_code.co_filename):
            frame = frame.f_back
        arguments = _arguments(text, kind, frame)
        self._give(functools.partial(_warn_at, *arguments), arguments)
        return True

    def _give(self, give: Callable[[], None], arguments: tuple[Any, ...]) -> None:
        tape = self.tape
        tape.busy = True
        try:
            if warnings.filters != self._filters:
                tape.refuse("it gives a warning under filters of its own", "Remove its cause.")
            self._given.append(arguments)
            give()
        except Warning:
            tape.refuse("a warning inside it is raised as an error")
            raise
        finally:
            tape.busy = False


def _only_passes_on(file: str) -> bool:
    return owner_of(file) is Owner.OSTINATO or is_plumbing(file)


def _arguments(text: str, kind: type[Warning], frame: FrameType) -> tuple[Any, ...]:
    return text, kind, frame.f_code.co_filename, frame.f_lineno, frame.f_globals


def _errors() -> tuple[Any, ...]:
    """Return the filters that could turn a warning into an error, which only eager can raise."""
    last = max((at for at, rule in enumerate(warnings.filters) if rule[0] == "error"), default=-1)
    return tuple(warnings.filters[: last + 1])


def _warn_at(text: str, kind: type[Warning], file: str, line: int, scope: dict[str, Any]) -> None:
    registry = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(text, kind, file, line, scope.get("__name__"), registry)

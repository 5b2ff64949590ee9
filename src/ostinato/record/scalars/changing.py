"""Notices which of the numbers that a function reads have differed between recordings."""

from typing import Any

from ostinato.ir.evaluator import equals


class ChangingNumbers:
    """The first number seen at each of a limited count of paths, and the paths that have varied."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._first: dict[str, Any] = {}
        self._changing: set[str] = set()

    def changes(self, path: str, number: Any) -> bool:
        """Note the number now at `path`, and return whether it has ever differed."""
        if path not in self._changing and len(self._first) < self._limit:
            if not equals(self._first.setdefault(path, number), number):
                self._changing.add(path)
        return path in self._changing

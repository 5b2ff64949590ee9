"""Joins a recipe and what runs its graph into one built-in function."""

import enum
from collections.abc import Callable
from typing import Any

from ostinato.ir.recipe import Recipe
from ostinato.runtime.guards import walker
from ostinato.runtime.guards.encoder import GuardEncoder
from ostinato.runtime.guards.updates import Updates


class EntryStatus(enum.Enum):
    """What an entry gives in place of a result. Either way, nothing has been changed."""

    MISS = "a guard failed"
    EXITED = "the run exited"


MISS, EXITED = EntryStatus


class GuardedCall:
    """Holds `call(args, kwargs)`, a built-in that gives a replay's result or an `EntryStatus`.

    `run` is a `CpuExecutable`, which needs no Python frame, or any callable from inputs to outputs
    that may raise `Exit`. `updates` says what other threads must not change meanwhile.
    """

    def __init__(
        self, recipe: Recipe, run: Callable[..., Any], updates: Updates | None = None
    ) -> None:
        self.recipe = recipe
        make_builtin = walker.load()
        self.call = make_builtin(
            GuardEncoder(recipe, run, updates or Updates(), (MISS, EXITED)).state
        )

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call(args, kwargs)

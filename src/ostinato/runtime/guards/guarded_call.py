"""A recipe and its program as one builtin."""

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
    EXITED = "the program exited"


MISS, EXITED = EntryStatus


class GuardedCall:
    """`call(args, kwargs)` is a builtin that gives the result of a replay, or an `EntryStatus`.

    `program` is a `CpuExecutable`, or any callable from inputs to outputs that may raise `Exit`.
    `updates` says what other threads must not change under it.
    """

    def __init__(
        self, recipe: Recipe, program: Callable[..., Any], updates: Updates | None = None
    ) -> None:
        self.recipe = recipe
        self.program = program
        make_builtin = walker.load()
        self.call = make_builtin(
            GuardEncoder(recipe, program, updates or Updates(), (MISS, EXITED)).state
        )

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call(args, kwargs)

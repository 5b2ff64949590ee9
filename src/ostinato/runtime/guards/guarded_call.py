"""Joins a recipe and what runs its graph into one built-in function."""

import bisect
import copy
import enum
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ostinato.ir.recipe import Known, Recipe, Step
from ostinato.runtime.guards import walker
from ostinato.runtime.guards.encoder import GuardEncoder
from ostinato.runtime.guards.updates import Updates


class EntryStatus(enum.Enum):
    """What an entry gives in place of a result. Either way, nothing has been changed."""

    MISS = "a guard failed"
    EXITED = "the run exited"


MISS, EXITED = EntryStatus
_LAST_MISS = walker.Header.LAST_MISS.value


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
        encoder = GuardEncoder(recipe, run, updates or Updates(), (MISS, EXITED))
        self._table, self._guards_end = encoder.table, encoder.guards_end
        self._steps, self._starts = encoder.steps, encoder.starts
        self.call = make_builtin(self._table.finish())

    @property
    def replays(self) -> int:
        """How many calls it has answered."""
        return self._table.words[walker.Header.REPLAYS]

    @property
    def last_miss(self) -> int:
        """The place of the guard that failed last, on any thread. Later guards have higher ones."""
        return self._table.words[_LAST_MISS]

    @property
    def failed_step(self) -> Step | None:
        """The guard or the load at that place."""
        at = bisect.bisect_right(self._starts, self.last_miss)
        return self._steps[at - 1] if at else None

    def with_constant(self, old: Any, new: Any, only_guards: bool = False) -> "GuardedCall":
        """Return a copy that loads `new` where this loads `old`, with no encoding.

        With `only_guards`, a call that passes them gives its arguments back and does nothing more.
        """
        twin = copy.copy(self)
        table = twin._table = self._table.with_constant(old, new)
        table.words[walker.Header.REPLAYS] = 0
        if only_guards:
            del table.words[self._guards_end :]
            table.emit(walker.give, walker.ARGS_SLOT)
        else:
            steps = (
                Known(step.out, new) if type(step) is Known and step.value is old else step
                for step in self.recipe.before
            )
            twin.recipe = replace(self.recipe, before=tuple(steps))
        twin.call = walker.load()(table.finish())
        return twin

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call(args, kwargs)

"""Finds the compiled recording that a call would replay, without making the call."""

from typing import Any

from ostinato.diagnostics import ReplayError
from ostinato.ir import evaluator
from ostinato.replay.cache import Cache
from ostinato.replay.entry import Entry
from ostinato.runtime.executable import Timed


def entry_for(cache: Cache, args: Any, kwargs: Any) -> Entry | None:
    return _match(cache, args, kwargs)[0]


def timed_for(cache: Cache, args: Any, kwargs: Any) -> tuple[Timed, list[Any]]:
    """Return the forward plan that a call would replay, ready to be timed, and its inputs."""
    entry, inputs = _match(cache, args, kwargs)
    if entry is None:
        raise ReplayError(
            f"no compiled recording of `{cache.stats.name}` takes these arguments. "
            "Call it with them a few times first; explain() says what has happened so far."
        )
    timed = entry.executables[0].timed(inputs.pop() if entry.recording.sizer else None)
    if timed is None:
        raise ReplayError("profile() times CPU kernels only; use torch.profiler on a GPU.")
    return timed, inputs


def _match(cache: Cache, args: Any, kwargs: Any) -> tuple[Entry | None, list[Any]]:
    for entry in cache.entries:
        recipe = entry.recording.recipe
        slots = evaluator.start(recipe, args, kwargs)
        if evaluator.first_miss(recipe.before, slots) is None:
            return entry, [slots[slot] for slot in recipe.inputs]
    return None, []

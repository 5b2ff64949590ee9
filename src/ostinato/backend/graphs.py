"""One graph from AOTAutograd, with a program for each set of sizes that it is often called with."""

import logging
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from torch import fx

from ostinato._torch.compile import outside_first_call_check
from ostinato.backend.recording import (
    WATCHERS,
    Around,
    Recording,
    recipe_for,
    record,
    signature,
    unrecordable,
)
from ostinato.diagnostics import EagerWarning, Refusal, Unsupported
from ostinato.ir.recipe import TensorIs
from ostinato.replay.compiler import Runnable, compile_graph
from ostinato.replay.native import Dispatcher, NativeEntry

#: A graph has at most this many programs.
MAX_PROGRAMS = 64
#: The first sizes are compiled at once, and others once they have come this often.
SIGHTINGS = 2
#: A graph gives up once its programs have exited this often, and more often than not.
MAX_EXITS = 16

_log = logging.getLogger("ostinato")


class CompiledGraph(Dispatcher):
    """It is called with one list of the arguments. Where it cannot replay, it runs the module."""

    def __init__(self, module: fx.GraphModule, around: Around, name: str) -> None:
        super().__init__(self._miss)
        self.programs: dict[Hashable, tuple[Recording, Runnable]] = {}
        self.refusal: Refusal | None = None
        self._module, self._around, self._name = module, around, name
        self._sightings: Counter[Hashable] = Counter()
        self._recipes: set[Hashable] = set()
        self._exits = 0
        self._warned: set[str] = set()
        if refusal := unrecordable(module):
            self._give_up(refusal)

    def _miss(self, call: tuple[Any, ...], _: dict[str, Any], exited: list[Any]) -> Sequence[Any]:
        (args,) = call
        if exited:
            self._exited(exited[0].program)
        elif not self.refusal:
            with outside_first_call_check():
                if (key := self._to_record(args)) is not None:
                    return self._record(key, args)
        return list(self._around(self._module.forward, args))

    def _to_record(self, args: Sequence[Any]) -> Hashable | None:
        """The signature of these arguments, if it is time to compile for it."""
        if any(probe() != quiet for probe, quiet in WATCHERS.items()):
            return None
        key = signature(args)
        if key is None:
            self._warn(Refusal("an argument is not a plain strided tensor or a number"))
        elif key in self.programs:
            self._admit(key, args)
        elif self._is_worth_compiling(key):
            return key
        return None

    def _is_worth_compiling(self, key: Hashable) -> bool:
        if len(self.programs) >= MAX_PROGRAMS:
            self._warn(Refusal(f"it already has programs for {MAX_PROGRAMS} other sets of sizes"))
            return False
        if len(self._sightings) > MAX_PROGRAMS**2:
            self._sightings.clear()
        self._sightings[key] += 1
        return not self.programs or self._sightings[key] >= SIGHTINGS

    def _record(self, key: Hashable, args: Sequence[Any]) -> Sequence[Any]:
        results, recording = record(self._module, self._around, args)
        if isinstance(recording, Refusal):
            self._give_up(recording)
            return list(results)
        try:
            self.programs[key] = recording, compile_graph(recording.graph)
            self._admit(key, args)
        except Unsupported as error:
            self._give_up(error.refusal)
        except Exception as error:
            _log.debug("compiling failed", exc_info=True)
            reason = f"compiling it failed with {error!r}"
            self._give_up(Refusal(reason, advice="Please report this as a bug."))
        return list(results)

    def _admit(self, key: Hashable, args: Sequence[Any]) -> None:
        """Guards also tell apart what a program does not mind, such as `requires_grad`."""
        recording, program = self.programs[key]
        recipe = recipe_for(recording, args)
        checks = key, tuple(step for step in recipe.before if isinstance(step, TensorIs))
        if checks in self._recipes:
            self._warn(Refusal("an input that it writes overlaps another, or lies at a new offset"))
        else:
            self._recipes.add(checks)
            self.entries.append(NativeEntry(recipe, program))

    def _exited(self, program: Runnable) -> None:
        self._exits += 1
        if refusal := getattr(program, "refusal", None):
            self._give_up(refusal)
        elif self._exits >= max(MAX_EXITS, self.replays):
            cause = getattr(program, "last_exit", None)
            reason = "the values or the sizes that it reads from tensors keep changing"
            self._give_up(Refusal(f"{reason} ({cause})" if cause else reason))

    def _give_up(self, refusal: Refusal) -> None:
        self.refusal = refusal
        self.entries.clear()
        self.programs.clear()
        self._warn(refusal)

    def _warn(self, refusal: Refusal) -> None:
        if refusal.reason not in self._warned:
            self._warned.add(refusal.reason)
            message = refusal.message(self._name)
            warnings.warn(message, EagerWarning, stacklevel=1)

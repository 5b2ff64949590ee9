"""One graph from AOTAutograd, with the programs that serve its calls."""

import logging
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from torch import fx

from ostinato._torch.compile import outside_first_call_check
from ostinato.backend.guards import WATCHERS, recipe_for
from ostinato.backend.recording import Around, Recording, record, signature, unrecordable
from ostinato.backend.sizes import dynamic_of, record_for_any_size
from ostinato.diagnostics import EagerWarning, Refusal, Unsupported
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.recipe import Apart, TensorIs
from ostinato.replay.compiler import compile_graph
from ostinato.runtime.guards import Dispatcher, GuardedCall
from ostinato.runtime.guards.updates import Updates

#: A graph has at most this many programs.
MAX_PROGRAMS = 64
#: The first call is compiled at once. Sizes or layouts that it does not serve must come this often.
SIGHTINGS = 2
#: A graph gives up once its programs have exited this often, and more often than not.
MAX_EXITS = 16

_ANY_SIZES = "any sizes"

_log = logging.getLogger("ostinato")


class CompiledGraph(Dispatcher):
    """It is called with one list of the arguments. Where it cannot replay, it runs the module."""

    def __init__(self, module: fx.GraphModule, around: Around, name: str) -> None:
        super().__init__(self._miss)
        #: By the signature of the arguments that each takes.
        self.programs: dict[Hashable, tuple[Recording, Any]] = {}
        self.refusal: Refusal | None = None
        self._module, self._around, self._name = module, around, name
        self._sightings: Counter[Hashable] = Counter()
        self._admitted: set[Hashable] = set()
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
            if not self._admit(key, args):
                self._warn(Refusal("an input that it writes overlaps another, or has a new offset"))
        elif _ANY_SIZES in self.programs and self._admit(_ANY_SIZES, args):
            pass
        elif len(self.programs) >= MAX_PROGRAMS:
            self._warn(Refusal(f"it already has programs for {MAX_PROGRAMS} other sets of sizes"))
        elif self._recurs(key) or not self.programs:
            return key
        return None

    def _recurs(self, key: Hashable) -> bool:
        if len(self._sightings) > MAX_PROGRAMS**2:
            self._sightings.clear()
        self._sightings[key] += 1
        return self._sightings[key] >= SIGHTINGS

    def _record(self, key: Hashable, args: Sequence[Any]) -> Sequence[Any]:
        if dynamic := not self.programs and dynamic_of(self._module, args):
            results, recording = record_for_any_size(self._module, self._around, args, dynamic)
        else:
            results, recording = record(self._module, self._around, args)
        if isinstance(recording, Refusal):
            self._give_up(recording)
            return list(results)
        try:
            program: Any = compile_graph(recording.graph)
            if recording.sizes:
                key = _ANY_SIZES
                program.at(recording.sizes)
            self.programs[key] = recording, program
            self._admit(key, args)
        except Unsupported as error:
            self._give_up(error.refusal)
        except Exception as error:
            reraise_interrupt(error)
            _log.debug("compiling failed", exc_info=True)
            reason = f"compiling it failed with {error!r}"
            self._give_up(Refusal(reason, advice="Please report this as a bug."))
        return list(results)

    def _admit(self, key: Hashable, args: Sequence[Any]) -> bool:
        """Guards also tell apart what a program does not mind, such as `requires_grad`.

        Gives False if there already are guards for these kinds of tensor.
        """
        recording, program = self.programs[key]
        recipe = recipe_for(recording, args)
        checks = key, tuple(step for step in recipe.before if isinstance(step, TensorIs))
        if checks in self._admitted:
            return False
        self._admitted.add(checks)
        run = (lambda sizes, *inputs: program.run(sizes, inputs)) if recording.sizes else program
        written = [s for step in recipe.before if isinstance(step, Apart) for s in step.written]
        self.entries.append(GuardedCall(recipe, run, Updates(written)))
        return True

    def _exited(self, program: Any) -> None:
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
            warnings.warn(refusal.message(self._name), EagerWarning, stacklevel=1)

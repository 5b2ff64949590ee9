"""Times each step of the replay that a call would make, and of its backward, changing nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ostinato import workers
from ostinato.diagnostics import ReplayError, Unsupported
from ostinato.ir import evaluator
from ostinato.ir.graph import Type
from ostinato.ir.prims import Exit
from ostinato.ir.specialise import Sizes, specialise
from ostinato.plan.steps import Plan
from ostinato.record.state.undo import Undo
from ostinato.replay.autograd import CompiledBackward
from ostinato.replay.cache import Cache
from ostinato.replay.entry import Entry
from ostinato.replay.misses import find_miss
from ostinato.report.overview import verdict
from ostinato.runtime.executable import Executable
from ostinato.runtime.plans.copies import private_copy

_RUNS = 10
_NO_BACKWARD = "A backward outside the function is left out, as none has been compiled yet."
_PART_OF_BACKWARD = "The backward of an autograd.Function runs in Python, and is left out."


@dataclass(frozen=True)
class StepTimes:
    """A plan at the sizes of a call, with the seconds that each of its steps takes."""

    plan: Plan
    seconds: Sequence[float]


@dataclass(frozen=True)
class Timing:
    """The times of an entry's forward, and of the executables that make up one backward."""

    entry: Entry
    programs: dict[Executable, StepTimes]
    #: What the times leave out, if that is any part of the backward.
    note: str = ""


def time_call(cache: Cache, args: Any, kwargs: Any) -> Timing:
    """Time the entry whose guards and checks these arguments pass, or raise `ReplayError`."""
    exits = []
    for entry in list(cache.entries):
        recipe = entry.recording.recipe
        slots = evaluator.start(recipe, args, kwargs)
        if evaluator.first_miss(recipe.before, slots) is not None:
            continue
        try:
            return _time_entry(entry, [slots[slot] for slot in recipe.inputs])
        except Exit as exit_:
            exits.append(str(exit_))
        except Unsupported as error:
            raise ReplayError(f"it cannot be compiled for these sizes: {error}.") from None
    if exits:
        raise ReplayError(f"these arguments leave the recorded path: {exits[0]}")
    raise ReplayError(_why_no_entry(cache, args, kwargs))


def _why_no_entry(cache: Cache, args: Any, kwargs: Any) -> str:
    misses = [find_miss(entry.recording, args, kwargs) for entry in list(cache.entries)]
    closest = max(filter(None, misses), key=lambda miss: miss.progress, default=None)
    refused = f"no compiled recording of `{cache.stats.name}` takes these arguments"
    if closest:
        return f"{refused}: {closest}."
    if cache.frontend.region_replays:
        return f"{refused}, and regions are not timed. {verdict(cache)}"
    advice = "" if cache.stopped or cache.backed_off else " Call it with them a few times first."
    return f"{refused}. {verdict(cache)}{advice}"


def _time_entry(entry: Entry, inputs: list[Any]) -> Timing:
    sizes = inputs.pop() if entry.recording.sizer else None
    forward, derivative = entry.executables[0], entry.recording.derivative
    programs = {forward: _time_steps(entry, forward, inputs, sizes)}
    if not derivative:
        return Timing(entry, programs)
    if backwards := list(_one_pass(entry.bridge.backwards)):
        values = _with_copies(inputs, programs[forward].plan)
        with Undo(generators=entry.recording.graph.generators):
            values += forward(*values, *[sizes] if sizes else [])
    for backward in backwards:
        types = specialise(backward.gradients, sizes.bindings) if sizes else backward.gradients
        given = [*map(_ones, types), *(values[place] for place in backward.places)]
        assert isinstance(backward.run, Executable)
        try:
            programs[backward.run] = _time_steps(entry, backward.run, given, sizes)
        except Exit as exit_:
            return Timing(entry, programs, f"The backward exits, and is left out: {exit_}")
    if any(step.custom for step in derivative.steps):
        return Timing(entry, programs, _PART_OF_BACKWARD)
    return Timing(entry, programs, "" if backwards else _NO_BACKWARD)


def _one_pass(backwards: Sequence[CompiledBackward]) -> Iterator[CompiledBackward]:
    """Yield backwards that share no step. Of several variants, the longest and latest counts."""
    covered: set[int] = set()
    for backward in sorted(backwards, key=lambda each: len(each.steps))[::-1]:
        if covered.isdisjoint(backward.steps):
            covered.update(backward.steps)
            yield backward


def _ones(type_: Type) -> Any:
    return type_.empty().fill_(1)


def _time_steps(
    entry: Entry, executable: Executable, inputs: Sequence[Any], sizes: Sizes | None
) -> StepTimes:
    timed = executable.timed(sizes)
    if timed is None:
        raise ReplayError("profile() times CPU kernels only; use torch.profiler on a GPU.")
    workers.finish()  # The code may still be being optimised.
    runs = []
    for _ in range(_RUNS):
        with Undo(generators=entry.recording.graph.generators):
            runs.append(timed.profile(*_with_copies(inputs, timed.plan)))
    # On a busy machine the same step can lose the processor in most runs, which moves a median.
    return StepTimes(timed.plan, [min(times) for times in zip(*runs)])


def _with_copies(inputs: Sequence[Any], plan: Plan) -> list[Any]:
    """Return the inputs, with a copy in place of each that the plan writes."""
    written = {buffer.index for buffer in plan.written}
    return [private_copy(each) if at in written else each for at, each in enumerate(inputs)]

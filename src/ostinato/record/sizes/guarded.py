"""A guarded recording for any sizes, from a rehearsal of the call that has just been recorded.

The state is put back to what that call found, and afterwards to what it left. So the rehearsal
takes the same path, on which the recorder has already seen that nothing else has any effect.
"""

import contextlib
import functools
import itertools
import logging
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from ostinato._torch import fake
from ostinato.diagnostics import Refusal, Unsupported
from ostinato.ir import recipe as r
from ostinato.ir.diff import step_key
from ostinato.ir.expressions import parts
from ostinato.ir.graph import Type, leaves
from ostinato.ir.sizer import Sizer, Sizes
from ostinato.ir.sizes import Assumption, dimension_name, is_symbolic, symbols_of
from ostinato.ir.specialise import Signature, holds, map_sizes, map_type, specialise
from ostinato.record import threads
from ostinato.record.bytecode.sites import Site
from ostinato.record.frames import Frames, is_watched
from ostinato.record.guarded_recorder import GuardedRecorder, Outcome
from ostinato.record.recording import Recording, constant_key
from ostinato.record.scalars.symbolic import SYMBOLS
from ostinato.record.sizes import as_numbers
from ostinato.record.sizes.assumptions import Assumptions, SymbolicRunFailed
from ostinato.record.sizes.generalise import (
    abandoning_on_errors,
    require_generalisable,
    stand_in,
    writes_around_a_copy,
)
from ostinato.record.sizes.symbolic_result import SymbolicResult
from ostinato.record.sizes.symbolic_run import SymbolicRun, blank
from ostinato.record.sources import Owner, owner_of
from ostinato.record.state.snapshot import Snapshot, within

# A program for no more sizes than this would not repay its compile.
_FEW_SIZES = 3
_SYMBOLIC_FILES = (*fake.SYMBOLIC_FILES, as_numbers.__file__)

_log = logging.getLogger("ostinato")


def for_any_sizes(
    real: GuardedRecorder,
    recording: Recording,
    fn: Callable[..., Any],
    dimensions: Mapping[r.Slot, Collection[int]],
) -> tuple[Recording, Refusal | None]:
    """`recording`, which `real` has just made, with symbols for these dimensions of its tensors.

    With it comes the reason, if some of them are fixed nonetheless. Raises `Unsupported`. The state
    ends as `real` left it in any case.
    """
    require_generalisable(recording.graph)
    walk = real.walk
    assert walk
    assumptions = Assumptions(exact=writes_around_a_copy(recording.graph))
    stand_ins = {}
    for index, (slot, dims) in enumerate(sorted(dimensions.items())):
        tracked = next(tracked for tracked, at in real.slots.items() if at == slot)
        assert tracked.tensor
        sizes = {dimension_name(index, dim): tracked.tensor.type.sizes[dim] for dim in dims}
        stand_ins[id(tracked.thing)] = stand_in(tracked.thing, index, sizes, assumptions)

    def swap(thing: Any) -> Any:
        return stand_ins.get(id(thing), thing)

    recorder = _Rehearsed(real, SymbolicRun(assumptions, recording.graph, real.tape.answers))
    threads.pause(is_patient=True)
    after = Snapshot.now(walk)
    try:
        _warm_up()
        with recorder.symbolic_run.keeping(list(walk.tensors.values())):
            Snapshot.before(walk, swap).restore()
            kwargs = {name: within(arg, swap) for name, arg in walk.kwargs.contents.items()}
            outcome = recorder.rehearse(fn, within(walk.args.thing, swap), kwargs)
            assumptions.tape = None
        if outcome.refusal or not outcome.recording:
            refusal = outcome.refusal
            raise (
                SymbolicRunFailed(refusal.reason, refusal.source) if refusal else _runs_other_code()
            )
        return _general(recording, outcome.recording, assumptions, sorted(dimensions))
    except SymbolicRunFailed as failure:
        raise failure.error from failure
    finally:
        after.restore()


@functools.cache
def _warm_up() -> None:
    """Make the imports and fill the caches that a first rehearsal would take for its effects."""
    assumptions = Assumptions(exact=False)
    size = assumptions.new("size", 3, 3)
    x = assumptions.symbols.fake(blank(Type(torch.float32, (size + 1,), (1,))))
    assumptions.symbols.infer(torch.ops.aten.fill.Scalar, (x, 1 / size), {})


def _runs_other_code() -> SymbolicRunFailed:
    return SymbolicRunFailed("it runs other code when its sizes are symbols")


class _Strict(Frames):
    """Stops the rehearsal before it does anything that the real call did not."""

    def _hook(self, frame: FrameType, event: str, arg: Any) -> None:
        if self.tape.busy:
            return
        code = frame.f_code
        if self._skipped:
            if frame is self._skipped and event == "return":
                self._skipped = None
        elif event == "call" and code.co_filename in _SYMBOLIC_FILES:
            self._skipped = frame
        elif event == "call" and code not in self.code_profile.codes and is_watched(code):
            if owner_of(code.co_filename) >= Owner.LIBRARY:
                raise _runs_other_code()
            self._skipped = frame  # Such as a check that torch makes only of symbols.
        else:
            super()._hook(frame, event, arg)
            if refusal := self.tape.refusal:
                raise SymbolicRunFailed(refusal.reason, refusal.source)

    def _site(self, frame: FrameType, site: Site) -> None:
        is_users = owner_of(frame.f_code.co_filename) >= Owner.LIBRARY
        if is_users and not (self.tape.busy or self._skipped):
            as_numbers.hide_type(frame, site)
        super()._site(frame, site)


class _Rehearsed(GuardedRecorder):
    frames_type = _Strict

    def __init__(self, real: GuardedRecorder, symbolic_run: SymbolicRun) -> None:
        super().__init__(real.code_profile)
        self.symbolic_run = symbolic_run
        symbolic_run.assumptions.tape = self.tape
        self.tape.is_symbolic = True

    def rehearse(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        with contextlib.ExitStack() as stack, abandoning_on_errors():

            def wanted(recording: Recording) -> bool:
                # The backward's formulas are recorded next.
                stack.enter_context(self.symbolic_run.substituting())
                stack.enter_context(self.symbolic_run)
                return True

            return self.run(fn, args, kwargs, wanted)

    def _watched(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.builtin_patches.add("len", _length)
        with self.symbolic_run.substituting(), self.symbolic_run:
            return super()._watched(fn, args, kwargs)


def _length(thing: Any, /) -> Any:
    """The built-in `len` would have to take the value of a tensor's first size."""
    return thing.shape[0] if type(thing) is torch.Tensor and thing.dim() else len(thing)


def _general(
    real: Recording, rehearsed: Recording, assumptions: Assumptions, slots: list[r.Slot]
) -> tuple[Recording, Refusal | None]:
    recipe = rehearsed.recipe
    types = {step.of: step.type for step in recipe.before if type(step) is r.TensorIs}
    if not types.keys() >= set(slots):
        raise _reads_or_changes_more()
    symbolic_result = SymbolicResult(assumptions, [types[slot] for slot in slots])
    graph = symbolic_result.graph(rehearsed.graph)
    symbolic_result.require_agreement(real.graph, graph, strict=True)
    _require_same_steps(real.recipe, recipe, assumptions)

    derivative = rehearsed.derivative and symbolic_result.derivative(rehearsed.derivative)
    program = derivative or graph
    signature = symbolic_result.signature([program], usual=True)
    if narrow := next(
        (a for a in signature.assumptions if _is_narrow(a, symbolic_result.examples)), None
    ):
        reason, advice = _REASONS.get(narrow.why, _REASONS[""])
        raise Unsupported(reason, narrow.source, advice)
    obstacle = _obstacle(signature, assumptions.examples)
    if obstacle and not any(is_symbolic(size) for t in signature.types for size in t.sizes):
        raise Unsupported(obstacle.reason, obstacle.source, obstacle.advice)
    sizer, sizes = Sizer(signature, symbolic_result.examples), recipe.slots

    varying = {s for s, t in zip(slots, signature.types) if any(map(is_symbolic, t.sizes))}

    def general(step: Any) -> Any:
        if type(step) is r.TensorIs:
            return replace(step, type=symbolic_result.of(step.type), symbolic=step.of in varying)
        if type(step) is r.Known and _holds_sizes(step.value):
            remake = functools.partial(_at_sizes, symbolic_result.of(step.value))
            return r.Apply(step.out, remake, (sizes,))
        return step

    recipe = replace(
        recipe,
        slots=sizes + 1,
        before=(*map(general, recipe.before), r.Apply(sizes, sizer, tuple(slots))),
        inputs=(*recipe.inputs, sizes),
        after=tuple(map(general, recipe.after)),
    )
    labels = rehearsed.labels | {sizes: " and ".join(rehearsed.labels[slot] for slot in slots)}
    fields: dict[str, Any] = {
        "graph": graph,
        "recipe": recipe,
        "labels": labels,
        "derivative": derivative,
    }
    return replace(rehearsed, sizer=sizer, **fields), obstacle


def _is_narrow(assumption: Assumption, examples: Mapping[str, int]) -> bool:
    """Whether it fixes something that grows with a free size, such as `int(0.7 * size)`."""
    condition = assumption.condition
    free = [name for name in symbols_of(condition) if re.fullmatch(r"s\d+", name)]
    name, sides = parts(condition)
    if name != "eq" or is_symbolic(sides[1]) or not free:
        return False
    near = ({**examples, name: examples[name] + more} for name in free for more in range(-8, 64))
    return sum(holds(assumption, sizes) for sizes in near) <= _FEW_SIZES * len(free)


def _obstacle(signature: Signature, symbols: Collection[str]) -> Refusal | None:
    """What first fixed one of the sizes that were given `symbols`."""
    fixed = {
        dimension_name(index, dim)
        for index, type_ in enumerate(signature.types)
        for dim, size in enumerate(type_.sizes)
        if dimension_name(index, dim) in symbols and not is_symbolic(size)
    }
    fixing = [a for a in signature.assumptions if symbols_of(a.condition) <= fixed]
    if not fixing:
        return None
    first = next((a for a in fixing if parts(a.condition)[0] == "eq"), fixing[0])
    reason, advice = _REASONS.get(first.why, _REASONS[""])
    return Refusal(reason, first.source, advice)


_REASONS = {
    "len": ("len() fixes a size", "Use x.shape[0] in place of len(x)."),
    "int": ("Python needs the value of a size", "Leave the loop or the arithmetic to torch."),
    "branch": ("Python branches on the value of a size", ""),
    "": ("an operator fixes a size", ""),
}


def _holds_sizes(value: Any) -> bool:
    return any(type(leaf) in SYMBOLS for leaf in leaves(value))


def _at_sizes(value: Any, sizes: Sizes) -> Any:
    return specialise(value, sizes.bindings)


def _require_same_steps(real: r.Recipe, rehearsed: r.Recipe, assumptions: Assumptions) -> None:
    """Deriving the backward may have added guards at the end."""

    def key(step: Any) -> Any:
        if type(step) is r.TensorIs:
            step = replace(step, type=map_type(step.type, assumptions.example))
        elif type(step) is r.Known and _holds_sizes(step.value):
            step = replace(step, value=map_sizes(step.value, assumptions.example))
        return step_key(step, constant_key)

    ours, theirs = ([*each.before[: len(real.before)], *each.after] for each in (real, rehearsed))
    ends = [(each.inputs, each.outputs, each.result) for each in (real, rehearsed)]
    for pair in itertools.zip_longest([*ours, ends[0]], [*theirs, ends[1]]):
        if key(pair[0]) != key(pair[1]):
            _log.debug("a rehearsal has %.300r in place of %.300r", *reversed(pair))
            raise _reads_or_changes_more()


def _reads_or_changes_more() -> SymbolicRunFailed:
    return SymbolicRunFailed("what it reads, returns or stores differs when its sizes are symbols")

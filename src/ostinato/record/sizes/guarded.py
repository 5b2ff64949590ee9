"""Gives a guarded recording symbolic sizes, by a symbolic run of the call just recorded.

The state is put back to what that call found, and afterwards to what it left. So the symbolic run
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

from ostinato._torch import fake, symbols
from ostinato.diagnostics import Refusal, Unsupported
from ostinato.ir import recipe as r
from ostinato.ir.derivative import OUTSIDE, Derivative
from ostinato.ir.diff import step_key
from ostinato.ir.expressions import parts, substitute
from ostinato.ir.graph import Graph, Node, leaves
from ostinato.ir.sizes import Assumption, dimension_name, is_symbol, is_symbolic, symbols_of
from ostinato.ir.specialise import Signature, Sizer, Sizes, holds, map_sizes, map_type, specialise
from ostinato.record import threads
from ostinato.record.bytecode.sites import Site
from ostinato.record.frames import Frames, is_watched
from ostinato.record.guarded_recorder import GuardedRecorder
from ostinato.record.recording import Recording, constant_key
from ostinato.record.scalars.symbolic import SYMBOLS
from ostinato.record.sizes import as_numbers, probes
from ostinato.record.sizes.arithmetic import with_torch_rules_on_demand
from ostinato.record.sizes.assumptions import Assumptions, SymbolicRunFailed
from ostinato.record.sizes.generalise import (
    require_generalisable,
    with_symbols,
    writes_around_a_copy,
)
from ostinato.record.sizes.symbolic_result import SymbolicResult
from ostinato.record.sizes.symbolic_run import SymbolicRun
from ostinato.record.sources import Owner, owner_of
from ostinato.record.state.snapshot import Snapshot, within
from ostinato.record.state.undo import Undo

# A graph that serves no more sizes than this would not repay its compile.
_FEW_SIZES = 3
_SYMBOLIC_FILES = (*symbols.FILES, fake.__file__, as_numbers.__file__)
_RUNS_OTHER_CODE = "it runs other code when its sizes are symbols"
_HAS_OTHER_STEPS = "what it reads, returns or stores differs when its sizes are symbols"
_REASONS = {
    "len": ("len() fixes a size", "Use x.shape[0] in place of len(x)."),
    "int": ("Python needs the value of a size", "Leave the loop or the arithmetic to torch."),
    "branch": ("Python branches on the value of a size", ""),
    "": ("an operator fixes a size", ""),
}

_log = logging.getLogger("ostinato")


def generalise_recording(
    real: GuardedRecorder,
    recording: Recording,
    fn: Callable[..., Any],
    dimensions: Mapping[r.Slot, Collection[int]],
    varying: Collection[probes.Site],
) -> tuple[Recording, Refusal | None]:
    """Return `recording`, which `real` has just made, with symbols for these dimensions.

    The results of the `varying` selections get symbols too. The second result says why some sizes
    are fixed nonetheless, if any are. Raises `Unsupported`. In every case the state ends as `real`
    left it.
    """
    require_generalisable(recording.graph)
    attempt = functools.partial(_generalised, real, recording, fn, dimensions, varying)
    return with_torch_rules_on_demand(attempt)


def _generalised(
    real: GuardedRecorder,
    recording: Recording,
    fn: Callable[..., Any],
    dimensions: Mapping[r.Slot, Collection[int]],
    varying: Collection[probes.Site],
) -> tuple[Recording, Refusal | None]:
    walk = real.walk
    assert walk
    assumptions = Assumptions(exact=writes_around_a_copy(recording.graph))
    if varying:
        selections = probes.selections(recording.graph)
        _require_cpu(recording.graph, [node for node in selections if _site(node) in varying])
        assumptions.found, assumptions.steady = {}, set(map(_site, selections)).difference(varying)
    symbolic = {}
    for index, (slot, dims) in enumerate(sorted(dimensions.items())):
        tracked = next(tracked for tracked, at in real.slots.items() if at == slot)
        assert tracked.tensor
        sizes = {dimension_name(index, dim): tracked.tensor.type.sizes[dim] for dim in dims}
        symbolic[id(tracked.thing)] = with_symbols(tracked.thing, index, sizes, assumptions)

    recorder = _SymbolicRecorder(real, recording, assumptions)
    threads.pause(without_deadline=True)
    after = Snapshot.now(walk)
    try:
        with (
            Undo((), recording.graph.generators),
            recorder.symbolic_run.keeping(list(walk.tensors.values())),
        ):
            Snapshot.before(walk, symbolic).restore()
            kwargs = {name: within(arg, symbolic) for name, arg in walk.kwargs.contents.items()}
            recorded = recorder.run_symbolic(fn, within(walk.args.thing, symbolic), kwargs)
        if not recorded:
            raise SymbolicRunFailed(_RUNS_OTHER_CODE)
        return _with_expressions(recording, recorded, assumptions, sorted(dimensions))
    except SymbolicRunFailed as failure:
        raise failure.error from failure
    finally:
        after.restore()
        recorder.release()


def _site(node: Node) -> probes.Site:
    return node.op, node.source


def _require_cpu(graph: Graph, selections: list[Node]) -> None:
    """Refuse changing counts on a GPU, where each size needs a compile of its own."""
    values = (*graph.inputs, *(result for node in graph.nodes for result in node.results))
    if any(value and value.type.device.type != "cpu" for value in values):
        raise Unsupported(
            "the size of a result depends on values", selections[0].source, probes.ADVICE
        )


class _StrictFrames(Frames):
    """Stops the symbolic run before it does anything that the real call did not."""

    def _hook(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._skipped:
            if frame is self._skipped and event == "return":
                self._skipped = None
            return
        if self.tape.busy or event == "c_return":
            return
        code = frame.f_code
        is_new = event == "call" and id(code) not in self._codes  # Hashing code is slow.
        if is_new and code.co_filename in _SYMBOLIC_FILES:
            self._skipped = frame
        elif is_new and is_watched(code) and code not in self.code_profile.codes:
            if owner_of(code.co_filename) >= Owner.LIBRARY:
                raise SymbolicRunFailed(_RUNS_OTHER_CODE)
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


class _SymbolicRecorder(GuardedRecorder):
    """Records a symbolic run of the call that `real` recorded."""

    frames_type = _StrictFrames

    def __init__(
        self, real: GuardedRecorder, recording: Recording, assumptions: Assumptions
    ) -> None:
        super().__init__(real.code_profile)
        sketches = real.memory.sparse.sketches if real.memory.sparse else ()
        self.symbolic_run = SymbolicRun(
            assumptions, self.tape, recording.graph, real.tape.answers, sketches
        )

    def run_symbolic(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> Recording | None:
        with self.symbolic_run.attempt(), contextlib.ExitStack() as stack:

            def wanted(recording: Recording) -> bool:
                stack.enter_context(self.symbolic_run.active())  # The backward is recorded next.
                return True

            return self.run(fn, args, kwargs, wanted).recording

    def _watched(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.frames.builtin_patches.add("len", _length)
        with self.symbolic_run.active():
            return super()._watched(fn, args, kwargs)


def _length(thing: Any, /) -> Any:
    """Replace the built-in `len`, which would fix a tensor's first size."""
    return thing.shape[0] if type(thing) is torch.Tensor and thing.dim() else len(thing)


def _with_expressions(
    real: Recording, recorded: Recording, assumptions: Assumptions, slots: list[r.Slot]
) -> tuple[Recording, Refusal | None]:
    """Check the symbolic run's recording against the real one, and make its recipe find sizes."""
    recipe = recorded.recipe
    types = {step.of: step.type for step in recipe.before if type(step) is r.TensorIs}
    if not types.keys() >= set(slots):
        raise SymbolicRunFailed(_HAS_OTHER_STEPS)
    if recorded.derivative and assumptions.found:
        _tie_gradients(recorded.derivative, assumptions)
    result = SymbolicResult(assumptions, [types[slot] for slot in slots], recorded.graph)
    result.require_agreement(real.graph, strict=True)
    _require_same_steps(real.recipe, recipe, assumptions)

    derivative = recorded.derivative and result.derivative(recorded.derivative)
    signature = result.signature(derivative or result.graph, usual=True)
    if narrow := next((a for a in signature.assumptions if _is_narrow(a, result.examples)), None):
        reason, advice = _REASONS.get(narrow.why, _REASONS[""])
        raise Unsupported(reason, narrow.source, advice)
    obstacle = _obstacle(signature, assumptions.examples) or _fixed_count(assumptions)
    if obstacle and not result.free:
        raise Unsupported(obstacle.reason, obstacle.source, obstacle.advice)
    prober = None
    if any(map(is_symbolic, map(assumptions.expression, (assumptions.found or {}).values()))):
        forward = derivative.forward if derivative else result.graph
        signature, prober = _with_prober(signature, forward, result.free, assumptions)
    sizer, given = Sizer(signature, result.examples), recipe.slots
    sizer.example = Sizes({name: result.examples[name] for name in result.free})
    finding, sizes = [r.Apply(given, sizer, tuple(slots))], given + bool(prober)
    if prober:
        finding.append(r.Apply(sizes, prober, (given, *recipe.inputs)))

    varying = {s for s, t in zip(slots, signature.types) if any(map(is_symbolic, t.sizes))}

    def converted(step: Any) -> Any:
        if type(step) is r.TensorIs:
            return replace(step, type=result.of(step.type), symbolic=step.of in varying)
        if type(step) is r.Known and _holds_sizes(step.value):
            remake = functools.partial(_at_sizes, result.of(step.value))
            return r.Apply(step.out, remake, (sizes,))
        return step

    recipe = replace(
        recipe,
        slots=sizes + 1,
        before=(*map(converted, recipe.before), *finding),
        inputs=(*recipe.inputs, sizes),
        after=tuple(map(converted, recipe.after)),
    )
    labels = recorded.labels | {sizes: "a size that depends on values"}
    labels[given] = " and ".join(recorded.labels[slot] for slot in slots)
    symbolic = replace(recorded, graph=result.graph, recipe=recipe, derivative=derivative)
    return replace(symbolic, labels=labels, sizer=sizer, prober=prober), obstacle


def _tie_gradients(derivative: Derivative, assumptions: Assumptions) -> None:
    """Assume that each gradient has its target's sizes, as a formula may select by a mask anew."""
    places = (*derivative.forward.inputs, *derivative.forward.outputs)
    for step in (step for step in derivative.steps if not step.custom):
        for formula in (*step.formulas, *step.differentiable):
            for grad, edge in zip(formula.results, step.edges):
                if grad and edge:
                    at, slot = edge
                    target = (
                        places[slot].type if at == OUTSIDE else derivative.steps[at].slots[slot]
                    )
                    assumptions.tie(grad.type.sizes, target.sizes)


def _with_prober(
    signature: Signature, forward: Graph, free: Collection[str], assumptions: Assumptions
) -> tuple[Signature, probes.Prober | None]:
    """Return what finds the `free` symbols that no input gives, and a signature that suits it."""
    sizes = {
        dimension_name(index, dim): size
        for index, type_ in enumerate(signature.types)
        for dim, size in enumerate(type_.sizes)
    }
    known = {str(size) for size in sizes.values() if is_symbol(size)}
    kept = tuple(  # A prober knows the inputs' sizes only by their symbols.
        each
        if symbols_of(each.condition) <= known | sizes.keys()
        else replace(each, condition=substitute(each.condition, sizes))
        for each in signature.assumptions
    )
    prober = probes.Prober(forward, known, kept)
    in_inputs = {name for size in sizes.values() for name in symbols_of(size)}
    if not (in_inputs <= known and prober.bound >= set(free)):
        source = next(reversed(assumptions.found_at.values()))
        raise Unsupported("a size that depends on values is tied to others", source, probes.ADVICE)
    return replace(signature, assumptions=kept), prober if prober.probes else None


def _fixed_count(assumptions: Assumptions) -> Refusal | None:
    """Return what first fixed one of the sizes that depend on values."""
    found = assumptions.found or {}
    fixed = {name for name, size in found.items() if not is_symbolic(assumptions.expression(size))}
    for each in assumptions.kept.values():
        name, sides = parts(each.condition)
        if name == "eq" and not is_symbolic(sides[1]) and symbols_of(sides[0]) & fixed:
            reason, advice = _REASONS.get(each.why, _REASONS[""])
            return Refusal(reason, each.source, advice)
    return Refusal(_REASONS[""][0], assumptions.found_at[min(fixed)]) if fixed else None


def _is_narrow(assumption: Assumption, examples: Mapping[str, int]) -> bool:
    """Return whether `assumption` fixes what grows with a free size, as `int(0.7 * size)` does."""
    condition = assumption.condition
    free = [name for name in symbols_of(condition) if re.fullmatch(r"s\d+", name)]
    name, sides = parts(condition)
    if name != "eq" or is_symbolic(sides[1]) or not free:
        return False
    near = ({**examples, name: examples[name] + more} for name in free for more in range(-8, 64))
    return sum(holds(assumption, sizes) for sizes in near) <= _FEW_SIZES * len(free)


def _obstacle(signature: Signature, symbols: Collection[str]) -> Refusal | None:
    """Return what first fixed one of the sizes that were given `symbols`."""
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


def _holds_sizes(value: Any) -> bool:
    return any(type(leaf) in SYMBOLS for leaf in leaves(value))


def _at_sizes(value: Any, sizes: Sizes) -> Any:
    return specialise(value, sizes.bindings)


def _require_same_steps(real: r.Recipe, recorded: r.Recipe, assumptions: Assumptions) -> None:
    """Fail unless both recipes agree, but for guards that deriving the backward added last."""

    def key(step: Any) -> Any:
        if type(step) is r.TensorIs:
            step = replace(step, type=map_type(step.type, assumptions.example))
        elif type(step) is r.Known and _holds_sizes(step.value):
            step = replace(step, value=map_sizes(step.value, assumptions.example))
        return step_key(step, constant_key)

    ours, theirs = ([*each.before[: len(real.before)], *each.after] for each in (real, recorded))
    ends = [(each.inputs, each.outputs, each.result) for each in (real, recorded)]
    for pair in itertools.zip_longest([*ours, ends[0]], [*theirs, ends[1]]):
        if key(pair[0]) != key(pair[1]):
            _log.debug("a symbolic run has %.300r in place of %.300r", *reversed(pair))
            raise SymbolicRunFailed(_HAS_OTHER_STEPS)

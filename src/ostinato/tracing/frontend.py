"""The frontend of a traced method. Inference compiles its graph, and training is recorded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.tensor_abi import bump_versions
from ostinato.diagnostics import Refusal
from ostinato.export.layouts import overlaps
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir import recipe as r
from ostinato.record.known_graph import RecipeWriter
from ostinato.record.recording import Outcome, Recording
from ostinato.record.sources import user_line
from ostinato.record.state.kinds import Sealed
from ostinato.record.state.spelling import Spelling
from ostinato.record.tape import Meter
from ostinato.replay import policy
from ostinato.replay.cache import Cache
from ostinato.replay.frontend import Wanted
from ostinato.replay.misses import find_miss
from ostinato.tracing.runner import Runner, calls_python, trains
from ostinato.wrappers.frontend import JitFrontend


def runners_for(variants: Sequence[TracedGraph], name: str, trusted: bool) -> tuple[Runner, ...]:
    """Return a runner for each traced graph of one method. They share a cache."""
    chosen = policy.JIT if any(map(calls_python, variants)) else policy.TRACE
    cache = Cache(TraceFrontend(), chosen, name, user_line())
    return tuple(Runner(traced, cache, trusted) for traced in variants)


class TraceFrontend(JitFrontend):
    """Gives a traced method's cache its recordings. A call's arguments are a `Runner` and inputs.

    A call that needs gradients, calls an `autograd.Function` or writes an input that overlaps
    another is recorded from the interpreter, as any other function would be.
    """

    knows_graphs = True

    def __init__(self) -> None:
        super().__init__(_Interpret())

    def lookup(self, args: tuple[Any, ...]) -> Recording | Refusal | None:
        runner, *inputs = args
        if runner.calls_python or trains(inputs):
            return None
        traced = runner.traced
        if not traced.aliases.can_link:
            return Refusal("it returns a view that has another dtype", warns=False)
        if not torch.is_inference_mode_enabled():
            if any(inputs[at].is_inference() for at in traced.written):
                return Refusal("it writes to a tensor made in inference mode", warns=False)
        if traced.written and any(value.type.opaque for value in traced.graph.inputs):
            return Refusal("it writes memory that a sparse input may share", warns=False)
        if overlaps(traced, inputs):
            return None
        recording = runner.known.recording(inputs, lambda: _inference(runner, inputs))
        if miss := find_miss(recording, args, {}):
            return Refusal(f"native code cannot take its inputs ({miss})", warns=False)
        return recording

    def record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: Wanted, meter: Meter
    ) -> Outcome:
        self._code_profile.spelling = _spelling(args[0])
        return super().record(args, kwargs, wanted, meter)


class _Interpret(Sealed):
    """The function that runs a traced graph eagerly, in a form that `jit` need not look into."""

    def __call__(self, runner: Runner, *inputs: Tensor) -> list[Tensor]:
        return runner.interpret(inputs)[0]


def _inference(runner: Runner, inputs: Sequence[Tensor]) -> Recording:
    """Return the runner's graph with guards for inputs of these kinds, which need no gradients."""
    writer, traced = RecipeWriter(runner.known, _spelling(runner)), runner.traced
    own, *slots = writer.items(r.ARGS, [f"args[{at}]" for at in range(len(inputs) + 1)])
    writer.steps.append(r.Is(own, runner))
    if any(tensor.requires_grad for tensor in inputs):
        writer.require("grad mode", torch.is_grad_enabled, False)
    if any(inputs[at].is_inference() for at in traced.written):
        writer.require("inference mode", torch.is_inference_mode_enabled, True)
    writer.guard_inputs(slots, inputs)
    for slot in (slots[at] for at in sorted(traced.exact & traced.placed)):
        writer.require(f"the offset of {writer.labels[slot]}", Tensor.storage_offset, 0, slot)
    if written := tuple(slots[at] for at in traced.written):
        writer.then(lambda out: r.Apply(out, bump_versions, written))
    outputs = writer.then(lambda out: r.Pack(out, list, writer.outputs))
    if not traced.aliases.has_links:
        return writer.finish(outputs)
    given = writer.then(lambda out: r.Pack(out, tuple, tuple(slots)))
    return writer.finish(writer.then(lambda o: r.Apply(o, traced.aliases.link, (given, outputs))))


def _spelling(runner: Runner) -> Spelling:
    """Return what reports call each argument of a call."""
    traced = runner.traced
    given = traced.input_names[: len(traced.input_names) - len(traced.state)]
    given = [f"<{name}>" if at < 2 * traced.philox else name for at, name in enumerate(given)]
    return Spelling(("<traced graph>", *given, *(f"self.{name}" for name in traced.state)))

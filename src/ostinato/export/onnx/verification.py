"""Compares a model, in ONNX Runtime, with the trace that it was made of.

Whole results are compared first. Rounding can grow on its way through a program, or tip a
comparison, so a difference proves nothing yet. Each call is then compared alone, on the operands
that ONNX Runtime gave it, which either finds the call that is wrong or clears them all.
"""

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.onnx import quietly
from ostinato._torch.ops import without_autocast
from ostinato._torch.schemas import aten_name
from ostinato.export.errors import TraceError, TraceInputError
from ostinato.export.onnx import probes
from ostinato.export.onnx.errors import cannot_translate, first_line, refusal
from ostinato.export.onnx.model import Model, ModelSpec, build, owner_in
from ostinato.export.onnx.preparation import is_data_dependent, prepare
from ostinato.export.onnx.reference import Differs, Empty, compare_steps, difference, run_whole
from ostinato.export.onnx.runtime import Crash, Failure, Session, running
from ostinato.export.onnx.translator import Check
from ostinato.export.traced_graph import TracedGraph
from ostinato.interrupts import reraise_interrupt
from ostinato.ir import prims
from ostinato.ir.graph import Value
from ostinato.ir.sizes import is_symbolic

_FIX_SIZES = "If the model need not serve those sizes, trace again with a dynamic= that fixes them."


def verified_model(
    traced: TracedGraph, state: Sequence[Tensor], opset: int, examples: Sequence[Sequence[Tensor]]
) -> bytes:
    """Return the serialised model, once it has agreed with the trace's own graph and state.

    A model that cannot be trusted with an empty tensor is built again so that it rejects one.
    """
    devices = {value.type.device for value in traced.graph.inputs}
    with (
        quietly(),
        running(),
        warnings.catch_warnings(action="ignore"),  # Any would be of made-up inputs or libraries.
        torch.random.fork_rng([device for device in devices if device.type == "cuda"]),
        torch.inference_mode(False),
        torch.no_grad(),
        without_autocast(),
    ):
        spec = ModelSpec(*prepare(traced, state), opset)
        while True:
            verifier = _Verifier(traced, state, spec)
            try:
                verifier.verify(examples)
                return verifier.model.data
            except Empty as empty:
                spec = replace(spec, nonempty=spec.nonempty | empty.values)


class _Verifier:
    """Builds one model, and compares it with the trace on given and made-up inputs."""

    def __init__(self, traced: TracedGraph, state: Sequence[Tensor], spec: ModelSpec) -> None:
        self._traced, self._state, self._spec = traced, list(state), spec
        self._types = [v.type for v in traced.graph.inputs[: len(traced.graph.inputs) - len(state)]]
        self._generator = torch.Generator().manual_seed(0)
        self.model = build(spec)
        self._session = _load(self.model, optimises=True)

    def verify(self, examples: Sequence[Sequence[Tensor]]) -> None:
        example = probes.example_sizes(self._traced)
        is_compared = False
        for inputs in examples:
            sizes = self._traced.bind([*inputs, *self._state])
            is_compared |= self._compare(
                [probes.laid_out(x, t, sizes) for x, t in zip(inputs, self._types)]
            )
        for kind in probes.KINDS[:3]:
            is_compared |= self._compare(self._made_up(example, kind), kind)
        if self._computes_on_integers():
            self._compare(self._made_up(example, probes.LARGE), probes.LARGE)
        if not (is_compared or self._compare_at(example, 0)):
            raise refusal(
                "the model cannot be compared with the trace, which raises for made-up inputs",
                advice="Give export_onnx some inputs that the trace takes, as check_inputs=.",
            )
        for turn, sizes in enumerate(probes.other_sizes(self._traced)):
            self._compare_at(sizes, turn)
        for sizes in probes.unfit_sizes(self._traced):
            self._compare(self._made_up(sizes, probes.KINDS[0]))

    def _made_up(self, sizes: probes.Sizes, kind: str) -> list[Tensor]:
        return [probes.made_up(type_, sizes, kind, self._generator) for type_ in self._types]

    def _computes_on_integers(self) -> bool:
        """Return whether to try large integers. As counts they could ask for all the memory."""
        counting = filter(is_data_dependent, self._spec.traced.graph.nodes)
        if any(aten_name(node.op) not in ("index", "nonzero") for node in counting):
            return False
        return any(type_.dtype in (torch.int32, torch.int64) for type_ in self._types)

    def _compare_at(self, sizes: probes.Sizes, turn: int) -> bool:
        """Compare on the first kind of values that the trace takes, or else without its checks."""
        for kind in probes.kinds_from(turn):
            if self._compare(self._made_up(sizes, kind), kind):
                return True
        if not any(
            node.op is prims.check or is_data_dependent(node) for node in self._traced.graph.nodes
        ):
            return False
        tries = (self._steps_agree(self._made_up(sizes, kind)) for kind in probes.kinds_from(turn))
        return any(found is not None for found in tries)

    def _compare(self, inputs: Sequence[Tensor], kind: str | None = None, tries: int = 3) -> bool:
        """Return whether the trace takes these inputs. `kind` says how they were made up."""
        try:
            expected, has_empty = run_whole(self._traced, [*inputs, *self._state])
        except Empty as empty:
            if empty.values <= self._spec.nonempty:
                return True
            raise
        except TraceInputError as error:
            self._require_failure(inputs, error)
            return False
        except Exception as error:
            reraise_interrupt(error)
            return False
        try:
            found = self._session(inputs)
        except Failure as error:
            # A runtime may reject an empty tensor, which is no wrong answer.
            if (has_empty or kind == probes.LARGE) and not isinstance(error, Crash):
                return True
            self._forbid_empty(dict(zip(self._traced.graph.inputs, inputs)))
            self._steps_agree(inputs)
            raise _refusal_for(self.model, error, self._at(inputs), self._advice(inputs)) from None
        only_exact = kind == probes.LARGE
        if not (gap := _first_difference(found, expected, only_exact)):
            return True
        stepwise = self._steps_agree(inputs, only_exact)
        if stepwise is None or not _first_difference(stepwise, expected, only_exact):
            # No call is at fault, so rounding has tipped once, or the runtime's rewrites err.
            if tries == 1:
                raise refusal(
                    f"ONNX Runtime's optimiser makes the model give {gap}{self._at(inputs)}"
                )
            sizes = self._traced.bind([*inputs, *self._state])
            again = self._made_up(sizes, kind or probes.KINDS[0])
            self._compare(again, kind, tries - 1)
        return True

    def _require_failure(self, inputs: Sequence[Tensor], complaint: TraceInputError) -> None:
        try:
            self._session(inputs)
        except Failure:
            return
        self._forbid_empty(dict(zip(self._traced.graph.inputs, inputs)))
        if self._steps_agree(inputs) is None:  # Otherwise rounding has tipped a check.
            raise refusal(f"the ONNX model would answer where {complaint}")

    @functools.cached_property
    def _stepwise(self) -> tuple[Model, Session]:
        model = build(self._spec, shows_steps=True)
        return model, _load(model, optimises=False)

    def _steps_agree(
        self, inputs: Sequence[Tensor], only_exact: bool = False
    ) -> list[Tensor] | None:
        """Compare each call alone, and raise for the first that differs.

        Return ONNX Runtime's results, or None if either side raises.
        """
        model, session = self._stepwise
        try:
            found = session(inputs)
        except Failure:
            return None
        spec, count = self._spec, len(found) - len(model.steps)
        try:
            compare_steps(spec.traced, [*inputs, *spec.state], model, found[count:], only_exact)
        except Differs as differs:
            self._forbid_empty(differs.operands)
            reason = f"its translation gives {differs.gap}{self._at(inputs)}"
            raise cannot_translate(differs.node, reason, self._advice(inputs)) from None
        except Exception as error:
            reraise_interrupt(error)
            return None
        return found[:count]

    def _forbid_empty(self, tensors: Mapping[Value, Any]) -> None:
        """Ask for a model that rejects those of these values that are empty, if any are."""
        varying = (value for value in tensors if any(map(is_symbolic, value.type.sizes)))
        empty = {value for value in varying if not tensors[value].numel()}
        if not empty <= self._spec.nonempty:
            raise Empty(empty)

    def _at(self, inputs: Sequence[Tensor]) -> str:
        shapes = [f"`{n}` {list(x.shape)}" for n, x in zip(self._traced.input_names, inputs)]
        return f", for {', '.join(shapes[:4])}" if shapes else ""

    def _advice(self, inputs: Sequence[Tensor]) -> str:
        is_example = all(tuple(x.shape) == shape for x, shape in zip(inputs, self._traced.example))
        return "" if is_example else _FIX_SIZES


def _first_difference(found: Sequence[Tensor], expected: Sequence[Tensor], only_exact: bool) -> str:
    pairs = zip(found, expected, strict=True)
    gaps = (difference(a, b) for a, b in pairs if not (only_exact and a.is_floating_point()))
    return next(filter(None, gaps), "")


def _load(model: Model, optimises: bool) -> Session:
    try:
        return Session(model.data, optimises)
    except Failure as error:
        raise _refusal_for(model, error) from None


def _refusal_for(model: Model, error: Exception, at: str = "", advice: str = "") -> TraceError:
    """Name the call or the check at which ONNX Runtime has failed."""
    owner = owner_in(str(error), model.owners)
    if isinstance(owner, Check):
        reason = f"the model would fail{at}, since it {owner.label}"
        if owner.node:
            return cannot_translate(owner.node, reason, advice)
        return refusal(reason, owner.source, advice)
    reason = f"ONNX Runtime fails{at}: {first_line(error).rpartition(' : ')[2]}"
    return cannot_translate(owner, reason, advice) if owner else refusal(reason, None, advice)

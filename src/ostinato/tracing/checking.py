"""Checks a trace against its Python: records again, runs both, and compares all that they do."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.modes import DispatchMode
from ostinato._torch.ops import OpOverload
from ostinato._torch.tracing import UNINITIALISED
from ostinato.export import structure
from ostinato.export.conditions import Situation
from ostinato.export.errors import TraceInputError
from ostinato.export.interpreter import TraceInterpreter
from ostinato.export.layouts import run_in_layout
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import Graph
from ostinato.record.state.undo import Undo
from ostinato.replay.compare import weighted_gradients
from ostinato.report import checker
from ostinato.report.checker import Difference, Named, Problem
from ostinato.tracing.build_trace import Variant, symbolic_graph, tidy
from ostinato.tracing.encoders import unfused_transformers
from ostinato.tracing.function_mode import SizeInData
from ostinato.tracing.recorder import TraceRun, ordinary_tensors, record
from ostinato.tracing.state import named_tensors, twin
from ostinato.tracing.subject import Call


@dataclass(frozen=True)
class _Outcome:
    """All that one run gave and changed."""

    outputs: dict[str, Any]
    changed: dict[str, Tensor]
    #: None if none is wanted; a string if taking them raised that.
    gradients: dict[str, Tensor] | str | None
    generators: list[Tensor]


@dataclass(frozen=True)
class Checker:
    """Compares a trace with Python. It runs node by node, so that rounding is no difference."""

    variant: Variant
    tolerance: float

    def problems(self, call: Call, label: str) -> list[Problem]:
        """Return what differs on these inputs. An error of the program's own is raised."""
        first = self.variant.run
        with ordinary_tensors():
            second = record(call, first.traced_call.options, audited=call is first.call)
            found = self._run_differences(second)
            found[:0] = _graph_differences((first, second), bool(found))
            found = found or checker.frozen_differences(second.faults)
        return [Problem(label, kind, message) for kind, message in found]

    def _run_differences(self, second: TraceRun) -> list[Difference]:
        found = self._compare_runs(second)
        uninitialised = any(
            isinstance(node.op, OpOverload) and node.op.name().split(".")[0] in UNINITIALISED
            for node in second.graph.nodes
        )
        if found and uninitialised:
            with _Zeroing():
                return self._compare_runs(second)
        return found

    def _compare_runs(self, second: TraceRun) -> list[Difference]:
        try:
            ours = self._outcome(second, self._run_trace)
        except TraceInputError as error:
            text = str(error)
            return [("invalid", text[0].upper() + text[1:])]
        except Exception as error:
            reraise_interrupt(error)
            return [("error", f"The trace raised {type(error).__name__}: {error}")]
        with unfused_transformers():
            theirs = self._outcome(second, _run_python)
        tolerance = self.tolerance
        found = checker.value_differences("output", theirs.outputs, ours.outputs, tolerance)
        changed = {name: theirs.changed[name] for name in ours.changed if name in theirs.changed}
        found += checker.value_differences("mutation", changed, ours.changed, tolerance)
        if isinstance(theirs.gradients, dict) and isinstance(ours.gradients, str):
            found.append(("gradient", f"The trace's backward raised {ours.gradients}"))
        elif isinstance(theirs.gradients, dict) and isinstance(ours.gradients, dict):
            expected, given = _with_zeros(theirs.gradients, ours.gradients)
            found += checker.value_differences("gradient", expected, given, tolerance)
        if not all(map(torch.equal, ours.generators, theirs.generators)):
            message = "The trace leaves the generator in another state than Python does."
            found.append(("generator", message))
        return found

    def _inputs(self, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        traced = self.variant.traced
        given = [*tensors[: 2 * traced.philox], *traced.gather(*call.split(call.values(tensors)))]
        return [*given, *self.variant.state.values()]

    def _run_trace(self, call: Call, tensors: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        traced, inputs = self.variant.traced, self._inputs(call, tensors)
        situation = Situation(self._inputs(call, call.tensors), self.variant.run.readers)
        if not traced.serves(*situation):
            raise traced.refusal(situation)
        for at in traced.marked:
            inputs[at].requires_grad_()
        bindings, interpreter = traced.bind(inputs), TraceInterpreter(traced)
        outputs = run_in_layout(traced, inputs, bindings, lambda xs: interpreter.run(xs, bindings))
        supply = iter(outputs)
        return structure.build(traced.result, supply, bindings), list(supply)

    def _outcome(
        self, second: TraceRun, run: Callable[[Call, Sequence[Tensor]], tuple[Any, list[Tensor]]]
    ) -> _Outcome:
        first, state = self.variant.run, self.variant.state
        call, module = second.call, second.call.subject.module
        tensors = second.traced_call.options.tie([twin(tensor) for tensor in call.tensors])
        given = dict(zip(call.names, tensors))
        written = [*first.written, *second.written]
        held = state | named_tensors(module)
        # Edges are taken now, since a write gives a tensor another history.
        edges = {
            name: torch.autograd.graph.get_gradient_edge(tensor)
            for name, tensor in (given | held).items()
            if torch.is_grad_enabled() and tensor.requires_grad
            if name in given or tensor.is_leaf
        }
        with Undo(written, [*first.generators, *second.generators]) as undo:
            result, offset = run(call, tensors)
            generators = [*(generator.get_state() for generator in undo.generators), *offset]
            outputs = _flat(result)
            kept, changed = {name: _kept(value) for name, value in outputs.items()}, {}
            now = state | (named_tensors(module) if run is _run_python else {})
            for name, tensor in (given | {name: now[name] for name in state}).items():
                is_written = name in given or any(held[name] is other for other in written)
                changed[name] = _kept(tensor) if is_written else tensor
            gradients = _gradients([*outputs.values(), *tensors], edges)
        return _Outcome(kept, changed, gradients, generators)


def _graph_differences(runs: Sequence[TraceRun], failed: bool) -> list[Difference]:
    """Return how the graphs of two runs differ. `failed` says that their results do."""
    graphs = [run.graph for run in runs]
    given = [[value.type for value in run.graph.inputs[: run.given]] for run in runs]
    if given[0] != given[1]:
        if not failed:  # At other sizes or strides torch may rightly take another way.
            return []
        with contextlib.suppress(SizeInData):
            graphs = [symbolic_graph(run)[0] for run in runs]
    return checker.graph_differences(*map(_named, runs, graphs))


def _run_python(call: Call, tensors: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
    return call.run(tensors, call.values(tensors))


def _flat(result: Any) -> dict[str, Any]:
    tensors: list[Tensor] = []
    tree = structure.describe(result, "result", tensors, structure.is_tensor)
    supply = iter(tensors)
    parts = structure.walk(tree, "result")
    return {p: structure.build(t, supply) for p, t in parts if not isinstance(t, structure.Branch)}


def _kept(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _gradients(results: Sequence[Any], edges: dict[str, Any]) -> dict[str, Tensor] | str | None:
    """Return the gradients, or the error that taking them raises, or None if none is wanted."""
    if not edges:
        return None
    try:
        return weighted_gradients(results, edges)
    except Exception as error:
        reraise_interrupt(error)
        return f"{type(error).__name__}: {error}"


def _with_zeros(a: dict[str, Tensor], b: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Return both sets of gradients, with zeros for any that only the other has."""
    zeros = {n: torch.zeros_like(grad) for n, grad in (a | b).items() if (n in a) != (n in b)}
    return [zeros | a, zeros | b]


def _named(run: TraceRun, graph: Graph) -> Named:
    held = list(zip(run.names, run.inputs))[run.given :]
    constants = {name: tensor for name, tensor in held if name not in run.state}
    return Named(tidy(run, graph), run.names, constants)


class _Zeroing(DispatchMode):
    """Zeroes uninitialised memory, whose contents are no difference between two runs."""

    def dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        return result.zero_() if func.name().split(".")[0] in UNINITIALISED else result

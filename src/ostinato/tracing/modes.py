"""Records a program again in other modes than its example's, so that its trace may serve them.

Much code reads a mode and then does the same in each, as a dropout of zero does. A mode that gives
the same graph becomes one more case of it. Only the other grad mode may get a graph of its own,
since one trace is meant both to train and to infer.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.ops import OpOverload
from ostinato._torch.recording import argument_names
from ostinato._torch.tracing import has_autocast_rule
from ostinato.export import structure
from ostinato.export.interpreter import PythonCall
from ostinato.export.traced_graph import TracedGraph
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import Graph, Node
from ostinato.patches import Assigned
from ostinato.record.state.undo import Undo
from ostinato.tracing.build_trace import Variant, build_variant, tidy
from ostinato.tracing.function_mode import SizeInData
from ostinato.tracing.recorder import TraceRun, ordinary_tensors, record
from ostinato.tracing.subject import Call

_MAX_RUNS = 12
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "mkldnn_rnn_layer")


@dataclass(frozen=True)
class _Mode:
    """How a call differs from the example. None leaves a setting as it is."""

    grad: bool | None = None
    #: Of the arguments that are floats.
    requires_grad: bool | None = None
    training: bool | None = None
    autocast: bool | None = None


class Explorer:
    """Tries other modes than that of the variant `first`. Any `passes` checks each new variant."""

    def __init__(
        self, first: Variant, prefix: str, passes: Callable[[Variant], bool] | None
    ) -> None:
        self._first, self._found, self._prefix, self._passes = first.run, [first], prefix, passes

    def variants(self) -> list[Variant]:
        """Return the graph as it was traced, then any for the other grad mode."""
        tried, pending = {_Mode()}, [(_Mode(), self._first)]
        while pending:
            for mode in _neighbours(*pending.pop(0)):
                if mode not in tried and len(tried) <= _MAX_RUNS:
                    tried.add(mode)
                    if run := self._try(mode):
                        pending.append((mode, run))
        return self._found

    def _try(self, mode: _Mode) -> TraceRun | None:
        """Make a variant serve the mode and return its run, unless no trace can serve it."""
        first = self._first
        try:
            with _without_effects(first.call), _entered(mode, first) as call:
                run = record(call, first.traced_call.options, audited=self._passes is not None)
                faults = {text for _, text in run.faults} - {text for _, text in first.faults}
                return run if not faults and self._add(mode, run) else None
        except (Exception, SizeInData) as error:
            reraise_interrupt(error)
            return None

    def _add(self, mode: _Mode, run: TraceRun) -> bool:
        alike = [each for each in self._found if _record_alike(each.run, run)]
        is_asked = any(each.question == "autocast" and each.source for each in run.case)
        if alike and mode == _Mode(autocast=mode.autocast) and not is_asked:
            alike[0].serve(run)  # Python cannot have done anything else.
            return True
        may_be_new = mode == _Mode(grad=mode.grad)
        if not (alike or may_be_new):
            return False
        variant = build_variant(run, f"{self._prefix}{len(self._found)}_")
        for each in alike:
            if _run_alike(each.traced, variant.traced):
                each.serve(run)
                return True
        if may_be_new and (self._passes is None or self._passes(variant)):
            self._found.append(variant)
            return True
        return False


def _neighbours(mode: _Mode, run: TraceRun) -> Iterator[_Mode]:
    """Yield the modes that differ from `mode` in one setting which `run` depends on."""
    for each in run.case:
        name, answer = each.question, not each.answer
        if name == "autocast":
            device, answer = str(each.operands[0]), each.answer == "off"
            if any(has_autocast_rule(node.op, device) for node in run.graph.nodes):
                continue
        elif name == "requires_grad" and int(each.operands[0]) >= run.given:
            continue
        if name in ("grad", "requires_grad", "training", "autocast"):
            if getattr(mode, name) is None:
                yield replace(mode, **{name: answer})


@contextlib.contextmanager
def _entered(mode: _Mode, first: TraceRun) -> Iterator[Call]:
    """Put the process in `mode`, and give the example as it then is."""
    call = first.call
    with contextlib.ExitStack() as stack:
        stack.enter_context(ordinary_tensors())
        if mode.grad is not None:
            stack.enter_context(torch.set_grad_enabled(mode.grad))
        if mode.autocast is not None:
            for device in {str(c.operands[0]) for c in first.case if c.question == "autocast"}:
                stack.enter_context(torch.autocast(device, enabled=mode.autocast))
        if mode.training is not None:
            parts = call.subject.module.modules() if call.subject.module is not None else ()
            for part in dict.fromkeys((*parts, *first.readers.values())):
                # A class may override `train` to do more than a trace of it would.
                stack.enter_context(Assigned(part, training=mode.training))
        if mode.requires_grad is not None:
            given = {id(t): _requiring(t, mode.requires_grad) for t in call.tensors}
            call = replace(call, tensors=tuple(given[id(tensor)] for tensor in call.tensors))
        yield call


def _requiring(tensor: Tensor, wanted: bool) -> Tensor:
    can = tensor.is_floating_point() or tensor.is_complex()
    return tensor.detach().clone().requires_grad_(wanted) if can else tensor


@contextlib.contextmanager
def _without_effects(call: Call) -> Iterator[None]:
    """Silence a call that the user has not asked for, and undo its effects."""
    with warnings.catch_warnings(action="ignore"), Undo() as undo:
        undo.keep_reachable(call.subject.fn)
        undo.keep_python_generators()
        yield


def _record_alike(one: TraceRun, other: TraceRun) -> bool:
    graphs = [_normalised(tidy(each, each.graph)) for each in (one, other)]
    return (
        graphs[0] == graphs[1]
        and (one.exact, one.marked) == (other.exact, other.marked)
        and one.traced_call.result == other.traced_call.result
        and _python_calls(graphs[0]) == _python_calls(graphs[1])
        and all(map(_is_alike, one.inputs[one.given :], other.inputs[one.given :]))
    )


def _run_alike(ours: TracedGraph, theirs: TracedGraph) -> bool:
    """Return whether two traced graphs that are alike at the example's sizes are alike at all."""
    return (
        _normalised(ours.graph) == _normalised(theirs.graph)
        and ours.result == theirs.result
        and _marks(ours) == _marks(theirs)
    )


def _marks(traced: TracedGraph) -> list[tuple[bool, bool]]:
    """Return for each container among the arguments whether its order and its type matter."""
    parts = (part for name, tree in traced.arguments for _, part in structure.walk(tree, name))
    return [(part.ordered, part.typed) for part in parts if isinstance(part, structure.Branch)]


def _is_alike(one: Tensor, other: Tensor) -> bool:
    return one is other or one.is_set_to(other)


def _python_calls(graph: Graph) -> list[Any]:
    calls = (node.op for node in graph.nodes if isinstance(node.op, PythonCall))
    return [(call.function, call.arguments) for call in calls]


def _normalised(graph: Graph) -> Graph:
    return replace(graph, nodes=tuple(map(_without_idle_mode, graph.nodes)))


def _without_idle_mode(node: Node) -> Node:
    """Clear a recurrent layer's `train` where it is unused: on the CPU, with no dropout."""
    if not isinstance(node.op, OpOverload) or node.op.overloadpacket.__name__ not in _RECURRENT:
        return node
    given = dict(zip(argument_names(node.op), node.args))
    if "train" not in given or given.get("dropout") or node.args[0].type.device.type != "cpu":
        return node
    return replace(node, args=tuple((given | {"train": False}).values()))

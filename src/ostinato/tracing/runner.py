"""Runs a traced graph: through its method's cache where it can, and otherwise node by node."""

import operator
import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ostinato._torch import profiling
from ostinato._torch.tracing import nothing_watches
from ostinato.diagnostics import Refusal
from ostinato.export.errors import TraceInputError
from ostinato.export.interpreter import PythonCall, TraceInterpreter
from ostinato.export.layouts import fit, run_in_layout, with_exact_strides, with_originals
from ostinato.export.traced_graph import TracedGraph
from ostinato.record.known_graph import KnownGraph, numeric_settings
from ostinato.record.state.kinds import Sealed
from ostinato.record.state.undo import Undo
from ostinato.replay.cache import Cache, Missed
from ostinato.replay.recording_lock import enclosing_recorder, is_being_recorded
from ostinato.tracing.restriding import Restriding

_PLAIN = frozenset({Tensor, nn.Parameter})
_WATCHED = Refusal("a mode, a transform or a tensor subclass has to see each operator")
_FINDS_SIZES = Refusal("one of its sizes depends on values")
_VIEWS_COPY = Refusal("it returns a view of an input that has other strides than the example")
_UNVETTED = Refusal("it or its caller is sealed or compiling, and it has never been compiled")
_MAX_LAYOUTS = 256
_kind = operator.attrgetter("dtype", "device", "layout", "shape")
_requires_grad = operator.attrgetter("requires_grad")

#: The outputs of a graph, and the values of its symbols if the method's result needs them.
Results = tuple[list[Tensor], dict[str, Any]]


class Runner(Sealed):
    """Checks the inputs of one traced graph, and runs it. `jit` guards it by identity alone."""

    def __init__(self, traced: TracedGraph, cache: Cache, trusted: bool) -> None:
        """Unless it is `trusted`, the graph's types are tested before native code uses them."""
        self.traced, self.cache, self._trusted = traced, cache, trusted
        self._dispatch = cache.dispatcher()
        self.calls_python = calls_python(traced)
        self._interpreter = TraceInterpreter(traced)
        self._given = len(traced.input_names) - len(traced.state)
        self._writes_arguments = any(at < self._given for at in traced.written)
        #: Whether a call may go straight to the cache, whose guards check its inputs.
        self._is_warm = False
        self._restriding = Restriding(traced)
        #: By the layout of inputs that the interpreter has taken as they were, their sizes.
        self._passed: dict[Hashable, dict[str, Any]] = {}
        self._needs_undo = (
            self.calls_python
            or bool(traced.written)
            or any(node.draws for node in traced.graph.nodes)
        )
        self._known: dict[tuple[Any, ...], KnownGraph] = {}

    def __deepcopy__(self, memo: Any) -> "Runner":
        return self

    def __str__(self) -> str:
        """Say which of a method's graphs it runs. They differ in grad mode."""
        modes = (each for each in self.traced.cases[0] if each.question == "grad")
        return next((f"the one for which {each.show(())}" for each in modes), "the only one")

    @property
    def known(self) -> KnownGraph:
        """The graph, in a copy of its own for each set of the settings that kernels depend on."""
        if (settings := numeric_settings()) not in self._known:
            self._known.setdefault(settings, KnownGraph(replace(self.traced.graph)))
        return self._known[settings]

    def run(self, inputs: Sequence[Tensor]) -> Results:
        """Run the graph in the fastest way that these inputs allow."""
        cache, is_unwatched = self.cache, nothing_watches()
        if is_unwatched and self._is_warm:
            exact = inputs
            if self._restriding.known and not trains(inputs):
                exact = self._restriding.apply(inputs)
            outputs = cache.try_replay(self, *exact)
            if type(outputs) is Missed and (outputs.exited or self._is_final_miss(exact)):
                outputs = cache.miss(*outputs)
            if type(outputs) is not Missed:
                return outputs if exact is inputs else with_originals(outputs, exact, inputs), {}
        if not (is_unwatched and _PLAIN.issuperset(map(type, inputs))):
            if not is_being_recorded():
                cache.stats.count_eager(_WATCHED)
            return self.interpret(inputs)
        if self._records_as_given(inputs):
            return self._dispatch(self, *inputs), {}
        traced, bindings = self.traced, self.traced.bind(inputs)

        def run_fitted(fitted: Sequence[Tensor]) -> list[Tensor]:
            loose = self._interpreter.with_viewed(fitted, inputs)
            if traced.finds_sizes or loose is not fitted:
                cache.stats.count_eager(_FINDS_SIZES if traced.finds_sizes else _VIEWS_COPY)
                return self._undoing_on_refusal(loose, bindings)
            if not self._trusted and cache.control.is_closed:  # Vetting is part of compiling.
                cache.stats.count_eager(_UNVETTED)
                return self._undoing_on_refusal(fitted, bindings)
            self._vet(fitted, bindings)
            self._is_warm = not traced.returns_sizes
            exact = self._exact(fitted, bindings)
            if not (self.calls_python or trains(inputs)):
                self._restriding.learn(inputs, fitted, exact)
            return with_originals(self._dispatch(self, *exact), exact, fitted)

        return run_in_layout(traced, inputs, bindings, run_fitted), bindings

    def arguments(self, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
        """Return what `run` would give the cache for these inputs."""
        if self._records_as_given(inputs):
            return self, *inputs
        bindings = self.traced.bind(inputs)
        return self, *self._exact(fit(self.traced, inputs, bindings), bindings)

    def interpret(self, inputs: Sequence[Tensor]) -> Results:
        """Run the graph node by node, which raises what eager would."""
        # A recording `jit` must see the user's own code, and none of the interpreter's.
        hook = sys.getprofile() if enclosing_recorder() else None
        is_unwatched = nothing_watches() and _PLAIN.issuperset(map(type, inputs))
        layout = self._layout(inputs) if is_unwatched and not hook else None
        if (known := self._passed.get(layout)) is not None:
            return self._undoing_on_refusal(inputs, known, has_passed=True), known
        run = self._undoing_on_refusal if is_unwatched else self._run_nodes

        def run_fitted(fitted: Sequence[Tensor]) -> list[Tensor]:
            if hook and self.calls_python:
                sys.setprofile(hook)
            outputs = run(self._interpreter.with_viewed(fitted, inputs), bindings)
            if layout and all(map(operator.is_, fitted, inputs)):
                if len(self._passed) >= _MAX_LAYOUTS:
                    self._passed.clear()
                self._passed[layout] = bindings
            return outputs

        try:
            if hook:
                sys.setprofile(None)
            bindings = self.traced.bind(inputs)
            return run_in_layout(self.traced, inputs, bindings, run_fitted, False), bindings
        finally:
            if hook:
                sys.setprofile(hook)

    def _layout(self, inputs: Sequence[Tensor]) -> Hashable:
        """Return all that `bind` and `fit` ask of these inputs, or None if they may ask more."""
        if self.traced.exact or self.traced.finds_sizes:
            return None
        try:
            return tuple([(*_kind(x), x.stride(), x.is_conj(), x.is_neg()) for x in inputs])
        except RuntimeError:  # It is nested or sparse.
            return None

    def _is_final_miss(self, inputs: Sequence[Tensor]) -> bool:
        """Return whether a call that has missed can only be interpreted, as it is."""
        return self.cache.control.is_closed and self._layout(inputs) in self._passed

    def _records_as_given(self, inputs: Sequence[Tensor]) -> bool:
        """Return whether a training call skips `fit`, so that any copy is part of its replay."""
        is_lazy = any(tensor.is_conj() or tensor.is_neg() for tensor in inputs[: self._given])
        return self._is_warm and not (self._writes_arguments or is_lazy) and trains(inputs)

    def _exact(self, fitted: Sequence[Tensor], bindings: dict[str, Any]) -> Sequence[Tensor]:
        """Return the inputs with the graph's very strides, unless the call will be recorded."""
        if self.calls_python or trains(fitted):
            return fitted
        return with_exact_strides(self.traced, fitted, bindings)

    def _run_nodes(
        self, inputs: Sequence[Tensor], bindings: dict[str, Any], has_passed: bool = False
    ) -> list[Tensor]:
        shows_ranges = profiling.is_on() or is_being_recorded()
        return self._interpreter.run(inputs, bindings, False, shows_ranges, has_passed)

    def _undoing_on_refusal(
        self, inputs: Sequence[Tensor], bindings: dict[str, Any], has_passed: bool = False
    ) -> list[Tensor]:
        if not self._needs_undo:
            return self._run_nodes(inputs, bindings, has_passed)
        undo = Undo(inputs[at] for at in self.traced.written)
        try:
            return self._run_nodes(inputs, bindings, has_passed)
        except TraceInputError:
            undo.restore()
            raise

    def _vet(self, inputs: Sequence[Tensor], bindings: dict[str, Any]) -> None:
        if not self._trusted:
            with Undo(inputs[at] for at in self.traced.written), torch.no_grad():
                self._interpreter.run(inputs, dict(bindings), suspicious=True)
            self._trusted = True


def calls_python(traced: TracedGraph) -> bool:
    """Return whether the graph calls an `autograd.Function`, whose Python needs guards."""
    return any(isinstance(node.op, PythonCall) for node in traced.graph.nodes)


def trains(inputs: Sequence[Tensor]) -> bool:
    """Return whether gradients can flow from a call's results to these inputs."""
    return torch.is_grad_enabled() and any(map(_requires_grad, inputs))

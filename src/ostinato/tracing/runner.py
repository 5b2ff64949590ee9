"""Chooses how each call of a program runs: natively, through `jit` to train, or node by node."""

import logging
import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ostinato._torch import profiling
from ostinato._torch.tracing import nothing_watches
from ostinato.diagnostics import EagerWarning, Refusal, Source, Unsupported
from ostinato.export.errors import TraceInputError
from ostinato.export.interpreter import PythonCall, TraceInterpreter
from ostinato.export.layouts import run_in_layout, with_exact_strides
from ostinato.export.traced_graph import TracedGraph
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.evaluator import apart
from ostinato.ir.prims import Exit
from ostinato.locks import new_lock
from ostinato.record.sources import user_line
from ostinato.record.state.kinds import Sealed
from ostinato.record.state.undo import Undo
from ostinato.replay.cache import enclosing_recorder
from ostinato.replay.compiler import compile_graph
from ostinato.wrappers import jit

_PLAIN = frozenset({Tensor, nn.Parameter})
_requires_grad = operator.attrgetter("requires_grad")
_log = logging.getLogger("ostinato")


class Runner(Sealed):
    """What it computes never changes, though it compiles as it goes."""

    def __init__(self, program: TracedGraph, name: str, trusted: bool = True) -> None:
        """The native form relies on the graph's types, so those of an untrusted one are tried."""
        self.program, self.name, self._trusted = program, name, trusted
        self.interpreter = TraceInterpreter(program)
        self.native_calls = 0
        self._given = len(program.input_names) - len(program.state)
        self._native: Callable[..., list[Any]] | None = None
        # Python's own calls need guards, which only `jit` has.
        self._needs_guards = any(isinstance(node.op, PythonCall) for node in program.graph.nodes)
        self._compiles = not self._needs_guards and not program.finds_sizes
        self._compiles &= program.aliases.can_link
        self._writes_arguments = any(at < self._given for at in program.written)
        #: Whether a call may go straight to compiled code, which checks its inputs itself.
        self._is_warm = False
        self._lock = new_lock()
        self.guarded = jit(_Sealed(self.interpreter, name, self._needs_guards))

    def __deepcopy__(self, memo: Any) -> "Runner":
        return self

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], dict[str, Any]]:
        """The outputs, and if the result needs them, the sizes."""
        is_unseen = nothing_watches() and _PLAIN.issuperset(map(type, inputs))
        trains = torch.is_grad_enabled() and any(map(_requires_grad, inputs))
        if is_unseen and self._is_warm and not any(map(_is_lazy, inputs[: self._given])):
            if trains and not self._writes_arguments:
                return self.guarded(*inputs), {}
            if not trains and (outputs := self._natively(inputs, inputs)) is not None:
                return outputs, {}
        if not is_unseen:
            return _replay(self.interpreter, inputs, self._needs_guards)
        bindings = self.program.bind(inputs)

        def run(fitted: Sequence[Tensor]) -> list[Tensor]:
            loose = self.interpreter.with_viewed(fitted, inputs)
            if self.program.finds_sizes or loose is not fitted:
                return self._carefully(loose, bindings)
            self._vet(fitted, bindings)
            self._is_warm = not self.program.returns_sizes
            if trains or self._needs_guards:
                return self.guarded(*fitted)
            restrided = with_exact_strides(self.program, fitted, bindings)
            outputs = self._natively(restrided, fitted) if self._compile() else None
            return self._carefully(fitted, bindings) if outputs is None else outputs

        return run_in_layout(self.program, inputs, bindings, run), bindings

    def _natively(self, inputs: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor] | None:
        """None, with nothing changed, unless the native program takes `inputs` as they are.

        They are the tensors that were `given`, or views of them.
        """
        if (native := self._native) is None:
            return None
        written = self.program.written
        try:
            if written and not _can_write(inputs, written):
                return None
            if profiling.FLAGS[profiling.FLAG]:
                with profiling.marked(self.name):
                    outputs = native(*inputs)
            else:
                outputs = native(*inputs)
        except Exit:
            if refusal := getattr(native, "refusal", None):  # A GPU's first replay is compared.
                self._give_up(Unsupported(refusal.reason, refusal.source, refusal.advice))
            return None
        except Exception as error:  # With symbolic sizes, it compiles when it is first called.
            reraise_interrupt(error)
            self._give_up(error)
            return None
        if written:
            torch.autograd.graph.increment_version([inputs[at] for at in written])
        self.native_calls += 1
        return self.program.aliases.link(given, outputs)

    def _carefully(self, inputs: Sequence[Tensor], bindings: dict[str, Any]) -> list[Tensor]:
        """Node by node, which raises what eager would. A refused call changes nothing."""
        undo = Undo(inputs[at] for at in self.program.written)
        try:
            return self.interpreter.run(inputs, bindings)
        except TraceInputError:
            undo.restore()
            raise

    def _vet(self, inputs: Sequence[Tensor], bindings: dict[str, Any]) -> None:
        if not self._trusted:
            with Undo(inputs[at] for at in self.program.written), torch.no_grad():
                self.interpreter.run(inputs, dict(bindings), suspicious=True)
            self._trusted = True

    def _compile(self) -> bool:
        with self._lock:
            if self._compiles:
                try:
                    self._native = compile_graph(self.program.graph)
                except Exception as error:
                    reraise_interrupt(error)
                    self._give_up(error)
                self._compiles = False
        return self._native is not None

    def _give_up(self, error: Exception) -> None:
        _log.debug("compiling %s failed", self.name, exc_info=error)
        bug = Refusal(f"the compiler failed with {error!r}", None, "Please report this as a bug.")
        refusal, self._native = error.refusal if isinstance(error, Unsupported) else bug, None
        where = refusal.source or user_line() or Source("<unknown>", 0)
        warnings.warn_explicit(refusal.message(self.name), EagerWarning, where.file, where.line)


class _Sealed(Sealed):
    """A replayer, as a function that `jit` need not look into."""

    def __init__(self, interpreter: TraceInterpreter, name: str, calls_python: bool) -> None:
        self._interpreter, self.__name__, self._calls_python = interpreter, name, calls_python

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return _replay(self._interpreter, inputs, self._calls_python)[0]


def _replay(
    interpreter: TraceInterpreter, inputs: Sequence[Tensor], calls_python: bool
) -> tuple[list[Tensor], dict[str, Any]]:
    """Where something sees each operator. `jit` then has only the user's code to watch."""
    hook = sys.getprofile() if enclosing_recorder() else None

    def run(fitted: Sequence[Tensor]) -> list[Tensor]:
        if hook and calls_python:
            sys.setprofile(hook)
        return interpreter.run(interpreter.with_viewed(fitted, inputs), bindings)

    try:
        if hook:
            sys.setprofile(None)
        bindings = interpreter.traced.bind(inputs)
        return run_in_layout(interpreter.traced, inputs, bindings, run, False), bindings
    finally:
        if hook:
            sys.setprofile(hook)


def _is_lazy(tensor: Tensor) -> bool:
    """Native code reads a tensor's memory, which does not show these bits."""
    return tensor.is_conj() or tensor.is_neg()


def _can_write(inputs: Sequence[Tensor], written: Sequence[int]) -> bool:
    """Native code assumes that what it writes overlaps nothing else."""
    targets = [inputs[at] for at in written]
    if any(tensor.layout != torch.strided for tensor in inputs):
        return False
    if not torch.is_inference_mode_enabled() and any(t.is_inference() for t in targets):
        return False
    return apart(targets, [tensor for at, tensor in enumerate(inputs) if at not in written])

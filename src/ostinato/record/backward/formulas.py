"""Records the formula of each autograd node by calling it, and leaves the real graph as it was."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import autograd as private
from ostinato._torch import recording
from ostinato._torch.modes import DispatchMode
from ostinato._torch.ops import OpOverload, without_autocast
from ostinato.diagnostics import Source, Unsupported
from ostinato.ir import prims
from ostinato.ir.derivative import Edge, Formula, Recomputation, zeros_of
from ostinato.ir.generator import get_state, set_state
from ostinato.ir.graph import Node, Type, Value, leaves
from ostinato.record.backward import hoisting
from ostinato.record.backward.applications import Applications
from ostinato.record.backward.attributes import Checkpointed
from ostinato.record.backward.nodes import Nodes
from ostinato.record.functions import Functions
from ostinato.record.operators import Operators
from ostinato.record.scalars import numbers
from ostinato.record.state.undo import Undo


class _Task(torch.autograd.Function):
    """A Function whose backward runs `work`."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, work: Callable[[], None]) -> Tensor:
        ctx.work = work
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.work()
        return None, None


def as_a_backward(work: Callable[[], None]) -> None:
    """Run `work` as part of a backward of its own that wants everything and frees nothing.

    Nodes ask the running backward which gradients to compute, and the call may have been made
    within one. A checkpoint also recomputes once for each backward, or else once for each tensor.
    """
    with torch.inference_mode(False), torch.enable_grad(), without_autocast():
        anchor = torch.zeros((), device="cpu", requires_grad=True)
        _Task.apply(anchor, work).backward(retain_graph=True)


class Formulas(DispatchMode):
    """A mode in front of `operators` that records formulas, notes histories and undoes writes."""

    def __init__(
        self, operators: Operators, nodes: Nodes, forward: Sequence[Node], objection: str
    ) -> None:
        """Take as `objection` what the call does that rules out recomputation, if anything."""
        super().__init__()
        self.operators, self.memory, self.tape = operators, operators.memory, operators.tape
        self.recomputed: dict[Value, Recomputation] = {}
        #: The tensors whose versions each recomputation checks.
        self.arguments: dict[Recomputation, list[Tensor]] = {}
        #: Nodes for the end of the forward.
        self.hoisted: list[Node] = []
        #: The real tensors over the forward's memory that the latest formula used.
        self.used: list[Tensor] = []
        self._nodes, self._objection = nodes, objection
        self._older = {*self.memory.inputs, *(r for node in forward for r in node.results)}
        self._with_history: dict[Value, Tensor] = {}
        self._overwritten: list[tuple[Tensor, Tensor, Any]] | None = None

    def dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.tape.live and not self.tape.busy:
            with recording.unseen_by_function_modes(), self.tape.working():
                if self._overwritten is None:
                    self._note(leaves((args, tuple(kwargs.values()))))
                else:
                    self._back_up(recording.written_arguments(func, args, kwargs))
        return self.operators.dispatch(func, args, kwargs)

    def record(
        self,
        compute: Callable[..., Sequence[Any]],
        slots: Sequence[Type | None],
        differentiable: bool = False,
        rejection: str | None = None,
    ) -> Formula:
        """Record the formula of `compute`, given a gradient of each type in `slots`.

        With a `rejection`, the formula keeps its checks, and one that fails raises that error.
        """
        grads = [zeros_of(slot) if slot else None for slot in slots]
        taken = tuple(Value(slot) if slot else None for slot in slots)
        for grad, value in zip(grads, taken):
            if grad is not None and value:
                self.memory.bind(grad, self.memory.own(grad, value))
        self._with_history, self.used = {}, []
        with self._taping() as nodes:
            with torch.set_grad_enabled(differentiable), self:
                returned = compute(*grads)
            self._note(returned)
            results = tuple(map(self._value_of, returned))
        if rejection:
            kept = [
                replace(n, args=(n.args[0], rejection)) if n.op is prims.check else n for n in nodes
            ]
            return Formula(taken, tuple(kept), results, self._histories())
        self.hoisted += hoisting.hoisted(nodes, [*filter(None, taken)], self.recomputed)
        return Formula(taken, _without_checks(nodes), results, self._histories())

    @contextlib.contextmanager
    def watching(self, applications: Applications) -> Iterator[None]:
        """Within it, checkpoints record what they recompute; after it, generators are put back."""
        with Undo(generators=self.operators.generators), contextlib.ExitStack() as stack:
            for checkpoint, source in applications.checkpoints.items():
                context = functools.partial(self._recomputing, applications, source)
                stack.enter_context(checkpoint.recomputing_within(context))
            yield

    @contextlib.contextmanager
    def _taping(self) -> Iterator[list[Node]]:
        """Yield a list to which the nodes that are recorded meanwhile move from the tape."""
        tape = self.tape
        nodes: list[Node] = []
        start, was_busy, tape.busy = len(tape.nodes), tape.busy, False
        try:
            yield nodes
        finally:
            tape.busy = was_busy
            nodes += tape.nodes[start:]
            del tape.nodes[start:]
            if tape.refusal:
                found = tape.refusal
                raise Unsupported(f"in its backward, {found.reason}", found.source, found.advice)

    @contextlib.contextmanager
    def _recomputing(
        self,
        applications: Applications,
        source: Source | None,
        checkpoint: private.Checkpoint,
        function: Callable[..., None],
        args: tuple[Any, ...],
    ) -> Iterator[None]:
        if self._objection:
            reason = f"it uses a checkpoint, and {self._objection}, as recomputing might again"
            raise Unsupported(reason, source, "Wrap a function that does only one of the two.")
        if checkpoint.has_own_context:
            raise Unsupported("it uses a checkpoint that has a context of its own", source)
        state, stop = checkpoint.generator_state, None
        copy = Checkpointed(function, args, applications, source)
        parts = tuple(map(self._value_of, copy.parts))
        with self._taping() as nodes, self._undoing_writes() as overwritten:
            if state is not None:  # Only the profile hook would see these calls, and it is off.
                outer = Value(Type.of(state))
                self.tape.call(get_state, (), [outer])
                self.tape.call(set_state, [self.memory.value_of(state)], ())
            try:
                with Functions(self.operators):
                    yield
            except Exception as error:  # A checkpoint stops this way once it has all that it needs.
                stop = error
            if state is not None:
                self.tape.call(set_state, [outer], ())
            saved = tuple(map(self._value_of, checkpoint.detach_recomputed()))
        try:
            self.hoisted += hoisting.hoisted_from_recomputation(nodes, self.recomputed)
        except Unsupported as error:
            raise Unsupported(error.refusal.reason, source, error.refusal.advice) from None
        draws = state is None and any(node.draws for node in nodes)
        tracked = tuple(getattr(part, "requires_grad", False) for part in copy.parts)
        block = Recomputation(
            nodes=_without_checks(nodes),
            has_effects=draws or bool(overwritten),
            parts=parts,
            tracked=tracked,
            slots=tuple(copy.slots),
            make=copy.make,
            saved=saved,
            stops_early=checkpoint.stops_early,
        )
        self.arguments[block] = checkpoint.arguments
        self.recomputed.update((r, block) for node in nodes for r in node.results if r)
        if stop:
            try:
                raise stop
            finally:
                stop = None  # Its traceback holds this frame, and with it real tensors.

    @contextlib.contextmanager
    def _undoing_writes(self) -> Iterator[list[Any]]:
        overwritten = self._overwritten = []
        try:
            yield overwritten
        finally:
            self._overwritten = None
            with recording.unseen(), torch.no_grad():
                for tensor, contents, version in reversed(overwritten):
                    with version:
                        tensor.copy_(contents)

    def _back_up(self, written: Any) -> None:
        assert self._overwritten is not None
        for tensor in leaves(written):
            if tensor is not None and self.memory.value_of(tensor).root in self._older:
                with recording.unseen():
                    contents = tensor.detach().clone()
                self._overwritten.append((tensor, contents, private.version_restored(tensor)))

    def _note(self, things: Any) -> None:
        for tensor in things:
            if isinstance(tensor, Tensor):
                value = self.memory.value_of(tensor)
                if value.root in self._older:
                    self.used.append(tensor)
                if tensor.requires_grad and self._nodes.was_saved(tensor):
                    self._with_history[value] = tensor

    def _histories(self) -> dict[Value, Edge | None]:
        tensors, self._with_history = self._with_history, {}
        return {value: self._nodes.history(tensor) for value, tensor in tensors.items()}

    def _value_of(self, thing: Any) -> Value | None:
        if isinstance(thing, torch.SymInt | torch.SymFloat):  # A symbolic size.
            return self.tape.prim(prims.convert, Type.of(numbers.real(thing)), thing)
        return self.memory.value_of(thing) if isinstance(thing, Tensor) else numbers.value_of(thing)


def _without_checks(nodes: Sequence[Node]) -> tuple[Node, ...]:
    return tuple([node for node in nodes if node.op is not prims.check])

"""The node of autograd's graph for one segment: what it saves, and how its backward runs."""

import copy
import functools
import logging
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import autograd as private
from ostinato.diagnostics import EagerWarning
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.derivative import Derivative, Edge, flow, leading_to, reached
from ostinato.ir.graph import Type
from ostinato.ir.prims import Exit
from ostinato.passes.join_backward import Backward
from ostinato.replay.autograd import checkpoints, stepwise, strides
from ostinato.replay.autograd.revival import Revival, outlets_below, waiting_at
from ostinato.replay.autograd.segments import Segment
from ostinato.replay.late import Declined

#: A node compiles its backward for this many sets and layouts of gradients; others run stepwise.
MAX_VARIANTS = 32
USED_UP = (
    "Trying to backward through the graph a second time (or directly access saved tensors after "
    "they have already been freed). Pass retain_graph=True to the first backward to keep them."
)

Runnable = Callable[..., list[Any]]
Arrivals = list[tuple[Edge, Tensor]]
#: Compiles the backward through some steps, from the gradients that arrive to the exits wanted.
Compile = Callable[[list[int], Arrivals, list[Edge]], tuple[Backward, Runnable]]
#: Whether the running backward has a use for each exit's gradient; None if it has for all.
Wants = tuple[bool, ...] | None

_log = logging.getLogger("ostinato")


@dataclass(frozen=True, slots=True)
class Wiring:
    """Where, in the list of a call's values, the nodes find each other's tensors.

    The list has the forward's places, then one None, then what the nodes add.
    """

    none: int
    #: For each edge that enters or leaves a segment, a tensor with that history.
    carriers: dict[Edge, int]
    #: For each step whose segment has one, a tensor that leads to the segment's node and no more.
    tokens: dict[int, int]
    #: The edges that a second derivative enters through outlets.
    inner: set[Edge]


@dataclass(frozen=True, slots=True)
class _Route:
    """What a backward does, given where gradients arrive and which exits it wants."""

    steps: list[int]
    wanted: list[Edge]
    #: A bit for each step that it uses up, and the held tensors that it checks and then frees.
    uses: int
    watched: list[int]
    frees: list[int]
    failure: str | None
    #: Whether it leaves no step that has saved anything.
    is_last: bool


class Replay(torch.autograd.Function):
    """Gives history to tensors that a compiled forward has already made.

    Its `ctx` has `node` (the `BackwardNode`), `held` (the values kept for the backward), their
    `versions`, and `used` (a bit for each step whose saved tensors are freed). Autograd's own saved
    tensors would all be checked and freed together, where eager checks and frees only those of the
    nodes that it runs.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, list[Any]], *sources: Tensor | None) -> Any:
        return call[0].begin(ctx, call[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = ctx.node.backward(ctx, grads)
        return (None, *found, None)  # The last is for `_drain`. Autograd ignores a spare None.


_apply = private.quick_apply(Replay)


class BackwardNode:
    """Attaches one segment of a derivative to autograd's graph, and runs its backward.

    One instance serves every call. What belongs to a single call is on the `ctx` of its `Replay`.
    """

    def __init__(
        self, derivative: Derivative, segment: Segment, wiring: Wiring, compile: Compile
    ) -> None:
        self.segment, self._wiring = segment, wiring
        self._derivative, self._compile = lambda: derivative, compile
        self._routes: dict[Any, _Route] = {}
        self._variants: dict[Any, Callable[[Sequence[Tensor], list[Any]], list[Any]] | None] = {}
        #: Eager's strides, by route and layout of gradients.
        self._strides: dict[Any, list[Any]] = {}
        self.inner, self.carriers = wiring.inner, wiring.carriers
        has_inner = not {edge.step for edge in self.inner}.isdisjoint(segment.steps)
        self.outlets = outlets_below(derivative, segment, self.inner) if has_inner else {}
        self._recomputes = any(derivative.steps[index].recomputations for index in segment.steps)
        self._plan_outputs()
        self._plan_holding()

    @property
    def derivative(self) -> Derivative:
        return self._derivative()

    def resized(
        self, derivative: Callable[[], Derivative], compile: Compile, slot: Callable[[Edge], Type]
    ) -> "BackwardNode":
        """Return a light copy for other sizes, at which `slot` gives each entry's type."""
        node, entries = copy.copy(self), {self.carriers[e]: e for e in self.segment.entries}
        node._derivative, node._compile, node._variants, node._strides = derivative, compile, {}, {}
        node._blanks = [
            (at, _blank(slot(entries[at])) if at in entries else same) for at, same in self._blanks
        ]
        return node

    def _plan_outputs(self) -> None:
        """Choose, from a call's values, the inputs and outputs of the `Replay` function."""
        segment, wiring, steps = self.segment, self._wiring, self.derivative.steps
        sources = [wiring.carriers[edge] if edge else wiring.none for edge in segment.exits]
        self._sources = _picker(sources)
        #: Gradients that go nowhere still need a node, and a node needs an input that needs them.
        self._drain = () if any(segment.exits) else (_blank(Type(torch.float32)).requires_grad_(),)
        types = {wiring.carriers[e]: steps[e.step].slots[e.slot] for e in segment.entries}
        if segment.steps[0] in wiring.tokens:
            types[wiring.tokens[segment.steps[0]]] = Type(torch.float32)
        self._own = list(types)
        self._outputs = _picker(self._own)
        self._pieces = [place for place in self._own if place in self.derivative.pieces]
        self._blanks = [(at, _blank(type_)) for at, type_ in types.items() if at > wiring.none]

    def _plan_holding(self) -> None:
        """Choose the values for `ctx.held`: first those whose versions are checked."""
        derivative, steps = self.derivative, [self.derivative.steps[i] for i in self.segment.steps]
        watches = sorted(frozenset().union(*(step.watches for step in steps)))
        reads = sorted(frozenset().union(*(step.reads for step in steps)).difference(watches))
        histories = [edge for edge in self.segment.histories if edge.step not in self.outlets]
        saved = set(map(self._anchor, histories))
        exits = {self._anchor(edge) for edge in self.segment.exits if edge and self.outlets}
        anchors = sorted(saved | exits)
        self._own_anchors = [at for at in anchors if at in self._own]
        others = [at for at in anchors if at not in self._own]
        self._index = {place: index for index, place in enumerate([*watches, *reads])}
        self._anchor_index = {at: len(self._index) + index for index, at in enumerate(others)}
        self._hold, self._watches = _picker([*self._index, *others]), len(watches)
        self._save = _picker(self._own_anchors)
        #: Eager does not keep these tensors, so only their histories are held.
        self._unsaved = [self._anchor_index[at] for at in exits - saved if at < self._wiring.none]

        inputs, values = len(derivative.forward.inputs), list(derivative.places.items())
        self._numbers = {place for value, place in values if value.type.number}
        # A view that eager saved stays with the old memory if its base is given new `.data`.
        exposed = {*range(inputs + derivative.returned), *derivative.entries}
        exposed -= {place for place in derivative.saved_whole if place < inputs} | self._numbers
        # Held with their histories, outputs would make a reference cycle.
        self._detached = [index for place, index in self._index.items() if place in exposed]

    def _anchor(self, edge: Edge) -> int:
        return self.carriers[edge] if edge in self.carriers else self._wiring.tokens[edge.step]

    # Forward

    def attach(self, values: list[Any]) -> None:
        """Give the segment's results in `values` their history."""
        _apply((self, values), *self._sources(values), *self._drain)
        for place in self._pieces:
            values[place] = private.as_a_piece(values[place])

    def begin(self, ctx: Any, values: list[Any]) -> tuple[Tensor, ...]:
        """Act as `Replay.forward`: save on `ctx` what the backward needs, and return outputs."""
        ctx.set_materialize_grads(False)
        for at, blank in self._blanks:
            values[at] = blank.detach()
        held = list(self._hold(values))
        for index in self._detached:
            held[index] = held[index].detach()
        for index in self._unsaved:
            if not held[index].is_leaf:
                held[index] = private.history_alone(held[index])
        ctx.node, ctx.held, ctx.used = self, held, 0
        if self._recomputes:
            ctx.call = checkpoints.current.get()
        ctx.versions = private.versions_of(held[: self._watches])
        if self._own_anchors:
            ctx.save_for_backward(*self._save(values))
        return self._outputs(values)

    # Backward

    def backward(self, ctx: Any, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        wants = None
        if not private.task_wants_everything():
            wants = private.task_wants(node for node, _ in ctx.next_functions)
        return self.run(ctx, self.arrivals(ctx, grads), wants)

    def run(self, ctx: Any, arrivals: Arrivals, wants: Wants) -> Sequence[Tensor | None]:
        """Return the gradients for each exit, given those that arrive at any of its steps."""
        key = (tuple([edge for edge, _ in arrivals]), wants)
        route = self._routes.get(key) or self._route(*key)
        if route.failure or route.uses & ctx.used:
            raise RuntimeError(route.failure or USED_UP)
        if ctx.used or private.versions_of(ctx.held[: self._watches]) != ctx.versions:
            require_unchanged(ctx, route.watched)
        results = self._compiled(ctx, route, key, arrivals) if route.steps else None
        if results is None:
            results = self._stepwise(ctx, route, arrivals)
        if wants is not None:  # `backward()` lays each `.grad` out for itself.
            results = self._laid_out(ctx, route, key, arrivals, results)
        if route.uses and not private.task_keeps_graph():
            if "outlets" in vars(ctx):  # The same backward may bring it more gradients.
                private.after_the_task(lambda: self._use_up(ctx, route))
            else:
                self._use_up(ctx, route)
        return results

    def _use_up(self, ctx: Any, route: _Route) -> None:
        ctx.used |= route.uses
        held = ctx.held
        for index in route.frees:
            held[index] = None
        if route.is_last:
            ctx.call = None

    def arrivals(self, ctx: Any, grads: Sequence[Tensor | None]) -> Arrivals:
        """Return the gradients that enter the segment, each with its edge."""
        given = zip(self.segment.entries, grads)
        return [(edge, grad) for edge, grad in given if grad is not None] + waiting_at(ctx)

    def _route(self, edges: tuple[Edge, ...], wants: Wants) -> _Route:
        steps, segment = self.derivative.steps, self.segment
        exits = [edge for edge in segment.exits if edge]
        wanted = exits if wants is None else [e for e, is_wanted in zip(exits, wants) if is_wanted]
        visited = reached(steps, segment.steps, (edge.step for edge in edges))
        needed = leading_to(steps, visited, set(wanted))
        # Eager would also run, and use up, the steps that lead only to a dropped leaf.
        ran = {index: steps[index] for index in (visited if wants is None else needed)}
        saving = {index for index, step in ran.items() if step.saves}
        rest = [steps[index] for index in segment.steps if index not in saving]
        kept = self._numbers.union(*(step.reads | step.watches for step in rest))
        frees = [index for place, index in self._index.items() if place not in kept]
        if is_last := not any(step.saves for step in rest):
            frees += self._anchor_index.values()
        route = _Route(
            steps=needed,
            wanted=wanted,
            uses=sum(1 << index for index in saving),
            watched=sorted({self._index[place] for step in ran.values() for place in step.watches}),
            frees=frees,
            failure=next((step.failure for step in ran.values() if step.failure), None),
            is_last=is_last,
        )
        if len(self._routes) < MAX_VARIANTS:
            self._routes[edges, wants] = route
        return route

    def _compiled(self, ctx: Any, route: _Route, key: Any, arrivals: Arrivals) -> list[Any] | None:
        """Return the gradients for each exit, or None if they have to be computed stepwise."""
        if torch.is_grad_enabled() or private.operators_are_watched() or private.checks_for_nan():
            return None
        if self._recomputes and self._changed_call(ctx):
            return None
        grads = [grad for _, grad in arrivals]
        if not all(map(private.is_ordinary, grads)):
            return None
        key = (key, *[grad.stride() for grad in grads])
        try:
            if key not in self._variants and len(self._variants) < MAX_VARIANTS:
                self._variants[key] = self._variant(route, arrivals)
            variant = self._variants.get(key)
            return variant(grads, ctx.held) if variant else None
        except Exit:
            return None

    def _variant(self, route: _Route, arrivals: Arrivals) -> Any:
        """Compile the backward for one route and layout of gradients, or warn and return None."""
        try:
            backward, executable = self._compile(route.steps, arrivals, route.wanted)
        except Declined:
            raise
        except Exception as error:
            reraise_interrupt(error)
            _log.debug("a backward could not be compiled", exc_info=True)
            message = f"ostinato runs a backward an operator at a time: {error}"
            warnings.warn(message, EagerWarning, stacklevel=2)
            return None
        operands = _picker([self._index[place] for place in backward.places])
        sent = {edge: index for index, edge in enumerate(backward.sent)}
        by_exit = _picker([sent.get(edge, -1) if edge else -1 for edge in self.segment.exits])
        return lambda grads, held: by_exit([*executable(*grads, *operands(held)), None])

    def _laid_out(
        self, ctx: Any, route: _Route, key: Any, arrivals: Arrivals, results: list[Any]
    ) -> list[Tensor | None]:
        """Return the results with the strides that they have in eager."""
        if not all(private.is_ordinary(grad) for _, grad in arrivals):
            return results
        key = (key, *[grad.stride() for _, grad in arrivals])
        if key not in self._strides:
            if len(self._strides) == MAX_VARIANTS:
                return results
            found = strides.in_eager(self.derivative, route.steps, self._held(ctx), arrivals)
            self._strides[key] = [edge and found.get(edge) for edge in self.segment.exits]
        return list(map(strides.laid_out, results, self._strides[key]))

    def _held(self, ctx: Any) -> dict[int, Any]:
        return {place: ctx.held[index] for place, index in self._index.items()}

    def _stepwise(self, ctx: Any, route: _Route, arrivals: Arrivals) -> list[Tensor | None]:
        run = self.stepwise(ctx).run
        if private.checks_for_nan():
            run = functools.partial(stepwise.without_nan, run, {*route.steps}, {*route.wanted})
        left = flow(self.derivative.steps, route.steps, arrivals, run, stepwise.add)
        return [edge and left.get(edge) for edge in self.segment.exits]

    def stepwise(self, ctx: Any) -> stepwise.Stepwise:
        call, in_python = self._changed_call(ctx), None
        if call:
            in_python = functools.partial(checkpoints.saved_in_python, objects=call.objects)
        return stepwise.Stepwise(self.derivative, self._held(ctx), Revival(ctx), in_python)

    def _changed_call(self, ctx: Any) -> checkpoints.Call | None:
        """Return the call if its checkpoints would now find another state than its forward did."""
        call = ctx.call if self._recomputes else None
        return call if call and call.has_changed() else None

    # Second derivatives

    def anchor(self, ctx: Any, edge: Edge) -> Tensor:
        """Return a tensor whose history is `edge` if that has a carrier, or else its node."""
        at = self._anchor(edge)
        if at in self._anchor_index:
            return ctx.held[self._anchor_index[at]]
        return ctx.saved_tensors[self._own_anchors.index(at)]

    def has_anchors(self, ctx: Any) -> bool:
        """Return whether `ctx` still holds its anchors, which a backward frees."""
        return not self._anchor_index or ctx.held[-1] is not None


def require_unchanged(ctx: Any, watched: Sequence[int]) -> None:
    """Raise as eager does if one of these held tensors has been written since the forward."""
    for index in watched:
        tensor, expected = ctx.held[index], ctx.versions[index]
        (version,) = private.versions_of([tensor])
        if version != expected:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{tensor.type()} {list(tensor.shape)}] is at version "
                f"{version}; expected version {expected} instead."
            )


def _picker(indices: Iterable[int]) -> Callable[[Sequence[Any]], Any]:
    """Return a function that takes the items at `indices` from a sequence."""
    indices = list(indices)
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return (lambda items: (items[indices[0]],)) if indices else (lambda items: ())


def _blank(type_: Type) -> Tensor:
    """Return a tensor that has the type's sizes and next to no memory."""
    with torch.inference_mode(False):
        return torch.zeros((), dtype=type_.dtype, device=type_.device).expand(type_.sizes).detach()

"""The bridge to autograd: a compiled forward whose backward is compiled when it first runs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ostinato._torch import autograd as private
from ostinato.ir.derivative import OUTSIDE, Alias, Derivative, Edge
from ostinato.ir.graph import Graph, Type
from ostinato.passes.join_backward import Backward, join
from ostinato.replay.autograd.backward_node import Arrivals, BackwardNode, Runnable, Wiring
from ostinato.replay.autograd.custom import CustomBackwardNode
from ostinato.replay.autograd.revival import inner_edges
from ostinato.replay.autograd.segments import Segment, makers_of, partition
from ostinato.replay.lowering import Late, at_once
from ostinato.runtime.executable import Donors


class CompiledBackward(NamedTuple):
    """A backward through some `steps`, which takes `gradients` and then the values at `places`."""

    steps: Sequence[int]
    gradients: Sequence[Type]
    places: Sequence[int]
    run: Runnable


class Bridge:
    """Runs a compiled forward, and gives its outputs their history in autograd's graph.

    A call exits, with nothing changed, if `forward` does.
    """

    def __init__(
        self,
        derivative: Derivative,
        compile: Callable[[Graph], Runnable],
        bumps: Iterable[int],
        late: Late = at_once,
    ) -> None:
        """`bumps` are the inputs whose versions each call moves, before any is saved."""

        def joined(
            steps: list[int], arrivals: Arrivals, wanted: list[Edge]
        ) -> tuple[Backward, Runnable]:
            types = [(edge, Type.of(grad)) for edge, grad in arrivals]

            def work() -> tuple[Backward, Runnable]:
                backward = join(derivative, steps, types, wanted)
                run, gradients = compile(backward.graph), [type_ for _, type_ in types]
                backwards.append(CompiledBackward(steps, gradients, backward.places, run))
                return backward, run

            return late((tuple(steps), tuple(types), tuple(wanted)), work)

        backwards: list[CompiledBackward] = []
        #: Those compiled so far, for a profile.
        self.backwards = backwards
        segments = partition(derivative)
        wiring, size = _wire(derivative, segments)
        self.derivative = derivative
        self.forward: Any = compile(derivative.forward)
        self._nodes = [
            (CustomBackwardNode if derivative.steps[each.steps[0]].custom else BackwardNode)(
                derivative, each, wiring, joined
            )
            for each in segments
        ]
        first = len(derivative.forward.inputs)
        self._returned = slice(first, first + derivative.returned)
        self._spare = (None,) * (size - wiring.none)
        self._bumps = tuple(bumps)
        turns = {step: turn for turn, each in enumerate(segments, 1) for step in each.steps}
        makers = makers_of(derivative)
        self._due: dict[int, list[int]] = {}
        for index, alias in enumerate(derivative.aliases):
            self._due.setdefault(turns.get(makers[alias.place], 0), []).append(index)

    def call_with(self, donors: Donors, /, *inputs: Any) -> list[Any]:
        return self(*inputs, donors=donors)

    def __call__(self, *inputs: Any, donors: Donors = None) -> list[Any]:
        if not torch.is_grad_enabled():  # The function turned grad on for itself.
            with torch.inference_mode(False), torch.enable_grad():
                return self(*inputs, donors=donors)
        outputs = self.forward.call_with(donors, *inputs) if donors else self.forward(*inputs)
        values: list[Any] = [*inputs, *outputs, *self._spare]
        if self._bumps:
            torch.autograd.graph.increment_version([inputs[index] for index in self._bumps])
        for place in self.derivative.leaves:
            if not values[place].requires_grad:
                values[place].requires_grad_()
        if self.derivative.aliases:
            self._attach_with_aliases(values)
        else:
            for node in self._nodes:
                node.attach(values)
        return values[self._returned]

    def _attach_with_aliases(self, values: list[Any]) -> None:
        """Attach the nodes, making each alias once its base has a history, for later nodes' use."""
        for turn, node in enumerate([None, *self._nodes]):
            if node:
                node.attach(values)
            for index in self._due.get(turn, ()):
                _make_alias(self.derivative.aliases[index], values)


def _make_alias(alias: Alias, values: list[Any]) -> None:
    base = values[alias.base].detach() if alias.origin is None else values[alias.base]
    start = base.storage_offset() + alias.offset
    values[alias.place] = base.as_strided(alias.type.sizes, alias.type.strides, start)
    if alias.origin not in (None, private.ORDINARY_VIEW):
        private.set_view_origin(values[alias.place], alias.origin)


def _wire(derivative: Derivative, segments: Sequence[Segment]) -> tuple[Wiring, int]:
    """Return the wiring between the segments, and the length of a call's list of values."""
    none = len(derivative.forward.inputs) + len(derivative.forward.outputs)
    carriers = {Edge(OUTSIDE, place): place for place in range(none)}
    carriers.update((edge, place) for place, edge in derivative.entries.items())
    size, tokens = none + 1, {}
    inner = inner_edges(derivative, (edge for each in segments for edge in each.histories))
    if inner:
        inner |= inner_edges(derivative, (edge for each in segments for edge in each.entries))
    for edge in (edge for segment in segments for edge in segment.entries):
        if edge not in carriers:
            carriers[edge], size = size, size + 1
    entered = {
        edge.step
        for each in segments
        for edge in each.histories
        if edge not in carriers and not (edge in inner and edge.step in each.steps)
    }
    for segment in segments:
        if not entered.isdisjoint(segment.steps):
            tokens.update(dict.fromkeys(segment.steps, size))
            size += 1
    return Wiring(none, carriers, tokens, inner), size

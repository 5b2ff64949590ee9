"""Autograd's graph for one call, as plain data: what each of its nodes computes, and from what.

A *place* is a position among the forward's inputs followed by its outputs.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.immutable import immutable
from ostinato.ir.weights import weights_of

T = TypeVar("T")

OUTSIDE = -1


class Edge(NamedTuple):
    """Where a gradient goes: to a step's slot or, if `step` is `OUTSIDE`, to a place's tensor."""

    step: int
    slot: int


@dataclass(frozen=True, eq=False, slots=True)
class Recomputation:
    """Recorded nodes that a checkpoint runs again, before any formula that uses their results.

    The fields from `parts` on say how to rebuild the checkpointed function and run it as Python.
    """

    nodes: tuple[Node, ...]
    #: Whether a second run would show: the nodes write older memory, or advance a generator.
    has_effects: bool
    #: The values that the function holds or is given, and whether each requires grad.
    parts: tuple[Any, ...]
    tracked: tuple[bool, ...]
    #: The slots, in the call's recipe, of the older objects that the function holds.
    slots: tuple[int, ...]
    #: Gives the function and its arguments, from the parts followed by those objects by slot.
    make: Callable[[Sequence[Any]], tuple[Callable[..., Any], tuple[Any, ...]]]
    #: The value of each tensor that the function saves, in order, if a formula can use it.
    saved: tuple[Value | None, ...]
    stops_early: bool


@immutable(eq=False)
class Formula:
    """Recorded nodes from dense `grads`, one for each slot, to `results`, one for each edge.

    A value that the nodes do not define comes from a recomputation, or else from the forward's end.
    """

    grads: tuple[Value | None, ...] = ()
    nodes: tuple[Node, ...] = ()
    results: tuple[Value | None, ...] = ()
    #: Saved tensors that require grad, and where their own gradients go, if anywhere.
    histories: Mapping[Value, Edge | None] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, slots=True)
class Custom:
    """A use of an `autograd.Function`, whose `backward` stays a Python call.

    The results of its step's only formula are the `saved` tensors, then what `attributes` takes.
    """

    function: Any
    needs_input_grad: tuple[bool, ...]
    #: For each output, the type of the zeros that stand for an absent gradient, if any do.
    blanks: tuple[Type | None, ...]
    saved: int
    attributes: Callable[[Sequence[Any]], dict[str, Any]]


@immutable(eq=False)
class Step:
    """One node of autograd's graph. Its edges lead to later steps."""

    name: str
    slots: tuple[Type, ...]
    edges: tuple[Edge | None, ...]
    #: For some sets of present gradients; the `differentiable` ones serve `create_graph=True`.
    formulas: tuple[Formula, ...] = ()
    differentiable: tuple[Formula, ...] = ()
    #: Whether a backward without `retain_graph` frees what the step saved.
    saves: bool = False
    #: Places that its formulas read, and places whose tensors must not have been written since.
    reads: frozenset[int] = frozenset()
    watches: frozenset[int] = frozenset()
    recomputations: frozenset[Recomputation] = frozenset()
    #: The error that the step raises, if the call itself freed or overwrote what the step saved.
    failure: str | None = None
    custom: Custom | None = None

    @property
    def histories(self) -> set[Edge]:
        """The edges along which the gradients of the step's saved tensors go."""
        formulas = (*self.formulas, *self.differentiable)
        return {edge for formula in formulas for edge in formula.histories.values() if edge}

    def formula_for(self, grads: Sequence[object], differentiable: bool = False) -> Formula:
        """Return the formula that takes every present gradient, and needs the fewest zeros."""
        fitting = [
            formula
            for formula in (self.differentiable if differentiable else self.formulas)
            if all(taken or grad is None for taken, grad in zip(formula.grads, grads))
        ]
        return max(fitting, key=lambda formula: formula.grads.count(None))


class Alias(NamedTuple):
    """An output that is remade as a view of the tensor at `base`, so that autograd links them."""

    place: int
    base: int
    type: Type
    offset: int
    #: Autograd's note on which writes the view allows; None if it has no history.
    origin: Any


@dataclass(frozen=True, eq=False)
class Derivative:
    """A call's forward graph, and the steps of its backward.

    `forward` gives the call's `returned` outputs, and then whatever else the steps need.
    """

    forward: Graph
    returned: int
    steps: tuple[Step, ...]
    #: By place, the history of each output that has one.
    entries: Mapping[int, Edge]
    #: Places of tensors that require grad without any step having made them.
    leaves: tuple[int, ...]
    aliases: tuple[Alias, ...]
    recomputed: Mapping[Value, Recomputation]
    #: Places of tensors that a step saved themselves, and not only through a view.
    saved_whole: frozenset[int]
    #: Places of outputs that are pieces of a split, which autograd allows nobody to write.
    pieces: frozenset[int]

    @functools.cached_property
    def places(self) -> dict[Value, int]:
        values = (*self.forward.inputs, *self.forward.outputs)
        return {value: place for place, value in reversed(list(enumerate(values)))}

    @functools.cached_property
    def weights(self) -> dict[Value, Node]:
        """The forward's frozen weights. They have no places, since saving one would copy it."""
        return weights_of(self.forward)


def zeros_of(type_: Type) -> torch.Tensor:
    """Return the zeros that a formula takes in place of an absent gradient."""
    return type_.empty().zero_()


def reached(steps: Sequence[Step], among: Sequence[int], entered: Iterable[int]) -> list[int]:
    """Return the steps of `among` that a backward visits if gradients arrive at `entered`."""
    found = set(entered)
    for index in among:
        if index in found:
            found.update(edge.step for edge in steps[index].edges if edge)
    return [index for index in among if index in found]


def leading_to(steps: Sequence[Step], among: Sequence[int], wanted: Collection[Edge]) -> list[int]:
    """Return the steps of `among` that lie on a path to a wanted edge."""
    found: set[int] = set()
    for index in reversed(among):
        if any(edge and (edge in wanted or edge.step in found) for edge in steps[index].edges):
            found.add(index)
    return [index for index in among if index in found]


def flow(
    steps: Sequence[Step],
    among: Sequence[int],
    arrivals: Iterable[tuple[Edge, T]],
    run: Callable[[Step, list[T | None]], Sequence[T | None]],
    add: Callable[[T, T], T],
) -> dict[Edge, T]:
    """Pass gradients through some steps as autograd does, and return those that flow out.

    A step that gets no gradient is not run, so no zero ever meets an infinity in its formula.
    """
    waiting: dict[Edge, T] = {}

    def send(edge: Edge | None, grad: T | None) -> None:
        if edge and grad is not None:
            waiting[edge] = add(waiting[edge], grad) if edge in waiting else grad

    for arrival in arrivals:
        send(*arrival)
    for index in among:
        step = steps[index]
        grads = [waiting.pop(Edge(index, slot), None) for slot in range(len(step.slots))]
        if any(grad is not None for grad in grads):
            for edge, grad in zip(step.edges, run(step, grads)):
                send(edge, grad)
    return waiting

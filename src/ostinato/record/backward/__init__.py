"""Turns the autograd graph that a real call has just built into a derivative for its replays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ostinato._torch import autograd as private
from ostinato.diagnostics import Unsupported
from ostinato.ir.derivative import OUTSIDE, Derivative, Edge
from ostinato.ir.generator import CALLS, get_state
from ostinato.ir.graph import Graph, Node
from ostinato.record.backward.applications import Applications
from ostinato.record.backward.formulas import Formulas
from ostinato.record.backward.nodes import Nodes
from ostinato.record.backward.places import Places, is_piece
from ostinato.record.backward.steps import Steps
from ostinato.record.operators import Operators


def derive(
    operators: Operators,
    graph: Graph,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    since: int,
    applications: Applications,
    changes_python: bool = False,
) -> Derivative:
    """Return the derivative of the call that `operators` recorded as `graph`.

    The tape must still be open, and more numbers may be pinned on it. `inputs` and `outputs` are
    the call's real objects. They, their history and the generators are left as they were, and the
    result holds none of them. `since` is autograd's sequence number from before the call.
    `changes_python` says that the call has effects on Python's state. Raises `Unsupported`.
    """
    if found := applications.obstacle:
        raise Unsupported(found.reason, found.source, found.advice)
    _refuse_new_histories(graph, inputs, since)
    start = len(operators.tape.nodes)
    places = Places(operators.memory, graph, [*inputs, *outputs])
    forward = [*graph.nodes, *operators.tape.nodes[start:]]

    with_grad = {place: tensor for place, tensor in places.real.items() if tensor.requires_grad}
    given = {*range(len(inputs)), *(alias.place for alias in places.aliases)}
    made = {p: t for p, t in with_grad.items() if p not in given and t.grad_fn is not None}
    outside = {place: tensor for place, tensor in with_grad.items() if place not in made}
    nodes = Nodes(outside, list(made.values()), since)
    while True:
        entries = _entries(nodes, made)
        formulas = Formulas(operators, nodes, forward, _objection(forward, changes_python))
        steps = Steps(nodes, formulas, places, applications).make(entries)
        if steps is not None:
            break
        nodes.sort()

    operators.custom_ops.require_repeatable([*forward, *formulas.hoisted], set())
    extended = tuple(places.values[len(inputs) :])
    return Derivative(
        forward=replace(graph, nodes=(*forward, *formulas.hoisted), outputs=extended),
        returned=len(outputs),
        steps=steps,
        entries=entries,
        leaves=tuple(place for place, tensor in outside.items() if tensor.is_leaf),
        aliases=places.aliases,
        recomputed=formulas.recomputed,
        saved_whole=frozenset(places.whole),
        pieces=frozenset(place for place, tensor in made.items() if is_piece(tensor)),
    )


def _entries(nodes: Nodes, made: dict[int, Tensor]) -> dict[int, Edge]:
    entries = {place: edge for place, tensor in made.items() if (edge := nodes.history(tensor))}
    if len(set(entries.values())) < len(made) or any(e.step == OUTSIDE for e in entries.values()):
        raise Unsupported("two of its tensors have one history")
    return entries


def _objection(forward: Sequence[Node], changes_python: bool) -> str:
    """Return what the call does that a checkpoint's recomputation might repeat unrecorded."""
    if changes_python:
        return "changes Python's state"
    sets = any(node.op in CALLS and node.op is not get_state for node in forward)
    return "sets the generator's state" if sets else ""


def _refuse_new_histories(graph: Graph, inputs: Sequence[Any], since: int) -> None:
    writers = {target.root: node for node in graph.nodes for target in node.writes}
    for value, tensor in zip(graph.inputs, inputs):
        node = tensor.grad_fn if isinstance(tensor, Tensor) and value in writers else None
        if node and private.sequence_number(node) in range(since, private.next_sequence_number()):
            raise Unsupported(
                "it writes in place to a tensor that it was given, which changes its history",
                writers[value].source,
                "Compute the new value out of place, and return it.",
            )

"""Replaces inputs of a traced graph: with other state, or with the weights of a frozen trace."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from ostinato.export.conditions import Case
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Value


def with_state(traced: TracedGraph, graph: Graph, state: Mapping[Value, str]) -> TracedGraph:
    """Return `traced` with the nodes and outputs of `graph`, and with `state` as its last inputs.

    Conditions on the inputs that are gone are dropped.
    """
    old = traced.graph.inputs
    inputs = (*old[: len(old) - len(traced.state)], *state)
    places = {value: at for at, value in enumerate(inputs)}
    moved = {at: places[value] for at, value in enumerate(old) if value in places}
    examples = dict(zip(old, traced.example))

    def renumbered(case: Case) -> Case:
        return tuple(
            replace(each, operands=tuple(moved[x] if type(x) is int else x for x in each.operands))
            for each in case
            if all(x in moved for x in each.operands if type(x) is int)
        )

    return replace(
        traced,
        graph=replace(graph, inputs=inputs),
        state=tuple(state.values()),
        exact=frozenset(moved[at] for at in traced.exact if at in moved),
        example=tuple(examples.get(value, value.type.sizes) for value in inputs),
        cases=tuple(dict.fromkeys(map(renumbered, traced.cases))),
        marked=tuple(moved[at] for at in traced.marked if at in moved),
    )


def state_of(traced: TracedGraph) -> dict[Value, str]:
    """Return the name of each input that is one of the module's tensors."""
    inputs: Sequence[Value] = traced.graph.inputs
    return dict(zip(inputs[len(inputs) - len(traced.state) :], traced.state))


def holding(traced: TracedGraph, weights: Mapping[str, Tensor]) -> TracedGraph:
    """Return `traced` with a constant in place of each input that is one of `weights`."""
    state = state_of(traced)
    held = [Node(prims.constant, (weights[n],), (v,)) for v, n in state.items() if n in weights]
    if not held:
        return traced
    graph = replace(traced.graph, nodes=(*held, *traced.graph.nodes))
    return with_state(traced, graph, {v: name for v, name in state.items() if name not in weights})

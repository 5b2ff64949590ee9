"""Compares a function with its optimised graph, run by the reference interpreter."""

import torch

from ostinato.ir.graph import Graph, leaves
from ostinato.ir.interpreter import interpret
from ostinato.ir.prims import Prim
from ostinato.ir.printer import show
from ostinato.passes import optimise
from support.agreement import sharing, twin
from support.capture import capture


def optimised(fn, *tensors) -> Graph:
    return optimise(capture(fn, *map(twin, tensors)))


def text(fn, *tensors) -> str:
    lines = show(optimised(fn, *tensors), sources=False).splitlines()
    return "\n".join(line for line in lines if not line.startswith("  grad "))


def calls(graph: Graph) -> list[str]:
    return [str(node.op) for node in graph.nodes if not isinstance(node.op, Prim)]


def assert_as_eager(fn, *tensors, native=False, exact=False, then=None) -> Graph:
    """On `then`, or else `tensors`: values, strides, aliasing, writes and draws."""
    graph = optimised(fn, *tensors)
    ours, theirs = ([twin(tensor) for tensor in then or tensors] for _ in range(2))
    torch.manual_seed(0)
    expected = [leaf for leaf in leaves(fn(*theirs)) if isinstance(leaf, torch.Tensor)]
    state = torch.get_rng_state()
    torch.manual_seed(0)
    found = interpret(graph, ours)
    assert torch.equal(torch.get_rng_state(), state)
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(found + ours, expected + theirs, equal_nan=True, **tolerance)
    assert [t.stride() for t in found] == [t.stride() for t in expected]
    assert sharing(ours + found) == sharing(theirs + expected)
    for a, b in zip(found, expected):
        if exact and a.is_floating_point():
            assert torch.equal(a.signbit() & (a == 0), b.signbit() & (b == 0))
    assert not (native and calls(graph)), calls(graph)
    return graph

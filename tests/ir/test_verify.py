"""The verifier finds each kind of fault that a pass could make."""

import pytest
import torch

from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.verify import InvalidGraph, verify


def value(*sizes, dtype=torch.float32):
    return Value(Type.contiguous(dtype, sizes))


X, INDEX, STRAY = value(2, 3), value(3, dtype=torch.int64), value(2, 3)
BEYOND = Value(Type.contiguous(torch.float32, (3,)), X, 4)


def graph_of(op, args, result, **options):
    return Graph((X, INDEX), (Node(op, args, (result,), **options),), (result,))


def test_a_sound_graph_passes():
    assert verify(graph_of(prims.add, (X, 1.0), value(2, 3)), functional=True) is None


@pytest.mark.parametrize(
    ("graph", "problem"),
    [
        (graph_of(prims.neg, (STRAY,), value(2, 3)), "not yet defined"),
        (graph_of(prims.neg, (X,), X), "defined twice"),
        (graph_of(prims.add, (X, INDEX), value(2, 3)), "differ in dtype"),
        (graph_of(prims.neg, (X,), value(3)), "does not broadcast"),
        (graph_of(prims.convert, (X,), value(2, 3, dtype=torch.uint16)), "not native"),
        (graph_of(prims.total, (X, (1,)), value(2)), "other sizes"),
        (graph_of(prims.view, (X, 4), BEYOND), "leave the base"),
        (graph_of(prims.gather, (X, (0,), 0, ((X, 1, 6),)), value(3)), "not int64"),
        (graph_of(prims.cat, ((X, X), 0), value(3, 3)), "do not add up"),
        (graph_of(prims.matmul, (X, X), value(2, 3)), "do not fit"),
        (graph_of(torch.ops.aten.neg_.default, (X,), value(2, 3), writes=(X,)), "a node writes"),
        (Graph((X,), (), (STRAY,)), "an output is not defined"),
        (Graph((X, INDEX), (), (), ((X, INDEX),)), "changes an input's type"),
    ],
)
def test_a_fault_is_named(graph, problem):
    with pytest.raises(InvalidGraph, match=problem):
        verify(graph, functional=True)

"""What the reference interpreter promises beyond calling each node."""

import pytest
import torch
from support.capture import capture

from ostinato.ir.graph import Graph, Type, Value
from ostinato.ir.interpreter import interpret
from ostinato.ir.prims import Exit


def test_final_writes_happen_all_at_once():
    a, b = (Value(Type.contiguous(torch.int64, (1,))) for _ in "ab")
    x, y = torch.tensor([1]), torch.tensor([2])
    interpret(Graph((a, b), (), (), ((a, b), (b, a))), [x, y])
    assert (x.item(), y.item()) == (2, 1)


def test_it_exits_when_a_size_follows_the_values():
    graph = capture(torch.nonzero, torch.tensor([1, 0, 1]))
    assert interpret(graph, [torch.tensor([0, 1, 1])])[0].tolist() == [[1], [2]]
    with pytest.raises(Exit, match="size"):
        interpret(graph, [torch.tensor([1, 1, 1])])


def test_autograd_and_autocast_see_nothing():
    graph = capture(lambda x: x @ x, torch.ones(2, 2))
    with torch.autocast("cpu"):
        (y,) = interpret(graph, [torch.ones(2, 2, requires_grad=True)])
    assert (y.dtype, y.requires_grad) == (torch.float32, False)

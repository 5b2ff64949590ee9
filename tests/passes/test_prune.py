"""Unused work goes, unless it draws or could raise."""

import pytest
import torch
from support.optimised import assert_as_eager, optimised

from ostinato.ir.interpreter import interpret
from ostinato.ir.prims import Exit


def test_unused_arithmetic_goes():
    graph = assert_as_eager(lambda x: ((x @ x).softmax(0), -x)[1], torch.randn(5, 5))
    assert len(graph.nodes) == 1


def test_an_unused_draw_still_moves_the_generator():
    assert_as_eager(lambda x: (torch.rand(9), torch.rand_like(x))[1], torch.ones(3), exact=True)


def test_an_unused_index_is_still_checked():
    graph = optimised(lambda x, at: (x[at], -x)[1], torch.ones(3), torch.tensor([2]))
    with pytest.raises(Exit):
        interpret(graph, [torch.ones(3), torch.tensor([3])])


def test_an_unused_call_still_raises():
    graph = optimised(lambda x: (torch.linalg.cholesky(x), -x)[1], torch.eye(20))
    with pytest.raises((Exit, torch.linalg.LinAlgError)):
        interpret(graph, [-torch.eye(20)])

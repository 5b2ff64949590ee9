"""Primitives traded for cheaper ones."""

import math

import pytest
import torch
from support.optimised import assert_as_eager

from ostinato.ir import prims


def count(graph, op):
    return sum(node.op is op for node in graph.nodes)


@pytest.mark.parametrize("reduce", [torch.sum, torch.amax, torch.amin])
@pytest.mark.parametrize("dims", [(1,), (0, 2), (2,)], ids=str)
def test_a_reduction_of_a_few_elements_becomes_arithmetic(reduce, dims):
    x = torch.randint(1, 9, (2, 3, 2, 5)).float()
    x[0, 1, 1, 0], x[..., 1] = math.nan, -0.0
    graph = assert_as_eager(lambda x: reduce(x.transpose(0, 2), dims), x, exact=True)
    assert not any(node.op.kind is prims.Kind.REDUCTION for node in graph.nodes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("exponent", [5, 6, -3, -6, 13, 1.5, -1.5, 2.5])
def test_a_small_power_is_multiplied_out(exponent, dtype):
    special = [0.0, -0.0, 1.0, -1.0, -2.0, math.inf, -math.inf, math.nan, 1e30, 1e-30]
    x = torch.cat([torch.tensor(special), torch.linspace(0.01, 9, 500)]).to(dtype)
    assert not count(assert_as_eager(lambda x: x**exponent, x), prims.power)
    assert_as_eager(lambda x: x**exponent, x[:8].clone().round().clamp(max=1), exact=True)


def test_other_powers_are_left_alone():
    graph = assert_as_eager(lambda x: (x**1.7, x**40), torch.rand(9))
    assert count(graph, prims.power) == 2


def test_a_recurrent_weight_is_transposed_once():
    def unrolled(h, weight):
        for _ in range(8):
            h = (h @ weight.T).tanh()
        return h

    graph = assert_as_eager(unrolled, torch.randn(3, 20), torch.randn(20, 20) / 5)
    (right,) = {node.args[1] for node in graph.nodes if node.op is prims.matmul}
    assert right.type.strides == (20, 1)

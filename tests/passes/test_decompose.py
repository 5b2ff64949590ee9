"""When a rule applies, and what stays a call."""

import pytest
import torch
import torch.nn.functional as F
from support.optimised import assert_as_eager, calls

from ostinato.ir.interpreter import interpret
from ostinato.ir.prims import Exit


@pytest.mark.parametrize(
    ("function", "x"),
    [
        pytest.param(lambda x: x % 0.3, torch.tensor([1e20, -7.0]), id="no exact formula"),
        pytest.param(torch.lgamma, torch.tensor([0.3], dtype=torch.float64), id="no spare digits"),
        pytest.param(lambda x: x.cumsum(0), torch.ones(500), id="ATen is faster"),
        pytest.param(
            lambda x: x.float(), torch.ones(2, dtype=torch.float8_e5m2), id="another dtype"
        ),
        pytest.param(lambda x: x.sum(0), torch.ones(0, 2), id="no elements"),
        pytest.param(lambda x: x**1j, torch.ones(2), id="a complex exponent"),
        pytest.param(lambda x: x + (2**64 - 1), torch.tensor([1]), id="beyond int64"),
        pytest.param(torch.var_mean, torch.tensor([torch.inf, 1]), id="a running mean"),
        pytest.param(
            lambda x: torch.div(x, 1, out=torch.empty(1, dtype=torch.float64)),
            torch.tensor([2**24 + 1]),
            id="out= of another dtype",
        ),
    ],
)
def test_it_stays_a_call(function, x):
    assert calls(assert_as_eager(function, x, exact=True))


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda i: torch.ones(3)[i], [-3], [3]),
        (lambda i: torch.ones(3).index_select(0, i).sum() * 0, [2], [-1]),
        (lambda i: [torch.ones(3).gather(0, i), i][1], [2], [7]),
        (lambda i: 7 // i, [2], [0]),
        (lambda i: F.nll_loss(torch.ones(1, 3), i), [2], [3]),
        (lambda p: F.binary_cross_entropy(p, torch.ones(1)), [0.5], [1.5]),
    ],
)
def test_it_exits_where_eager_raises(function, good, bad):
    graph = assert_as_eager(function, torch.tensor(good), native=True)
    with pytest.raises((RuntimeError, IndexError)):
        function(torch.tensor(bad))
    with pytest.raises(Exit):
        interpret(graph, [torch.tensor(bad)])


@pytest.mark.parametrize("b", [2, 2.5, True, torch.tensor(2.0).double(), torch.tensor([2])])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32, torch.float64])
def test_promotion(dtype, b):
    def function(a, *tensors):
        (other,) = tensors or [b]
        return a + other, a * other, a / other, a < other, torch.where(a > 0, a, other)

    tensors = [b] if isinstance(b, torch.Tensor) else []
    assert_as_eager(function, torch.tensor([0, 3, -1]).to(dtype), *tensors, native=True)


def test_points_of_a_grid_are_eagers_to_the_bit():
    def grids():
        return torch.arange(0.1, 9, 0.1), torch.linspace(-1, 1, 43), torch.arange(-3.0, 30, 2)

    assert_as_eager(grids, native=True, exact=True)

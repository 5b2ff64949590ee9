"""Kernels that call other operators do so, under the recorder, as they do in eager."""

import pytest
import torch
from support.same import CALLS, calls, compare, replays, runs_eagerly
from torch import nn

import ostinato


@torch.library.custom_op("kernel_tests::squared", mutates_args=())
def squared(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@torch.library.custom_op("kernel_tests::cubed", mutates_args=())
def cubed(x: torch.Tensor) -> torch.Tensor:
    return x @ x @ x


torch.library.register_autocast("kernel_tests::cubed", "cpu", torch.float32)


@torch.library.custom_op("kernel_tests::power", mutates_args=())
def power(z: torch.Tensor) -> torch.Tensor:
    return z * z.conj()


@pytest.mark.parametrize(
    "fn", [torch.linalg.pinv, lambda z: torch.linalg.lstsq(z, z.flip(0), driver="gels")[:2], power]
)
def test_a_kernel_that_conjugates(fn):
    def scenario(wrap):
        f = wrap(lambda z: fn(z))
        return [f(torch.randn(5, 3, dtype=torch.complex128)) for _ in range(CALLS)]

    (f,), _ = compare(scenario)
    assert f.stats.replays


@runs_eagerly("autocast can act inside kernel_tests.squared")
def test_a_custom_operator_under_autocast(wrap):
    with torch.autocast("cpu"):
        return calls(wrap(lambda x: squared(x)), (3, 3))


@replays
def test_a_custom_operator_with_a_rule_for_autocast(wrap):
    with torch.autocast("cpu"):
        return calls(wrap(lambda x: cubed(x @ x)), (3, 3))


@runs_eagerly("autocast can act inside aten._transformer_encoder_layer_fwd")
def test_a_fused_layer_under_autocast(wrap):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad(), torch.autocast("cpu"):
        return calls(wrap(lambda x: layer(x)), (2, 3, 8))


@replays
def test_the_gradient_of_a_distance_from_nan(wrap):
    f, others = wrap(lambda a, b: torch.cdist(a, b, 1).sum()), torch.randn(4, 3)
    points = [torch.tensor([[1, torch.nan, n]], requires_grad=True) for n in range(CALLS)]
    return [torch.autograd.grad(f(a, others), a) for a in points]


@pytest.mark.parametrize("rng", ["eager", "philox"])
def test_an_operator_that_takes_functions(rng):
    def chosen(x):
        return torch.ops.higher_order.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    f = ostinato.jit(chosen, rng=rng)
    with pytest.warns(ostinato.EagerWarning):
        for x in torch.randn(CALLS, 3):
            assert torch.equal(f(x), chosen(x))
    assert not f.stats.replays

"""Tangents through operators that have none in torch, against central differences."""

import pytest
import torch

from ostinato.passes import forward_mode
from ostinato.passes.rules import FORWARD_MODE

aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
BLIND = torch.tensor([[0, 0, -1.0], [-torch.inf] * 3, [0, -torch.inf, 2]], dtype=torch.float64)
HEADS = [(1, 2, 3, 4)] * 3

EXAMPLES = [
    (ATTENTION, HEADS, (), {}),
    (ATTENTION, HEADS, (0.0, True), {"scale": 0.3}),
    (ATTENTION, HEADS, (), {"attn_mask": BLIND}),
    (aten._cdist_forward.default, [(3, 2), (4, 2)], (2.0, None), {}),
    (aten._weight_norm_interface.default, [(3, 2), (3, 1)], (0,), {}),
    (aten.mish_backward.default, [(5,), (5,)], (), {}),
    (aten.hardsigmoid_backward.default, [(5,), (5,)], (), {}),
    (aten.mul.Tensor, [(5,), (5,)], (), {}),
]


@pytest.mark.parametrize(("op", "sizes", "rest", "kwargs"), EXAMPLES)
def test_values_and_tangents(op, sizes, rest, kwargs):
    def carried(*tensors):
        return forward_mode.call(op, (*tensors, *rest), kwargs)

    def moved(step):
        found = op(*(x + step * t for x, t in zip(points, tangents)), *rest, **kwargs)
        return found if isinstance(found, tuple) else (found,)

    torch.manual_seed(0)
    points, tangents = (tuple(torch.randn(s, dtype=torch.float64) for s in sizes) for _ in "pt")
    found = torch.func.jvp(carried, points, tangents)
    values, slopes = (part if isinstance(part, tuple) else (part,) for part in found)
    torch.testing.assert_close(values, moved(0))
    differences = tuple((a - b) / 2e-6 for a, b in zip(moved(1e-6), moved(-1e-6)))
    torch.testing.assert_close(slopes, differences, rtol=1e-6, atol=1e-6)


def test_batched_tangents_give_the_jacobian():
    q, k, v = (torch.randn(size, dtype=torch.float64) for size in HEADS)
    found = torch.func.jacfwd(lambda q: forward_mode.call(ATTENTION, (q, k, v), {})[0])(q)
    expected = torch.autograd.functional.jacobian(lambda q: ATTENTION(q, k, v)[0], q)
    torch.testing.assert_close(found, expected)


def test_without_a_rule_torchs_error_stands():
    x = torch.rand(3, 2)
    with pytest.raises(NotImplementedError, match="forward AD"):
        torch.func.jvp(
            lambda x: forward_mode.call(aten._pdist_forward.default, (x,), {}), (x,), (x,)
        )


def test_every_rule_has_an_example():
    assert set(FORWARD_MODE) <= {op.overloadpacket for op, *_ in EXAMPLES}

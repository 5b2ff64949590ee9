"""A small dynamically quantised layer is native, and rounds its activations as eager does."""

import pytest
import torch
from support.same import calls, compare, outcome, replays
from torch import nn
from torch.ao import quantization

pytestmark = pytest.mark.filterwarnings("ignore:.*quantiz")
quantized = torch.ops.quantized


def layer(inner=37, columns=11, bias=True, config=quantization.default_dynamic_qconfig):
    net = nn.Sequential(nn.Linear(inner, columns, bias=bias))
    return quantization.quantize_dynamic(net, {nn.Linear: config})


def inputs(*sizes):
    made = [torch.randn(sizes) * 10.0**power for power in (-1, 0, 0, 0, 1, 6)]
    halves = torch.randint(-60, 60, sizes) / 2  # With the ends below, half of these are ties.
    halves.view(-1)[:2] = torch.tensor([-63, 64])
    return [*made, made[1].abs(), -made[1].abs(), made[1] + 50, halves, torch.zeros(sizes)]


@pytest.mark.parametrize("sizes", [(1, 37), (5, 37), (2, 3, 37)])
@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"config": quantization.per_channel_dynamic_qconfig}]
)
def test_a_layer(sizes, options):
    def scenario(wrap):
        f = wrap(layer(**options))
        return [f(x) for x in inputs(*sizes)]

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.replays == 8
    is_reduced = torch.backends.quantized.engine != "qnnpack"
    assert ("linear_dynamic" not in wrapper.explain()) == is_reduced


@replays
def test_a_weight_with_a_zero_point_and_a_fused_relu(wrap):
    weight = torch.quantize_per_tensor(torch.randn(6, 16), 0.03, 9, torch.qint8)
    packed = quantized.linear_prepack(weight, torch.randn(6))
    f = wrap(lambda x: quantized.linear_relu_dynamic(x.t(), packed, True))
    return [f(x) for x in inputs(16, 4)]


@replays
def test_values_that_are_left_to_the_kernel(wrap):
    f = wrap(layer())
    odd = [torch.randn(2, 37) * scale for scale in (1e-4, 1e-42, torch.inf, torch.nan)]
    return calls(f, (2, 37)) + [outcome(f, x) for x in odd]


@replays
def test_the_bias_is_written(wrap):
    net = layer()
    f = wrap(net)
    seen = calls(f, (2, 37))
    net[0].bias().detach().add_(1)
    return seen + calls(f, (2, 37))


@pytest.mark.skipif("qnnpack" not in torch.backends.quantized.supported_engines, reason="no engine")
def test_a_weight_that_another_engine_packed(monkeypatch):
    def scenario(wrap):
        with monkeypatch.context() as patch:
            patch.setattr(torch.backends.quantized, "engine", "qnnpack")
            net = layer()
        return calls(wrap(net), (2, 37))

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.replays


def test_changing_batches():
    def scenario(wrap):
        f = wrap(layer())
        return [f(torch.randn(rows, 37)) for rows in range(2, 14)]

    (wrapper,), messages = compare(scenario)
    assert wrapper.stats.replays, messages

"""What a training step holds between forward and backward."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from support.optimised import assert_as_eager, optimised, twin

from ostinato.plan import make_plan
from ostinato.runtime.plans import compile_plan

recompute = importlib.import_module("ostinato.passes.recompute")
ROWS, WIDTH, LAYERS = 512, 8, 8
ACTIVATION = 4 * ROWS * WIDTH


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(recompute, "_MIN_PEAK", 0)
    monkeypatch.setattr(recompute, "_MIN_VALUE", ACTIVATION // 4)


def trained(activation):
    def step(x, *weights):
        for weight in weights:
            x = activation(x @ weight)
        return x, *torch.autograd.grad(x.square().mean(), weights)

    weights = (torch.randn(WIDTH, WIDTH).div(3).requires_grad_() for _ in range(LAYERS))
    return step, torch.randn(ROWS, WIDTH), *weights


def assert_compiled_as_eager(fn, *tensors):
    plan = make_plan(assert_as_eager(fn, *tensors))
    torch.manual_seed(0)
    expected = [each.detach() for each in fn(*map(twin, tensors))]
    torch.manual_seed(0)
    torch.testing.assert_close(compile_plan(plan)(*map(torch.detach, tensors)), expected)
    return plan


ACTIVATIONS = {
    "gelu": (F.gelu, 1),
    "silu through a view": (lambda x: F.silu(x.view(-1, 2 * WIDTH)).view(x.shape), 1),
    "gelu and dropout": (lambda x: F.dropout(F.gelu(x), 0.2), 1.25),
}


@pytest.mark.parametrize("case", ACTIVATIONS)
def test_a_layer_holds_one_activation_and_the_bits_of_its_mask(case, monkeypatch):
    monkeypatch.setattr("ostinato.plan.fusion.CACHED_VOLUME", 0)
    monkeypatch.setattr("ostinato.plan.fusion.MAX_ADVANCE", 0)
    activation, each = ACTIVATIONS[case]
    plan = assert_compiled_as_eager(*trained(activation))
    assert plan.arena_bytes <= (each * LAYERS + 5) * ACTIVATION


def test_what_would_need_another_held_value_is_held_itself():
    graph = optimised(*trained(torch.tanh))
    assert sum(str(node.op) == "tanh" for node in graph.nodes) == LAYERS


def test_an_input_that_is_overwritten_is_read_again_as_it_was():
    def overwrite(x, weight):
        y = x.exp()
        first = y @ weight
        x.mul_(2)
        return ((first @ weight).T @ (first @ weight.T) @ y.T,)

    x, weight = torch.rand(ROWS, WIDTH).double(), torch.rand(WIDTH, WIDTH).double()
    graph = assert_as_eager(overwrite, x, weight)
    assert sum(str(node.op) == "exp" for node in graph.nodes) == 2
    ours, theirs = x.clone(), x.clone()
    found = compile_plan(make_plan(graph))(ours, weight)
    torch.testing.assert_close([*found, ours], [*overwrite(theirs, weight), theirs])


def test_pooling_does_not_hold_its_image():
    def pool(image):
        pooled = F.max_pool2d(image * 2, 2)
        return torch.autograd.grad(pooled.square().sum(), image)

    image = torch.randn(2, 4, 16, 16, requires_grad=True)
    graph = assert_as_eager(pool, image)
    forward, backward = (node for node in graph.nodes if "max_pool" in str(node.op))
    assert forward.args[0] not in backward.operands
    assert_compiled_as_eager(pool, image)

"""A custom Function that the call itself defines."""

import pytest
import torch

import ostinato


def scaled(x, factor, applied):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * factor

        @staticmethod
        def backward(ctx, grad):
            return grad * factor

    return Scale.apply(x) if applied else x * factor


def gradients_are_right(function, applied):
    for _ in range(6):
        x, factor = torch.randn(3, requires_grad=True), torch.randn(3)
        function(x, factor, applied).sum().backward()
        assert torch.equal(x.grad, factor)


def test_one_that_is_never_applied_is_no_obstacle():
    function = ostinato.jit(scaled, strict=True)
    gradients_are_right(function, applied=False)
    assert function.stats.replays


def test_one_that_is_applied_belongs_to_its_call():
    with pytest.warns(ostinato.EagerWarning, match="defines an autograd"):
        gradients_are_right(ostinato.jit(scaled), applied=True)

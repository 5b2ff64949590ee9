"""Eager's own stream, which is the default, through `jit`."""

import pytest
import torch
import torch.nn.functional as F

import ostinato
from ostinato.cpu import random


def noisy(x):
    y = F.dropout(x, 0.3) * torch.randn_like(x)
    return y + torch.rand(3, 1).double() + torch.randperm(20)


@pytest.mark.parametrize("native", [True, False])
def test_values_and_the_generator_are_eagers_with_or_without_native_draws(native, monkeypatch):
    if not native:
        monkeypatch.setattr(random, "supports", lambda *_: False)
    fast, x = ostinato.jit(noisy, strict=True), torch.ones(20, 3).t()
    runs = []
    for fn in (fast, noisy):
        torch.manual_seed(0)
        runs.append([*(fn(x) for _ in range(5)), torch.get_rng_state()])
    torch.testing.assert_close(*runs, rtol=1e-5, atol=1e-5)
    assert fast.stats.replays

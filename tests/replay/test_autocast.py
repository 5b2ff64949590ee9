"""Whole models in 16-bit floats, as machine code."""

import pytest
import torch
import torch.nn.functional as F
from support.optimised import calls, optimised
from torch import nn

import ostinato
from ostinato.against_eager import difference
from ostinato.passes import halves
from ostinato.testing import assert_same

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


class Mixed(nn.Module):
    """A convolution, pooling, norms, attention and a linear layer, under autocast."""

    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.dtype = dtype
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU())
        self.head = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 5))

    def forward(self, x):
        with torch.autocast("cpu", dtype=self.dtype):
            h = F.max_pool2d(self.stem(x), 2).view(-1, 2, 4, 16)
            return self.head(F.scaled_dot_product_attention(h, h, h)).float()


def images(count=4):
    return torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(count))


def test_a_step_under_autocast_has_no_call_and_is_verified(monkeypatch):
    monkeypatch.setenv("OSTINATO_VERIFY", "1")
    model = Mixed(torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    @ostinato.jit
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    for _ in range(6):
        step(images())
    assert step.stats.replays >= 3 and "0 ATen calls" in step.explain(), step.explain()


def test_gradients_flow_out_of_a_call():
    assert_same(Mixed(torch.float16), [(images(),)])


@pytest.mark.parametrize(("factor", "differs"), [(1.004, False), (1.2, True)])
def test_a_difference_in_float32_is_judged_by_the_dtype_that_it_came_through(factor, differs):
    def rounded(x):
        return x.bfloat16().float()

    found = difference(rounded, lambda x: rounded(x) * factor, (torch.ones(3),), 1e-4)
    assert bool(found) == differs
    assert difference(torch.clone, lambda x: x * factor, (torch.ones(3),), 1e-4)


@HALVES
def test_sizes_that_vary(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 8)).to(dtype)
    inputs = [torch.randn(rows, 16).to(dtype) for rows in (20, 33, 47, 9, 3)]
    with torch.no_grad():
        traced = ostinato.trace(model, inputs[0])
        for x in inputs:
            torch.testing.assert_close(traced(x), model(x), rtol=2**-7, atol=2**-9)


def test_a_convolution_of_no_images_stays_in_its_dtype():
    x, weight = torch.ones(0, 3, 4, 4).bfloat16(), torch.ones(2, 3, 3, 3).bfloat16()
    assert_same(F.conv2d, [(x, weight)])


@pytest.mark.parametrize(
    ("rows", "width", "has_instructions", "is_call"),
    [(32, 64, True, False), (1, 512, False, True), (16, 512, False, False), (16, 512, True, True)],
)
def test_a_product_stays_a_call_where_eager_is_faster(
    rows, width, has_instructions, is_call, monkeypatch
):
    monkeypatch.setattr(halves, "has_instructions", lambda dtype: has_instructions)
    x, weight = torch.ones(rows, width).bfloat16(), torch.ones(width, width).bfloat16()
    assert calls(optimised(F.linear, x, weight)) == ["aten.mm.default"] * is_call

"""`profile` says where a replay's time goes, and changes nothing."""

import copy

import pytest
import torch
import torch.nn.functional as F

import ostinato
from ostinato.diagnostics import ReplayError
from ostinato.report.profile import Profile, Row


def profiled(fn, *args):
    wrapped = ostinato.jit(fn, strict=True)
    for _ in range(3):
        wrapped(*args)
    return wrapped.profile(*args)


def test_a_fused_layer_is_one_row_with_its_lines_arithmetic_and_bytes():
    def layer(x, weight, bias):
        y = F.linear(x, weight, bias)
        return y.tanh()

    found = profiled(layer, torch.randn(8, 16), torch.randn(32, 16), torch.randn(32))
    (row,) = found.rows
    assert (row.name, row.calls) == ("matmul 8x32 over 16: add tanh", 1)
    assert row.flops == 2 * 8 * 32 * 16 + 2 * 8 * 32
    assert row.bytes == 4 * (8 * 16 + 32 * 16 + 32 + 8 * 32)
    assert row.seconds == found.seconds > 0
    assert "y = F.linear(x, weight, bias)" in str(found)
    assert "return y.tanh()" in str(found)


def test_repeats_share_a_row_and_aten_calls_have_no_flops():
    def power(x):
        return torch.linalg.matrix_exp(x @ x @ x @ x)

    rows = {row.name: row for row in profiled(power, torch.rand(6, 6) / 6).rows}
    product, call = rows["matmul 6x6 over 6"], rows["call aten.linalg_matrix_exp.default"]
    assert (product.calls, product.flops) == (3, 3 * 2 * 6**3)
    assert (call.calls, call.flops, call.bytes) == (1, None, 2 * 4 * 36)


def test_the_arithmetic_of_convolution_and_causal_attention():
    image, weight, heads = torch.randn(2, 3, 8, 8), torch.randn(5, 3, 3, 3), torch.randn(1, 2, 4, 8)
    assert profiled(lambda x, w: F.conv2d(x, w), image, weight).flops == 2 * (2 * 5 * 36) * 27
    attention = profiled(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), heads)
    assert attention.flops == 2 * 2 * 2 * (1 + 2 + 3 + 4) * 8


def test_profiling_a_training_step_leaves_everything_as_it_was():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.BatchNorm1d(8))
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(5, 4)

    @ostinato.jit
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    def state():
        gradients = [parameter.grad for parameter in model.parameters()]
        return model.state_dict(), optimizer.state_dict()["state"], gradients, torch.get_rng_state()

    for _ in range(6):
        step(x)
    before, stats = copy.deepcopy(state()), step.stats
    assert step.profile(x).flops > 0
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert step.stats == stats


def test_arguments_that_take_another_branch_are_refused_with_its_line():
    def branching(x):
        return x + 1 if x.sum() > 0 else x - 1

    wrapped = ostinato.jit(branching)
    for _ in range(3):
        wrapped(torch.ones(3))
    with pytest.raises(ReplayError, match=r"leave the recorded path.*x\.sum\(\) > 0"):
        wrapped.profile(-torch.ones(3))


def test_the_table_sums_what_it_leaves_out():
    rows = [Row("a", 2, 3e-3, 6_000_000, 3_000_000, ()), Row("b", 1, 1e-3, None, 500, ())]
    assert Profile(tuple(rows)).table(1).splitlines() == [
        "      time  share  calls  GFLOP/s     bytes   GB/s",
        "    3.0 ms  75.0%      2      2.0    3.0 MB    1.0  a",
        "    1.0 ms  25.0%      1        -   500.0 B    0.0  1 others",
        "    4.0 ms 100.0%      3      1.5    3.0 MB    0.8  total",
    ]
    assert str(Profile(())).endswith("total")

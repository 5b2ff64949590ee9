"""`profile` says where a replay's time goes, and changes nothing."""

import copy
import time

import pytest
import torch
import torch.nn.functional as F
from support import hot_spots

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


@pytest.fixture
def supplied(monkeypatch):
    hot_spots.supply_times(monkeypatch)


def profile_of(program):
    wrapped, args = program()
    return wrapped.profile(*args)


def texts(found):
    return [line.source.text for line in found.lines]


def test_a_product_s_time_belongs_to_its_line(supplied):
    found = profile_of(hot_spots.convolutions)
    assert texts(found)[:2] == ["y = big(x)", "return small(y)"]
    assert found.lines[0].seconds == found.rows[0].seconds
    assert "y = y.relu()" in [source.text for source in found.rows[0].sources]
    assert "y = big(x)" in str(found).partition("slowest lines\n")[2].splitlines()[0]


def test_a_loop_s_time_belongs_to_its_busiest_line():
    def chain(x):
        y = x + 1
        z = y.sin()
        return z * 2

    def rows(x):
        total = x.exp().sum(1)
        return total.sin().cos()

    assert texts(profiled(chain, torch.ones(64))) == ["z = y.sin()"]
    assert texts(profiled(rows, torch.ones(8, 64))) == ["total = x.exp().sum(1)"]


@torch.library.custom_op("profiled::wait", mutates_args=())
def wait(seconds: torch.Tensor) -> torch.Tensor:
    if seconds:
        time.sleep(float(seconds))
    return seconds.clone()


def test_calls_that_look_alike_have_their_own_times():
    def two(short, long):
        first = wait(short)
        return first, wait(long)

    slow, quick = profiled(two, torch.tensor(0.0), torch.tensor(0.02)).rows
    assert slow.name == quick.name and "wait(long)" in slow.sources[0].text
    assert slow.seconds >= 0.019 > quick.seconds


def test_a_repeated_kernel_leads_by_its_total(supplied):
    loop, head = profile_of(hot_spots.recurrent).rows
    assert (loop.calls, head.calls) == (100, 1)
    assert loop.seconds / 100 < head.seconds < loop.seconds


def test_a_training_step_s_lines_have_their_backward_and_a_return_has_nothing(supplied):
    found = profile_of(hot_spots.training)
    assert texts(found)[0] == "hidden = first(x).tanh()"
    assert 0 < found.lines[0].backward < found.lines[0].seconds
    assert sum(line.seconds for line in found.lines) == pytest.approx(found.seconds)
    assert "return loss.detach()" not in found.table(None)


def test_a_copy_belongs_to_the_line_that_asks_for_it():
    def copies(x, kept):
        kept.copy_(x)
        twin = x.clone()
        return twin.view(-1)

    found = profiled(copies, torch.ones(4, 4), torch.ones(4, 4))
    named = {source.text for row in found.rows for source in row.sources}
    assert "twin = x.clone()" in named and "return twin.view(-1)" not in named
    assert texts(profiled(lambda x, kept: kept.copy_(x), torch.ones(4), torch.ones(4)))


def test_a_lookup_is_not_called_a_copy():
    (row,) = profiled(F.embedding, torch.tensor([2, 0, 1]), torch.ones(4, 8)).rows
    assert row.name == "loop 3x8: gather"


def test_the_recording_whose_checks_pass_is_timed():
    wrapped, (x,) = hot_spots.both_sides()
    assert "return x @ x" in texts(wrapped.profile(x))
    assert "sin" in str(wrapped.profile(-x)) and "matmul" not in str(wrapped.profile(-x))


def test_arguments_that_miss_are_told_which_guard():
    wrapped, (x,) = hot_spots.both_sides()
    with pytest.raises(ReplayError, match=r"is now a Tensor f64\[16, 16\]"):
        wrapped.profile(x.double())


@pytest.mark.parametrize("batches", [[6] * 4, [2, 2, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9]])
def test_a_backward_outside_the_function_is_timed_once_it_has_run(batches):
    layer = torch.nn.Linear(4, 8, bias=False)
    wrapped, x = ostinato.jit(lambda x: layer(x).tanh()), torch.randn(6, 4)
    for batch in batches:
        wrapped(torch.randn(batch, 4))
    assert "backward outside the function is left out" in str(wrapped.profile(x))
    wrapped(x).sum().backward()
    wrapped(x).square().sum().backward()  # Another layout of gradient, so a second variant.
    gradient, stats = layer.weight.grad.clone(), wrapped.stats
    found = wrapped.profile(x)
    products = [(row.is_backward, row.calls) for row in found.rows if "matmul" in row.name]
    assert sorted(products) == [(False, 1), (True, 1)] and "over 6" in str(found)
    assert not found.note and found.lines[0].backward > 0
    assert torch.equal(layer.weight.grad, gradient) and wrapped.stats == stats


def test_it_says_that_a_custom_backward_is_left_out():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    wrapped, x = ostinato.jit(lambda x: Double.apply(x).sin()), torch.ones(3, requires_grad=True)
    for _ in range(5):
        wrapped(x).sum().backward()
    assert "autograd.Function" in wrapped.profile(x).note

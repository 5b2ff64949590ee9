"""The integers narrower than int64, as machine code against eager."""

import pytest
import torch
import torch.nn.functional as F
from support.guarded_plans import assert_runs_as_interpreted
from support.optimised import assert_as_eager
from support.product_checks import steps
from support.same import compare, outcome

NARROW = (torch.int32, torch.int16, torch.int8, torch.uint8)


def edges(dtype):
    limits = torch.iinfo(dtype)
    near = [0, 1, -1, 2, -2, 7, -7, 100, limits.bits - 1, limits.bits]
    return torch.tensor([*near, limits.min, limits.min + 1, limits.max]).to(dtype)


def assert_native_and_exact(function, *tensors):
    graph = assert_as_eager(function, *tensors, native=True, exact=True)
    assert_runs_as_interpreted(graph, tensors, exact=True)


@pytest.mark.parametrize("dtype", [*NARROW, torch.int64], ids=str)
def test_arithmetic_wraps_as_eagers(dtype):
    def function(a, b):
        wrapped = a + b, a - b, a * b, -a, a.abs(), a**3, a.add(b, alpha=3), a + 100, ~a ^ b
        return *wrapped, a << b, a >> b, a < b, a >= 7, a.maximum(b), a.clamp(2, 9), a.sign()

    assert_native_and_exact(function, edges(dtype)[:, None], edges(dtype))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_division_rounds_as_eagers(dtype):
    def function(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b, a // 3, a.fmod(3)

    x = edges(dtype)  # Eager traps on the least int32 over -1.
    assert_native_and_exact(function, x[x.long() != -(2**31), None], x[x != 0])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_reductions_neither_overflow_nor_start_from_zero(dtype):
    def function(x):
        sums = x.sum(1), x.sum(dtype=dtype), x.trace(), x[:, :5].cumsum(1), x[0] @ x[1]
        return *sums, x.amax(1), x.amin(1), x.amin(0), x.argmax(1), x.argmin(0), x.any(1)

    x = edges(dtype)[:, None].repeat(1, 70)
    x[:9, 3] = 5
    assert_native_and_exact(function, x)


def test_promotion_is_eagers():
    def function(u, i, w):
        return u + i, u < i, u * w, u + w[3], u * 0.5, torch.where(u > 3, u, i), torch.cat([u, i])

    assert_native_and_exact(function, *map(edges, (torch.uint8, torch.int8, torch.int32)))


def test_int32_indexes():
    def function(x, at):
        rows = at.abs()
        return x[at], x.index_select(0, rows), F.embedding(rows, x), x.index_add(0, rows, x[:3])

    assert_native_and_exact(function, torch.randn(5, 4), torch.tensor([4, -1, 0]).int())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x + n,
        lambda x, n: x < n,
        lambda x, n: x.clamp(max=n),
        lambda x, n: x.masked_fill(x > 3, n),
        lambda x, n: x // (x * 0 + n),
    ],
)
def test_a_number_that_stops_fitting_gets_eagers_answer_or_error(function):
    def scenario(wrap):
        f = wrap(function)
        return [outcome(f, edges(torch.uint8), n) for n in (*range(1, 9), 0, 256, -1, 300, -300, 9)]

    (f,), _ = compare(scenario)
    assert f.stats.replays


def test_only_a_small_image_is_flipped_element_by_element():
    assert_native_and_exact(lambda x: x.flip(1), edges(torch.uint8).repeat(3, 1))
    assert steps(lambda x: x.flip(1), torch.zeros(500, 500).byte()) == ["aten.flip.default"]

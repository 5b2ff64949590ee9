"""Functions and gradients for which torch has another formula under a dispatch mode."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.same import CALLS, compare, outcome, replays
from torch.utils.checkpoint import checkpoint

FACTORS = [
    [2.0, 3.0, 4.0],
    [0.0, 3.0, 4.0],
    [0.0, 0.0, math.inf],
    [0.0, 0.0, 2.0],
    [1.0, math.inf, 2.0],
    [1.0, math.nan, 2.0],
    [1e30, 1e30, 1e-30],
]


def gradient_of(loss, wrap, inside, create_graph=False):
    loss = loss if inside else wrap(loss)

    def gradient(*xs):
        found = torch.autograd.grad(loss(*xs).sum(), xs, create_graph=create_graph)
        return [(each.detach(), each.stride()) for each in found]

    return wrap(gradient) if inside else gradient


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    "loss, create_graph",
    [
        (lambda x: x.prod().sqrt(), False),
        (lambda x: x.prod(0), False),
        (lambda x: x.cumprod(0), True),
        (lambda x: checkpoint(torch.prod, x, use_reentrant=False), False),
    ],
)
def test_products_of_special_factors(loss, create_graph, inside):
    def scenario(wrap):
        f = gradient_of(loss, wrap, inside, create_graph)
        rows = [FACTORS[0]] * 4 + [FACTORS[2]] * 3 + FACTORS
        return [f(torch.tensor(row, requires_grad=True)) for row in rows]

    (f,), _ = compare(scenario)
    assert f.stats.replays


def test_products_with_any_number_of_zeros_share_a_program():
    def scenario(wrap):
        f = gradient_of(lambda x: x.relu().prod(1), wrap, inside=True)
        return [f(torch.randn(20, 2, requires_grad=True)) for _ in range(12)]

    (f,), _ = compare(scenario)
    assert (f.stats.compiles, f.stats.replays > 6) == (1, True)


@pytest.mark.parametrize("inside", [False, True])
def test_the_strides_of_the_gradient_of_ormqr(inside):
    def scenario(wrap):
        given = [t.requires_grad_() for t in (*torch.geqrf(torch.randn(3, 3)), torch.randn(3, 2))]
        f = gradient_of(lambda *xs: torch.ormqr(*xs).square(), wrap, inside)
        return [f(*given) for _ in range(CALLS)]

    (f,), _ = compare(scenario)
    assert f.stats.replays


@replays
def test_the_strides_of_the_gradient_of_masked_select(wrap):
    mask, x = torch.eye(3, dtype=torch.bool), torch.randn(3, 3).t().requires_grad_()
    f = gradient_of(lambda x: x.masked_select(mask), wrap, inside=True)
    return [f(x) for _ in range(CALLS)]


@replays
def test_a_second_derivative_of_a_determinant_at_the_identity(wrap):
    def curvature(a):
        (slope,) = torch.autograd.grad(a.det(), a, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), a)

    f = wrap(curvature)
    return [f(torch.eye(2, requires_grad=True)) for _ in range(CALLS)]


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("solve", [torch.linalg.eig, torch.linalg.eigh])
def test_a_loss_on_the_phase_of_eigenvectors(solve, inside):
    def scenario(wrap):
        def loss(a, phase):
            vectors = solve(a)[1]
            return vectors.abs() + phase * vectors.imag

        f = gradient_of(loss, wrap, inside)
        a = torch.randn(3, 3, dtype=torch.complex128, requires_grad=True)
        phases = [torch.tensor(p, requires_grad=True) for p in [0.0] * CALLS + [1.0]]
        found = [outcome(f, a, phase) for phase in phases]
        assert found[-1][0] == "RuntimeError"
        return found

    (f,), _ = compare(scenario)
    assert f.stats.replays


@replays
def test_a_quantile_out_of_range(wrap):
    f = wrap(torch.quantile)
    shares = [1.5] + [0.5] * CALLS + [-0.1, 1.01]
    return [outcome(f, torch.arange(5.0), torch.tensor([q])) for q in shares]


@replays
def test_a_bias_of_a_wider_dtype(wrap):
    f, x = wrap(F.linear), torch.randn(2, 3, 4, 5).transpose(0, 2)
    return [f(x, torch.randn(2, 5), torch.randn(2).double()) for _ in range(CALLS)]


def test_a_mask_that_is_larger_than_the_scores():
    def scenario(wrap):
        f, q = wrap(F.scaled_dot_product_attention), torch.randn(1, 3, 4)
        return [outcome(f, q, q, q, torch.zeros(2, 3, 3)) for _ in range(3)]

    compare(scenario)


@pytest.mark.parametrize(
    "function", [torch.linalg.pinv, torch.pinverse, lambda a: F.bilinear(a, a, a.expand(2, 3, 3))]
)
def test_autocast_inside_a_kernel(function):
    def scenario(wrap):
        f, a = wrap(function), torch.randn(3, 3)
        with torch.autocast("cpu", torch.bfloat16):
            return [f(a) for _ in range(CALLS)]

    compare(scenario)


@pytest.mark.parametrize("inside", [False, True])
def test_one_program_has_the_gradient_of_products_at_all_sizes(inside):
    def scenario(wrap):
        f = gradient_of(lambda x: x.prod(1), wrap, inside)
        found = [f(torch.randn(rows, 3, requires_grad=True)) for rows in range(2, 12)]
        return found, f(torch.full((12, 3), math.inf, requires_grad=True))

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 5

"""Derivatives of the derivatives of a replayed call."""

import pytest
import torch
import torch.nn.functional as F
from support.scenarios import CALLS, grads, leaf, outcome, replayed
from torch import nn
from torch.autograd import functional, grad

import ostinato

LAYERS = {
    "silu": nn.SiLU,
    "dropout": lambda: nn.Sequential(nn.Dropout(0.4), nn.Softmax(1)),
    "in place": lambda: nn.Sequential(nn.Linear(4, 4), nn.ELU(inplace=True)),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "layer norm": lambda: nn.LayerNorm(4),
    "group norm": lambda: nn.GroupNorm(1, 4),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("layer", LAYERS)
@replayed
def test_gradient_penalty(wrap, layer):
    model = nn.Sequential(nn.Linear(3, 4), LAYERS[layer](), nn.Tanh(), nn.Linear(4, 1)).double()
    f = wrap(model)
    for _ in range(3):
        x = leaf(5, 3, dtype=torch.float64)
        score, other = f(x), f(leaf(5, 3, dtype=torch.float64))
        (slope,) = grad(score.sum(), x, create_graph=True)
        (slope.square().sum() + score.sum() - other.sum()).backward()
        yield slope, grads(x, *model.parameters())


@replayed
def test_third_derivative(wrap):
    f = wrap(lambda x: (x.exp() * x[:1]).tanh())
    for _ in CALLS:
        x = leaf(3)
        y = f(x * 0.5)
        for _ in range(3):
            (y,) = grad(y.square().sum(), x, create_graph=True)
            yield y


@replayed
def test_operators_that_save_what_they_overwrite(wrap):
    def fn(x):
        y = (x * 2).mul_(x.cos())
        y[1:].sin_()
        y[:2] *= x[1:]
        return y.sum()

    f = wrap(fn)
    for _ in CALLS:
        x = leaf(3)
        yield grad(grad(f(x), x, create_graph=True)[0].square().sum(), x)


@replayed
def test_a_conjugate_gradient(wrap):
    f = wrap(torch.fft.hfft)
    for _ in CALLS:
        x = leaf(3)
        yield grad(grad(f(x).sin().sum(), x, create_graph=True)[0].sum(), x)


@replayed
def test_real_eigenvalues_of_a_complex_matrix(wrap):
    f = wrap(lambda x: torch.linalg.eigh(x + x.mH))
    for _ in CALLS:
        x = leaf(3, 3, dtype=torch.complex128)
        values, vectors = f(x)
        (slope,) = grad(values.sin().sum() + vectors.abs().sum(), x, create_graph=True)
        yield grad(slope.abs().sum(), x)


@replayed
def test_an_input_that_eager_does_not_save_may_be_overwritten(wrap):
    f = wrap(lambda x, shift: (x + shift).sin())
    for _ in CALLS:
        x, shift = leaf(3), torch.randn(3)
        y = f(x, shift)
        shift.zero_()
        yield grad(grad(y.sum(), x, create_graph=True)[0].sum(), x)


@replayed
def test_second_derivative_with_respect_to_an_output(wrap):
    def fn(x):
        hidden = x.tanh()
        return hidden, hidden.pow(3).sum()

    f = wrap(fn)
    for _ in CALLS:
        x = leaf(3)
        hidden, loss = f(x)
        yield grad(grad(loss, x, create_graph=True)[0].sum(), (hidden, x))


@replayed
def test_a_linear_function_has_a_constant_gradient(wrap):
    f = wrap(lambda x: x * 3)
    for _ in CALLS:
        x = leaf(3)
        yield grad(f(x).sum(), x, create_graph=True)


@replayed
def test_saved_results_that_the_call_dropped(wrap):
    f = wrap(lambda x: torch.linalg.eigh(x + x.T)[0].square().sum())
    for _ in CALLS:
        x = leaf(3, 3, dtype=torch.float64)
        yield grad(grad(f(x), x, create_graph=True)[0].sin().sum(), x)


@replayed
def test_a_call_that_differentiates_inside(wrap):
    net = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))

    def residual(t):
        t = t.detach().requires_grad_()
        u = net(t)
        return (grad(u.sum(), t, create_graph=True)[0] + u).square().mean()

    f = wrap(residual)
    for n in range(8):
        slopes = grad(f(torch.rand(5, 1)), list(net.parameters()), create_graph=n % 2 == 1)
        yield slopes, outcome(sum(s.square().sum() for s in slopes).backward)
        yield grads(*net.parameters())


@replayed
def test_hessians_and_products(wrap):
    def fn(x):
        y = x * 2
        y[1:] = x[:2].sin() * x[0]
        return F.log_softmax(y, 0)[0]

    f = wrap(fn)
    for _ in range(3):
        x, v = torch.randn(3), torch.randn(3)
        yield functional.hessian(f, x, vectorize=True), functional.hvp(f, x, v)
        yield functional.jvp(f, x, v)


def test_torchs_own_numerical_checks():
    f = ostinato.jit(lambda x, w: ((x @ w).sigmoid(), x.softmax(1)))
    inputs = leaf(2, 3, dtype=torch.float64), leaf(3, 2, dtype=torch.float64)
    assert torch.autograd.gradcheck(f, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(f, inputs, check_batched_grad=True)
    assert f.stats.replays > f.stats.recordings


class Noting(torch.autograd.Function):
    runs = 0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, incoming):
        Noting.runs += 1
        return incoming


@pytest.mark.parametrize("made", ["outside", "inside", "by a returned result"])
@replayed
def test_a_penalty_reaches_only_what_the_slope_depends_on(wrap, made):
    def critic(x, w, shift):
        hidden = (x @ w).tanh()
        shift = Noting.apply(shift) if made == "inside" else shift
        score = (hidden @ w).sin() + shift
        return (score, hidden.exp() + shift) if made == "by a returned result" else (score,)

    f, w, bias, hooked = wrap(critic), leaf(2, 2), leaf(2), []
    bias.register_hook(hooked.append)
    for _ in CALLS:
        x, Noting.runs = leaf(3, 2), 0
        shift = Noting.apply(bias)
        score, *_ = f(x, w, shift)
        (slope,) = grad(score.sum(), x, create_graph=True)
        del score, _
        slope.square().sum().backward()
        yield grads(x, w, bias), len(hooked), Noting.runs


@replayed
def test_a_second_derivative_of_the_part_that_a_backward_left(wrap):
    f = wrap(lambda a, b: a.tanh().sum() + b.tanh().sum())
    for _ in CALLS:
        a, b = leaf(3), leaf(3)
        y = f(a, b)
        yield grad(y, a), grad(grad(y, b, create_graph=True)[0].sum(), b)

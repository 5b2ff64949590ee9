"""On awkward inputs, native code is never much further from float64 than eager is."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from support.product_checks import compiled, steps, with_gradients

EPS = torch.finfo(torch.float32).eps
FILLS = (0.0, 0.1, 3.3, -1e4, -1e9, 1e15, 1e30, torch.finfo(torch.float32).min)
SEEDS = pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 300), marks=pytest.mark.slow)], ids=str
)


def _chosen(x, pick):
    """A mask of elements, or of whole slices along some dimensions."""
    sizes = [pick([size, size, 1]) for size in x.shape]
    return (torch.rand(sizes) < pick([0.003, 0.05, 0.5, 0.95])).expand(x.shape)


def _flat_slices(x, pick):
    firsts = [slice(1)] * pick([1, x.dim() - 1])
    return 4 * x[..., *firsts].expand(x.shape)


KINDS = {
    "constant": lambda x, pick: torch.full_like(x, pick(FILLS)),
    "constant slices": _flat_slices,
    "sparse": lambda x, pick: x * _chosen(x, pick) * pick([1, 1e6]),
    "masked": lambda x, pick: x.masked_fill(_chosen(x, pick), pick(FILLS)),
    "large": lambda x, pick: x * pick([1e4, 1e10, 1e17, 1e25]),
    "small": lambda x, pick: x * pick([1e-4, 1e-12]),
    "offset": lambda x, pick: x + pick([1e2, -1e4, 1e6]),
}


def awkward(sizes, seeds):
    """Yield a description and a tensor, for each kind and seed."""
    for seed in seeds:
        for kind, make in KINDS.items():
            torch.manual_seed(seed)
            pick = random.Random(f"{kind}{seed}").choice
            yield f"{kind}, seed {seed}", make(torch.randn(sizes), pick).contiguous()


def errors(found, exact):
    return (found.double() - exact).abs().nan_to_num(torch.inf, torch.inf)


def assert_near_float64(found, eager, exact, what):
    """Where eager is finite, the largest error is a few times its own, or a few ulp."""
    finite = eager.isfinite() & exact.isfinite()
    if finite.any():
        ours, theirs = (errors(each, exact)[finite].max() for each in (found, eager))
        assert ours <= 4 * theirs + 16 * EPS * exact[finite].abs().max() + 1e-37, what


def _gain(x, dim):
    return torch.linspace(0.5, 1.5, x.shape[dim]).to(x.dtype)


def _attend(x):
    q, k = (torch.linspace(-1, n, 2 * 40 * 8).view(1, 2, 40, 8).to(x.dtype) for n in (1, 2))
    return F.scaled_dot_product_attention(q, k, k, x)


ROWS, LONG, IMAGES = (6, 384), (3, 5001), (4, 6, 9, 11)
OPERATORS = {
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[1:], _gain(x, 1), _gain(x, 1), 1e-12), ROWS),
    "layer_norm, long": (lambda x: F.layer_norm(x, x.shape[1:]), LONG),
    "layer_norm, short": (lambda x: F.layer_norm(x, x.shape[1:]), (50, 3)),
    "group_norm": (lambda x: F.group_norm(x, 2, _gain(x, 1), _gain(x, 1)), IMAGES),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, _gain(x, 1), _gain(x, 1), True), IMAGES),
    "batch_norm, rows": (lambda x: F.batch_norm(x, None, None, training=True), (100, 24)),
    "instance_norm": (F.instance_norm, IMAGES),
    "rms_norm": (lambda x: F.rms_norm(x, x.shape[1:], eps=1e-6), ROWS),
    "normalize": (F.normalize, ROWS),
    "vector_norm": (lambda x: x.norm(dim=1), LONG),
    "softmax": (lambda x: x.softmax(1), ROWS),
    "softmax, down": (lambda x: x.softmax(0), (120, 24)),
    "log_softmax": (lambda x: x.log_softmax(1), LONG),
    "logsumexp": (lambda x: x.logsumexp(1), ROWS),
    "attention": (_attend, (1, 2, 40, 40)),
    "var": (lambda x: x.var(1), ROWS),
    "std": (lambda x: x.std((0, 2, 3)), IMAGES),
    "mean": (lambda x: x.mean(1), (3, 4000)),
    "mean, down": (lambda x: x.mean(0), (120, 24)),
}


@SEEDS
@pytest.mark.parametrize("name", OPERATORS)
def test_operators_and_their_gradients(name, seeds):
    operator, sizes = OPERATORS[name]
    tracks = operator is not _attend  # Fused attention has no gradient for its mask.
    function = with_gradients(operator) if tracks else lambda _, x: [operator(x)]
    torch.manual_seed(0)
    example = torch.randn(sizes, requires_grad=tracks)
    gradient = torch.randn(operator(example).shape)
    native = compiled(function, gradient, example)
    for what, x in awkward(sizes, seeds):
        eager = function(gradient, x.clone().requires_grad_(tracks))
        exact = function(gradient.double(), x.double().requires_grad_(tracks))
        # Past this, eager's formula for a norm's gradient cancels even in float64.
        count = 1 if "_norm" in name and x.abs().max() > 1e6 else 2
        for results in zip(native(gradient, x)[:count], eager, exact):
            assert_near_float64(*results, what)


def _softly_masked(weight):
    return weight * torch.tensor([1, 1e-3, 1e-7, 1e-20])[torch.randint(4, weight.shape[2:])]


FILTERS = (
    torch.clone,
    torch.abs,
    torch.relu,
    torch.ones_like,
    _softly_masked,
    lambda weight: (8 * weight).exp() / 1e9,
    lambda weight: weight * (torch.rand(weight.shape[2:]) < 0.5),
)
CONVOLUTIONS = {
    "transformed": ((2, 32, 15, 16), (32, 32, 3, 3), {"padding": 1}),
    "unfolded": ((2, 6, 15, 16), (16, 6, 5, 5), {"padding": 2, "stride": 2}),
    "depthwise": ((2, 8, 15, 16), (8, 1, 3, 3), {"padding": 1, "groups": 8}),
}


@SEEDS
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, seeds):
    """Each result is also near in terms of its own products, which a large neighbour is not in."""
    sizes, taps, settings = CONVOLUTIONS[name]
    convolve = functools.partial(F.conv2d, **settings)
    native, pick = compiled(convolve, torch.ones(sizes), torch.ones(taps)), random.Random(0).choice
    for what, image in awkward(sizes, seeds):
        weight = pick(FILTERS)(torch.randn(taps))
        (found,), exact = native(image, weight), convolve(image.double(), weight.double())
        terms = convolve(image.double().abs(), weight.double().abs())
        fits = terms < torch.finfo(torch.float32).max
        assert (errors(found, exact) <= 2e-4 * terms + 1e-37)[fits].all(), what
        assert_near_float64(found[fits], convolve(image, weight)[fits], exact[fits], what)


NORMS = {
    "layer": lambda x, gain, bias: F.layer_norm(x.mT, (6,), gain, bias, 1e-12).mT,
    "layer, long": lambda x, gain, bias: F.layer_norm(x, x.shape[1:], eps=1e-12) + bias[:, None],
    "group": lambda x, gain, bias: F.group_norm(x, 2, gain, bias),
    "batch": lambda x, gain, bias: F.batch_norm(x, None, None, gain, bias, True),
    "instance": lambda x, gain, bias: F.instance_norm(x, None, None, gain, bias),
    "variance": lambda x, gain, bias: (x.var(2, keepdim=True) + bias[:, None]).expand(x.shape),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_a_constant_normalises_to_exactly_the_bias(name, dtype):
    torch.manual_seed(0)
    x, gain, bias = (torch.randn(sizes, dtype=dtype) for sizes in ((3, 6, 77), 6, 6))
    assert set(steps(NORMS[name], x, gain, bias)) == {"Loop"}
    native = compiled(NORMS[name], x, gain, bias)
    for fill in (*FILLS, *torch.randn(40, dtype=dtype).tolist(), torch.finfo(dtype).min / 2):
        (found,) = native(torch.full_like(x, fill), gain, bias)
        assert torch.equal(found, bias[:, None].expand(x.shape)), fill

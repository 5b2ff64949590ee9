"""Operators that are made of others, and reach the recorder whole because autograd is skipped."""

import pytest
import torch
import torch.nn.functional as F
from support.same import CALLS, calls, compare, replays, runs_eagerly

import ostinato

LIBRARY = torch.library.Library("composite_tests", "DEF")
LIBRARY.define("scaled(Tensor x) -> Tensor")
LIBRARY.impl("scaled", lambda x: x * x.sum(), "CompositeImplicitAutograd")
LIBRARY.define("summed(Tensor x) -> Tensor")
LIBRARY.impl("summed", lambda x: x * float(x.numpy().sum()), "CompositeImplicitAutograd")


def on_a_default_device(x):
    with torch.device("cpu"):
        return torch.ops.aten.linear(x, x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.ops.aten.linear(x, x),
        lambda x: torch.ops.aten.linear.default(x, x),
        lambda x: torch.ops.composite_tests.scaled(x),
        on_a_default_device,
    ],
)
def test_one_that_is_called_by_name_under_inference_mode(fn):
    (f,), _ = compare(torch.inference_mode()(lambda wrap: calls(wrap(fn), (3, 3))))
    assert f.stats.replays


@runs_eagerly("numpy")
def test_the_python_in_one_is_watched(wrap):
    with torch.inference_mode():
        return calls(wrap(lambda x: torch.ops.composite_tests.summed(x)), (3, 3))


@replays
def test_derivatives_that_are_known_to_be_zero(wrap):
    """The derivative of `sign` is a tensor without memory, whose arithmetic calls `to`."""

    @wrap
    def f(x):
        x = x.clone().requires_grad_()
        y = x.abs().square() + F.l1_loss(x, x.detach() / 2)
        for _ in range(3):
            (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return y.detach()

    return calls(f, ()), calls(f, (5,))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.einsum("ij,jk->ik", x, x),
        lambda x: torch.linalg.multi_dot([x, x, x]),
        lambda x: F.linear(x, x),
        lambda x: torch.cdist(x, x, compute_mode="use_mm_for_euclid_dist"),
    ],
)
@pytest.mark.parametrize("rng", ["eager", "philox"])
def test_autocast_reaches_their_parts_under_inference_mode(fn, rng):
    f = ostinato.jit(fn, rng=rng, strict=True)
    with torch.inference_mode(), torch.autocast("cpu"):
        for x in calls(torch.round, (4, 4)):
            torch.testing.assert_close(f(x), fn(x))
    assert f.stats.replays


@replays
def test_a_view_that_one_gives_under_inference_mode_is_tracked(wrap):
    f, found = wrap(lambda x: x.flatten().multiply_(2)), []
    for x in calls(torch.neg, (2, 3)):
        with torch.inference_mode():
            y = f(x)
        found.append((y, y.is_inference(), y._base is x, x._version))
    return found


@replays
def test_their_parts_may_conjugate(wrap):
    f = wrap(lambda z: (torch.fft.hfft(z), torch.linalg.vecdot(z, z.roll(1))))
    with torch.inference_mode():
        return [f(torch.randn(5, dtype=torch.complex128)) for _ in range(CALLS)]

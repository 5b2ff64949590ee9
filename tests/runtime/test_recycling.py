"""A gradient that a step replaces is used again only if nobody could tell."""

import weakref

import pytest
import torch

import ostinato


def settled_step():
    weight = torch.ones(5, requires_grad=True)

    @ostinato.jit
    def step(x):
        weight.grad = None
        (weight * x).sum().backward()

    for _ in range(6):
        step(torch.ones(5))
    assert step.stats.replays
    return weight, step


def test_a_dropped_gradient_comes_back_as_good_as_new():
    weight, step = settled_step()
    addresses = set()
    for n in range(8):
        weight.grad.mul_(2)
        step(torch.full((5,), float(n)))
        assert weight.grad.tolist() == [n] * 5 and weight.grad._version == 0
        addresses.add(weight.grad.data_ptr())
    assert len(addresses) == 2


@pytest.mark.parametrize(
    "keep",
    [
        lambda grad: grad,
        lambda grad: grad[:],
        lambda grad: grad.detach(),
        lambda grad: grad.numpy(),
        lambda grad: grad.untyped_storage(),
        torch._lazy_clone,
    ],
    ids=["itself", "view", "detached", "array", "storage", "lazy copy"],
)
def test_a_gradient_that_is_kept_is_never_overwritten(keep):
    weight, step = settled_step()
    kept = keep(weight.grad)
    before = kept.tolist()
    for n in range(4):
        step(torch.full((5,), 2.0 + n))
    assert kept.tolist() == before


def test_a_gradient_dies_on_time_and_takes_its_attributes_with_it():
    weight, step = settled_step()
    alive = weakref.ref(weight.grad)
    step(torch.ones(5))
    assert alive() is None
    weight.grad.note = 1
    for _ in range(4):
        step(torch.ones(5))
        assert not hasattr(weight.grad, "note")

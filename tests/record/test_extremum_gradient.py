"""The gradient of `max` and its kin, for which torch has another formula under a dispatch mode."""

import math

import pytest
import torch
from support.same import calls, compare, replays


@pytest.mark.parametrize("reduce", [torch.max, torch.min, torch.median, torch.nanmedian])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
def test_an_infinite_gradient_reaches_only_the_chosen_element(reduce, inside, create_graph):
    def steep(x):
        return (reduce(x) - reduce(x).detach()).sqrt()

    def scenario(wrap):
        loss = steep if inside else wrap(steep)

        def gradient(x):
            x = x.t().clone().requires_grad_()
            (found,) = torch.autograd.grad(loss(x), x, create_graph=create_graph)
            return found.detach(), found.stride()

        return calls(wrap(gradient) if inside else gradient, (3, 5))

    (f,), _ = compare(scenario)
    assert f.stats.replays


@replays
def test_a_second_derivative(wrap):
    f, found = wrap(lambda x: x.max() * x.min() ** 3), []
    for x in calls(torch.Tensor.requires_grad_, (6,)):
        (first,) = torch.autograd.grad(f(x), x, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), x))
    return found


@replays
def test_a_mask_of_the_users_still_multiplies(wrap):
    return calls(wrap(lambda x: (x > 0).logical_or_(x.isnan()) * (x.max() + math.inf)), (9,))

"""Sizes of 0 and 1, in the example or in a call, at which torch does something else."""

import pytest
import torch
from support.traces import assert_same, traced

import ostinato


def test_a_slice_that_is_empty_in_the_example():
    def rest(x):
        return x.tanh()[2:]

    assert_same(traced(rest, torch.randn(2, 3)), rest, torch.randn(5, 3))


def test_a_write_to_what_is_a_copy_only_at_other_sizes():
    def doubled(x):
        y = x.tanh()
        y.t().contiguous().mul_(2)
        return y

    trace = traced(doubled, torch.randn(3, 1))
    assert_same(trace, doubled, torch.randn(3, 1))
    with pytest.raises(ostinato.TraceInputError):
        trace(torch.randn(3, 2))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, at: x.gather(0, at),
        lambda x, at: x.scatter(0, at, 1.0),
        lambda x, at: torch.zeros(4, 4).scatter_add_(0, at, x),
    ],
)
def test_an_index_that_is_wider_than_its_tensor(fn):
    def picked(x):
        return fn(x, torch.tensor([[0, 1], [1, 0]]))

    trace = traced(picked, torch.randn(3, 3))
    assert_same(trace, picked, torch.randn(4, 2))
    with pytest.raises(ostinato.TraceInputError):
        trace(torch.randn(4, 1))


def attention(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)


def normalised(x):
    return torch.nn.functional.batch_norm(x, torch.zeros(2), torch.ones(2))


@pytest.mark.parametrize(
    ("fn", "shape"),
    [(attention, (3, 2, 0, 4)), (attention, (3, 0, 5, 4)), (normalised, (0, 2, 5, 4))],
)
def test_an_empty_input_is_kept_from_a_kernel_that_would_divide_by_zero(fn, shape):
    trace = traced(fn, torch.randn(3, 2, 5, 4))
    assert_same(trace, fn, torch.randn(1, 2, 1, 4))
    with pytest.raises(ostinato.TraceInputError, match="> 0"):
        trace(torch.randn(shape))


@torch.no_grad()
def test_a_batch_of_one_shares_a_program_among_lengths():
    def pooled(x):
        return (x @ x.mT / x.shape[0]).softmax(-1).sum(1).flatten() + x.shape[0] * x.shape[1]

    traced = ostinato.trace(pooled, torch.randn(3, 5, 4))
    for sizes in [
        *((1, length) for length in range(2, 40)),
        (2, 7),
        (7, 1),
        (8, 1),
        (1, 1),
        (1, 9),
    ]:
        x = torch.randn(*sizes, 4)
        torch.testing.assert_close(traced(x), pooled(x))
    assert traced.stats.eager_calls == 0
    assert traced.stats.compiles + traced.stats.cache_hits <= 7

"""What real calls draw under Philox: eager's types and errors, and the right distributions."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from support.capture import capture
from support.draw_examples import DRAWS, chances

from ostinato._torch.modes import DispatchMode
from ostinato.ir.graph import Type, leaves
from ostinato.ir.interpreter import interpret
from ostinato.passes import optimise
from ostinato.record.philox import Functional

aten = torch.ops.aten
N = 40_000


def state(seed=11):
    return torch.tensor(seed), torch.tensor(0)


def drawn(fn, *args, seed=11):
    return Functional(fn)(*state(seed), *args)[0]


ROUNDED = {"alpha_dropout", "attention"}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_draw_has_eagers_type_and_leaves_the_generator_alone(name, mode):
    with mode():
        expected = DRAWS[name](chances())
        before = torch.get_rng_state()
        found = drawn(DRAWS[name], chances())
    assert torch.equal(torch.get_rng_state(), before)
    assert list(map(Type.of, leaves(found))) == list(map(Type.of, leaves(expected)))


@pytest.mark.parametrize("name", DRAWS)
def test_the_optimised_graph_draws_what_the_real_call_does(name):
    fn = Functional(DRAWS[name])
    graph = optimise(capture(fn, *state(3), chances()))
    assert not any(node.draws for node in graph.nodes)
    ours, theirs = chances(), chances()
    found, expected = interpret(graph, [*state(), ours]), list(leaves(fn(*state(), theirs)))
    exact = name not in ROUNDED and "randn" not in name and "normal" not in name
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close([*found, ours], [*expected, theirs], **tolerance)


@pytest.mark.parametrize(
    "bad",
    [
        lambda: torch.rand(3, dtype=torch.int64),
        lambda: torch.randn(3, dtype=torch.bool),
        lambda: torch.empty(3).uniform_(2, 1),
        lambda: torch.empty(3).uniform_(0, math.inf),
        lambda: torch.empty(3).uniform_(math.nan, 1),
        lambda: torch.empty(3).normal_(0, -1),
        lambda: torch.normal(0, -torch.ones(3)),
        lambda: torch.normal(torch.ones(2), torch.ones(3)),
        lambda: torch.randint(5, 5, (3,)),
        lambda: torch.randint(300, (3,), dtype=torch.uint8),
        lambda: torch.empty(3).bernoulli_(1.5),
        lambda: torch.bernoulli(torch.tensor([0.5, math.nan])),
        lambda: torch.bernoulli(torch.tensor([0, 1])),
        lambda: torch.empty(1).expand(3).uniform_(),
    ],
)
def test_errors_are_eagers(bad):
    with pytest.raises(RuntimeError) as eager:
        bad()
    with pytest.raises(eager.type, match=re.escape(str(eager.value)[:40])):
        drawn(bad)


def distance(samples, cdf):
    """Kolmogorov and Smirnov's statistic, which exceeds 1.95 once in a thousand times."""
    ordered = samples.double().flatten().sort().values
    steps = (torch.arange(len(ordered)) + 0.5) / len(ordered)
    return (cdf(ordered) - steps).abs().max() * math.sqrt(len(ordered))


@pytest.mark.parametrize(
    ("fn", "cdf"),
    [
        (lambda: torch.rand(N), lambda x: x),
        (lambda: torch.rand(N, dtype=torch.float64), lambda x: x),
        (lambda: torch.rand(N, dtype=torch.float64) * 2**30 % 1, lambda x: x),
        (lambda: torch.empty(N).uniform_(-2, 6), lambda x: (x + 2) / 8),
        (lambda: torch.randn(N), torch.special.ndtr),
        (lambda: torch.randn(N, dtype=torch.float64), torch.special.ndtr),
        (lambda: torch.empty(N).normal_(3, 2), lambda x: torch.special.ndtr((x - 3) / 2)),
        (lambda: torch.normal(1, torch.full((N,), 4.0)), lambda x: torch.special.ndtr((x - 1) / 4)),
        (lambda: torch.randint(2**31, (N,)), lambda x: x / 2**31),
        (lambda: torch.randint(-(2**40), 2**41, (N,)), lambda x: (x + 2**40) / (3 * 2**40)),
        (lambda: torch.empty(N, dtype=torch.int64).random_(), lambda x: x / 2**63),
        (lambda: torch.randint(-(2**63), 2**63 - 1, (N,)), lambda x: x / 2.0**64 + 0.5),
    ],
)
def test_continuous_distributions(fn, cdf):
    assert distance(drawn(fn), cdf) < 1.95


def test_the_tails_of_the_normal_distribution():
    x = drawn(lambda: torch.randn(2_000_000))
    for limit in (3, 4):
        expected = len(x) * math.erfc(limit / math.sqrt(2))
        assert abs((x.abs() > limit).sum() - expected) < 4 * math.sqrt(expected)


@pytest.mark.parametrize(
    ("fn", "shares"),
    [
        (lambda: torch.randint(-2, 5, (N,)), dict.fromkeys(range(-2, 5), 1 / 7)),
        (lambda: torch.empty(N, dtype=torch.bool).random_(), {0: 0.5, 1: 0.5}),
        (lambda: torch.empty(N).bernoulli_(0.3), {0: 0.7, 1: 0.3}),
        (lambda: torch.empty(N).bernoulli_(0), {0: 1}),
        (lambda: torch.empty(N).bernoulli_(1), {1: 1}),
        (lambda: torch.empty(20 * N).bernoulli_(1e-4), {0: 1 - 1e-4, 1: 1e-4}),
        (lambda: torch.bernoulli(torch.full((N,), 0.9)), {0: 0.1, 1: 0.9}),
        (lambda: F.dropout(torch.ones(N), 0.75), {0: 0.75, 4: 0.25}),
        (lambda: aten.native_dropout(torch.ones(N), 0.75, True)[0], {0: 0.75, 4: 0.25}),
    ],
)
def test_discrete_distributions(fn, shares):
    values, counts = drawn(fn).unique(return_counts=True)
    assert values.tolist() == list(shares)
    for count, share in zip(counts, shares.values()):
        assert abs(count - counts.sum() * share) <= 4 * math.sqrt(
            counts.sum() * share * (1 - share)
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rounding_never_reaches_the_upper_bound(dtype):
    eps = torch.finfo(dtype).eps
    assert drawn(lambda: torch.rand(N, dtype=dtype)).max() < 1
    assert drawn(lambda: torch.empty(N, dtype=dtype).uniform_(1, 1 + 4 * eps)).max() < 1 + 4 * eps


def test_draws_are_independent_of_each_other_and_of_their_neighbours():
    def draws():
        return [torch.rand(N + 1), torch.rand(N + 1), torch.randn(N + 1), torch.randn(N + 1)]

    both = [x for seed in (0, 1) for x in drawn(draws, seed=seed)]
    series = torch.stack([x[1:] for x in both] + [x[:-1] for x in both])
    for moment in (series, (series - series.mean(1, keepdim=True)) ** 2):
        assert (torch.corrcoef(moment) - torch.eye(len(series))).abs().max() < 4.5 / math.sqrt(N)


def test_layout_does_not_decide_which_element_gets_which_number():
    assert torch.equal(drawn(torch.rand_like, chances()), drawn(lambda: torch.rand(5, 2, 3)))


def test_a_generator_of_the_users_own_is_obeyed():
    def fn():
        return torch.rand(5, generator=torch.Generator().manual_seed(1))

    assert torch.equal(drawn(fn), fn())


@pytest.mark.parametrize(
    "fn",
    [
        lambda: torch.randperm(9),
        lambda: torch.randn(3, dtype=torch.complex64),
        lambda: torch.empty(4).exponential_(),
    ],
)
def test_other_draws_are_eagers(fn):
    torch.manual_seed(0)
    found = drawn(fn)
    torch.manual_seed(0)
    assert torch.equal(found, fn())


def test_a_mode_below_that_looks_at_the_generator_changes_nothing():
    class Looking(DispatchMode):
        def dispatch(self, func, args, kwargs):
            torch.get_rng_state()
            return func(*args, **kwargs)

    def fn():
        return torch.rand(3) + torch.rand(3)

    with Looking():
        found = drawn(fn)
    assert torch.equal(found, drawn(fn))

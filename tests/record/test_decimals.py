"""A `Decimal` is a constant, and arithmetic on it depends on the thread's context."""

import decimal
from decimal import Decimal

import pytest
import torch
from support.same import compare, outcome, replays


@pytest.fixture(autouse=True)
def own_context():
    with decimal.localcontext():
        yield


@pytest.mark.parametrize(
    "third",
    [
        lambda one: one / 3,
        lambda one: Decimal("1") / 3,
        lambda one: Decimal.from_float(0.1).sqrt(),
        lambda one: (one / 3).quantize(one),
    ],
)
def test_the_context_changes(third):
    def scenario(wrap):
        decimal.setcontext(context := decimal.Context())
        f = wrap(lambda x, one: (x * float(third(one)), str(third(one))))
        seen = [f(torch.ones(1), Decimal("1.0")) for _ in range(6)]
        context.clear_flags()
        seen += [f(torch.ones(1), Decimal("1.0")), context.flags[decimal.Inexact]]
        context.prec, context.rounding = 2, decimal.ROUND_UP
        return [*seen, f(torch.ones(1), Decimal("1.0"))]

    (wrapper,), messages = compare(scenario)
    assert wrapper.stats.replays, messages


@replays
def test_other_values(wrap):
    f = wrap(lambda x, rate: (x * float(rate), repr(rate * 2)))
    rates = ["0.0"] * 6 + ["-0.0", "0.00", "NaN", "sNaN", "Infinity", "0.5"]
    return [outcome(f, torch.ones(1), Decimal(rate)) for rate in rates]


@replays
def test_a_changing_number_meets_one(wrap):
    half = Decimal("0.5")
    f = wrap(lambda x, n: (x + (half < n), half * n, n + half))
    return [f(torch.ones(1), n) for n in [0, 1, 2] + [3] * 8 + [0]]

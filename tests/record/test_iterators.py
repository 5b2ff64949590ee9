"""A call may hold an iterator that is written in C, as long as it leaves it where it is."""

import collections
import copy
import itertools
import operator
import types

import pytest
import torch
from support.same import calls, compare, replays

ITEMS = [float(n) for n in range(60)]
ITERATORS = {
    "list": lambda: iter(ITEMS),
    "tuple": lambda: iter(tuple(ITEMS)),
    "range": lambda: iter(range(60)),
    "dict": lambda: iter(dict.fromkeys(ITEMS)),
    "deque": lambda: iter(collections.deque(ITEMS)),
    "reversed": lambda: reversed(ITEMS),
    "map of zip": lambda: map(sum, zip(ITEMS, ITEMS)),
    "chain": lambda: itertools.chain(ITEMS, ITEMS),
    "islice": lambda: itertools.islice(ITEMS, 50),
    "count": itertools.count,
}


@pytest.mark.parametrize("kind", ITERATORS)
def test_an_iterator_replays_until_the_call_advances_it(kind):
    def scenario(wrap):
        holder = types.SimpleNamespace(source=ITERATORS[kind](), draws=False)
        f = wrap(lambda x: x + (next(holder.source) if holder.draws else len(vars(holder))))
        seen = calls(f, 2)
        holder.draws = True
        return seen + calls(f, 2), next(holder.source)

    (wrapper,), (message,) = compare(scenario)
    assert 0 < wrapper.stats.replays < 7
    assert "advance the iterator" in message


def test_advancing_it_between_calls_costs_nothing():
    def scenario(wrap):
        holder = types.SimpleNamespace(source=iter(ITEMS))
        f = wrap(lambda x: x * len(vars(holder)))
        return [f(torch.tensor(next(holder.source))) for _ in range(12)]

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.replays >= 8


@replays
def test_a_spent_iterator_is_rewound_or_replaced(wrap):
    holder = types.SimpleNamespace(source=iter(range(3)))
    list(holder.source)
    f = wrap(lambda x: x + next(holder.source, -1))
    seen = calls(f, 2)
    holder.source.__setstate__(1)
    seen += calls(f, 2)
    holder.source = iter(range(5, 8))
    return seen + calls(f, 2)


@pytest.mark.parametrize(
    "look",
    [
        operator.length_hint,
        lambda source: source.__length_hint__(),
        lambda source: next(copy.copy(source)),
        lambda source: sum(map(operator.length_hint, [source])),
    ],
)
def test_asking_where_it_stands(look):
    def scenario(wrap):
        source = iter(ITEMS)
        f = wrap(lambda x: x + look(source))
        seen = calls(f, 2)
        next(source)
        return seen + calls(f, 2)

    compare(scenario)


def test_a_cycle_that_comes_round_in_each_call():
    def scenario(wrap):
        source = itertools.cycle([1.0, 2.0])
        f = wrap(lambda x: x * next(source) + next(source))
        seen = calls(f, 2)
        next(source)
        return seen + calls(f, 2)

    compare(scenario)

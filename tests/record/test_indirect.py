"""State that a call reaches indirectly, or holds without using it."""

import copy
import functools
import weakref

import pytest
import torch
from support.same import CALLS, calls, compare, replays
from torch.utils.data import DataLoader, TensorDataset


class Settings:
    def __init__(self, rate):
        self.rate, self.count = rate, 0

    def scale(self, x):
        return x * self.rate


@replays
def test_state_behind_a_weak_proxy(wrap):
    first, second = Settings(2.0), Settings(5.0)

    @wrap
    def f(x, settings):
        settings.count += 1
        return settings.scale(x) + settings.rate

    found = [f(torch.randn(3), weakref.proxy(first)) for _ in range(CALLS)]
    first.rate = 3.0
    found += [f(torch.randn(3), weakref.proxy(each)) for each in (first, second) * CALLS]
    return found, first.count, second.count


@replays
def test_a_weak_proxy_whose_object_has_gone(wrap):
    settings = Settings(2.0)
    proxy = weakref.proxy(settings)

    @wrap
    def f(x):
        try:
            return x * proxy.rate
        except ReferenceError:
            return -x

    found = calls(f, 3)
    del settings
    return found, f(torch.randn(3))


@replays
def test_a_new_partial_outlives_the_call(wrap):
    f = wrap(lambda x: functools.partial(torch.add, x.sin(), alpha=2))
    made = calls(f, 3)
    return [each(torch.ones(3)) for each in made], made[-1].keywords is made[-2].keywords


def test_generators_that_are_held_but_not_resumed_share_a_compile():
    def scenario(wrap):
        f = wrap(lambda x, batches: (x.sin(), batches))
        given = [(n for n in range(3)) for _ in range(CALLS)]
        return [f(torch.randn(3), batches)[1] is batches for batches in given]

    (wrapper,), _ = compare(scenario)
    assert (wrapper.stats.compiles, wrapper.stats.replays) == (1, CALLS - 3)


@pytest.mark.parametrize(
    "read", [lambda g: g.__name__, lambda g: g.gi_code.co_name, lambda g: g.gi_frame.f_locals["n"]]
)
def test_generators_differ_in_what_they_show(read):
    def early(n):
        yield n

    def late(n):
        yield n

    def scenario(wrap):
        f = wrap(lambda x, batches: (x.sin(), read(batches)))
        given = [*(early(1) for _ in range(CALLS)), early(2), late(3)]
        return [f(torch.randn(3), batches) for batches in given]

    compare(scenario)


def test_a_generator_that_the_call_closes_is_closed_each_time():
    def scenario(wrap):
        f = wrap(lambda x, batches: (x.sin(), batches.close()))
        given = [(n for n in range(3)) for _ in range(CALLS)]
        return [(f(torch.randn(3), batches), list(batches)) for batches in given]

    compare(scenario)


@replays
def test_a_deep_copy_beside_a_stored_id(wrap):
    holder = Settings(Settings(2.0))
    holder.count = id(Settings.scale)

    @wrap
    def f(x):
        holder.rate = copy.deepcopy(holder.rate)
        return Settings.scale(holder.rate, x) + bool(holder.count)

    return calls(f, 3)


def test_the_seed_that_a_data_loader_draws_causes_no_exit():
    def scenario(wrap):
        loader = DataLoader(TensorDataset(torch.randn(6, 3)), batch_size=3)
        return calls(wrap(lambda: sum(x.sin() for (x,) in loader)), times=20)

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.replays >= 16


@replays
def test_arithmetic_on_a_large_item_does_not_wrap(wrap):
    f = wrap(lambda x: x.item() + x.item())
    return [f(torch.tensor(number)) for number in (*range(CALLS), 2**63 - 1, -(2**63))]


@pytest.mark.parametrize("use", [lambda n: n, lambda n: n + n, lambda n: -n, lambda n: n % 7])
def test_a_changing_integer_of_any_size(use):
    def scenario(wrap):
        f = wrap(lambda x, n: (x.sin(), use(n)))
        large = (2**62 + 1, 2**63 - 1, -(2**63), 2**63, 2**64 + 5, -(2**70))
        return [f(torch.ones(2), n) for n in (*range(1000, 1000 + CALLS), *large)]

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.replays


def test_a_large_seed_that_is_only_held_needs_one_compile():
    def scenario(wrap):
        f = wrap(lambda x, seed: (x.sin(), seed))
        return [f(torch.ones(2), 2**63 - n) for n in range(1, 2 * CALLS)]

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.replays >= CALLS


@replays
def test_a_new_weak_reference_whose_object_ends_with_the_call(wrap):
    f = wrap(lambda x: (x.sin(), weakref.ref(Settings(1.0))))
    return [(y, reference()) for y, reference in calls(f, 3)]

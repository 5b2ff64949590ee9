"""A call may seed the CPU's generators, and make its own."""

import threading
import types

import numpy
import pytest
import torch
from support.same import calls, compare, outcome, replays, runs_eagerly
from torch.utils.checkpoint import checkpoint

import ostinato

HELD = torch.Generator()


def _new(seed):
    return torch.Generator().manual_seed(seed)


def _bound(seed):
    reseed = HELD.manual_seed
    return reseed(*[seed])


SEEDINGS = {
    "a new generator": _new,
    "a held generator": lambda seed: HELD.manual_seed(seed),
    "a bound method": _bound,
    "every generator": torch.manual_seed,
}


@pytest.mark.parametrize("seeding", SEEDINGS)
@pytest.mark.parametrize("seeds", [[7] * 12, range(-3, 9)])
def test_one_recording_serves_every_seed(seeding, seeds):
    def scenario(wrap):
        def noisy(x, seed):
            before = torch.rand(3)
            generator = SEEDINGS[seeding](seed)
            noise = torch.randn(3, generator=generator) + torch.rand(3)
            return x * before + noise + torch.empty(3).uniform_(generator=generator)

        f = wrap(noisy)
        HELD.manual_seed(0)
        return [f(torch.ones(3), seed) for seed in seeds], torch.rand(2, generator=HELD)

    (wrapper,), messages = compare(scenario)
    assert wrapper.stats.compiles == 1 and wrapper.stats.replays >= 7, messages


@pytest.mark.parametrize("seeding", SEEDINGS)
def test_other_seeds_after_a_compile(seeding):
    def scenario(wrap):
        f = wrap(lambda seed: torch.rand(2, generator=SEEDINGS[seeding](seed)))
        seeds = [*range(8), 2**63 + 5, 2**64, 1.5, numpy.int64(3), True, torch.tensor(4), 9]
        return [outcome(f, seed) for seed in seeds]

    compare(scenario)


@replays
def test_a_seed_from_a_counter_and_from_a_tensor(wrap):
    state = types.SimpleNamespace(step=0)

    def fn(x):
        state.step += 1
        first = torch.rand(2, generator=_new(1000 * state.step))
        return x + first + torch.rand(2, generator=_new(int(torch.randint(99, ()))))

    return calls(wrap(fn), 2, times=10)


@replays
def test_an_exit_takes_the_seeding_back(wrap):
    def fn(x):
        before = torch.rand(2) + torch.rand(2, generator=HELD)
        torch.manual_seed(3)
        HELD.manual_seed(4)
        return before if x.sum() > 0 else -before

    f = wrap(fn)
    return [(HELD.manual_seed(n) and f(torch.tensor(5.5 - n)), torch.rand(1)) for n in range(8)][1:]


@replays
def test_a_forked_generator(wrap):
    def fn(x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(3)
            fixed = torch.rand(2)
        return x + fixed + torch.rand(2)

    return calls(wrap(fn), 2)


@pytest.mark.parametrize("seeding", SEEDINGS)
def test_changing_sizes(seeding):
    def scenario(wrap):
        f = wrap(lambda x: x + torch.rand(1, generator=SEEDINGS[seeding](5)))
        HELD.manual_seed(0)
        return [(f(torch.ones(n)), torch.rand(1, generator=HELD)) for n in range(2, 14)]

    (wrapper,), messages = compare(scenario)
    assert wrapper.stats.replays, messages


@pytest.mark.parametrize("recomputes", [False, True])
def test_gradients_flow_out(recomputes):
    def scenario(wrap):
        def fn(x):
            return (x * torch.randn(3, generator=_new(2))).sin()

        f = wrap(lambda x: checkpoint(fn, x, use_reentrant=False) if recomputes else fn(x))
        inputs = [torch.randn(3, requires_grad=True) for _ in range(7)]
        return [torch.autograd.grad(f(x).sum(), x) for x in inputs]

    (wrapper,), _ = compare(scenario)
    assert recomputes or wrapper.stats.replays


@runs_eagerly("a new Generator")
def test_a_new_generator_that_outlives_the_call(wrap):
    def fn(x):
        generator = _new(3)
        return x + torch.rand(2, generator=generator), generator

    return [(x, torch.rand(2, generator=generator)) for x, generator in calls(wrap(fn), 2)]


def test_threads_do_not_share_a_new_generator():
    def fn(seed):
        generator = _new(seed)
        return sum(torch.rand(4096, generator=generator) for _ in range(4))

    f, wrong = ostinato.jit(fn), []
    for seed in range(8):
        f(seed)

    def work(seed):
        wrong.extend(seed for _ in range(100) if not torch.allclose(f(seed), fn(seed)))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert f.stats.replays > 300 and not wrong


def test_an_accelerator_is_seeded_too(monkeypatch):
    seeds = []
    device = types.SimpleNamespace(manual_seed_all=seeds.append)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: "accelerator")
    monkeypatch.setattr(torch, "get_device_module", lambda _: device)
    f = ostinato.jit(lambda seed: torch.rand(2, generator=torch.manual_seed(seed)))
    for seed in range(10):
        f(seed)
    assert seeds and seeds == list(range(10))[-f.stats.replays :]


@replays
def test_two_generators_with_one_seed_stay_apart(wrap):
    def fn(x):
        first, second = _new(3), _new(3)
        draws = [torch.rand(2, generator=each) for each in (first, second, first, second)]
        return x + torch.cat([*draws, torch.rand(2, generator=first.manual_seed(3))])

    return calls(wrap(fn), 10)


@pytest.mark.parametrize("seeding", SEEDINGS)
def test_asking_for_the_seed(seeding):
    def scenario(wrap):
        def fn(seed):
            before = torch.initial_seed(), HELD.initial_seed()
            return torch.ones(1) * SEEDINGS[seeding](seed).initial_seed(), before

        f = wrap(fn)
        HELD.manual_seed(0)
        return [f(seed) for seed in [3] * 6 + [4, 5, 6, 7, 8, 9]]

    compare(scenario)


@pytest.mark.parametrize("seeding", SEEDINGS)
def test_a_seed_repeats_philox_too(seeding):
    def fn(seed):
        return torch.rand(4, generator=SEEDINGS[seeding](seed)) + torch.rand(4) * 0

    f = ostinato.jit(fn, rng="philox")
    draws = [f(seed % 2) for seed in range(12)]
    assert all(torch.allclose(draw, draws[at % 2]) for at, draw in enumerate(draws))
    assert not torch.equal(*draws[:2])

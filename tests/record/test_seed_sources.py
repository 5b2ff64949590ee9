"""A seed that NumPy draws or splits inside the call is a changing number."""

import numpy
import pytest
import torch
from numpy.random import SeedSequence
from support.same import calls, compare, outcome, replays


def noise(seed):
    return torch.rand(2, generator=torch.Generator().manual_seed(int(seed)))


def drawing(fn, times=8):
    """Give the wrapper of `fn(x, rng)`, whose results and generators have ended as in eager."""

    def scenario(wrap):
        f, rng = wrap(fn), numpy.random.default_rng(1)
        seen = [outcome(f, torch.arange(2.0) + n, rng) for n in range(times)]
        return seen, numpy.random.rand(), rng.random()

    return compare(scenario)[0][0]


def _split(x, rng):
    sequence = SeedSequence(entropy=numpy.random.randint(2**31), spawn_key=(1, rng.integers(9)))
    first, second = sequence.generate_state(2)
    return x + noise(first) * noise(second), second


def _seeds_all(x, rng):
    torch.manual_seed(rng.integers(1, high=99, endpoint=True))
    return x + torch.rand(2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, rng: x + noise(numpy.random.randint(0, 99)) - noise(numpy.random.randint(0, 99)),
        lambda x, rng: x + noise(int(rng.integers(99)) * 2 + 1),
        lambda x, rng: x + noise(SeedSequence([int(x[0]), 4]).generate_state(3)[-1]),
        lambda x, rng: x * numpy.random.randint(9) + noise(3),
        _split,
        _seeds_all,
    ],
)
def test_one_recording_serves_every_draw(fn):
    assert drawing(fn).stats.replays == 5


def _word(x):
    return SeedSequence(int(x[0]) // 6).generate_state(1)[0]


def _kept(x, rng):
    sequence = SeedSequence(int(x[0]) // 6)
    return noise(sequence.generate_state(1)[0]) * sequence.entropy


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, rng: noise(_word(x)) * _word(x),
        lambda x, rng: (noise(1)[_word(x) % 2], -_word(x), _word(x) * 2**20, abs(_word(x))),
        lambda x, rng: (noise(1)[: _word(x)], torch.tensor([_word(x)]).double(), float(_word(x))),
        lambda x, rng: (
            noise(1),
            isinstance(_word(x), int),
            type(_word(x)),
            range(2**32)[_word(x)],
        ),
        lambda x, rng: torch.rand(1, generator=torch.Generator().manual_seed(_word(x))),
        lambda x, rng: noise(SeedSequence(int(x[0]) // 6).generate_state(2).sum()),
        lambda x, rng: noise(SeedSequence(int(x[0]) // 6).generate_state(1, numpy.uint64)[0]),
        lambda x, rng: noise(SeedSequence(5 - int(x[0])).generate_state(1)[0]),
        lambda x, rng: noise(rng.integers(99)) * rng.random(),
        lambda x, rng: rng.random() * noise(rng.integers(99)),
        lambda x, rng: noise(rng.integers(99, size=2)[0]),
        lambda x, rng: noise(numpy.random.randint(1 + int(x[0]) // 6 * 99)),
        lambda x, rng: noise(numpy.random.default_rng(int(x[0]) // 6).integers(99)),
        _kept,
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_other_uses_are_as_in_eager(fn):
    drawing(fn)


def test_an_exit_takes_the_draws_back():
    def fn(x, rng):
        made = noise(rng.integers(99)) + noise(numpy.random.randint(99))
        return made if x[0] < 5 else -made

    assert drawing(fn, times=10).stats.replays


@replays
def test_changing_sizes_and_gradients(wrap):
    f = wrap(lambda x: (x * noise(numpy.random.randint(99))[0]).sin())
    inputs = [torch.randn(size, requires_grad=True) for size in range(2, 12)]
    return [torch.autograd.grad(f(x).sum(), x) for x in inputs], numpy.random.rand()


@replays
def test_numpy_is_seeded_between_calls(wrap):
    f = wrap(lambda x: x + noise(numpy.random.randint(99)))
    seen = calls(f, 2)
    numpy.random.seed(5)
    return seen + calls(f, 2)

"""Runs a scenario eagerly and wrapped, and compares all that it observes."""

import random
import warnings

import numpy
import pytest
import torch

import ostinato

CALLS = 7


def observe(scenario, wrap):
    torch.manual_seed(0)
    numpy.random.seed(0)
    random.seed(0)
    return scenario(wrap), torch.rand(2)


def assert_agree(found, expected):
    assert type(found).__qualname__ == type(expected).__qualname__
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_agree(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_agree(*pair)
    elif isinstance(expected, torch.Tensor):
        loose = {"rtol": 1e-4, "atol": 1e-5} if expected.dtype == torch.float32 else {}
        torch.testing.assert_close(found, expected, equal_nan=True, **loose)
        assert found.requires_grad == expected.requires_grad
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-6, nan_ok=True)
    else:
        assert found == expected


def compare(scenario):
    """Give the wrappers that the scenario made, and the messages of their warnings."""
    wrappers = []

    def wrap(fn):
        wrappers.append(ostinato.jit(fn))
        return wrappers[-1]

    expected = observe(scenario, lambda fn: fn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ostinato.EagerWarning)
        found = observe(scenario, wrap)
    assert_agree(found, expected)
    return wrappers, [str(w.message) for w in caught if w.category is ostinato.EagerWarning]


def replays(scenario):
    """A test that `scenario(wrap)` observes what it does eagerly, and is replayed."""

    def test():
        wrappers, _ = compare(scenario)
        assert any(f.stats.replays for f in wrappers), "\n".join(f.explain() for f in wrappers)

    return test


def runs_eagerly(because):
    """A test that the scenario is right, is never replayed, and says why at a line of its own."""

    def decorate(scenario):
        def test():
            wrappers, messages = compare(scenario)
            assert not any(f.stats.replays for f in wrappers)
            assert len(messages) == 1, messages
            assert because in messages[0]
            assert scenario.__code__.co_filename.rpartition("/")[2] in messages[0]

        return test

    return decorate


def calls(f, *shapes, times=CALLS):
    return [f(*[torch.randn(shape) for shape in shapes]) for _ in range(times)]


def outcome(f, *args):
    try:
        return f(*args)
    except Exception as error:
        return type(error).__name__, str(error)

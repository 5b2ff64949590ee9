"""Runs a use of autograd twice, in eager and through `jit`, and compares all that it sees."""

import inspect
import warnings

import pytest
import torch

import ostinato
from ostinato.diagnostics import EagerWarning

#: Three recordings, and replays after them.
CALLS = range(6)
ERRORS = ("a second time", "modified by an inplace", "incorrect number", "not have been used")


def leaf(*sizes, **options):
    return torch.randn(sizes, requires_grad=True, **options)


def grads(*tensors):
    """The gradients so far, which are then cleared."""
    found = [tensor.grad for tensor in tensors]
    for tensor in tensors:
        tensor.grad = None
    return found


def outcome(action, *args, **kwargs):
    """The result, or the gist of the error."""
    try:
        return action(*args, **kwargs)
    except RuntimeError as error:
        return next((gist for gist in ERRORS if gist in str(error)), "RuntimeError")


def snapshot(thing):
    if isinstance(thing, torch.Tensor):
        return {"values": thing.detach().clone(), "requires_grad": thing.requires_grad}
    return [snapshot(item) for item in thing] if isinstance(thing, list | tuple) else thing


def assert_same(got, want, path="seen"):
    if isinstance(want, list | dict):
        assert type(got) is type(want) and len(got) == len(want), f"{path}: {got} != {want}"
        for key in want if isinstance(want, dict) else range(len(want)):
            assert_same(got[key], want[key], f"{path}[{key}]")
    elif isinstance(want, torch.Tensor):
        close = {"rtol": 1e-4, "atol": 1e-5} if want.dtype == torch.float32 else {}
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda m: f"{path}: {m}", **close)
    else:
        assert got == want, f"{path}: {got!r} != {want!r}"


def compare(scenario, **arguments):
    """The wrappers that `scenario` made, once it has yielded through them what it does in eager."""
    wrappers, seen = [], []

    def jit(fn):
        wrappers.append(ostinato.jit(fn))
        return wrappers[-1]

    for wrap in (lambda fn: fn, jit):
        torch.manual_seed(0)
        seen.append([*map(snapshot, scenario(wrap, **arguments)), snapshot(torch.rand(2))])
    assert len(seen[0]) > 1
    assert_same(seen[1], seen[0])
    return wrappers


def _as_test(test, scenario):
    test.__name__, test.__doc__ = scenario.__name__, scenario.__doc__
    parameters = list(inspect.signature(scenario).parameters.values())[1:]
    test.__signature__ = inspect.Signature(parameters)
    return test


def replayed(scenario):
    """Makes a test of a generator that takes `wrap`: it is as in eager, and is really replayed."""

    def test(**arguments):
        with warnings.catch_warnings():
            warnings.simplefilter("error", EagerWarning)
            wrappers = compare(scenario, **arguments)
        assert any(wrapper.stats.replays for wrapper in wrappers), wrappers[0].explain()

    return _as_test(test, scenario)


def refused(reason):
    """The same, for what has to run eagerly and say why."""

    def decorate(scenario):
        def test(**arguments):
            with pytest.warns(EagerWarning, match=reason):
                wrappers = compare(scenario, **arguments)
            assert not any(wrapper.stats.replays for wrapper in wrappers)

        return _as_test(test, scenario)

    return decorate

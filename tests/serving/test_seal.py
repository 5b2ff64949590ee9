"""A sealed wrapper or trace gives eager's answers, and never records or compiles in a call."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ostinato
from ostinato.cpu import linker, philox
from ostinato.record.guarded_recorder import GuardedRecorder
from ostinato.replay import background
from ostinato.runtime.plans.cache import Lookup
from ostinato.runtime.plans.symbolic import _Instance
from ostinato.wrappers.regions.survey import Survey


@contextlib.contextmanager
def nothing_is_made():
    """Fails if anything is recorded, surveyed or planned, for whichever wrapper."""
    made = []

    def noting(kind, original):
        return lambda *args, **kwargs: (made.append(kind), original(*args, **kwargs))[1]

    with pytest.MonkeyPatch.context() as patch:
        for kind in (GuardedRecorder, Survey, Lookup):
            patch.setattr(kind, "__init__", noting(kind, kind.__init__))
        yield
    assert not made


def sealed(f, *examples):
    ostinato.warm_up(f, examples)
    return ostinato.seal(f)


def scaled(x, mode="plain"):
    y = x.sin() if x.sum() > 0 else x.cos()
    return y * 2 if y.max() > 0.5 and mode == "plain" else y


def test_each_miss_is_eager_and_counted_by_its_reason():
    one = torch.ones(4)
    fast = sealed(ostinato.jit(scaled), (one, "plain"), (-one, "plain"))
    calls = [(one / 9, "plain")] * 40 + [(one.double(), "plain")] * 30 + [(one, "other")] * 20
    with nothing_is_made():
        for call in calls:
            torch.testing.assert_close(fast(*call), scaled(*call))
    branch, tensor, mode = (reasons := fast.stats.eager_calls_by_reason)
    assert list(reasons.values()) == [40, 30, 20]
    assert f"branch (test_seal.py:{scaled.__code__.co_firstlineno + 2})" in branch
    assert "dtype or flags of x" in tensor and "mode is not as" in mode
    before = fast.stats.replays
    fast(one, "plain")
    assert fast.stats.replays == before + 1


def test_unseal_lets_it_compile_again():
    fast, x = ostinato.seal(ostinato.jit(scaled)), torch.ones(2)
    for _ in range(5):
        fast(x)
    assert (fast.stats.eager_calls, fast.stats.recordings) == (5, 0)
    assert "sealed" in fast.explain()
    assert ostinato.unseal(fast) is fast
    for _ in range(5):
        fast(x)
    assert fast.stats.replays == 2


def test_strict_raises_where_it_would_run_eagerly():
    fast = sealed(ostinato.jit(scaled, strict=True), torch.ones(2))
    with pytest.raises(ostinato.ReplayError, match="it is sealed"):
        fast(torch.ones(3))


def test_other_sizes_and_a_backward_are_not_compiled():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh())
    fast, twin = (
        sealed(ostinato.jit(model), torch.ones(4, 3), torch.ones(5, 3)),
        copy.deepcopy(model),
    )
    with nothing_is_made():
        for size in (1, 7, 0):
            for f in (fast, twin):
                f(torch.ones(size, 3)).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)


def test_calls_that_overlap_at_varying_sizes_build_nothing(monkeypatch):
    fast = sealed(ostinato.jit(lambda x: x.sin() + 1), torch.ones(4), torch.ones(5))
    together, resize = threading.Barrier(4), _Instance.resize
    monkeypatch.setattr(_Instance, "__init__", None)
    monkeypatch.setattr(_Instance, "resize", lambda *args: (together.wait(20), resize(*args)))
    with ThreadPoolExecutor(4) as pool:
        found = torch.cat(list(pool.map(fast, [torch.zeros(size) for size in (6, 7, 8, 9)])))
    assert found.tolist() == [1] * 30 and not fast.stats.eager_calls


def test_a_miss_compiles_nothing_for_its_philox_draws(monkeypatch):
    def noise(x):
        return torch.rand_like(x) + torch.randn_like(x) + torch.randint(9, x.shape)

    philox._filler.cache_clear()
    fast, twin = (ostinato.jit(noise, rng=ostinato.Philox(1)) for _ in range(2))
    ostinato.seal(fast)
    with monkeypatch.context() as patch:
        patch.setattr(linker, "compile", None)
        found = [fast(x) for x in (torch.ones(3), torch.ones(3).double())]
    torch.testing.assert_close(found, [twin(torch.ones(3)), twin(torch.ones(3).double())])


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_trace_interprets_what_is_not_compiled(is_loaded, tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Flatten(0))
    traced = ostinato.trace(model, torch.ones(4, 3))
    if is_loaded:
        traced.save(tmp_path / "model.ost")
        traced = ostinato.seal(ostinato.load(tmp_path / "model.ost"))
    else:
        with torch.no_grad():
            sealed(traced, torch.ones(4, 3))
    with nothing_is_made():
        for x in [torch.randn(1, 3), torch.randn(6, 3), torch.randn(3, 1).T] * 3:
            torch.testing.assert_close(traced(x), model(x))
            with torch.no_grad():
                torch.testing.assert_close(traced(x), model(x))
        with pytest.raises(ostinato.TraceInputError):
            traced(torch.ones(1, 3, dtype=torch.float64))
    assert all("sealed" in reason for reason in traced.stats.eager_calls_by_reason)


def test_the_wrappers_inside_an_eager_call_are_sealed_with_it():
    inner = ostinato.jit(lambda x: x.exp())
    outer = sealed(ostinato.jit(lambda x: inner(x) + 1), torch.ones(2))
    with nothing_is_made():
        for _ in range(6):
            torch.testing.assert_close(outer(torch.zeros(3)), torch.full((3,), 2.0))
    for _ in range(4):
        inner(torch.zeros(3))
    assert inner.stats.replays == 1


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_regions_go_on_replaying_and_no_more_are_made(monkeypatch):
    monkeypatch.setattr("ostinato.wrappers.splitting._TRIAL", 50)  # A burst of misses outlasts it.

    def chatty(x, is_rare=False):
        y = (x * 2).sin().cos().exp() + 1
        print(end="")
        if is_rare:
            print(end="")
            y = (y * 2).sin().cos().exp() + 1
        return y

    fast = sealed(ostinato.jit(chatty), (torch.ones(3), False))
    with nothing_is_made():
        for call in [(torch.ones(5), True), (torch.ones(4), False)] * 100:
            torch.testing.assert_close(fast(*call), chatty(*call))
        before = fast.stats.region_replays
        fast(torch.ones(3), False)
    assert fast.stats.region_replays == before + 1


def test_a_sibling_neither_unseals_it_nor_is_sealed_by_it(monkeypatch):
    def double(x):
        return x * 2 + 1

    x = torch.ones(4, requires_grad=True)
    first, second = ostinato.jit(double), ostinato.jit(double)
    ostinato.warm_up(first, [x])
    sealed(second, x)
    assert second.stats.compiles == 0
    threads, original = [], Lookup.__init__
    noting = lambda *args: (threads.append(threading.current_thread().name), original(*args))[1]  # noqa: E731
    monkeypatch.setattr(Lookup, "__init__", noting)
    for fast in (second, first):
        fast(x).sum().backward()
        background.finish()
    assert threads == ["ostinato background"]
    assert x.grad.tolist() == [4] * 4
    assert not ostinato.warm_up(first, [x]).lacks_backward

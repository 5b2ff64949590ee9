"""`stats`, `explain()` and `profile()` of a trace."""

import dataclasses

import pytest
import torch
from support.traces import reloaded
from torch import nn

import ostinato
from ostinato.replay import policy


def counts(traced):
    *counted, in_regions, cache_hits = dataclasses.astuple(traced.stats)[:6]
    assert in_regions == cache_hits == 0
    return tuple(counted)


@pytest.mark.parametrize("load", [False, True])
def test_each_call_is_counted_once(load):
    traced = ostinato.trace(nn.Linear(3, 2), torch.randn(4, 3))
    traced = reloaded(traced) if load else traced
    assert counts(traced) == (0, 0, 0, 0) and "stats" in dir(traced)
    with torch.no_grad():
        for x in (torch.randn(4, 3), torch.randn(9, 3), torch.randn(3, 5).T):
            traced(x)
    with torch.inference_mode():  # Other guards, and the same code.
        traced(torch.randn(4, 3))
    assert counts(traced) == (4, 0, 0, 1)
    for _ in range(5):
        traced(torch.randn(4, 3)).sum().backward()
    assert counts(traced) == (6, 3, 0, 2)
    torch.vmap(traced)(torch.randn(2, 4, 3))
    assert counts(traced) == (6, 3, 1, 2)
    text = traced.explain()
    assert "`Linear` replayed 6 of its 10 calls" in text and "has to see each operator" in text
    assert "(input: f32[*, 3])" in text and "(input: f32[4, 3])" in text


@pytest.mark.filterwarnings("error::ostinato.EagerWarning")
def test_the_compiles_of_inference_leave_training_its_own_limit(monkeypatch):
    monkeypatch.setattr(policy, "TRACE", dataclasses.replace(policy.TRACE, max_compiles=3))
    traced = ostinato.trace(nn.Linear(3, 2), torch.randn(4, 5, 3))
    with torch.no_grad():
        for length in range(2, 6):
            traced(torch.randn(0, length, 3))
    for length in (2, 2, 2, 2, 3, 3, 3):
        traced(torch.randn(4, length, 3)).sum().backward()
    assert counts(traced) == (6, 5, 0, 6)


def test_a_call_that_runs_node_by_node_says_why():
    traced = ostinato.trace(lambda x: x[x > 0] * 2, torch.ones(4))
    assert traced(torch.arange(5.0)).tolist() == [2, 4, 6, 8]
    assert counts(traced) == (0, 0, 1, 0) and "depends on values" in traced.explain()


@pytest.mark.parametrize("rng", [None, "philox"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_profile_times_kernels_and_changes_nothing(dynamic, rng):
    def fn(x):
        return x.add_(torch.rand_like(x)).sum(1)

    traced, x = ostinato.trace(fn, torch.ones(6, 3), dynamic=dynamic, rng=rng), torch.ones(3, 6).T
    with pytest.raises(ostinato.ReplayError, match="Call it with them"):
        traced.profile(x)
    traced(x.clone())
    state, profile = torch.get_rng_state(), traced.profile(x)
    assert profile.seconds > 0 and "return x.add_" in profile.table()
    assert x.eq(1).all() and torch.equal(state, torch.get_rng_state())
    assert counts(traced) == (1, 0, 0, 1)
    assert "For times" in traced.explain().html() and "For times" not in traced.explain(x).html()


class Clashing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("stats", torch.ones(3))

    def forward(self, x):
        return x * self.stats

    def profile(self, x):
        return x + self.stats


def test_methods_have_their_own_reports_and_a_modules_own_names_come_first():
    x = torch.full((3,), 2.0)
    traced = reloaded(ostinato.trace_module(Clashing(), {"forward": x, "profile": x}))
    assert traced.profile(x).tolist() == [3, 3, 3] and traced.stats.tolist() == [1, 1, 1]
    assert counts(traced.profile) == (1, 0, 0, 1) and "0 calls" in traced.explain()

"""Wrappers get along with `torch.profiler`, `logging` and `warnings`."""

import collections
import logging
import warnings

import pytest
import torch
from support.pages import warmed

import ostinato


def double(x):
    return x * 2


def noisy(x):
    print(end="")
    return x


def events(profiler):
    return collections.Counter(event.name for event in profiler.events())


def test_each_replay_is_a_range_in_the_profiler_and_stays_a_replay():
    x = torch.ones(3)
    f = warmed(double, x)
    before = f.stats.replays
    with torch.profiler.profile() as profiler:
        results = [f(x) for _ in range(3)]
    f(x)
    assert events(profiler)["ostinato::double"] == 3 and not events(profiler)["aten::mul"]
    assert f.stats.replays == before + 4
    assert all(torch.equal(result, x * 2) for result in results)


def test_recording_keywords_nesting_and_errors_under_the_profiler():
    inner = ostinato.jit(double)
    outer = ostinato.jit(lambda x: inner(x=x) + 1)
    with torch.profiler.profile() as profiler:
        results = [outer(torch.full((3,), float(n))) for n in range(6)]
        with pytest.raises(TypeError):
            outer(None)
    assert [int(result[0]) for result in results] == [1, 3, 5, 7, 9, 11]
    assert outer.stats.replays and events(profiler)["ostinato::<lambda>"] == 7


def test_a_trace_is_a_range_too():
    traced = ostinato.trace(double, (torch.ones(3),), dynamic=False)
    traced(torch.ones(3))
    with torch.profiler.profile() as profiler:
        traced(torch.ones(3))
    assert events(profiler)["ostinato::double"] == 1


def test_compiles_misses_and_refusals_are_logged_once(caplog):
    with caplog.at_level(logging.INFO, "ostinato"), pytest.warns(ostinato.EagerWarning):
        warmed(double, torch.ones(3))(torch.ones(4))
        warmed(noisy, torch.ones(3))
    compiled, missed, refused = caplog.messages
    assert compiled.startswith("compiled double in")
    assert missed == "double missed a guard: x was a Tensor f32[3], is now a Tensor f32[4]"
    assert refused.startswith("noisy ran eagerly: it calls print()")


@pytest.mark.parametrize(
    "chosen",
    [
        {"category": ostinato.EagerWarning},
        {"message": "ostinato runs `noisy`"},
        {"module": ".*test_habits"},
    ],
)
def test_the_warning_can_be_filtered(chosen):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(ostinato.EagerWarning):
            warmed(noisy, torch.ones(3))
        warnings.filterwarnings("ignore", **chosen)
        assert warmed(noisy, torch.ones(3)).stats.eager_calls == 5

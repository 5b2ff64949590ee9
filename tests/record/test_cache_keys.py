"""Libraries key their caches by pickles and by tensors' versions."""

import pickle
import types

import pytest
import torch
from support.same import calls, compare, replays, runs_eagerly


@replays
def test_a_pickle_follows_its_data(wrap):
    options = {"upper": False, "sizes": [1, (2.0, None)]}
    f = wrap(lambda x, n: (x * 2, pickle.dumps([options, n], protocol=4)))
    seen = [f(torch.ones(1), 0) for _ in range(6)]
    options["sizes"].append("more")
    return seen + [f(torch.ones(1), n) for n in range(8)]


@pytest.mark.parametrize("make", [lambda: "".join("ab"), list, lambda: tuple("ab")])
@pytest.mark.parametrize("shared_first", [True, False])
def test_a_pickle_shows_which_parts_are_one_object(make, shared_first):
    def scenario(wrap):
        f = wrap(lambda x, pair: (x * 2, pickle.dumps(pair)))
        shared, apart = [make()] * 2, [make(), make()]
        first, then = (shared, apart) if shared_first else (apart, shared)
        return [f(torch.ones(1), pair) for pair in [first] * 6 + [then]]

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.replays


@runs_eagerly("pickle.dumps")
def test_a_pickle_of_an_object(wrap):
    options = types.SimpleNamespace(rate=1)
    return calls(wrap(lambda x: (x * 2, pickle.dumps({"options": options}))), 2)


@pytest.mark.parametrize("alias", [lambda w: w, lambda w: w[0], torch.Tensor.detach])
def test_the_version_of_an_older_tensor_is_guarded(alias):
    def scenario(wrap):
        weight = torch.ones(2)
        f = wrap(lambda x: x + alias(weight)._version)
        seen = calls(f, 2)
        weight.mul_(2)
        return seen + calls(f, 2)

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.replays


@replays
def test_a_result_has_the_version_that_the_call_saw(wrap):
    def fn(x):
        made = [x * 2, torch.zeros(2), torch.rand(2), (x + 1).mul_(2).add_(1)[:1]]
        return made, [each._version for each in made]

    return [(seen, [each._version for each in made]) for made, seen in calls(wrap(fn), 2)]


@runs_eagerly("reads the version")
def test_a_version_that_a_write_may_change(wrap):
    return calls(wrap(lambda x, y: x.add_(1) + y._version), 2, 2)

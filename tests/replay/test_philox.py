"""`rng="philox"` and `Philox` as users meet them."""

import copy
import math
import pickle
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ostinato
from ostinato import Philox
from ostinato.record.philox import Functional
from ostinato.replay.philox import stream_for

CALLS = 5


def noisy(x):
    return F.dropout(x, 0.25) * torch.randn_like(x) + torch.rand(x.shape[-1]), torch.randint(
        9, (3,)
    )


def uncompiled(fn, rng):
    stream = stream_for(rng)
    return lambda *args: stream.run(Functional(fn), *args)


def calls(fn, *args):
    return [fn(*args) for _ in range(CALLS)]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_recordings_and_replays_draw_what_real_calls_do():
    x = torch.randn(7, 33)
    fast = ostinato.jit(noisy, rng=Philox(5), strict=True)
    assert_same(calls(fast, x), calls(uncompiled(noisy, Philox(5)), x))
    assert fast.stats.recordings and fast.stats.replays


def test_a_call_that_falls_back_draws_the_same(capsys):
    def chatty(x):
        print("called")
        return noisy(x)

    x = torch.randn(7, 33)
    slow = ostinato.jit(chatty, rng=Philox(5))
    with pytest.warns(ostinato.EagerWarning):
        found = calls(slow, x)
    assert_same(found, calls(uncompiled(noisy, Philox(5)), x))
    assert slow.stats.eager_calls


def test_offsets_count_elements_and_round_up_at_the_end_of_a_call():
    rng = Philox(2**64 - 1)
    fast = ostinato.jit(lambda: torch.cat([torch.rand(3), torch.rand(2, 3).view(6)]), rng=rng)
    found = calls(fast)
    assert (rng.seed, rng.offset) == (2**64 - 1, 12 * CALLS)
    stream = uncompiled(lambda: torch.rand(CALLS, 12), Philox(rng.seed))()
    assert_same(torch.stack(found), stream[:, :9])


def test_an_explicit_state_can_be_set_and_ignores_torchs_generator():
    rng, x = Philox(1), torch.ones(4, 4)
    fast = ostinato.jit(noisy, rng=rng, strict=True)
    before = torch.get_rng_state()
    first = calls(fast, x)
    assert torch.equal(torch.get_rng_state(), before)
    rng.offset = 0
    assert_same(calls(fast, x), first)
    rng.seed, rng.offset = 2, 0
    assert_same(calls(fast, x), calls(uncompiled(noisy, Philox(2)), x))
    assert fast.stats.compiles == 1


def test_torchs_generator_reproduces_a_run():
    fast, x = ostinato.jit(noisy, rng="philox", strict=True), torch.ones(4, 4)
    torch.manual_seed(3)
    first = calls(fast, x)
    state, second = torch.get_rng_state(), calls(fast, x)
    torch.manual_seed(3)
    assert_same(calls(fast, x), first)
    torch.set_rng_state(state)
    assert_same(calls(fast, x), second)
    assert fast.stats.compiles == 1


@pytest.mark.parametrize("rng", ["philox", Philox(0)])
def test_calls_are_independent(rng):
    torch.manual_seed(0)
    found = torch.stack(calls(ostinato.jit(lambda: torch.rand(10_000), rng=rng)))
    assert (torch.corrcoef(found) - torch.eye(CALLS)).abs().max() < 0.04


@pytest.mark.parametrize("make", [lambda: "philox", lambda: Philox(4)])
def test_an_exit_part_way_uses_up_nothing(make):
    def branching(x):
        y = x * torch.rand_like(x)
        return y + torch.rand(7).sum() if y.sum() > 0 else y * torch.randn(())

    inputs = [torch.full((5,), sign) for sign in [1.0] * 4 + [-1.0] * 4 + [1.0, -1.0]]
    fast, results = ostinato.jit(branching, rng=make()), []
    for fn in (fast, uncompiled(branching, make())):
        torch.manual_seed(0)
        results.append([*map(fn, inputs), torch.rand(1)])
    torch.testing.assert_close(*results)
    assert fast.stats.replays >= 4


def test_a_call_that_raises_leaves_the_offset():
    rng = Philox(0)
    fast = ostinato.jit(lambda p: torch.rand(3) + torch.bernoulli(p), rng=rng)
    calls(fast, torch.full((3,), 0.5))
    with pytest.raises(RuntimeError, match="p_in >= 0"):
        fast(torch.full((3,), 1.5))
    assert rng.offset == 8 * CALLS


def test_backward_after_the_call_uses_the_masks_of_its_own_forward():
    fast = ostinato.jit(nn.Dropout(0.5), rng=Philox(0))
    xs = [torch.ones(300, requires_grad=True) for _ in range(CALLS)]
    for x, y in [(x, fast(x)) for x in xs]:
        y.sum().backward()
        assert_same(x.grad, y.detach())
    assert fast.stats.replays


def test_a_training_step():
    def trained(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 40), nn.Dropout(0.2), nn.Tanh(), nn.Linear(40, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            loss = model(x + torch.randn_like(x)).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return calls(wrap(step), torch.ones(16, 8)), model.state_dict()

    found = trained(lambda step: ostinato.jit(step, rng="philox", strict=True))
    torch.testing.assert_close(found, trained(lambda step: uncompiled(step, "philox")))


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:.*not from ostinato.Philox")
@pytest.mark.parametrize("rng", ["philox", Philox(0)])
@pytest.mark.parametrize("where", ["around", "inside", "inside, with backward"])
def test_a_checkpoint_recomputes_the_same_mask(where, reentrant, rng):
    def masked(x):
        return F.dropout(x, 0.5) * x

    def saving(fn):
        return lambda x: checkpoint(fn, x, use_reentrant=reentrant)

    def differentiated(fn):
        def both(x):
            y = fn(x)
            y.sum().backward()
            return y.detach()

        return both

    def jit(fn):
        return ostinato.jit(fn, rng=rng)

    fn = {
        "around": lambda: differentiated(saving(jit(masked))),
        "inside": lambda: differentiated(jit(saving(masked))),
        "inside, with backward": lambda: jit(differentiated(saving(masked))),
    }[where]()
    for _ in range(CALLS):
        x = torch.ones(100, requires_grad=True)
        y = fn(x)
        assert_same(x.grad, 2 * y)


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_code_that_steers_the_generator_is_obeyed():
    def twice():
        state, first = torch.get_rng_state(), torch.rand(5)
        torch.set_rng_state(state)
        return first, torch.rand(5)

    def seeded():
        torch.manual_seed(7)
        return torch.rand(5)

    for first, second in calls(ostinato.jit(twice, rng="philox")):
        assert_same(first, second)
    assert_same(calls(ostinato.jit(seeded, rng="philox")), calls(seeded))


def test_an_explicit_state_says_which_draws_it_does_not_govern():
    def shuffled():
        return torch.randperm(5)

    with pytest.warns(UserWarning, match="randperm.*torch's generator") as caught:
        ostinato.jit(shuffled, rng=Philox(0))()
    assert (caught[0].filename, caught[0].lineno) == (
        __file__,
        shuffled.__code__.co_firstlineno + 1,
    )
    with warnings.catch_warnings(action="error"):
        x = torch.ones(1, 1, 4, 8)
        ostinato.jit(F.scaled_dot_product_attention, rng=Philox(0))(x, x, x)


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_nested_functions_that_share_a_state_never_repeat_a_number():
    def run():
        rng = Philox(0)
        inner = ostinato.jit(lambda: torch.rand(8), rng=rng)
        outer = ostinato.jit(lambda: torch.cat([torch.rand(8), inner(), inner()]), rng=rng)
        return torch.cat(calls(outer))

    found = run()
    assert len(found.unique()) == len(found)
    assert_same(run(), found)


def test_threads_that_share_a_state_take_turns():
    fast, found = ostinato.jit(lambda: torch.rand(4), rng=Philox(0)), []
    threads = [threading.Thread(target=lambda: found.extend(calls(fast))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = uncompiled(lambda: torch.rand(4 * len(found)), Philox(0))()
    assert_same(torch.cat(found).sort().values, expected.sort().values)


def test_inference_mode_and_training_share_a_state():
    fast, x = ostinato.jit(noisy, rng=Philox(0)), torch.ones(3, requires_grad=True)
    with torch.inference_mode():
        found = calls(fast, x)
    found += calls(fast, x)
    slow = uncompiled(noisy, Philox(0))
    assert_same(found, calls(slow, x) + calls(slow, x))


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
@pytest.mark.parametrize("rng", ["philox", Philox(0)])
def test_under_torch_func(rng):
    fast = ostinato.jit(lambda x: F.dropout(x, 0.5).sum(), rng=rng)
    gradient, value = torch.func.grad_and_value(fast)(torch.ones(50))
    assert gradient.sum() == value
    rows = torch.vmap(fast, randomness="different")(torch.ones(3, 5000))
    assert len(rows.unique()) == 3
    assert fast(torch.ones(3)) in (0, 2, 4, 6)


def test_an_earlier_profile_hook_goes_on_hearing():
    heard = []

    def hook(frame, event, arg):
        heard.append(frame.f_code)

    sys.setprofile(hook)
    try:
        uncompiled(noisy, "philox")(torch.ones(2))
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
    assert noisy.__code__ in heard


def test_a_state_is_copied_and_pickled_by_value():
    rng = Philox(7, offset=12)
    for twin in (copy.deepcopy(rng), pickle.loads(pickle.dumps(rng))):
        assert twin is not rng and repr(twin) == "Philox(seed=7, offset=12)"


def test_a_state_cannot_be_set_under_its_own_call():
    rng = Philox(0)
    with pytest.raises(RuntimeError, match="inside a call"):
        uncompiled(lambda: setattr(rng, "offset", 0), rng)()


def test_bad_arguments():
    with pytest.raises(ValueError, match="rng must be"):
        ostinato.jit(noisy, rng="twister")
    with pytest.raises(ValueError, match="seed lies in"):
        Philox(-1)
    with pytest.raises(TypeError, match="offset is an integer"):
        Philox(0, 1.5)


def test_a_trace_takes_the_state_as_inputs_and_follows_its_sizes(tmp_path):
    rng, slow = Philox(3), uncompiled(noisy, Philox(3))
    traced = ostinato.trace(noisy, (torch.ones(5, 7),), rng=rng)
    graph = traced.graph
    assert rng.offset == 0
    assert str(graph).startswith("graph(%0: i64[], %1: i64[], %2: f32[s0, s1])")
    assert "philox_rand" in str(graph) and not any(node.draws for node in graph.nodes)
    for rows, columns in [(5, 7), (3, 11), (1, 2), (0, 3), (40, 33)]:
        x, before = torch.ones(rows, columns), rng.offset
        assert_same(calls(traced, x), calls(slow, x))
        assert rng.offset - before == CALLS * 4 * math.ceil((2 * x.numel() + columns + 3) / 4)
    traced.save(tmp_path / "noisy.ost")
    assert_same(ostinato.load(tmp_path / "noisy.ost")(x), slow(x))


@pytest.mark.filterwarnings("error::ostinato.TracerWarning")
def test_a_trace_checks_probabilities_without_freezing_them(tmp_path):
    ostinato.trace(torch.bernoulli, (torch.rand(5),), rng="philox").save(tmp_path / "coins.ost")
    coins = ostinato.load(tmp_path / "coins.ost")
    for found in calls(coins, torch.tensor([0.0, 1.0, 1.0])):
        assert found.tolist() == [0, 1, 1]
    with pytest.raises(RuntimeError, match="p_in >= 0"):
        coins(torch.tensor([0.0, 1.0, 1.5]))

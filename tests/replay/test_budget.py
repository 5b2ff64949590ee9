"""What a function may spend on recording, compiling, missing and exiting."""

import dataclasses
import itertools
import time

import pytest
import torch
from support.same import calls, compare
from torch import nn

import ostinato
from ostinato.replay import backoff, budget, policy, siblings

pytestmark = pytest.mark.filterwarnings("error::ostinato.EagerWarning")


@pytest.fixture
def small_allowance(monkeypatch):
    """Makes a small function stand for a large one, whose own recordings set its allowance."""
    monkeypatch.setattr(budget, "ALLOWANCE", 1)


def halve(x):
    while x.sum() > 1:
        x = x / 2
    return x


def halvings(wrap, rounds=range(2, 30)):
    f = wrap(halve)
    return [f(torch.full((2,), 2.0**n)) for n in rounds]


def test_a_loop_that_keeps_ending_elsewhere_backs_off_early_at_its_line(small_allowance):
    (f,), (message,) = compare(halvings)
    assert f.stats.recordings <= 5 and f.stats.compiles == 0
    assert (
        "keep exiting" in message and "while x.sum() > 1:" in message and "torch.where" in message
    )


def test_an_early_stop_in_training_is_noticed_within_eight_calls():
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters())

        def update(x, rounds):
            for n in range(16):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
                if rounds < n:
                    break

        f = wrap(update)
        for rounds in (7, 9, 5, 11, 6, 12, 8, 10, 4, 13):
            f(torch.randn(3, 4), torch.tensor(rounds))
        return [*model.parameters()]

    (f,), (message,) = compare(scenario)
    assert f.stats.recordings <= 8 and "if rounds < n:" in message


def test_a_small_loop_with_a_few_lengths_compiles_them_all():
    (f,), messages = compare(lambda wrap: halvings(wrap, [2, 3, 4, 5, 6] * 4))
    assert (f.stats.compiles, f.stats.eager_calls, messages) == (5, 0, [])


def test_a_training_step_with_a_handful_of_branches_compiles_them_all():
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters())

        def step(x, flags):
            loss = model(x).square().mean()
            if flags[0]:
                loss = loss * 2
            if flags[1]:
                loss = loss + 1
            if flags[2]:
                loss = loss.sqrt()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.item()

        f, every = wrap(step), torch.tensor([*itertools.product([False, True], repeat=3)])
        return [f(torch.randn(3, 4), flags.clone()) for _ in range(4) for flags in every]

    (f,), messages = compare(scenario)
    assert (f.stats.compiles, f.stats.eager_calls, messages) == (8, 0, [])


def test_entries_that_replay_raise_the_allowance_but_only_so_far(small_allowance):
    def scenario(wrap):
        f = wrap(lambda x, name: x + len(name))
        return [f(torch.ones(2), "a" * (n // 4)) for n in range(80)]

    (f,), (message,) = compare(scenario)
    assert 5 <= f.stats.compiles <= 10
    assert "more recordings than its replays have repaid" in message and "name was" in message


def test_calls_of_many_kinds_get_less_although_some_repeat(monkeypatch):
    monkeypatch.setattr(budget, "ALLOWANCE", budget.SECOND / 5)

    def scenario(wrap):
        f = wrap(lambda x, name: x + len(name))
        names = [name for n in range(12) for name in (f"a{n}", f"b{n}", f"c{n}", *[str(n)] * 3)]
        return [f(torch.ones(2), name) for name in names]

    (f,), (message,) = compare(scenario)
    assert f.stats.compiles <= 3 and "name was" in message


def test_rare_calls_are_not_recorded_while_there_is_debt_but_a_new_phase_is(small_allowance):
    def scenario(wrap):
        f = wrap(lambda x, name: x + len(name))
        names = ["usual"] * 3 + (["usual"] * 9 + ["rare"]) * 5 + ["usual"] * 99 + ["new"] * 9
        return [f(torch.ones(2), name) for name in names]

    (f,), messages = compare(scenario)
    assert (f.stats.compiles, f.stats.eager_calls, messages) == (2, 5 + budget.BURST, [])
    assert "too rare" in f.explain()


def test_rare_calls_wait_after_a_dear_compile_even_with_no_debt(monkeypatch):
    monkeypatch.setattr(budget, "_COMPILED_STEP", budget.SECOND)

    def scenario(wrap):
        f = wrap(lambda x, name: x + len(name))
        return [f(torch.ones(2), name) for name in (["usual"] * 19 + ["rare"]) * 5]

    (f,), messages = compare(scenario)
    assert f._cache.account.debt < budget.ALLOWANCE / 2
    assert (f.stats.compiles, f.stats.eager_calls, messages) == (1, 5, [])


def test_eager_calls_repay_the_debt_and_it_records_again(small_allowance, monkeypatch):
    monkeypatch.setattr(budget, "EAGER_SHARE", 100)
    f = ostinato.jit(lambda x, name: x + len(name))
    with pytest.warns(ostinato.EagerWarning, match="differs at every call"):
        for n in range(10):
            f(torch.ones(2), str(n))
    assert f.stats.recordings <= 6
    for _ in range(4 * backoff.STRETCH):
        assert f(torch.ones(2), "same").tolist() == [5, 5]
    assert f.stats.replays and not f._cache.backed_off


def test_a_back_off_outlasts_its_calls_while_there_is_debt():
    f = ostinato.jit(lambda x, name: x + len(name))
    with pytest.warns(ostinato.EagerWarning):
        for n in range(3 * backoff.FIRST_LENGTH):
            f(torch.ones(2), str(n))
    assert f.stats.recordings == policy.JIT.max_fruitless and f._cache.backed_off


def test_no_decision_depends_on_a_clock(monkeypatch):
    def history(tick):
        ticks = itertools.count(step=tick)
        siblings.forget()
        monkeypatch.setattr(time, "perf_counter", lambda: next(ticks))
        monkeypatch.setattr(budget, "EAGER_SHARE", 20)
        f = ostinato.jit(lambda x, name: x + len(name))
        with pytest.warns(ostinato.EagerWarning):
            return [(f(torch.ones(()), str(min(n, 20))), f.stats)[1] for n in range(1500)]

    history(1.0)  # It fills the cache of plans, so that the other two find the same there.
    slow, fast = history(1000.0), history(1e-9)
    assert slow == fast and fast[-1].replays


def test_a_process_that_has_wasted_much_allows_less_but_still_a_first_compile(monkeypatch):
    monkeypatch.setattr(budget, "SMALL_ALLOWANCE", 1)
    monkeypatch.setattr(budget, "PROCESS_ALLOWANCE", 0)

    def recordings_of_a_hopeless_function():
        f = ostinato.jit(lambda x, name: x + len(name))
        with pytest.warns(ostinato.EagerWarning):
            for n in range(14):
                f(torch.ones(2), str(n))
        return f.stats.recordings

    assert [recordings_of_a_hopeless_function() for _ in range(2)] == [12, 6]
    f = ostinato.jit(lambda x: x.sin())
    calls(f, 2)
    assert f.stats.replays == 4


def test_functions_that_compile_cost_the_process_nothing():
    for _ in range(3):
        calls(ostinato.jit(lambda x: x.sin()), 2)
    assert budget.process.debt == 0


def test_a_recording_that_is_over_the_allowance_stops(small_allowance):
    def scenario(wrap):
        f = wrap(lambda xs: sum(x.sin() for x in xs))
        return [f(torch.randn(rows, 2)) for rows in (2, 2, 2, 2, 5000, 5000, 2)]

    (f,), (message,) = compare(scenario)
    assert "it runs more than" in message
    assert (f.stats.recordings, f.stats.eager_calls, f.stats.replays) == (3, 2, 2)


def test_so_does_one_that_runs_too_much_python(small_allowance):
    def scenario(wrap):
        f = wrap(lambda x, text: x + sum(len(text[:1]) for _ in range(10 ** len(text))))
        return [f(torch.ones(2), text) for text in ("a", "a", "a", "a", "aaaaa", "aaaaa", "a")]

    (f,), (message,) = compare(scenario)
    assert "too much Python" in message and (f.stats.eager_calls, f.stats.replays) == (2, 2)


def test_an_entry_whose_exits_cost_more_than_it_saves_is_dropped():
    def scenario(wrap):
        def fn(x, n):
            y = x @ x
            return y[: int(n + y.isnan().any())].sum()  # The check has to wait for the product.

        f, x = wrap(fn), torch.randn(128, 128) / 12
        counts = [1, 1, 1, *(1 if n % 8 == 0 else n % 120 + 2 for n in range(400))]
        return [f(x.double(), torch.tensor(n)) for n in counts]

    (f,), (message,) = compare(scenario)
    assert not f._cache.entries and f._cache.stats.exits < 300
    assert "keep exiting" in f.explain() and "y[: int(n +" in message


@pytest.mark.parametrize("is_late", [False, True])
def test_a_branch_on_large_tensors_is_compiled_only_if_its_check_comes_early(is_late):
    def late(x, sign):
        y = (x @ x) @ x
        return y if y[0, 0] * sign > 0 else -y

    def early(x, sign):
        y = x.sin() if sign > 0 else x.cos()
        return ((y @ y) @ y) @ y

    def scenario(wrap):
        f, x = wrap(late if is_late else early), torch.rand(256, 256, dtype=torch.float64)
        return [f(x, torch.tensor(sign)) for sign in [1, 1, 1, *[-1, 1] * 4]]

    (f,), messages = compare(scenario)
    assert (f.stats.compiles, f.stats.eager_calls, messages) == (2 - is_late, 4 * is_late, [])


def test_entries_whose_guards_cost_more_than_they_save_are_dropped():
    table = [str(n) for n in range(1200)]

    def fn(x):
        return x + len(max(table))

    f = ostinato.jit(fn)
    calls(f, 2)
    assert f.stats.replays
    with pytest.warns(ostinato.EagerWarning):
        for n in range(3000):
            table[-1] = f"z{n}"
            assert f(torch.zeros(2))[0] == len(table[-1])
    assert not f._cache.entries
    assert "failing guards that take longer" in f.explain()


def test_cheap_misses_leave_the_entries_alone():
    f = ostinato.jit(lambda x, name: x + len(name))
    for _ in range(4):
        f(torch.ones(2), "usual")
    with pytest.warns(ostinato.EagerWarning):
        for n in range(5000):
            f(torch.ones(2), str(n))
    f(torch.ones(2), "usual")
    assert f.stats.replays == 2


def test_strict_has_no_budget(small_allowance):
    f = ostinato.jit(halve, strict=True)
    halvings(lambda _: f, [*range(2, 9)] * 3)
    assert (f.stats.compiles, f.stats.eager_calls) == (7, 0)


@pytest.mark.parametrize(
    ("bound", "fn", "recorded"),
    [
        ({"max_fruitless": 3}, lambda x, name: x + len(name), 3),
        ({"max_refusals": 1}, lambda x, name: x + (time.time() < 0), 0),
        ({"max_operators": 1}, lambda x, name: x.sin().cos(), 0),
    ],
)
def test_a_policy_sets_the_bounds(monkeypatch, bound, fn, recorded):
    monkeypatch.setattr(policy, "JIT", dataclasses.replace(policy.JIT, **bound))
    f = ostinato.jit(fn)
    with pytest.warns(ostinato.EagerWarning):
        for n in range(max(recorded, 1)):
            f(torch.ones(2), str(n))
    assert f._cache.backed_off and f.stats.recordings == recorded

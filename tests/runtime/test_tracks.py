"""Two threads that share a run of small kernels give one thread's bits, in any order they take."""

import copy
import dataclasses
import sys

import pytest
import torch
import torch.nn.functional as F
from support.optimised import optimised, twin
from torch import nn

import ostinato
from ostinato.cpu import target, tracks
from ostinato.plan import make_plan
from ostinato.runtime import threads
from ostinato.runtime.plans import StepExit, compile_plan
from ostinato.runtime.plans.sharing import PERIOD, TIMED, Account

pytestmark = pytest.mark.skipif(target.current().cores < 2, reason="one core has no tracks")


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(threads, "ledger", type(threads.ledger)(2, 0, 0))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def favour(monkeypatch, first):
    """Give every plan tracks, of which the other moves only when track `first` has to wait."""
    laid_out = tracks._laid_out

    def in_one_order(*args):
        run, done = laid_out(*args), [0, 0]
        while sum(done) < sum(len(track.jobs) for track in run.tracks):
            left = run.tracks[first].awaits[done[first] :]
            now = first if left and left[0] <= done[1 - first] else 1 - first
            assert run.tracks[now].awaits[done[now]] <= done[1 - now]
            run.tracks[now].awaits[done[now]] = done[1 - now]
            done[now] += 1
        return run

    monkeypatch.setattr(tracks, "_laid_out", in_one_order)
    for cost in ("_FORK", "_SIGNAL", "_CYCLES_PER_MOVED_BYTE"):
        monkeypatch.setattr(tracks, cost, 0)
    monkeypatch.setattr(tracks, "_WORTHWHILE", 10)


def shared(executable, call):
    """Make a call that uses two threads, whatever they have gained so far."""
    threads.ledger[threads.BALANCE], threads.ledger[threads.BACKOFF_UNTIL] = threads.MOST_CREDIT, 0
    for account in executable.accounts:
        account[Account.CALLS], account[Account.SHARED] = TIMED, 0
        if account[Account.ALONE] >= 0:  # so that a real stall does not keep the next run alone
            account[Account.ALONE] = threads.MOST_CREDIT
        account[threads.BACKOFF_UNTIL] = 0
    result = call()
    assert executable.accounts and all(account[Account.SHARED] for account in executable.accounts)
    return result


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(9, 16), nn.LayerNorm(16)
        self.qkv, self.head = nn.Linear(16, 48), nn.Linear(16, 9)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        logits = self.head(x + F.dropout(mixed, 0.2))
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


@pytest.mark.parametrize("first", [0, 1])
def test_a_training_step_gives_one_threads_bits_and_eagers_answer(monkeypatch, first):
    favour(monkeypatch, first)
    torch.manual_seed(0)
    model, batches = Attending(), torch.randint(9, (3, 4, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    start = copy.deepcopy(model.state_dict())

    def step(tokens):
        optimizer.zero_grad()
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def train(call):
        model.load_state_dict(start)
        torch.manual_seed(1)
        return list(map(call, batches)), copy.deepcopy(model.state_dict()), torch.get_rng_state()

    torch.set_num_threads(1)
    expected, wrapped = train(step), ostinato.jit(step, strict=True)
    alone = [train(wrapped) for _ in range(3)][-1]
    torch.set_num_threads(2)
    (executable,) = wrapped._cache.entries[0].executables
    found = train(lambda tokens: shared(executable, lambda: wrapped(tokens)))
    assert executable.tracks.halves
    torch.testing.assert_close(found, alone, rtol=0, atol=0)
    torch.testing.assert_close(found, expected)


def recurrent(xs, w):
    h, states = xs[0], []
    for x in xs:
        h = torch.tanh(h @ w + x + torch.arange(8.0)[:, None])
        states.append(h)
    return torch.stack(states).flatten(0, 1).softmax(1), h.sum(0)


def around_calls(xs, w):
    a, b = (xs[0] @ w).sort().values, (xs[1] @ w).sin() @ w
    left, right = (a @ w).cos() @ w, ((b @ w).cos() @ w).exp()
    w.mul_(0.5)
    return (left @ w).sort().values + right @ w, (xs[2] @ w).tanh() @ w


def summing_rows(xs, w):
    xs = ((xs.flatten(0, 1) @ w).tanh() @ w).tanh()
    x = (xs @ w[:, :8]).tanh()
    y = (x @ w[:8, :4]).sin()
    products = (x.T @ y).cos() + w[0, :4], y[:, :1].T @ x, (y.T @ x).T.contiguous()
    z = (xs @ w[:, 8:16]).tanh()
    return *products, (x * w[1, :8]).sum(0) / x.exp().sum(0), y.sum(), z - z.mean(0), z.amax(0)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("fn", [recurrent, around_calls, summing_rows])
def test_memory_that_a_plan_reuses_is_never_in_two_uses_at_once(monkeypatch, fn, first):
    favour(monkeypatch, first)
    torch.manual_seed(0)
    inputs = torch.randn(10, 8, 32), torch.randn(32, 32) / 6
    executable = compile_plan(make_plan(optimised(fn, *inputs)))
    assert any(track.jobs for run in executable.tracks.runs.values() for track in run.tracks[1:])
    if fn is summing_rows:
        assert sum(len(parts) == 3 for parts in executable.tracks.halves.values()) >= 4
    ours, theirs = ([twin(x) for x in inputs] for _ in range(2))
    found = shared(executable, lambda: executable(*ours))
    torch.testing.assert_close([*found, *ours], [*fn(*theirs), *theirs], rtol=1e-4, atol=1e-4)


def gathering(w, x, early, late):
    a, b = (x @ w)[early], ((x + torch.rand_like(x)) @ w.T)[late]
    w.add_(1)
    return a + b


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("wrong", [(99, 0), (0, 99), (99, 99)])
def test_an_exit_changes_nothing_and_is_at_one_threads_step(monkeypatch, first, wrong):
    favour(monkeypatch, first)
    w, x, index = torch.ones(16, 16), torch.ones(64, 16), torch.zeros(3, dtype=torch.int64)
    executable = compile_plan(make_plan(optimised(gathering, w, x, index, index + 0)))
    state, places = torch.get_rng_state(), []
    for count in (2, 1):
        torch.set_num_threads(count)
        with pytest.raises(StepExit):
            shared(executable, lambda: executable(w, x, *(index + n for n in wrong)))
        places.append(executable.last_exit_place)
        assert bool((w == 1).all()) and torch.equal(torch.get_rng_state(), state)
    assert places[0] == places[1]


def test_the_other_thread_flushes_denormals_as_the_caller_does(monkeypatch):
    favour(monkeypatch, 0)
    x, w = torch.full((64, 16), 1e-30), torch.full((16, 16), 1e-12)
    executable = compile_plan(make_plan(optimised(torch.mm, x, w)))
    assert shared(executable, lambda: executable(x, w))[0].all()
    torch.set_flush_denormal(True)
    try:
        (flushed,) = shared(executable, lambda: executable(x, w))
    finally:
        torch.set_flush_denormal(False)
    assert not flushed.any()


def test_a_run_that_two_threads_make_slower_goes_back_to_one(monkeypatch):
    favour(monkeypatch, 0)
    x = torch.ones(64, 16)
    executable = compile_plan(make_plan(optimised(torch.mm, x, x[:16] + 0)))
    (account,) = executable.accounts
    account[Account.ALONE] = -(10**9)
    shared(executable, lambda: executable(x, x[:16]))
    assert account[threads.BACKOFF_UNTIL] > 0
    account[threads.BACKOFF_UNTIL] = sys.maxsize
    for _ in range(PERIOD):
        executable(x, x[:16])
    assert account[Account.SHARED] == 1 and account[Account.ALONE] > 0


def test_a_stall_in_one_run_keeps_the_others_on_one_thread(monkeypatch):
    favour(monkeypatch, 0)
    x = torch.ones(64, 16)
    plan = make_plan(optimised(torch.mm, x, x[:16] + 0))
    stalled, other = compile_plan(plan), compile_plan(plan)
    stalled.accounts[0][Account.ALONE] = -(10**9)
    shared(stalled, lambda: stalled(x, x[:16]))
    assert threads.ledger[threads.BALANCE] == 0
    threads.ledger[threads.BACKOFF_UNTIL] = sys.maxsize
    for _ in range(TIMED + 1):
        other(x, x[:16])
    assert other.accounts[0][Account.SHARED] == 0


def test_only_plans_that_would_gain_get_tracks():
    def chosen(fn, *sizes):
        return tracks.choose(make_plan(optimised(fn, *map(torch.ones, sizes))), (), ())

    def chain(x, w):
        for _ in range(12):
            x = (x @ w).tanh()
        return x

    assert len(chosen(chain, (64, 64), (64, 64)).halves) == 12
    side_by_side = chosen(lambda x, v, w: (chain(x, v), chain(x, w)), (63, 64), (64, 64), (64, 64))
    assert [len(track.jobs) for track in side_by_side.runs[0].tracks] == [12, 12]
    for sizes in [((63, 64), (64, 64)), ((8, 8), (8, 8)), ((512, 512), (512, 512))]:
        assert dataclasses.astuple(chosen(chain, *sizes)) == ({}, {})

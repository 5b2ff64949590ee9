"""Signal handlers run inside a long replay, and what they raise reaches the caller."""

import ctypes
import functools
import operator
import signal

import pytest
import torch

import ostinato
from ostinato.ir import recipe as r
from ostinato.runtime.guards import MISS, GuardedCall
from ostinato.runtime.plans import pauses

send = functools.partial(ctypes.PyDLL(None)["raise"], signal.SIGUSR1.value)


def with_pending_signal(function, *args):
    """No bytecode runs between the signal and the call, so only the call can handle it."""
    return list(map(operator.call, [send, functools.partial(function, *args)]))[1]


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


def time_out(number, frame):
    raise TimeoutError


def long_step(x, w, early, late, counts):
    counts["calls"] += 1
    x = x + torch.rand(1) * torch.linalg.eigvalsh(w[:2, :2])[0] * 0
    early += x[0, :3]
    for _ in range(100):
        x = (x @ w).tanh()
    late += x
    return x


@pytest.fixture(scope="module")
def compiled():
    f = ostinato.jit(long_step)
    args = [torch.rand(384, 384), torch.eye(384), torch.ones(3), torch.ones(384, 384), {"calls": 0}]
    while not f.stats.replays:
        f(*args)
    return f, args


@pytest.mark.parametrize(
    ("handler", "error"),
    [(time_out, TimeoutError), (signal.default_int_handler, KeyboardInterrupt)],
)
def test_a_handler_stops_a_replay_with_nothing_changed(compiled, handle, handler, error):
    f, args = compiled
    tensors, counts, stats = [x.clone() for x in args[:4]], dict(args[4]), f.stats
    state = torch.get_rng_state()
    handle(handler)
    with pytest.raises(error):
        with_pending_signal(f, *args)
    assert all(map(torch.equal, args[:4], tensors)) and args[4] == counts and f.stats == stats
    assert torch.equal(torch.get_rng_state(), state) and torch.is_grad_enabled()


def test_a_handler_that_returns_runs_in_the_callers_mode_and_keeps_its_count(compiled, handle):
    f, args = compiled
    calls, replays, seen = args[4]["calls"], f.stats.replays, []

    def handler(*_):
        seen.append((f.stats.replays, (torch.ones(1, requires_grad=True) * 2).requires_grad))
        args[4]["calls"] += 100

    handle(handler)
    assert with_pending_signal(f, *args).shape == (384, 384)
    assert seen == [(replays, True)] and f.stats.replays == replays + 1
    assert args[4]["calls"] == calls + 101


def test_a_handler_may_replace_the_memory_of_an_input(compiled, handle):
    f, (x, w, *rest) = compiled
    w = w.clone()
    handle(lambda *_: setattr(w, "data", torch.zeros(384, 384)))
    assert not with_pending_signal(f, x, w, *rest).any()


def test_small_early_writes_are_copied_and_the_last_large_one_is_not(compiled):
    plan = compiled[0]._cache.entries[0].executables[0].plan
    chosen = pauses.choose(plan)
    assert [buffer.type.sizes for buffer in chosen.saved] == [(3,)]
    assert len(chosen.steps) >= 99


@torch.library.custom_op("signals::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def test_a_timeout_inside_a_custom_operator_is_no_exit(handle):
    f, x = ostinato.jit(lambda x: twice(x + 1)), torch.ones(2)
    twice(x)  # Its first call imports much.
    while not f.stats.replays:
        f(x)
    stats = f.stats
    handle(time_out)
    with pytest.raises(TimeoutError):
        with_pending_signal(f, x)
    assert f.stats == stats


def test_a_timeout_inside_a_guard_is_no_miss(handle):
    def entry(guard):
        return GuardedCall(r.Recipe(3, (r.Apply(2, guard, ()),), (), (), (), 2), tuple).call

    def fail():
        raise TimeoutError

    handle(time_out)
    assert entry(fail)((), {}) is MISS
    with pytest.raises(TimeoutError):
        entry(lambda: signal.raise_signal(signal.SIGUSR1))((), {})

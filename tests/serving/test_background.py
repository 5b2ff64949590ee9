"""`jit(background=True)` compiles on another thread, and calls run eagerly meanwhile."""

import pickle
import signal
import textwrap
import threading

import pytest
import torch
from support.processes import python
from torch import nn

import ostinato
from ostinato.replay import background
from ostinato.runtime.plans.cache import Lookup


@pytest.fixture
def go(monkeypatch):
    """Holds each compile until the event is set. No compile may be on the test's own thread."""
    event, threads, original = threading.Event(), [], Lookup.__init__

    def held(*args, **kwargs):
        threads.append(threading.current_thread())
        assert threads[-1] is threading.main_thread() or event.wait(60)
        original(*args, **kwargs)

    monkeypatch.setattr(Lookup, "__init__", held)
    yield event
    event.set()
    background.finish()
    assert threads and threading.main_thread() not in threads


def finish(go):
    go.set()
    background.finish()
    go.clear()


def test_calls_are_eager_until_the_compile_ends_and_state_is_right_throughout(go):
    total, calls = torch.zeros(2), []

    def add(x):
        total.add_(x)
        return total * 2

    fast = ostinato.jit(add, background=True)
    calls += [fast(torch.ones(2)) for _ in range(30)]
    assert (fast.stats.recordings, fast.stats.replays) == (3, 0)
    assert fast.stats.eager_calls_by_reason == {
        "a recording was being compiled in the background": 27
    }
    finish(go)
    calls += [fast(torch.ones(2)) for _ in range(5)]
    assert (fast.stats.compiles, fast.stats.replays) == (1, 5)
    assert [each[0].item() for each in calls] == list(range(2, 72, 2))


def test_other_sizes_and_the_backward_go_to_the_background_too(go):
    model = nn.Linear(3, 2)
    fast = ostinato.jit(model, background=True)
    for size in (4, 5, 6, 7, 8, 9, 9, 1, 1, 1, 1):
        x = torch.randn(size, 3)
        for _ in range(2):
            found, expected = (torch.autograd.grad(f(x).sum(), model.weight) for f in (fast, model))
            torch.testing.assert_close(found, expected)
        finish(go)
    before = fast.stats.replays
    fast(torch.ones(1, 3)), fast(torch.ones(40, 3))
    assert fast.stats.replays == before + 2


def test_it_compiles_for_the_settings_of_the_call(go):
    fast, x = ostinato.jit(lambda x: x > 2**24 + 0.5, background=True), torch.tensor([2**24 + 1])
    try:
        torch.set_default_dtype(torch.float64)
        for _ in range(3):
            fast(x)
        torch.set_default_dtype(torch.float32)
        finish(go)
        torch.set_default_dtype(torch.float64)
        assert fast(x).item() and fast.stats.replays == 1
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_compile_that_fails_warns_in_a_later_call(monkeypatch):
    monkeypatch.setattr("ostinato.replay.entry.compile_graph", None)
    fast = ostinato.jit(lambda x: x + 1, background=True)
    for _ in range(3):
        fast(torch.ones(2))
    background.finish()
    with pytest.warns(ostinato.EagerWarning, match="the compiler failed"):
        assert fast(torch.ones(2)).tolist() == [2, 2]


def test_seal_waits_for_the_compile_and_warm_up_does_its_own():
    fast = ostinato.jit(lambda x: x + 1, background=True)
    for _ in range(3):
        fast(torch.ones(2))
    ostinato.seal(fast)(torch.ones(2))
    assert (fast.stats.replays, fast.stats.eager_calls) == (1, 0)
    assert not ostinato.warm_up(fast, [torch.ones(2, 2)]).eager


def test_ctrl_c_in_seal_does_not_lose_track_of_the_compile(go):
    fast = ostinato.jit(lambda x: x + 1, background=True)
    for _ in range(3):
        fast(torch.ones(2))
    main = threading.get_ident()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGINT)).start()
        ostinato.seal(fast)
    go.set()
    ostinato.seal(fast)(torch.ones(2))
    assert fast.stats.replays == 1


def test_a_pickle_keeps_the_option():
    assert pickle.loads(pickle.dumps(ostinato.jit(torch.sin, background=True)))._options.background


SCRIPT = """
    import os, signal, threading, time, torch, ostinato

    def start(depth):
        def f(x):
            for _ in range(depth):
                x = (x @ x).tanh().softmax(0)
            return x

        fast, x = ostinato.jit(f, background=True), torch.randn(depth, depth)
        for _ in range(3):
            fast(x)
        assert any(each.name == "ostinato background" for each in threading.enumerate())
        return lambda: (torch.testing.assert_close(fast(x), f(x)), fast.stats.replays)[1]

    call = start(3)
    if not (child := os.fork()):
        again = start(4)
        while not again():
            time.sleep(0.01)
        os._exit(not call())
    print("the child gave", os.waitpid(child, 0)[1])

    call = start(5)
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        while not call():
            time.sleep(0.01)
    print("it replays after an interrupt")

    start(40)
    time.sleep(0.05)
    raise SystemExit(7)
"""


def test_a_fork_an_interrupt_and_an_exit_during_a_compile_are_clean(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    ran = python(tmp_path, "script.py")
    assert (ran.returncode, ran.stderr) == (7, "")
    assert ran.stdout == "the child gave 0\nit replays after an interrupt\n"

"""An exception from a signal handler reaches the caller, wherever in a recording it comes."""

import cProfile
import gc
import profile
import signal
import sys
import warnings

import pytest
import torch
from support.same import calls

import ostinato
from ostinato.record import build_recording, frames, guarded_recorder
from ostinato.record.scalars import proxies
from ostinato.replay import entry


@pytest.fixture
def timeout():
    def handler(number, frame):
        raise TimeoutError

    earlier = signal.signal(signal.SIGUSR1, handler)
    yield lambda: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, earlier)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (guarded_recorder.GuardedRecorder, "_walk"),
        (proxies, "_put"),
        (frames.Frames, "_begin"),
        (frames.Operands, "visit"),
        (build_recording.RecordingBuilder, "_guard_tensors"),
        (proxies, "remove"),
        (entry.Entry, "__init__"),
    ],
)
def test_a_timeout_inside_the_recorder(timeout, monkeypatch, owner, name):
    state, original = {"rate": 1.0}, getattr(owner, name)
    f = ostinato.jit(lambda x: x.mul(state["rate"]))

    def interrupted(*args):
        monkeypatch.undo()
        timeout()
        return original(*args)

    def step():
        state["rate"] += 1
        assert f(torch.ones(1)).item() == state["rate"]

    for _ in range(2):
        step()
    hooks = sys.getprofile(), sys.gettrace(), gc.get_threshold(), list(warnings.filters)
    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(TimeoutError):
        for _ in range(6):
            step()
    assert (sys.getprofile(), sys.gettrace(), gc.get_threshold(), warnings.filters) == hooks
    assert (type(state["rate"]), gc.isenabled()) == (float, True)
    for _ in range(6):
        step()
    assert f.stats.replays


@pytest.mark.filterwarnings("error::ostinato.EagerWarning")
def test_the_profiler_that_is_written_in_python():
    f = ostinato.jit(torch.nn.Linear(3, 3))
    profiler = profile.Profile()
    profiler.runcall(calls, f, 3)
    profiler.create_stats()
    assert f.stats.replays
    assert any(name == "calls" for _, _, name in profiler.stats)


def test_a_tracer_keeps_its_events():
    def fn(x):
        y = x + 1
        return y * 2

    lines, earlier, f = [], sys.gettrace(), ostinato.jit(fn)

    def tracer(frame, event, arg):
        if frame.f_code is fn.__code__:
            lines.append(event)
            return tracer

    sys.settrace(tracer)
    try:
        calls(f, 3)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(earlier)
    assert f.stats.replays
    assert lines == ["call", "line", "line", "return"] * f.stats.recordings


@pytest.mark.filterwarnings("error::ostinato.TracerWarning")
def test_a_trace_puts_back_the_profiler_that_it_displaces():
    def after():
        pass

    with cProfile.Profile() as profiler:
        traced = ostinato.trace(torch.nn.Linear(3, 3), (torch.ones(2, 3),), dynamic=False)
        after()
    profiler.create_stats()
    assert any(name == "after" for _, _, name in profiler.stats)
    assert traced(torch.ones(2, 3)).shape == (2, 3)


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_a_handler_that_is_refused_between_a_test_for_modes_and_their_use():
    def softmax(x):
        if torch.overrides.has_torch_function_unary(x):
            handler(signal.SIGUSR1, None)
            return torch.overrides.handle_torch_function(softmax, (x,), x)
        return x.softmax(0)

    def handler(number, frame):
        print(end="")

    earlier, x = signal.signal(signal.SIGUSR1, handler), torch.randn(3)
    try:
        torch.testing.assert_close(ostinato.jit(softmax)(x), x.softmax(0))
    finally:
        signal.signal(signal.SIGUSR1, earlier)

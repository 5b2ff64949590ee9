"""A wrapped function: its surface, its messages, its limits and its life in a process."""

import copy
import cProfile
import gc
import inspect
import multiprocessing
import pickle
import sys
import threading
import time
import warnings
import weakref

import pytest
import torch
from support.memory import allocated_bytes, needs_glibc
from support.same import calls, replays
from torch import nn

import ostinato
from ostinato.record import tape
from ostinato.replay import backoff, budget, entry, policy, siblings


@ostinato.jit
def decorated(x, gain=2):
    """Scales."""
    return x * gain


def warmed(fn, *shapes, **options):
    f = ostinato.jit(fn, **options)
    calls(f, *shapes, times=5)
    assert f.stats.replays, f.explain()
    return f


def test_it_looks_like_the_function():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Scales.")
    assert str(inspect.signature(decorated)) == "(x, gain=2)"


def test_each_call_is_counted_once():
    stats = warmed(torch.sin, 3).stats
    assert (stats.replays + stats.recordings, stats.eager_calls, stats.compiles) == (5, 0, 1)


def test_only_callables_are_taken():
    with pytest.raises(TypeError, match="a function or a module, not Tensor"):
        ostinato.jit(torch.ones(2))


def test_as_a_method_it_serves_every_instance():
    class Agent:
        def __init__(self, gain):
            self.gain = torch.tensor(gain)

        @ostinato.jit(strict=True)
        def act(self, x):
            return x * self.gain

    assert [Agent(n).act(torch.ones(())).item() for n in range(8)] == list(range(8))
    assert Agent.act.stats.compiles == 1


def test_one_warning_gives_the_reason_and_the_line():
    def step(x):
        started = time.time()
        return x + (started < 0)

    with pytest.warns(ostinato.EagerWarning) as caught:
        f = ostinato.jit(step)
        calls(f, 2, times=10)
    (warning,) = caught
    assert "runs `step` eagerly: it calls time.time()" in str(warning.message)
    assert "started = time.time()" in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, step.__code__.co_firstlineno + 1)
    assert "10 calls ran eagerly: it calls time.time()" in f.explain()


def test_strict_raises_at_every_call():
    f = ostinato.jit(lambda x: x.numpy(), strict=True)
    for _ in range(6):
        with pytest.raises(ostinato.ReplayError, match=r"Tensor.numpy\(\)"):
            f(torch.ones(2))


def test_explain_shows_what_is_native_and_the_last_miss():
    settings = {"mode": "sum"}
    f = warmed(lambda x: torch.matrix_exp(x + 3).sum() if settings["mode"] == "sum" else x, (2, 2))
    settings["mode"] = "none"
    f(torch.ones(2, 2))
    text = f.explain()
    assert "x: f32[2, 2]" in text
    assert "aten.linalg_matrix_exp.default at test_function.py" in text
    assert "['mode'] was 'sum', is now 'none'" in text


def test_disable(monkeypatch):
    monkeypatch.setenv("OSTINATO_DISABLE", "1")
    f = ostinato.jit(torch.sin, strict=True)
    calls(f, 2)
    assert (f.stats.eager_calls, f.stats.recordings) == (7, 0)
    assert "OSTINATO_DISABLE is set" in f.explain()


def test_verify_passes_a_training_step(monkeypatch):
    monkeypatch.setenv("OSTINATO_VERIFY", "1")
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    f = warmed(lambda x: (model(x).sum().backward(), optimizer.step()), (5, 3))
    assert int(optimizer.state[model[0].weight]["step"]) == 5
    assert f.stats.eager_calls == 0


def test_verify_names_the_first_node_that_differs(monkeypatch):
    monkeypatch.setenv("OSTINATO_VERIFY", "1")
    drift = [0.0]

    @torch.library.custom_op("tests::drifting", mutates_args=())
    def drifting(x: torch.Tensor) -> torch.Tensor:
        drift[0] += 1
        return x + drift[0]

    with pytest.raises(ostinato.ReplayError, match=r"(?s)output 0.*first node.*tests.drifting"):
        calls(ostinato.jit(lambda x: drifting(x.sin()).cos() * 2), 3)


def test_a_fault_in_the_compiler_falls_back(monkeypatch):
    monkeypatch.setattr(entry, "compile_graph", lambda *_: 1 / 0)
    f = ostinato.jit(lambda x: x + 1)
    with pytest.warns(ostinato.EagerWarning, match="the compiler failed with ZeroDivisionError"):
        assert [f(torch.tensor(n)).item() for n in range(8)] == list(range(1, 9))


def test_the_limit_on_operators(monkeypatch):
    monkeypatch.setattr(tape, "MAX_OPERATORS", 10)
    f = ostinato.jit(lambda x: sum(x + n for n in range(20)))
    with pytest.warns(ostinato.EagerWarning, match="more than 10 operators"):
        assert [y.item() for y in map(f, torch.zeros(5))] == [190] * 5


def test_the_limit_on_recordings(monkeypatch):
    monkeypatch.setattr(policy, "JIT", policy.Policy(max_compiles=3))
    f = ostinato.jit(lambda x, name: x + len(name))
    with pytest.warns(ostinato.EagerWarning, match="limit of 3 compiled recordings"):
        found = [f(torch.zeros(()), "a" * (n // 4)).item() for n in range(24)]
    assert found == [n // 4 for n in range(24)]
    assert f.stats.compiles == 3


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_a_function_that_never_settles_is_seldom_recorded():
    f = ostinato.jit(lambda x, name: x + len(name))
    for n in range(5000):
        f(torch.zeros(()), str(n))
    assert f.stats.recordings <= 20


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_it_tries_again_after_a_rest(monkeypatch):
    monkeypatch.setattr(budget, "EAGER_SHARE", 1)
    verbose = [True]
    f = ostinato.jit(lambda x: x + (verbose[0] and time.time() < 0))
    calls(f, 2)
    verbose[0] = False
    calls(f, 2, times=backoff.FIRST_LENGTH + 10)
    assert f.stats.replays


@replays
def test_recursion(wrap):
    def power(x, n):
        return x if n == 1 else x * f(x, n - 1)

    f = wrap(power)
    return [f(torch.randn(2), 3) for _ in range(8)]


@replays
def test_called_from_an_operator_inside_its_own_replay(wrap):
    depth = [0]

    @torch.library.custom_op(f"tests::again_{id(depth)}", mutates_args=())
    def again(x: torch.Tensor) -> torch.Tensor:
        depth[0] += 1
        result = f(x * 2) if depth[0] == 1 else x.clone()
        depth[0] -= 1
        return result

    f = wrap(lambda x: again(x.sin()) + x.sin().exp().sum())
    return calls(f, 3)


def test_threads_may_start_together():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False)
    f, inputs, results = ostinato.jit(model), torch.randn(4, 200, 4), {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: torch.stack([*map(f, inputs[n])])}))
        for n in range(4)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    torch.testing.assert_close(torch.stack([results[n] for n in range(4)]), model(inputs))
    stats = f.stats
    assert stats.replays + stats.recordings + stats.eager_calls == 800


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_replays_and_records():
    f = warmed(lambda x: x.sin() + 1, 3)

    def child():
        f(torch.ones(3))
        g = warmed(lambda x: x.cos() + 1, 3)
        sys.exit(0 if f.stats.replays == 3 and g(torch.zeros(3)).tolist() == [2] * 3 else 1)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.parametrize("when", range(4))
def test_an_interrupt_leaves_nothing_behind(when):
    state, stop = {"calls": 0}, [False]

    def fn(x):
        state["calls"] += 1
        y = x * float(state["calls"])
        if stop[0]:
            raise KeyboardInterrupt
        return y

    f, names = ostinato.jit(fn), set(globals())
    calls(f, 2, times=when)
    stop[0] = True
    with pytest.raises(KeyboardInterrupt):
        f(torch.ones(2))
    assert (sys.getprofile(), gc.isenabled(), type(state["calls"])) == (None, True, int)
    assert set(globals()) == names
    stop[0] = False
    assert [f(torch.ones(2))[0].item() for _ in range(6)] == list(range(when + 2, when + 8))
    assert f.stats.replays


def test_a_tracing_tool_goes_on_working():
    def fn(x):
        return x + 1

    lines, earlier = [], sys.gettrace()

    def tracer(frame, event, arg):
        lines.append(event) if frame.f_code is fn.__code__ else None
        return tracer

    sys.settrace(tracer)
    try:
        f = warmed(fn, 2)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(earlier)
    assert lines.count("line") == f.stats.recordings


def test_a_profiler_is_resumed():
    with cProfile.Profile() as profiler:
        warmed(lambda x: x + 1, 2)
        sorted([2, 1])
    assert any("sorted" in str(stat.code) for stat in profiler.getstats())


def test_pickling_and_copying():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    twin = copy.deepcopy(warmed(torch.sin, 2, strict=True))
    assert twin.stats.replays == 0
    assert torch.equal(twin(torch.ones(2)), torch.ones(2).sin())


def test_dropping_the_wrapper_frees_it_all():
    model = nn.Linear(3, 3)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x, model=model, optimizer=optimizer):
        model(x).sum().backward()
        optimizer.step()

    wrappers = [warmed(step, (2, 3)), warmed(model, (2, 3))]
    programs = [f._cache.entries[0].executables[0] for f in wrappers]
    watched = [weakref.ref(thing) for thing in (*programs, model, model.weight, optimizer)]
    del model, optimizer, step, wrappers, programs
    gc.collect()
    gc.collect()
    assert [reference() for reference in watched[2:]] == [None] * 3
    siblings.forget()  # The programs are kept for other wrappers of the same code.
    gc.collect()
    assert [reference() for reference in watched[:2]] == [None] * 2


@needs_glibc
def test_memory_stays_flat_over_many_replays():
    model, last = nn.Linear(8, 8), {}
    optimizer = torch.optim.Adam(model.parameters())

    def step(x, t):
        optimizer.zero_grad()
        loss = torch.linalg.vector_norm(model(x).cumprod(0) * t)
        loss.backward()
        optimizer.step()
        last["loss"] = loss.item()
        return {"loss": loss.detach()}

    f, x = ostinato.jit(step), torch.ones(1, 8)
    with warnings.catch_warnings(action="error"):
        for n in range(102_000):
            f(x, 1.0 + n)
            if n == 2000:
                before = allocated_bytes()
    assert f.stats.replays > 100_000
    assert allocated_bytes() - before < 1 << 20


def test_a_built_in_with_effects_is_not_frozen():
    with pytest.warns(ostinato.EagerWarning, match=r"it is time.get_clock_info\(\)"):
        f = ostinato.jit(time.get_clock_info)
        assert len({id(info) for info in [f("time") for _ in range(6)]}) == 6
    assert not f.stats.replays


def test_no_call_keeps_its_arguments_until_a_collection():
    f = ostinato.jit(lambda x, batch: (x * batch["weight"]).exp())
    gc.disable()
    try:
        for _ in range(5):
            x, batch = torch.randn(2), {"weight": torch.randn(2)}
            watched = [weakref.ref(thing) for thing in (x, batch["weight"], f(x, batch))]
            del x, batch
            assert [reference() for reference in watched] == [None] * 3
    finally:
        gc.enable()

"""Another thread that shares the state of a recorded call sees what it would beside eager."""

import contextlib
import struct
import sys
import threading
import types
import warnings

import torch

import ostinato
from ostinato.record import threads


@contextlib.contextmanager
def beside(work):
    """Call `work` over and over on another thread. Give the list of its errors."""
    errors, done = [], threading.Event()

    def loop():
        while not done.wait(0.0002):
            try:
                work()
            except Exception as error:
                errors.append(error)
        errors.extend(filter(None, [sys.gettrace()] if not threading.gettrace() else []))

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield errors
    finally:
        done.set()
        thread.join()


def test_it_meets_no_proxy():
    state = types.SimpleNamespace(step=0, rate=1.0)

    @ostinato.jit
    def step(x):
        state.step += 1
        state.rate *= 0.99
        return x @ x @ x * state.rate

    with beside(lambda: struct.pack("q", int.__abs__(state.step))) as errors:
        for _ in range(10):
            step(torch.eye(256))
    assert (errors, state.step) == ([], 10)
    assert step.stats.replays


def test_a_log_that_it_swaps_during_a_replay_loses_no_row():
    state, taken = types.SimpleNamespace(rows=[]), []

    @ostinato.jit
    def step(x):
        y = x @ x @ x
        state.rows.append(y[0, 0])

    x = torch.eye(512)
    for _ in range(5):
        step(x)

    def take():
        rows, state.rows = state.rows, []
        taken.extend(rows)

    with beside(take):
        for _ in range(20):
            step(x)
    assert len(taken) + len(state.rows) == 25
    assert step.stats.replays >= 20


def test_its_change_is_not_taken_for_the_calls():
    state = {"ticks": 0, "calls": 0, "gain": 2.0}
    ticks = []

    def tick():
        state["seen"] = True
        ticks.append(1)

    @ostinato.jit
    def step(x):
        state["calls"] += 1
        return x @ x @ x * state["gain"]

    with beside(tick):
        for _ in range(10):
            state["seen"] = False
            step(torch.eye(256))
    state["seen"] = False
    step(torch.eye(256))
    assert step.stats.replays
    assert not state["seen"]


def test_a_symbolic_run_undoes_none_of_its_updates():
    log, count = [], []

    def note():
        log.append(None)
        count.append(None)

    @ostinato.jit
    def step(x):
        log.append(x.sum())
        return x.cos()

    with beside(note) as errors:
        for size in range(2, 12):
            step(torch.ones(size))
    assert (errors, len(log)) == ([], len(count) + 10)
    assert step.stats.replays


def test_a_call_that_polls_for_another_thread_goes_on(monkeypatch):
    monkeypatch.setattr(threads, "MAX_SECONDS", 0.0)
    monkeypatch.setattr(threads, "STALL_SECONDS", 0.02)
    state = {"calls": 0, "asked": False}

    @ostinato.jit
    def step(x, asks):
        state["calls"] += 1
        state["asked"] = asks
        while state["asked"]:
            pass
        return x + 1

    with beside(lambda: state.update(asked=False)), warnings.catch_warnings(action="ignore"):
        found = [step(torch.ones(1), asks).item() for asks in (False, False, True, True)]
    assert (found, state["calls"]) == ([2.0] * 4, 4)

"""The call that confirms a recording keeps its walk and its guards, unless the state differs."""

import collections
import gc
import os
import types
import weakref

import pytest
import torch
from support.same import compare
from torch import nn

import ostinato
from ostinato.record import threads
from ostinato.record.state import calls, guards, walk


@pytest.fixture
def made(monkeypatch):
    """Counts the new walks, and the sets of guards that are made on their objects."""
    counts = collections.Counter()

    def count(owner, name, label):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([label]) or original(*args))

    # Pausing another thread, such as the test runner's, rightly costs one more walk.
    monkeypatch.setattr(threads, "pause", lambda without_deadline=False: False)
    count(walk.Walk, "__init__", "walks")
    count(guards.StateGuards, "_emit", "guards")
    return counts


def first_replay(f, arguments):
    return next(at for at, args in enumerate(arguments, 1) if (f(*args), f.stats.replays)[1])


def test_a_training_step_is_walked_once(made):
    model, log, spare = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), [], iter([1, 2])
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        loss = model(batch["x"]).square().mean()
        loss.backward()
        optimizer.step()
        log.append(loss.item() if spare else 0)

    batches = [({"x": torch.randn(2, 3)},) for _ in range(6)]
    assert first_replay(ostinato.jit(step), batches) == 4
    assert made == {"walks": 1, "guards": 1}
    assert [type(loss) for loss in log] == [float] * 4


def test_a_number_that_keeps_changing_is_confirmed_too(made):
    state = types.SimpleNamespace(steps=0)

    def step(x):
        state.steps += 1
        return x * state.steps

    f = ostinato.jit(step)
    assert [f(torch.ones(1)).item() for _ in range(8)] == list(range(1, 9))
    assert f.stats.replays and state.steps == 8
    assert made == {"walks": f.stats.recordings - 2, "guards": 2}


class Other(types.SimpleNamespace):
    pass


CHANGES = {
    "string": lambda s: setattr(s, "mode", "b"),
    "sign of zero": lambda s: setattr(s, "zero", -0.0),
    "type of a number": lambda s: setattr(s, "zero", 0),
    "new attribute": lambda s: setattr(s, "extra", 3.0),
    "lost attribute": lambda s: delattr(s, "optional"),
    "class": lambda s: setattr(s, "part", Other(scale=2.0)),
    "longer list": lambda s: s.lists[0].append(5.0),
    "shared list": lambda s: s.lists.__setitem__(1, s.lists[0]),
    "new key": lambda s: s.table.update(c=7.0),
    "order of keys": lambda s: s.table.update(a=s.table.pop("a")),
    "function": lambda s: setattr(s, "act", torch.cos),
    "closure": lambda s: setattr(s, "shift", lambda x: x - 1),
    "dtype": lambda s: setattr(s, "weight", s.weight.double()),
    "attribute of a tensor": lambda s: setattr(s.weight, "scale", 4.0),
}


@pytest.mark.parametrize("lasts", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_just_before_the_confirmation(change, lasts):
    def fresh():
        return types.SimpleNamespace(
            **{"mode": "a", "zero": 0.0, "optional": 2.0, "lists": [[1.0], [1.0]]},
            **{"part": types.SimpleNamespace(scale=2.0), "table": {"a": 1.0, "b": 2.0}},
            **{"act": torch.sin, "shift": lambda x: x + 1, "weight": torch.ones(2)},
        )

    def fn(x, s):
        x = s.shift(s.act(x * s.weight)) * getattr(s.weight, "scale", 1.0) * s.part.scale
        x = x + getattr(s, "extra", 0.0) + getattr(s, "optional", 0.0) + sum(s.lists[0])
        seen = s.mode, str(s.zero), isinstance(s.part, Other), s.lists[0] is s.lists[1]
        return x, seen, list(s.table.items())

    def scenario(wrap):
        f, results = wrap(fn), []
        for call in range(9):
            state = fresh()
            if call == 2 or (lasts and call > 2):
                CHANGES[change](state)
            results.append(f(torch.randn(2), state))
        CHANGES[change](state := fresh())
        return results, f(torch.randn(2), fresh()), f(torch.randn(2), state)

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.replays >= 3, wrapper.explain()


def test_a_confirmation_that_takes_another_branch_is_a_recording():
    state = types.SimpleNamespace(last=torch.zeros(2), other=torch.zeros(2))

    def fn(x):
        if x.sum() > 0:
            state.last = x + 1
        else:
            state.other = x - 1

    f = ostinato.jit(fn)
    assert first_replay(f, [(torch.full((2,), sign),) for sign in (1.0, 1.0, *[-1.0] * 6)]) == 5
    state.last = state.other = torch.zeros(2)
    f(torch.full((2,), -3.0))
    assert (state.last.tolist(), state.other.tolist()) == ([0, 0], [-4, -4])


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
@pytest.mark.parametrize("place", ["operator", "result", "effect", "holder"])
def test_what_the_guards_miss_is_not_confirmed(monkeypatch, made, place):
    monkeypatch.setattr(calls, "is_harmless", lambda function: True)
    log, table, (source, sink) = [], {}, os.pipe()
    os.write(sink, bytes([1, 2, 3]))
    os.close(sink)

    def fn(x):
        now = os.read(source, 1)[0]
        if place == "effect":
            log.append(now)
        if place == "holder":
            (log.append if now == 2 else table.get)(None)
        return x * (now if place == "operator" else 1), now if place == "result" else None

    f = ostinato.jit(fn)
    for _ in range(3):
        f(torch.ones(1))
    os.close(source)
    assert (f.stats.recordings, made["walks"], len(f._cache.entries)) == (3, 1, 0)


def test_a_waiting_walk_holds_nothing_of_the_call():
    state = types.SimpleNamespace(last=(torch.ones(1),))

    def fn(table):
        state.last = tuple(key + value for key, value in table.items())

    f = ostinato.jit(fn)
    gc.disable()
    try:
        for _ in range(3):
            table = {torch.ones(1): torch.ones(1)}
            alive = list(map(weakref.ref, (*table, *table.values(), *state.last)))
            f(table)
            del table
            assert [each() for each in alive] == [None] * 3
    finally:
        gc.enable()

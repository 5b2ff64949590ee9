"""`stats` as data for a service to watch, and `ostinato.stats()`."""

import dataclasses
import gc
import json
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import ostinato
from ostinato.diagnostics import Refusal, Source
from ostinato.replay.call_stats import CallStats, without_values

X = torch.ones(3)
pytestmark = pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")


def test_the_figures_are_plain_data_that_is_neither_printed_nor_compared():
    f = ostinato.jit(lambda x: x.sin())
    for x in [X] * 5 + [torch.ones(4), X.double()]:
        f(x)
    stats = f.stats
    data = json.loads(json.dumps(dataclasses.asdict(stats)))
    assert data["misses_by_reason"] == {"x has other sizes": 1, "x has another dtype": 1}
    assert data["misses"] == 2 and data["eager_calls_by_reason"] == {}
    assert min(data["record_seconds"], data["compile_seconds"], data["bytes_held"]) > 0
    bare = type(stats)(*dataclasses.astuple(stats)[:6])
    assert stats == bare and hash(stats) == hash(bare) and repr(stats) == repr(bare)
    assert dataclasses.asdict(pickle.loads(pickle.dumps(stats))) == data


def test_later_compiles_are_timed():
    f = ostinato.jit(lambda x: (x * x).sum())
    for size in range(2, 7):
        loss = f(torch.ones(size, requires_grad=True))
    forward = f.stats.compile_seconds
    loss.backward()
    assert f.stats.replays and f.stats.compile_seconds > forward

    traced = ostinato.trace(torch.sin, X)
    traced(X)
    first = traced.stats.compile_seconds
    traced(X[:1])
    assert traced.stats.compile_seconds > first > 0


def test_values_stay_out_of_the_reasons():
    f = ostinato.jit(lambda x, users: x * len(users["secret"]))
    for n in [0] * 4 + list(range(1, 60)):
        f(X, {"secret": f"secret {n}"})
    stats = f.stats
    assert stats.misses_by_reason == {"users[...] has another value": stats.misses}
    assert stats.eager_calls and "secret" not in str(stats.eager_calls_by_reason)
    assert stats.replays + stats.recordings + sum(stats.eager_calls_by_reason.values()) == 63


@pytest.mark.parametrize("key", ["Ann Smith", "Ann's `id`", "a*Ann(s0)"])
def test_keys_stay_out_of_the_reason_for_other_sizes(key):
    f = ostinato.jit(lambda batch: batch[key][3:].sum())
    for n in (5, 6, 7, 8, 1):
        f({key: torch.ones(n)})
    assert f.stats.misses_by_reason == {"batch[...] has other sizes": 1}
    assert f"missed: batch[{key!r}] has other sizes" in f.explain()


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("what it reads differs (n was 3, is now 4)", "what it reads differs"),
        (
            "it calls print(), which a replay would not",
            "it calls print(), which a replay would not",
        ),
        ("a check failed at a.py:12  if x == 'key':", "a check failed at a.py:12"),
        ("it needs a size of 0 or 1", "it needs a size of 0 or 1"),
        ("the 12,345 items of d['a]b'][7] are many", "the ... items of d[...][...] are many"),
        ("it failed with KeyError('who')", "it failed with KeyError(...)"),
        ("d['order 12  by Ann'] has other sizes", "d[...] has other sizes"),
        ("d['Ann (7)'] differs in is_inference()", "d[...] differs in is_inference()"),
        ("args[2] has other sizes", "args[2] has other sizes"),
    ],
)
def test_a_reason_without_its_values(reason, expected):
    assert without_values(reason) == expected


def test_reasons_past_the_limit_still_add_up():
    stats = CallStats("f", None)
    for line in range(500):
        stats.count_eager(Refusal("it is odd", Source("a.py", line % 100)))
    counts = stats.refusals.counts()
    assert len(counts) < 40 and counts["it is odd (a.py:3)"] == 5
    assert stats.eager_calls == sum(counts.values()) == 500 and counts["other reasons"]


def test_threads_lose_no_call_while_another_reads():
    f = ostinato.jit(lambda x, is_odd: x * id(object()) * 0 if is_odd else x + 1)
    for _ in range(4):
        f(X, False)
    threads = [
        threading.Thread(target=lambda: [f(X, n % 2 == 1) for n in range(1000)]) for _ in range(3)
    ]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            assert (stats := f.stats).eager_calls == sum(stats.eager_calls_by_reason.values())
    finally:
        sys.setswitchinterval(interval)
    stats = f.stats
    assert stats.eager_calls and stats.replays + stats.recordings + stats.eager_calls == 3004


def test_every_live_wrapper_is_listed_and_none_is_kept():
    def here():
        gc.collect()
        return [each for each in ostinato.stats() if each.file == __file__]

    def double(x):
        return x * 2

    module = nn.Linear(3, 2)
    wrappers = [ostinato.jit(double), ostinato.jit(module), ostinato.trace(nn.ReLU(), X)]
    for _ in range(5):
        [wrapper(X) for wrapper in wrappers]
    listed = here()
    assert [(each.name, each.replays) for each in listed] == [
        ("double", 2),
        ("Linear", 2),
        ("ReLU", 5),
    ]
    assert json.loads(json.dumps(dataclasses.asdict(listed[0])))["line"] == (
        double.__code__.co_firstlineno
    )
    alive = weakref.ref(module)
    del wrappers, module
    assert not here() and alive() is None


def test_a_process_with_no_wrapper_imports_nothing_for_the_list():
    code = "import sys, ostinato; print(ostinato.stats(), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] False\n"

"""What only C calls, locks, finalisers and stand-ins in C: eager's behaviour, or a refusal."""

import collections
import contextlib
import ctypes
import datetime
import decimal
import fractions
import functools
import gc
import io
import itertools
import json
import math
import os
import statistics
import struct
import threading
import time
import weakref

import numpy
import pytest
import torch
from support.same import CALLS, calls, compare, replays, runs_eagerly

import ostinato
from ostinato.replay.backoff import STRETCH


@runs_eagerly("print()")
def test_print_through_map(wrap):
    f = wrap(lambda x: list(map(print, ["done"])) and x + 1)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        calls(f, 3)
    return out.getvalue()


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda: collections.defaultdict(time.time)["now"],
        lambda: functools.partial(time.time),
        lambda: type("Clock", (), {"__call__": time.time})(),
        lambda: lambda: next(iter(time.time, 0)),
        lambda: lambda: next(itertools.starmap(os.getpid, [()])),
        lambda: lambda: datetime.datetime.now().second,
        lambda: lambda: float(numpy.datetime64("now").astype(int)),
        lambda: lambda: numpy.random.default_rng().random(),
        lambda: lambda: len(io.FileIO(__file__).name),
        lambda: lambda: ctypes.pythonapi.Py_IsInitialized(),
        lambda: lambda: len(object.__subclasses__()),
        lambda: lambda: torch.initial_seed(),
    ],
)
def test_a_c_function_that_is_on_no_list(make):
    read = make()
    f = ostinato.jit(lambda x: x * (read() > -1))
    with pytest.warns(ostinato.EagerWarning, match="test_hidden_effects.py"):
        calls(f, 3)
    assert not f.stats.replays


@runs_eagerly("uses a lock")
def test_a_lock_in_a_with_block(wrap):
    lock = threading.Lock()

    def fn(x):
        with lock:
            return x + 1

    return calls(wrap(fn), 3)


@runs_eagerly("uses a lock")
def test_a_semaphore(wrap):
    semaphore = threading.Semaphore(0)
    return calls(wrap(lambda x: semaphore.release() or x + 1), 3), semaphore._value


@replays
def test_a_lock_that_the_call_makes(wrap):
    def fn(x):
        with threading.Lock():
            return x + 1

    return calls(wrap(fn), 3)


@runs_eagerly("spawn()")
def test_a_generator_of_numpy_spawns_another(wrap):
    rng = numpy.random.default_rng(0)
    return calls(wrap(lambda x: x * 2 if rng.spawn(1)[0].random() > 0.1 else x), 3, times=30)


@runs_eagerly("finaliser")
def test_a_finaliser_in_a_cycle(wrap):
    released = []

    class Lease:
        def __del__(self):
            released.append(True)

    def fn(x):
        lease = Lease()
        lease.owner = lease
        return x + 1

    calls(wrap(fn), 3)
    gc.collect()
    return released


@runs_eagerly("finaliser")
def test_a_callback_of_a_weak_reference(wrap):
    def fn(x):
        y = x + 1
        return y * bool(weakref.ref(y, lambda _: None))

    return calls(wrap(fn), 3)


ROOT = math.sqrt


class Step:
    def __init__(self, number):
        self.number = number

    def __index__(self):
        return self.number

    def __hash__(self):
        return self.number


@pytest.mark.parametrize(
    "use",
    [
        lambda n: len(range(Step(n))),
        lambda n: len({Step(n)}),
        lambda n: len(json.dumps(Step(n), default=lambda step: {"step": step.number})),
        lambda n: sum(map(int.bit_length, (n + k for k in range(2)))),
        lambda n: torch.Generator().manual_seed(n).initial_seed(),
        lambda n: int(decimal.Decimal(n)),
        lambda n: int(fractions.Fraction(n, 1)),
        lambda n: len(json.dumps({"step": [n]})),
        lambda n: struct.pack("q", *[n])[0],
        lambda n: datetime.timedelta(seconds=n).seconds,
        lambda n: numpy.random.default_rng(n).integers(100).item(),
        lambda n: int.bit_length(n),
        lambda n: statistics.mean([n * 0.5, n * 1.0]),
        lambda n: (
            len(next(map(type, (n + k for k in range(2)))).__name__) * len(set(map(type, [n, 1])))
        ),
        lambda n: type.__call__(float, *[n]),
        lambda n: float.__new__(float, *[n]),
        lambda n: {math.exp: 1, math.sqrt: 2}[ROOT],
        lambda n: (ROOT is math.sqrt) + 0,
        lambda n: n in range(10**9, -1, -3),
        lambda n: n + 10**8 in range(1, 10**9, 2),
        lambda n: n / 2 in range(10),
        lambda n: len(bytes(n)),
        lambda n: (n % 10 + 0) is int("9"),
        lambda n: next(map(int.bit_length, [n])),
        lambda n: functools.reduce(int.__add__, [n, 1]),
        lambda n: sorted([n, 1], key=int.bit_length)[0],
        lambda n: n.__class__.__name__ == type(n).__name__ == "int",
    ],
)
def test_a_late_branch_gives_a_changing_number_to_c(use):
    def scenario(wrap):
        f = wrap(lambda x, n: x + use(n) if n % 10 == 9 else x * n)
        return [f(torch.ones(3), n) for n in range(21)]

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.replays


def test_an_operand_that_waits_at_a_refusal_becomes_real():
    class Log:
        def flush(self):
            return json.dumps(self.row["step"])

    def scenario(wrap):
        log = Log()

        def fn(x, n):
            if n % 10 != 9:
                return x * n
            log.row = {"step": n + 1, "time": time.time()}
            return log.flush()

        f = wrap(fn)
        return [f(torch.ones(3), n) for n in range(21)]

    compare(scenario)


def test_a_list_is_repeated_in_place_by_a_changing_number():
    def scenario(wrap):
        def fn(x, n):
            rows = alias = [1]
            rows *= n
            return x * len(alias)

        f = wrap(fn)
        return [f(torch.ones(3), n) for n in range(10)]

    compare(scenario)


@replays
def test_attributes_of_the_wrapper_itself(wrap):
    def fn(x):
        f.count += 1
        return x * f.gain

    f = wrap(fn)
    f.count, f.gain = 0, 2.0
    seen = calls(f, 3)
    f.gain = 3.0
    return seen, calls(f, 3), f.count


@runs_eagerly("replaces the __dict__")
def test_an_objects_dict_is_replaced(wrap):
    state = Step(0)

    def fn(x):
        state.__dict__ = {"number": x + 1}

    f = wrap(fn)
    return [(f(torch.randn(3)), state.number) for _ in range(CALLS)]


@replays
def test_a_new_object_that_is_its_own_dict(wrap):
    class Record(dict):
        def __init__(self, **fields):
            super().__init__(fields)
            self.__dict__ = self

    records = calls(wrap(lambda x: Record(y=x + 1)), 3)
    return [(record.y, vars(record) is record) for record in records]


@replays
def test_an_attribute_that_is_set_and_deleted_on_a_tensor(wrap):
    weight = torch.ones(3)

    def fn(x):
        weight.scratch = 1
        del weight.scratch
        return x * weight

    f = wrap(fn)
    seen = calls(f, 3)
    weight.scratch = 2
    return seen, calls(f, 3), hasattr(weight, "scratch")


@replays
def test_a_returned_closure_keeps_what_wraps_gave_it(wrap):
    def scale(y: int):
        """Scales."""

    def fn(x):
        return functools.wraps(scale)(lambda y: x * y)

    made = calls(wrap(fn), 3)
    return [(g(2), g.__doc__, g.__qualname__, g.__annotations__) for g in made]


def test_a_returned_generator_holds_no_proxy():
    def scenario(wrap):
        def later(n):
            yield type(n).__name__

        f = wrap(lambda x, n: later(n) if n == 9 else [x * n])
        return [list(f(torch.ones(3), n)) for n in range(10)]

    compare(scenario)


def test_recordings_put_a_full_collection_off_only_a_few_times():
    ostinato.jit(len)  # To import the compiler puts it off too.
    gc.collect()
    counts = []
    for _ in range(12):
        ostinato.jit(lambda x: x + 1)(torch.ones(3))
        counts.append(gc.get_count()[2])
    assert max(counts[:8]) <= 1 and counts[-1] >= 4


def test_garbage_with_large_tensors_is_collected_at_the_usual_rate():
    counts, alive = [], weakref.WeakSet()

    class Node:
        def __init__(self, tensor):
            self.tensor, self.root, self.children = tensor, self, [[] for _ in range(300)]

    def fn(x):
        for _ in range(60):
            alive.add(Node(x + 1))
            counts.append(len(alive))

    ostinato.jit(fn)(torch.zeros(2**20))
    assert max(counts) < 16


def test_frozen_objects_stay_frozen():
    gc.collect()
    gc.freeze()
    try:
        ostinato.jit(lambda x: x + 1)(torch.ones(3))
        assert gc.get_freeze_count() > 100_000
    finally:
        gc.unfreeze()


def test_garbage_is_collected_during_a_recording():
    most, alive = [0], weakref.WeakSet()

    class Node:
        def __init__(self):
            self.root, self.children = self, [[] for _ in range(100)]

    def fn(x):
        for _ in range(300):
            alive.add(Node())
            most[0] = max(most[0], len(alive))
        return x + 1

    before = gc.get_threshold(), list(gc.callbacks)
    ostinato.jit(fn)(torch.ones(3))
    assert most[0] < 150
    assert (gc.get_threshold(), gc.callbacks, gc.isenabled()) == (*before, True)


@replays
def test_a_callback_of_the_collector_is_no_part_of_the_call(wrap):
    gc.callbacks.append(lambda *_: time.time())
    try:
        return calls(wrap(lambda x: x * len([[] for _ in range(3000)])), 3)
    finally:
        gc.callbacks.pop()


def test_a_call_may_turn_the_collector_off():
    try:
        with pytest.warns(ostinato.EagerWarning):
            ostinato.jit(lambda: gc.disable())()
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_call_that_is_too_long_is_tried_once(monkeypatch):
    monkeypatch.setattr("ostinato.record.tape.MAX_OPERATORS", 50)
    hooks = []

    def fn(x):
        for _ in range(60):
            x = x + 1
        return x

    def scenario(wrap):
        return calls(wrap(lambda x: hooks.append(0) or fn(x)), 3, times=CALLS)

    (wrapper,), messages = compare(scenario)
    assert "more than 50 operators" in messages[0]
    assert wrapper.stats.eager_calls == CALLS
    assert wrapper._cache._after_misses.calls_left == STRETCH - (CALLS - 1)


@runs_eagerly("changes the class")
def test_a_change_of_class(wrap):
    first, second = type("First", (), {"scale": 1.0}), type("Second", (), {"scale": 2.0})
    state, results = first(), []

    @wrap
    def f(x):
        x = x * state.scale
        state.__class__ = second
        return x

    for call in range(6):
        state.__class__ = first if call < 5 else second
        results.append(f(torch.ones(1)))
    return results


@runs_eagerly("changes the bases")
def test_a_change_of_bases(wrap):
    first, second = type("First", (), {"scale": 1.0}), type("Second", (), {"scale": 2.0})
    kind, results = type("Child", (first,), {}), []

    @wrap
    def f(x):
        x = x * kind.scale
        kind.__bases__ = (second,)
        return x

    for _ in range(6):
        kind.__bases__ = (first,)
        results.append((f(torch.ones(1)), kind.scale))
    return results

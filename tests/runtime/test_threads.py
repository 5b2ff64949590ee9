"""Threads that share a wrapper lose no update and repeat no draw that eager would not."""

import collections
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ostinato
from ostinato.runtime.guards.updates import find_updates

pytestmark = pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")

THREADS, CALLS = 3, 60
X = torch.ones(320, 320)  # large enough that a replay releases the GIL


def warmed(function, *args):
    f = ostinato.jit(function)
    for _ in range(8):
        f(*args)
    assert f.stats.replays
    return f


def together(*works):
    with ThreadPoolExecutor(len(works)) as pool:
        running = [pool.submit(lambda work=work: [work() for _ in range(CALLS)]) for work in works]
    return [result for future in running for result in future.result()]


class Slotted:
    __slots__ = ("count",)


class Counted:
    count = 0


total = 0


def test_counters_of_every_kind_keep_every_increment_of_any_thread():
    global total
    table, plain, slotted, cell = (
        {"count": 0, "sum": 0.0},
        types.SimpleNamespace(count=0),
        Slotted(),
        0,
    )
    total = slotted.count = Counted.count = 0

    def count(x):
        global total
        nonlocal cell
        y = (x @ x)[0, 0].item()
        table["count"] += 1
        table["sum"] -= y
        plain.count += 1
        slotted.count += 1
        Counted.count += 1
        total += 1
        cell += 1

    f, g = warmed(count, X), warmed(count, X)
    replays = f.stats.replays
    together(lambda: f(X), lambda: f(X), lambda: g(X), lambda: count(X))
    calls = 16 + 4 * CALLS
    assert [table["count"], plain.count, slotted.count, Counted.count, total, cell] == [calls] * 6
    assert table["sum"] == -320.0 * calls and f.stats.replays == replays + 2 * CALLS


def test_each_call_gets_a_ticket_of_its_own():
    state = {"next": 0}

    def serve(x):
        ticket = state["next"]
        state["next"] = ticket + 1
        return ticket, x @ x

    f = warmed(serve, X)
    tickets = together(*[lambda: f(X)[0]] * THREADS)
    assert sorted(tickets) == list(range(8, 8 + THREADS * CALLS))


def test_a_toggle_alternates_and_keeps_replaying():
    state = types.SimpleNamespace(on=False)

    def toggle(x):
        on = state.on = not state.on
        return on, x @ x

    f = warmed(toggle, X)
    replays = f.stats.replays
    assert sum(together(*[lambda: f(X)[0]] * THREADS)) == THREADS * CALLS // 2
    assert f.stats.replays == replays + THREADS * CALLS


def test_gradients_accumulate_from_replays_and_eager_calls_alike():
    w = torch.zeros(320, 320, requires_grad=True)

    def accumulate(x, eager):
        if eager:
            sys.stdout.flush()
        (x @ w).mean().backward()

    f = warmed(accumulate, X, False)
    each = w.grad[0, 0].item() / 8
    together(lambda: f(X, False), lambda: f(X, False), lambda: f(X, True))
    assert w.grad[0, 0].item() == pytest.approx(each * (8 + 3 * CALLS), rel=1e-4)
    assert f.stats.eager_calls >= CALLS


@pytest.mark.parametrize("kind", [list, collections.deque])
def test_a_replay_drops_nothing_that_another_thread_has_queued(kind):
    queue, x, extra = kind(["a", "a"]), torch.ones(640, 640), []

    def rotate(x):
        first = queue[0]
        del queue[0]
        queue.append("b" if first == "a" else "a")
        return x @ x

    f = ostinato.jit(rotate)
    while f.stats.replays < 4:
        f(x)
    # The other thread gets the GIL only when the replay gives it up.
    interval, ready = sys.getswitchinterval(), threading.Event()
    thread = threading.Thread(target=lambda: ready.wait() and extra.append(queue.append("c")))
    sys.setswitchinterval(10)
    try:
        thread.start()
        ready.set()
        while not extra:
            f(x)
    finally:
        sys.setswitchinterval(interval)
    thread.join()
    assert len(queue) == 3


def test_a_call_in_python_may_wait_for_another_threads_call():
    hits, arrived, done = torch.zeros(1), threading.Event(), threading.Event()

    def hit(wait):
        if wait:
            arrived.set()
            assert done.wait(60)
        hits.add_(1)

    f = warmed(hit, False)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(f, True)
        arrived.wait()
        f(False)
        done.set()
        waiting.result()
    assert hits.item() == 10


def test_only_uses_beyond_a_plain_count_make_threads_take_turns():
    state = {"count": 0, "quota": 0, "scale": 0, "last": None}

    def serve(x):
        state["count"] += 1
        if state["quota"] < 1000:
            state["quota"] += 1
        state["scale"] += 1
        state["last"] = x * state["scale"]

    recording = warmed(serve, torch.ones(2))._cache.entries[0].recording
    places = find_updates(recording.recipe, recording.graph).places
    found = {place.name[0]: place.commutes for place in places}
    assert found.items() >= {"count": True, "quota": False, "scale": False}.items()


@pytest.mark.parametrize("own", [False, True])
def test_an_exit_does_not_rewind_another_threads_draws(own):
    generator = torch.Generator() if own else None
    drawn, done = [], threading.Event()

    def step(x, sign):
        x = x + torch.rand(1, generator=generator)
        for _ in range(20):
            x = (x @ x).tanh()
        return x if x.sum() * sign > 0 else -x

    def draw():
        while not done.wait(0.001):
            drawn.append(torch.rand((), dtype=torch.float64, generator=generator).item())

    f, thread = warmed(step, X, torch.tensor(1.0)), threading.Thread(target=draw)
    thread.start()
    f(X, torch.tensor(-1.0))
    done.set()
    thread.join()
    assert len(set(drawn)) == len(drawn)


@torch.library.custom_op("threads::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


def test_an_exit_takes_back_the_draws_of_a_custom_operator():
    def step(x):
        y = noisy(x)
        return y if y.sum() > 0 else -y

    noisy(X)  # Its first call imports much.
    f, x = warmed(step, torch.ones(2)), torch.full((2,), -5.0)
    torch.manual_seed(0)
    found = f(x)
    torch.manual_seed(0)
    assert torch.equal(found, step(x))

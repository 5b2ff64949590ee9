"""Programs share their working memory, which goes back when no call has needed it for a while."""

import os
import threading
import types

import pytest
import torch
from support.memory import comes_true

import ostinato
from ostinato import housekeeping
from ostinato.ir.graph import Type
from ostinato.plan.steps import ArenaSlice, Ref
from ostinato.runtime.plans import arenas

LEVEL = 100  # one that no run takes
LARGE = 4 * arenas._KEPT_BYTES


@pytest.fixture(autouse=True)
def no_blocks(monkeypatch):
    for level in list(arenas._blocks):
        arenas._free(level)
    housekeeping.finish()
    monkeypatch.setattr(arenas, "_swept", {})


@pytest.fixture
def clock(monkeypatch):
    """Time passes, and the sweeps in it happen, only when the test says so."""
    clock = types.SimpleNamespace(now=0.0, due=None)

    def wait(seconds):
        end = clock.now + seconds
        while clock.due is not None and clock.due <= end:
            clock.now, clock.due = clock.due, None
            arenas._sweep()
        clock.now = end

    def schedule(chore, delay):
        clock.due = clock.now + delay

    clock.wait = wait
    monkeypatch.setattr(arenas, "monotonic", lambda: clock.now)
    monkeypatch.setattr(arenas, "housekeeping", types.SimpleNamespace(schedule=schedule))
    yield clock
    arenas._taken[LEVEL] = arenas._needed[LEVEL] = 0


def arena_of(size):
    whole = Ref(ArenaSlice(0, size), Type.contiguous(torch.uint8, [size]))
    return arenas.Arena(size, {1: 0}, {whole: 2})


def run(arena):
    """Do what a run does, and return the storage of its block."""
    placement = arena.placements.get(LEVEL) or arena.place(LEVEL)
    arenas._needed[LEVEL] = max(arenas._needed[LEVEL], arena.size + 1)
    return placement[1][1]


def test_smaller_arenas_lie_in_the_block_of_the_largest():
    assert run(arena_of(4096)) is run(arena_of(1024))


def test_a_larger_arena_frees_the_old_block():
    small, large = arena_of(1024), arena_of(4096)
    run(small), run(large)
    assert not small.placements
    assert run(small) is run(large)


def test_a_block_forgets_a_dead_arena():
    run(arena_of(1024))
    assert not arenas._blocks[LEVEL].arenas


def test_a_block_that_is_freed_during_a_placement_is_not_kept(monkeypatch):
    monkeypatch.setattr(arenas, "_tensor_for", lambda *_: arenas._free(LEVEL))
    run(arena := arena_of(1024))
    assert not arena.placements


def test_a_little_memory_is_kept_and_needs_no_thread(clock):
    run(small := arena_of(1 << 20))
    assert clock.due is None and small.placements


def test_a_burst_leaves_nothing_behind_though_small_runs_go_on(clock):
    large, small = arena_of(LARGE), arena_of(1024)
    run(large)
    for _ in range(10):
        run(small)
        clock.wait(0.01)
    assert 0 < arenas.shared_bytes() < 2048 and clock.due is None


def test_a_long_run_keeps_its_block(clock):
    run(large := arena_of(LARGE))
    arenas._taken[LEVEL] = LARGE
    clock.wait(30)
    assert large.placements


@pytest.mark.parametrize("gap", [0.01, 0.1, 1, 4])
def test_steady_traffic_keeps_its_block_until_it_ends(clock, gap):
    large, small, blocks = arena_of(LARGE), arena_of(1024), []
    for _ in range(30):
        blocks.append(run(large))
        for _ in range(10):
            clock.wait(gap / 10)
            run(small)
    assert len(set(map(id, blocks))) <= 2
    clock.wait(2 * arenas._LONGEST)
    assert arenas.shared_bytes() < 2048


def test_a_much_later_burst_is_given_back_as_soon_as_the_first(clock):
    large = arena_of(LARGE)
    for _ in range(3):
        run(large)
        clock.wait(0.1)
        assert not arenas.shared_bytes()
        clock.wait(60)


def wide(x):
    return (x * torch.arange(1024.0)).sin() @ torch.ones(1024, 2)


@pytest.fixture(params=["jit", "trace"])
def warm(request):
    f = ostinato.jit(wide) if request.param == "jit" else ostinato.trace(wide, (torch.ones(5, 1),))
    for size in range(2, 12):
        f(torch.ones(size, 1))
    return f


@pytest.mark.parametrize("is_silent", [True, False])
def test_memory_goes_back_after_a_burst_of_replays(warm, is_silent, monkeypatch):
    large, small, made = torch.rand(6000, 1), torch.rand(4, 1), []
    block = arenas._Block
    monkeypatch.setattr(
        arenas, "_Block", lambda room, *rest: made.append(room) or block(room, *rest)
    )
    threads = [threading.Thread(target=warm, args=(large,)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert max(made) > arenas._KEPT_BYTES
    meanwhile = {} if is_silent else {"meanwhile": lambda: warm(small)}
    assert comes_true(lambda: arenas.shared_bytes() <= arenas._KEPT_BYTES, **meanwhile)
    torch.testing.assert_close(warm(large), wide(large), rtol=1e-3, atol=1e-2)


def test_runs_report_what_they_need(warm, clock):
    large = torch.rand(6000, 1)
    warm(large)
    block = arenas._blocks[0]
    for _ in range(8):
        warm(large)
        clock.wait(0.02)
    assert arenas._blocks[0] is block and not any(arenas._taken)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_fork_leaves_no_large_block_and_no_thread():
    run(arena_of(LARGE))
    if (child := os.fork()) == 0:
        os._exit(arenas.shared_bytes() > 0)
    assert os.waitpid(child, 0)[1] == 0
    assert not any("housekeeping" in thread.name for thread in threading.enumerate())

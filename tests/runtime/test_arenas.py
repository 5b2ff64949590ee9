"""Programs share their working memory, which follows the largest that is still in use."""

import gc

import pytest
import torch

from ostinato.ir.graph import Type
from ostinato.plan.steps import ArenaSlice, Ref
from ostinato.runtime.plans import arenas

LEVEL = 100  # one that no run takes


@pytest.fixture(autouse=True)
def blocks(monkeypatch):
    monkeypatch.setattr(arenas, "_blocks", {})


def placed(size):
    whole = Ref(ArenaSlice(0, size), Type.contiguous(torch.uint8, [size]))
    arena = arenas.Arena(size, {1: 0}, {whole: 2})
    arena.place(LEVEL)
    return arena


def storage_of(arena):
    return arena.placements[LEVEL][1][1]


def test_smaller_arenas_lie_in_the_block_of_the_largest():
    largest, smaller = placed(4096), placed(1024)
    assert storage_of(smaller) is storage_of(largest)


def test_a_larger_arena_frees_the_old_block():
    small, large = placed(1024), placed(4096)
    assert not small.placements
    small.place(LEVEL)
    assert storage_of(small) is storage_of(large)


def test_a_block_goes_with_the_last_arena_that_needs_its_size():
    large, similar, small = placed(4096), placed(4000), placed(64)
    del large
    gc.collect()
    assert similar.placements and small.placements
    del similar
    gc.collect()
    assert not small.placements and not arenas._blocks

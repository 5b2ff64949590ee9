"""Packing blocks into an arena."""

import itertools
import random

from ostinato.plan.arena import Block, pack
from ostinato.plan.steps import ALIGNMENT


def test_neighbouring_holes_make_room_for_a_larger_block():
    blocks = {"a": Block(64, 0, 0), "b": Block(64, 0, 1), "c": Block(128, 2, 2)}
    assert pack(blocks)[1] == 128


def test_blocks_that_live_together_never_overlap():
    chance = random.Random(0)
    firsts = [chance.randrange(60) for _ in range(200)]
    blocks = {
        key: Block(chance.randrange(3000), first, first + chance.randrange(12))
        for key, first in enumerate(firsts)
    }
    regions, size = pack(blocks)
    for key, region in regions.items():
        assert region.start % ALIGNMENT == 0
        assert blocks[key].size <= region.size <= size - region.start
    for a, b in itertools.permutations(blocks, 2):
        if blocks[a].first <= blocks[b].first <= blocks[a].last:
            low, high = sorted((regions[a], regions[b]), key=lambda region: region.start)
            assert low.start + low.size <= high.start

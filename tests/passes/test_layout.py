"""Questions about views, against the addresses that they really cover."""

import random

import torch

from ostinato.ir.graph import Type, Value
from ostinato.passes import layout

ROOT = Value(Type.contiguous(torch.float32, (200,)))


def random_view(chance):
    sizes = chance.choices([1, 2, 3, 4], k=2)
    strides = chance.choices([0, 1, 2, 4, 8, 12], k=2)
    view = Value(Type(torch.float32, tuple(sizes), tuple(strides)), ROOT, chance.randrange(12))
    return view, torch.arange(200).as_strided(sizes, strides, view.offset).flatten().tolist()


def test_overlap_is_exact_and_the_quick_test_is_safe():
    chance = random.Random(0)
    for _ in range(1500):
        (a, of_a), (b, of_b) = random_view(chance), random_view(chance)
        meet = not set(of_a).isdisjoint(of_b)
        assert layout.overlap(a, b) == meet
        assert not (meet and layout.surely_apart(a, b))
        assert layout.overlaps_itself(a.type) == (len(set(of_a)) < len(of_a))

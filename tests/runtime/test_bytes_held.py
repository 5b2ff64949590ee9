"""An executable counts what it keeps between calls, and the process counts its working memory."""

import torch

import ostinato
from ostinato.runtime.plans import arenas


def held_by(f):
    return sum(each.bytes_held for entry in f._cache.entries for each in entry.executables)


def test_constants_are_held_and_working_memory_is_shared():
    plain = ostinato.jit(lambda x: x @ x @ x)
    constant = ostinato.jit(lambda x: x.sum() * torch.tensor([0.5] * 20_000))
    for _ in range(4):
        plain(torch.eye(256))
        constant(torch.eye(2))
    assert 0 < held_by(plain) < 10_000
    assert 80_000 < held_by(constant) < 90_000
    assert arenas.shared_bytes() >= 256 * 256 * 4


def test_each_new_size_adds_a_little():
    f = ostinato.jit(lambda x: (x.sin() @ x.T).sum(0))
    for size in range(2, 10):
        f(torch.ones(size, 3))
    before = held_by(f)
    for size in range(10, 20):
        f(torch.ones(size, 3))
    assert before < held_by(f) < before + 50_000

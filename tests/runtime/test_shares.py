"""Dividing a kernel's tasks among workers of different speeds."""

import ctypes
import itertools

import pytest

from ostinato.cpu import linker
from ostinato.cpu.builder import i64, pointer
from ostinato.runtime.shares import BEGIN, RECORD, SPENT, Shares

KERNELS = itertools.count(4096, 4096)


@pytest.fixture(scope="module")
def launch():
    """Let workers take `paces` nanoseconds a task. Give their counts and `time_alone`."""

    def generate(module):
        with module.function("launch", i64, [i64] * 3 + [pointer(i64)] * 2) as b:
            kernel, tasks, workers, paces, counts = b.args
            shares = Shares(b, kernel, tasks, workers, b.value(True))
            with b.loop(workers) as worker:
                own = shares.records + RECORD * worker
                counts[worker] = own[RECORD + BEGIN] - own[BEGIN]
                own[SPENT] = counts[worker] * paces[worker]
            shares.learn()
            b.ret(shares.time_alone())

    code = linker.compile(None, generate)
    word, words = ctypes.c_int64, ctypes.POINTER(ctypes.c_int64)

    def run(kernel, tasks, *paces):
        function = ctypes.CFUNCTYPE(word, word, word, word, words, words)(code.address("launch"))
        counts = (word * len(paces))()
        alone = function(kernel, tasks, len(paces), (word * len(paces))(*paces), counts)
        assert sum(counts) == tasks and min(counts) > 0
        return list(counts), alone

    return run


@pytest.mark.parametrize(
    ("tasks", "paces", "expected"),
    [
        (100, (10, 10), [50, 50]),
        (100, (20, 30), [60, 40]),
        (120, (30, 20, 30, 20), [24, 36, 24, 36]),
        (100, (1, 1000), [70, 30]),
        (6, (20, 30), [3, 3]),
        (400, (1, 2) * 20, [10] * 40),
    ],
    ids=["equal", "slower", "four", "bounded", "few tasks", "many workers"],
)
def test_shares_follow_the_speeds(launch, tasks, paces, expected):
    kernel = next(KERNELS)
    for _ in range(40):
        counts, _ = launch(kernel, tasks, *paces)
    assert counts == expected


def test_time_without_a_core_is_no_gain(launch):
    assert launch(next(KERNELS), 4, 1000, 1000)[1] == 4000
    assert launch(next(KERNELS), 4, 5_000_000, 1000)[1] < 1_000_000
    assert launch(next(KERNELS), 4, 1000, 0)[1] == 2000

"""Chores are done on a thread that ends with them, and one of them shrinks what LLVM leaves."""

import re
import threading
from pathlib import Path

import pytest
import torch
from support.memory import comes_true

import ostinato
from ostinato import housekeeping
from ostinato.cpu import footprint


@pytest.fixture(autouse=True)
def no_other_chores(monkeypatch):
    housekeeping.finish()
    housekeeping._stop()
    monkeypatch.setattr(housekeeping, "_due", {})


def test_a_chore_is_done_once_at_its_latest_time_and_the_thread_ends():
    threads = []

    def chore():
        threads.append(threading.current_thread())

    housekeeping.schedule(chore, 3600)
    housekeeping.schedule(chore, 0)
    assert comes_true(lambda: threads and not threads[0].is_alive())
    assert len(threads) == 1


def test_a_chore_waits_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    done = []
    monkeypatch.setattr(threading.Thread, "start", refuse)
    housekeeping.schedule(lambda: done.append(1), 0)
    assert not done
    housekeeping.finish()
    assert done


def megabytes_of_llvm():
    maps = Path("/proc/self/smaps").read_text()
    return sum(map(int, re.findall(r"libllvmlite.*\n(?:.*\n)*?Rss: +(\d+)", maps))) >> 10


def test_llvm_leaves_little_resident_and_goes_on_working(monkeypatch):
    monkeypatch.setattr(footprint, "_PAUSE", 3600)
    x = torch.arange(3.0)
    for factor in (1.0625, 1.1875):
        f = ostinato.jit(lambda x, factor=factor: (x * factor).sin())
        for _ in range(4):
            torch.testing.assert_close(f(x), (x * factor).sin())
        assert f.stats.replays and megabytes_of_llvm() > 10
        housekeeping.finish()
        assert megabytes_of_llvm() < 5

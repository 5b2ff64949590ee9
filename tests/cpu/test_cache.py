"""The disk cache: a warm start builds nothing, and no fault costs more than a compile."""

import collections
import ctypes
import math
import multiprocessing
import os
import weakref

import pytest

from ostinato.cpu import cache, linker
from ostinato.cpu.builder import f64


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OSTINATO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(linker, "_recent", collections.deque())
    return tmp_path / "cache"


@pytest.fixture
def start(monkeypatch):
    """Compile and run a kernel and its routine as a new process would; say which were built."""

    def start(key="kernel"):
        monkeypatch.setattr(linker, "_loaded", weakref.WeakValueDictionary())
        built = []

        def routine(b):
            built.append("routine")
            b.ret(b.call("cos", f64, *b.args))

        def kernel(module):
            built.append("kernel")
            with module.function("f", f64, []) as b:
                b.ret(b.routine("cosine", routine, f64, 1.0))

        assert linker.compile(key, kernel).function("f", ctypes.c_double)() == math.cos(1)
        return built

    return start


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_warm_start_builds_nothing(start):
    assert start() == ["kernel", "routine"]
    assert start() == []
    assert start("another kernel") == ["kernel"]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_entry_is_replaced(start, folder, damage):
    start()
    for path in entries(folder):
        path.write_bytes(damage(path.read_bytes()))
    assert start() == ["kernel", "routine"]
    assert start() == []


def test_any_entry_may_be_missing(start, folder):
    start()
    for path in entries(folder):
        path.unlink()
        assert "kernel" in start()


def test_a_folder_that_cannot_be_written_costs_a_compile(start, folder):
    folder.write_text("a file is in the way")
    assert start() == start() == ["kernel", "routine"]


def test_an_empty_setting_turns_the_cache_off(start, monkeypatch):
    monkeypatch.setenv("OSTINATO_CACHE_DIR", "")
    assert start() == start() == ["kernel", "routine"]


def test_entries_are_private_and_others_are_not_run(start, folder):
    start()
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.rglob("*")))
    for path in entries(folder):
        path.chmod(0o666)
    assert start() == ["kernel", "routine"]


def test_a_folder_that_others_can_write_is_not_used(start, folder):
    start()
    (own,) = folder.iterdir()
    own.chmod(0o777)
    assert start() == start() == ["kernel", "routine"]


def test_another_users_entries_are_not_run(start, folder, monkeypatch):
    start()
    other = os.geteuid() + 1
    next(folder.iterdir()).rename(folder / f"code-{other}")
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert start() == ["kernel", "routine"]


@pytest.mark.parametrize("depth", [0, 1, 2], ids=["entry", "bucket", "folder"])
def test_no_link_is_followed(folder, tmp_path, monkeypatch, depth):
    cache.write("kernel", b"code")
    (entry,) = entries(folder)
    link = (entry, *entry.parents)[depth]
    link.symlink_to(link.rename(tmp_path / "elsewhere"))
    assert cache.read("kernel") is None
    monkeypatch.setattr(cache, "LIMIT_BYTES", 0)
    cache.write("kernel", b"other")
    assert [path.read_bytes()[-4:] for path in entries(tmp_path)] == [b"code"]


def test_a_pipe_in_place_of_an_entry_is_not_waited_for(folder):
    cache.write("kernel", b"code")
    (entry,) = entries(folder)
    entry.unlink()
    os.mkfifo(entry, 0o600)
    assert cache.read("kernel") is None


def test_large_entries_have_room_of_their_own(monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 8 << 20)
    cache.write("small", b"code")
    for n in range(6):
        cache.write(str(n), bytes(1 << 20))
    cache.write("too large", bytes(5 << 20))
    assert (cache.read("small"), cache.read("too large")) == (b"code", None)
    assert sum(cache.read(str(n)) == bytes(1 << 20) for n in range(6)) == 3
    assert len(cache.entries()) == 4


def test_a_key_known_by_its_address_stays_off_the_disk(start):
    key = object()
    start(key)
    assert start(key) == ["kernel"]


def test_other_sources_have_other_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_environment", cache._environment.__wrapped__)
    source = tmp_path / "generator.py"

    def install(text):
        source.write_text(text)
        monkeypatch.setattr(cache, "_SOURCES", {str(source): source.stat().st_mtime_ns})

    install("old")
    cache.write("kernel", b"old code")
    assert cache.read("kernel") == b"old code"

    source.write_text("new")  # an upgrade under a running process
    os.utime(source, ns=(0, 0))
    cache.write("kernel", b"old code")
    install("new")
    assert cache.read("kernel") is None


def test_the_least_recently_used_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 4 << 20)
    for n in range(1500):
        cache.write(str(n), bytes(4000))
    assert 1 << 20 < sum(path.stat().st_size for path in entries(folder)) <= 2 << 20
    assert sum(cache.read(str(n)) is None for n in range(100)) > 80
    assert cache.read("1499") == bytes(4000)


def test_concurrent_processes_see_whole_entries():
    contents = [bytes([n]) * 50_000 for n in range(3)]

    def churn(content):
        for _ in range(50):
            cache.write("contended", content)
            assert cache.read("contended") in contents

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=churn, args=(content,)) for content in contents]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]

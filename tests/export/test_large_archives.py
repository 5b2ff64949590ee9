"""An archive of many chunks is checked, is held in memory once, and needs its file no longer."""

import gzip
import io
import os
import re
import sys
import threading
import zipfile
from pathlib import Path

import pytest
import torch
from support.traces import reloaded, traced
from torch import nn

import ostinato
from ostinato import ArchiveError
from ostinato.export.streams import CHUNK
from ostinato.tracing import loading

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
ROWS = torch.tensor([0, 7, 39_999])


@pytest.fixture(scope="module")
def model():
    """Its table is too large for malloc to keep, so the process's size shows each copy."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(40_000, 257), nn.Linear(257, 3))


@pytest.fixture(scope="module")
def trace(model):
    return traced(model, ROWS, check_trace=False)


@pytest.fixture
def path(trace, tmp_path):
    trace.save(tmp_path / "m.ost")
    yield tmp_path / "m.ost"
    (tmp_path / "m.ost").unlink(missing_ok=True)


class Pipe:
    """A stream that cannot seek, and gives few bytes at a time."""

    def __init__(self, file):
        self.read = lambda count: file.read(min(count, 100_003))


class Plain(Pipe):
    """One that can seek, but has no `readinto`, and whose `seek` returns nothing."""

    def __init__(self, file):
        self.file, self.read, self.tell, self.seekable = file, file.read, file.tell, lambda: 1

    def seek(self, *position):
        self.file.seek(*position)


def growth(work):
    """By how many bytes the process's peak exceeds its size before `work`."""

    def status(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


@pytest.mark.parametrize("wrap", [lambda file: file, Pipe, Plain], ids=["file", "pipe", "plain"])
def test_the_file_can_change_or_go_afterwards(model, path, wrap):
    with open(path, "r+b") as file:
        loaded = ostinato.load(wrap(file))
        file.seek(0)
        file.write(bytes(2 * CHUNK))
        file.truncate()
    path.unlink()
    assert all(map(torch.equal, loaded.parameters(), model.parameters()))


@pytest.mark.parametrize("has_threads", [True, False])
def test_one_changed_bit_of_a_weight_is_refused(path, monkeypatch, has_threads):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    ostinato.load(path)
    with open(path, "r+b") as file:
        file.seek(5 * CHUNK)
        (byte,) = file.read(1)
        file.seek(5 * CHUNK)
        file.write(bytes([byte ^ 1]))
    with pytest.raises(ArchiveError, match=r"m\.ost.*checksum does not match"):
        ostinato.load(path)


def test_a_file_that_is_cut_while_it_is_read_is_refused(path):
    class Shrinking(io.FileIO):
        def readinto(self, memory):
            os.truncate(path, 2 * CHUNK)
            return super().readinto(memory)

    with Shrinking(path) as file, pytest.raises(ArchiveError, match="truncated"):
        ostinato.load(file)
    for thread in threading.enumerate():
        if thread.name == "ostinato loader":
            thread.join(10)
            assert not thread.is_alive()


def test_the_first_load_of_a_process_reports_what_its_thread_met(path, monkeypatch):
    monkeypatch.setattr(loading, "_COMPILER", "this process has not imported it")
    monkeypatch.setattr(loading, "preload", lambda name: None)
    assert ostinato.load(path)[0].weight.shape == (40_000, 257)
    os.truncate(path, 3 * CHUNK)
    with pytest.raises(ArchiveError, match="truncated"):
        ostinato.load(path)
    with pytest.raises(FileNotFoundError):
        ostinato.load(path.with_name("absent.ost"))


@needs_proc
def test_the_weights_are_in_memory_once(trace, path):
    ostinato.load(path)
    assert growth(lambda: ostinato.load(path)) < 1.3 * path.stat().st_size
    assert growth(lambda: trace.save(path)) < 4 * CHUNK


@needs_proc
def test_the_trial_run_frees_each_value_after_its_last_use():
    def chain(x):
        for _ in range(6):
            x = x.t().neg()
        return x.sum()

    loaded, x = reloaded(traced(chain, torch.ones(3, 4))), torch.ones(3000, 3000)
    runner = loaded._runner("forward")
    assert growth(lambda: runner._vet([x], runner.traced.bind([x]))) < 3 * x.nbytes


def test_storages_stay_ordinary(model, path):
    for parameter in (*ostinato.load(path).parameters(), *model.parameters()):
        storage = parameter.untyped_storage()
        assert storage.resizable() and storage.nbytes() == parameter.nbytes
        assert parameter.data_ptr() % 64 == 0


def test_weights_that_change_during_a_save_give_a_sound_file(path):
    loaded = ostinato.load(path)

    class Training(io.BytesIO):
        def write(self, piece):
            loaded[0].weight.data[::1000] += 1
            return super().write(piece)

    loaded.save(file := Training())
    file.seek(0)
    assert ostinato.load(file)[0].weight[0, 0] != loaded[0].weight[0, 0]
    assert zipfile.ZipFile(file).testzip() is None


def test_a_compressed_stream():
    layer, file = nn.Linear(4, 2), io.BytesIO()
    with gzip.open(file, "wb") as stream:
        traced(layer, torch.ones(3, 4)).save(stream)
    file.seek(0)
    with gzip.open(file) as stream:
        assert torch.equal(ostinato.load(stream).weight, layer.weight)

"""A save writes the whole file, or raises and leaves nothing."""

import errno
import os
import resource
import signal
import subprocess
import sys

import pytest

from ostinato.export.files import write_whole

# It loads the modules alone, as importing the package would import torch.
_KILLED = """
import os, signal, sys, types
for name in ("ostinato", "ostinato.export"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [os.path.join(sys.argv[1], *name.split("."))]
from ostinato.export.files import write_whole
if sys.argv[4] == "False":
    del os.O_TMPFILE
setattr(os, sys.argv[3], lambda *_: os.kill(os.getpid(), signal.SIGKILL))
write_whole(sys.argv[2], [b"new"])
"""


@pytest.fixture(params=[True, False], ids=["nameless drafts", "named drafts"])
def nameless(request, monkeypatch):
    if not request.param:
        monkeypatch.delattr(os, "O_TMPFILE")
    return request.param


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("moment", ["fsync", "replace"])
def test_the_next_save_removes_what_a_killed_one_left(tmp_path, nameless, moment):
    (tmp_path / "a").write_bytes(b"old")
    root = os.path.dirname(sys.modules["ostinato"].__path__[0])
    command = [sys.executable, "-c", _KILLED, root, tmp_path / "a", moment, str(nameless)]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    write_whole(tmp_path / "b", [b"next"])
    assert contents(tmp_path) == {"a": b"old", "b": b"next"}


def test_a_save_spares_the_draft_of_one_that_is_under_way(tmp_path, nameless):
    def pieces():
        yield b"first"
        write_whole(tmp_path / "b", [b"other"])
        yield b" and last"

    write_whole(tmp_path / "a", pieces())
    assert contents(tmp_path) == {"a": b"first and last", "b": b"other"}


def test_a_full_disk_keeps_the_old_file_and_is_named(tmp_path, nameless):
    (tmp_path / "a").write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as caught:
            write_whole(tmp_path / "a", [b"x" * 60, b"y" * 60])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path / "a"))
    assert contents(tmp_path) == {"a": b"old"}


def test_a_replaced_file_keeps_its_mode(tmp_path, nameless):
    (tmp_path / "a").touch(0o600)
    write_whole(tmp_path / "a", [b"new"])
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


def test_a_stream_that_would_block_raises():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with open(reading, "rb"), open(writing, "wb", 0) as stream, pytest.raises(BlockingIOError):
        write_whole(stream, [bytes(1 << 21)])


def test_a_writer_that_counts_nothing_gets_each_piece_once():
    class Collector(list):
        write = list.append

    write_whole(found := Collector(), [b"ab", b"c"])
    assert b"".join(found) == b"abc"


def test_a_save_needs_no_links(tmp_path, monkeypatch):
    def forbidden(*args, **kwargs):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", forbidden)
    write_whole(tmp_path / "a", [b"new"])
    assert contents(tmp_path) == {"a": b"new"}

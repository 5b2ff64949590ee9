"""The process survives forks, a full disk, little memory, and interrupts while it compiles."""

import ctypes
import gc
import os
import resource
import signal
import subprocess
import sys
import threading
import traceback
import warnings

import llvmlite.binding as llvm
import pytest
import torch

import ostinato
from ostinato.cpu import cache, linker
from ostinato.cpu.builder import f64
from ostinato.runtime import threads

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def in_a_child(work):
    """Whether `work` returns, and neither raises, hangs nor crashes."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def one(module):
    with module.function("f", f64, []) as b:
        b.ret(1.0)


def warmed(function, *args):
    f = ostinato.jit(function)
    for _ in range(5):
        f(*args)
    assert f.stats.replays
    return f


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    threads.ledger[threads.BACKOFF_UNTIL] = 0
    yield
    torch.set_num_threads(before)


def test_a_child_and_its_child_use_threads_after_the_parent_has(two_threads):
    x = torch.ones(512, 512)
    f = warmed(lambda x: x @ x, x)

    def work(depth=1):
        threads.ledger[threads.BACKOFF_UNTIL] = 0
        assert f(x)[0, 0] == 512 and len(os.listdir("/proc/self/task")) == 2
        assert torch.ones(1 << 20).sum() == 1 << 20
        assert not depth or in_a_child(lambda: work(0))

    assert in_a_child(work)
    assert f(x)[0, 0] == 512


def test_workers_flush_denormals_as_the_caller_does(two_threads):
    x = torch.full((1 << 20,), 1e-39)
    x.sum()  # The workers start with denormals kept.
    torch.set_flush_denormal(True)
    try:
        f = warmed(lambda x: (x * 1e30).tanh(), x)
        threads.ledger[threads.BACKOFF_UNTIL] = 0
        found = f(x)
    finally:
        torch.set_flush_denormal(False)
    assert not found.any() and (x * 1e30).all()


FRESH_PROCESS = """
import os, signal
cores = len(os.sched_getaffinity(0))
import torch

def child(expected):
    if os.fork() == 0:
        signal.alarm(120)
        from ostinato.cpu import target
        from ostinato.runtime import threads
        assert target.current().cores == min(cores, 32)
        assert threads.ledger[threads.LIMIT] == (expected or threads.MAX_THREADS)
        if os.fork() == 0:
            os._exit(0)
        os._exit(os.wait()[1])
    assert os.wait()[1] == 0

child(None)
torch.ones(1 << 20).sum()
child(1)
"""


def test_cores_and_threads_are_right_when_pinned_and_first_imported_in_a_child():
    environment = os.environ | {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", FRESH_PROCESS], env=environment, check=True)


def test_a_child_does_not_wait_for_a_call_of_a_thread_that_it_lacks():
    rng, inside, done = ostinato.Philox(1), threading.Event(), threading.Event()

    def stay(seed, offset):
        return (inside.set(), done.wait()), offset

    thread = threading.Thread(target=rng.run, args=(stay,))
    thread.start()
    inside.wait()
    survived = in_a_child(lambda: setattr(rng, "offset", 4))
    done.set()
    thread.join()
    assert survived


@pytest.mark.parametrize("spare", [4, 24, 128])
def test_little_memory_never_ends_the_process(spare, monkeypatch):
    monkeypatch.setenv("OSTINATO_CACHE_DIR", "")
    f, x = ostinato.jit(lambda x: (x @ x.t()).erf().softmax(0)), torch.ones(13, 11)

    def work():
        warnings.simplefilter("ignore")
        with open("/proc/self/statm") as statm:
            limit = int(statm.read().split()[0]) * resource.getpagesize() + (spare << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            for _ in range(5):
                assert torch.allclose(f(x), torch.full((13, 13), 1 / 13))
        except MemoryError:
            assert spare < 16
        assert f.stats.replays or spare < 64

    assert in_a_child(work)


def test_a_write_that_fails_leaves_no_draft(tmp_path, monkeypatch):
    monkeypatch.setenv("OSTINATO_CACHE_DIR", str(tmp_path))

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        cache.write("kernel", bytes(100))

    assert in_a_child(work)
    assert [path.is_dir() for path in tmp_path.rglob("*")] == [True, True]


@pytest.mark.parametrize(("function", "use"), [("replace", "write"), ("fstat", "read")])
def test_a_timeout_is_no_fault_of_the_disk(tmp_path, monkeypatch, function, use):
    def time_out(number, frame):
        raise TimeoutError

    monkeypatch.setenv("OSTINATO_CACHE_DIR", str(tmp_path))
    cache.write("kernel", b"code")
    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(os, function, lambda *_, **__: signal.raise_signal(signal.SIGUSR1))
            cache.write("kernel", b"other") if use == "write" else cache.read("kernel")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == 1


def test_ctrl_c_in_a_finaliser_of_the_compiler_is_not_dropped():
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    hook = sys.unraisablehook
    with pytest.raises(KeyboardInterrupt):
        linker.compile(None, lambda module: Interrupted() and one(module))
    assert sys.unraisablehook is hook


def test_ctrl_c_after_any_call_into_llvm_leaves_it_usable():
    def work():
        countdown = 0

        def interrupt():
            nonlocal countdown
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt

        llvm.ffi.register_lock_callback(lambda: None, interrupt)
        gc.freeze()
        for calls in range(1, 1000):
            countdown = calls
            try:
                linker.compile(None, one)
            except KeyboardInterrupt as error:
                error.cycle = error  # Only the collector frees what the traceback holds.
            if countdown > 0:
                break
            gc.collect()
        countdown, found = -1, []
        thread = threading.Thread(target=lambda: found.append(linker.compile(None, one)))
        thread.start()
        thread.join()
        assert calls > 10 and found[0].function("f", ctypes.c_double)() == 1

    linker.compile(None, one)
    assert in_a_child(work)

"""Code starts unoptimised and is replaced from other threads, which changes nothing but speed."""

import collections
import ctypes
import os
import threading
import weakref

import pytest
import torch
from support.processes import python
from support.targets import using_isa
from torch import nn

import ostinato
from ostinato import config, workers
from ostinato.cpu import assembler, linker, target
from ostinato.cpu.builder import f64, ptr
from ostinato.record import threads

STARTS_UNOPTIMISED = config.starts_unoptimised


@pytest.fixture(autouse=True)
def release(monkeypatch):
    """Start as a new process would, and hold the other threads back until this is called."""
    workers.finish()
    monkeypatch.setattr(config, "starts_unoptimised", STARTS_UNOPTIMISED)
    monkeypatch.setenv("OSTINATO_CACHE_DIR", "")
    monkeypatch.setattr(linker, "_loaded", weakref.WeakValueDictionary())
    monkeypatch.setattr(linker, "_recent", collections.deque())
    gate, replace = threading.Event(), linker.Code._replace
    monkeypatch.setattr(linker.Code, "_replace", lambda *args: gate.wait() and replace(*args))

    def release():
        gate.set()
        workers.finish()

    yield release
    release()


def cosine_of(number):
    def generate(module):
        with module.function("f", f64, []) as b:
            b.ret(b.routine("cosine", lambda b: b.ret(b.call("cos", f64, *b.args)), f64, number))

    return generate


def value_of(code):
    return code.function("f", ctypes.c_double)()


class Mixed(nn.Module):
    """Has each kind of kernel, with sizes that fill no vector."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6)
        self.gru, self.out = nn.GRU(9, 10, batch_first=True), nn.Linear(10, 7)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.norm(self.conv(x)).relu(), 2).flatten(2)
        x = nn.functional.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0]
        x = self.gru(nn.functional.dropout(nn.functional.gelu(x), 0.2))[0]
        return self.out((x + torch.randn_like(x)).sin().mean(1))


def training_results():
    torch.manual_seed(0)
    model = Mixed()
    optimizer = torch.optim.AdamW(model.parameters())

    @ostinato.jit
    def step(x, y):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    for _ in range(8):
        step(torch.randn(5, 3, 7, 7), torch.randint(7, (5,)))
    assert step.stats.replays
    return model.state_dict()


@pytest.mark.parametrize("isa", [None, "generic"])
def test_both_kinds_of_code_give_the_same_bits(release, isa):
    with using_isa(isa or target.current().isa):
        first = training_results()
        codes = list(linker._recent)
        assert len(codes) > 20 and not any(code.is_optimised for code in codes)
        release()
        assert all(code.is_optimised for code in codes)
        torch.testing.assert_close(training_results(), first, rtol=0, atol=0)


def test_an_address_from_before_leads_to_the_optimised_code(release):
    code = linker.compile("replaced", cosine_of(0.0))
    function = code.function("f", ctypes.c_double)
    assert function() == 1
    # The worker is given another program, so that the two can be told apart.
    source = code._source
    source.definitions["f"] = source.definitions["f"].replace("0x0000000000000000", "2.0")
    release()
    assert function() == value_of(code) == pytest.approx(-0.4161468365)


def test_modules_that_use_the_same_names_are_linked_together():
    codes = [linker.request(("together", n), cosine_of(n * torch.pi)) for n in range(4)]
    linker.link(codes)
    assert list(map(value_of, codes)) == [1, -1, 1, -1]
    assert len({code._libraries[0] for code in codes}) == 1


def test_data_that_reads_like_a_name_is_not_renamed():
    def generate(module):
        with module.function("f", ptr, []) as b:
            b.ret(b.data(b'@"f" \\ \xff\0'))

    assert linker.compile(None, generate).function("f", ctypes.c_char_p)() == b'@"f" \\ \xff'


def test_a_large_program_waits_for_optimised_code():
    f, x = ostinato.jit(lambda x: (x @ x).tanh()), torch.ones(640, 640)
    for _ in range(4):
        f(x)
    kernels = [code for (key, _), code in linker._loaded.items() if key[0] == "kernel"]
    assert f.stats.replays and kernels and all(code.is_optimised for code in kernels)


def test_the_variable_makes_every_compile_wait(monkeypatch):
    monkeypatch.setenv("OSTINATO_OPTIMISE_FIRST", "1")
    assert linker.compile(None, cosine_of(0.0)).is_optimised


def test_code_that_cannot_be_optimised_goes_on_working(release, monkeypatch, caplog):
    code = linker.compile(None, cosine_of(0.0))
    monkeypatch.setattr(assembler, "_TO_COMPILE", 1 << 60)
    release()
    assert value_of(code) == 1 and "stays unoptimised" in caplog.text


def test_without_threads_the_caller_does_the_work(release, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    release()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    code = linker.compile(None, cosine_of(0.0))
    assert value_of(code) == 1 and code.is_optimised


def test_a_recording_does_not_take_the_workers_for_the_users_threads(release):
    others = threads.pause()
    threads.resume()
    code = linker.compile(None, cosine_of(0.0))
    try:
        assert threads.pause() == others
        release()
    finally:
        threads.resume()
    assert code.is_optimised


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_has_optimised_code_and_no_thread_is_left(release):
    release()
    code = linker.compile(None, cosine_of(0.0))
    if (child := os.fork()) == 0:
        os._exit(not (code.is_optimised and value_of(code) == 1))
    assert os.waitpid(child, 0)[1] == 0
    assert not workers.threads


SHORT_SCRIPT = """
import torch, ostinato
from ostinato.cpu import linker
assemble = linker.assemble
linker.assemble = lambda *args, **options: print("LLVM") or assemble(*args, **options)
f = ostinato.jit(lambda x: (x @ x).erf().sum())
for _ in range(4):
    f(torch.ones(5, 5))
assert f.stats.replays
"""


def test_a_script_that_ends_at_once_still_fills_the_cache(tmp_path):
    runs = [python(tmp_path, "-c", SHORT_SCRIPT, OSTINATO_CACHE_DIR="cache") for _ in range(2)]
    assert [(run.returncode, run.stderr) for run in runs] == [(0, "")] * 2
    assert "LLVM" in runs[0].stdout and runs[1].stdout == ""


def test_an_exit_handler_can_use_code_that_will_never_be_optimised(monkeypatch):
    monkeypatch.setattr(workers, "hire_soon", lambda threads: None)
    monkeypatch.setattr(workers, "_is_closed", False)
    first = linker.compile(None, cosine_of(0.0))
    workers.close()
    second = linker.compile(None, cosine_of(torch.pi))  # Both call one routine.
    assert (value_of(first), value_of(second)) == (1, -1)

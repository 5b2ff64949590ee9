"""Compiling each description once, linking it, and letting it go."""

import collections
import ctypes
import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.targets import using_isa

from ostinato.cpu import linker, target
from ostinato.cpu.builder import f64, void
from ostinato.diagnostics import Unsupported


def returning(number, log):
    def generate(module):
        log.append(number)
        with module.function("f", f64, []) as b:
            b.ret(float(number))

    return generate


def run(code):
    return code.function("f", ctypes.c_double)()


def test_a_known_description_builds_no_ir():
    log = []
    first, second = (linker.compile("known", returning(1, log)) for _ in range(2))
    assert first is second
    assert log == [1]


def test_equal_keys_that_read_differently_are_different():
    found = [run(linker.compile(("zero", zero), returning(zero, []))) for zero in (0.0, -0.0)]
    assert repr(found) == "[0.0, -0.0]"


def test_each_target_has_its_own_code():
    for isa in target.ISAS:
        with using_isa(isa) as chosen:
            assert (
                run(linker.compile("bits", returning(chosen.vector_bits, []))) == chosen.vector_bits
            )


def test_a_routine_is_compiled_once_for_all_its_callers():
    log = []

    def halve(b):
        log.append("halve")
        b.ret(b.args[0] / 2)

    for number in (3.0, 5.0):

        def generate(module, number=number):
            with module.function("f", f64, []) as b:
                b.ret(b.routine("halve", halve, f64, number))

        assert run(linker.compile(None, generate)) == number / 2
    assert log == ["halve"]


def test_a_missing_symbol_is_refused():
    def generate(module):
        with module.function("f", void, []) as b:
            b.call("no_such_function", void)

    with pytest.raises(Unsupported, match="no_such_function"):
        linker.compile(None, generate)


def test_code_lives_as_long_as_its_holder(monkeypatch):
    monkeypatch.setattr(linker, "_recent", collections.deque(maxlen=0))
    function = linker.compile("held", returning(2, [])).function("f", ctypes.c_double)
    code = weakref.ref(function.code)
    gc.collect()
    assert run(linker.compile(None, returning(3, []))) + function() == 5
    del function
    gc.collect()
    assert code() is None


def test_threads_compile_each_description_once():
    log = []
    numbers = [0, 1, 2, 3] * 4
    with ThreadPoolExecutor(4) as pool:
        codes = list(pool.map(lambda n: linker.compile(("threads", n), returning(n, log)), numbers))
    assert list(map(run, codes)) == numbers
    assert sorted(log) == [0, 1, 2, 3]


def test_a_child_forked_while_another_thread_compiles_can_compile():
    started = threading.Event()

    def slow(module):
        started.set()
        with module.function("f", f64, []) as b:
            b.ret(sum(b.call("cos", f64, float(n)) for n in range(500)))

    def child():
        assert run(linker.compile(None, returning(7, []))) == 7

    thread = threading.Thread(target=linker.compile, args=(None, slow))
    thread.start()
    started.wait()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    thread.join()
    assert process.exitcode == 0

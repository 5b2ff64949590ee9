"""Native draws give eager's numbers, and leave the generator where eager does."""

import ctypes
import dataclasses
import math
import threading

import pytest
import torch
from support.optimised import optimised
from support.targets import using_isa

from ostinato._torch import generator as generators
from ostinato.cpu import linker, random, symbols, target
from ostinato.cpu.builder import DTYPES, f64, i32, i64, pointer, void
from ostinato.cpu.kernels import compile_kernels
from ostinato.ir import prims
from ostinato.plan import make_plan
from ostinato.runtime.plans import compile_plan, rewinding
from ostinato.runtime.threads import BACKOFF_UNTIL, BALANCE, MOST_CREDIT, ledger

FLOATS = [torch.float32, torch.float64]
EXAMPLES = [
    (prims.uniform, (0.0, 1.0)),
    (prims.uniform, (-2.5, 0.1)),
    (prims.uniform, (1.0, 1.000001)),  # often rounds up to the bound, which is excluded
    (prims.bernoulli, (0.0,)),
    (prims.bernoulli, (0.9,)),
    (prims.bernoulli, (1.0,)),
    (prims.normal, (0.5, 2.0)),
]


def native_(prim, out, *parameters):
    """Fill `out`; the result says whether the parameters were rejected."""
    types = [pointer(DTYPES[out.dtype]), i64, *[f64] * len(parameters)]

    def generate(module):
        with module.function("f", i32, types) as b:
            b.ret(random.draw(b, prim, *b.args, contiguous=out.is_contiguous()).to(i32))

    code = linker.compile(("test draw", prim, out.dtype, out.is_contiguous()), generate)
    doubles = [ctypes.c_double] * len(parameters)
    fill = code.function("f", ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, *doubles)
    return bool(fill(out.data_ptr(), out.numel(), *parameters))


def eager_(prim, out, *parameters):
    getattr(out, f"{prim}_")(*parameters)


def assert_draws_as_eager(prim, out, *parameters):
    expected, before = torch.empty_like(out), torch.get_rng_state()
    eager_(prim, expected, *parameters)
    after = torch.get_rng_state()
    torch.set_rng_state(before)
    assert not native_(prim, out, *parameters)
    tolerance = 64 * torch.finfo(out.dtype).eps if prim is prims.normal else 0
    torch.testing.assert_close(out, expected, rtol=0, atol=tolerance)
    assert torch.equal(torch.get_rng_state(), after)


@pytest.mark.parametrize("isa", target.ISAS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("prim", "parameters"), EXAMPLES)
def test_draws_of_every_size_mixed_with_eagers(prim, parameters, dtype, isa):
    torch.manual_seed(0)
    with using_isa(isa):
        assert random.supports(prim, dtype)
        for count in (0, 624, 1, 3, 15, 16, 17, 32, 623, 1024, 2049, 5003):
            fenced = torch.full((count + 32,), 7, dtype=dtype)
            assert_draws_as_eager(prim, fenced[16:-16], *parameters)
            assert (fenced[:16] == 7).all() and (fenced[-16:] == 7).all()
            torch.randn(count % 4)


@pytest.mark.parametrize(("prim", "parameters"), EXAMPLES)
def test_a_transposed_result(prim, parameters):
    assert_draws_as_eager(prim, torch.empty(5, 9).T, *parameters)


@pytest.mark.parametrize("dtype", FLOATS)
def test_bernoulli_looks_at_all_53_bits(dtype):
    torch.manual_seed(3)
    drawn = torch.rand(20, dtype=torch.float64)[11].item()
    out = torch.empty(20, dtype=dtype)
    for p, expected in [(drawn, 0), (math.nextafter(drawn, 1), 1)]:
        torch.manual_seed(3)
        assert_draws_as_eager(prims.bernoulli, out, p)
        assert out[11] == expected


@pytest.mark.parametrize(
    ("prim", "parameters"),
    [
        (prims.uniform, (1.0, 0.0)),
        (prims.uniform, (-3e38, 3e38)),
        (prims.uniform, (0.0, math.inf)),
        (prims.normal, (0.0, -1.0)),
        (prims.bernoulli, (1.5,)),
        (prims.bernoulli, (math.nan,)),
    ],
)
def test_parameters_that_eager_rejects_draw_nothing(prim, parameters):
    before = torch.get_rng_state()
    with pytest.raises(RuntimeError):
        eager_(prim, torch.empty(3), *parameters)
    assert native_(prim, torch.empty(3), *parameters)
    assert torch.equal(torch.get_rng_state(), before)


def test_save_and_restore_include_the_spare_normal():
    def generate(module):
        for step in (rewinding.save, rewinding.before_call, rewinding.restore):
            with module.function(step.__name__, void, [pointer(i64)]) as b:
                step(*b.args)

    code = linker.compile(None, generate)
    saved = (ctypes.c_int64 * rewinding.LOG_WORDS)(*rewinding.new_log(torch.default_generator))
    torch.manual_seed(0)
    torch.randn(1)
    before = torch.get_rng_state()
    code.function("save", None, ctypes.c_void_p)(saved)
    code.function("before_call", None, ctypes.c_void_p)(saved)
    torch.rand(1000), torch.randn(1)
    code.function("restore", None, ctypes.c_void_p)(saved)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_first_check_leaves_the_users_generator_alone():
    random._agrees.cache_clear()
    before = torch.get_rng_state()
    assert random.supports(prims.normal, torch.float32)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_build_that_draws_otherwise_is_not_supported(monkeypatch):
    def other_bernoulli(out, p, generator):
        return out.copy_(torch.rand(out.shape, generator=generator) < p)

    other = dataclasses.replace(random._BERNOULLI, eager=other_bernoulli)
    monkeypatch.setitem(random._METHODS, prims.bernoulli, [other])
    assert not random.supports(prims.bernoulli, torch.float32)


def test_the_lock_is_the_one_that_eager_takes():
    lock, unlock = (
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(symbols.address(f"pthread_mutex_{verb}"))
        for verb in ("lock", "unlock")
    )
    generator = torch.Generator()
    mutex = generators.address(generator) + generators.layout().mutex
    drawing = threading.Thread(target=torch.rand, args=(1,), kwargs={"generator": generator})
    lock(mutex)
    drawing.start()
    drawing.join(0.1)
    waited = drawing.is_alive()
    unlock(mutex)
    drawing.join()
    assert waited


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", FLOATS)
def test_long_draws_are_shared_between_threads_and_stay_eagers(dtype, threads):
    def draws(x):
        before = torch.rand(5)  # so that no draw starts on a block of the twister's
        return before, torch.rand_like(x), torch.randn_like(x), torch.empty_like(x).bernoulli_(0.3)

    x, count = torch.empty(140_003, dtype=dtype), torch.get_num_threads()
    plan = make_plan(optimised(draws, x))
    assert [launch.tasks for launch in compile_kernels(plan).values()] == [1, 2, 2, 2]
    ends = []
    try:
        torch.set_num_threads(threads)
        for run in (compile_plan(plan), draws):
            torch.manual_seed(0)
            ledger[BALANCE], ledger[BACKOFF_UNTIL] = MOST_CREDIT, 0
            ends.append([*run(x), torch.get_rng_state()])
    finally:
        torch.set_num_threads(count)
    torch.testing.assert_close(*ends, rtol=0, atol=64 * torch.finfo(dtype).eps)

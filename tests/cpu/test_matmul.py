"""The matrix product, in every layout and at each vector width."""

import dataclasses
import itertools
import math
import random
import re

import llvmlite.binding as llvm
import pytest
import torch
import torch.nn.functional as F
from support.optimised import optimised
from support.product_checks import assert_native_as_eager, every_target, steps, whole
from support.targets import using_isa

import ostinato
from ostinato.cpu import assembler, target
from ostinato.cpu.builder import Module, f32, i1, i64, pointer, void
from ostinato.cpu.kernels import compile_kernels
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import prepacked
from ostinato.cpu.matmul.methods import Problem, sides
from ostinato.cpu.matmul.schedule import choose
from ostinato.cpu.matmul.tiles import Outer
from ostinato.plan import make_plan
from ostinato.runtime.plans import compile_plan

LAYOUTS = {
    "rows": lambda m, n, dtype: whole(m, n, dtype=dtype),
    "columns": lambda m, n, dtype: whole(n, m, dtype=dtype).T,
    "sliced": lambda m, n, dtype: whole(2 * m, 3 * n, dtype=dtype)[::2, ::3],
    "one row": lambda m, n, dtype: whole(1, n, dtype=dtype).expand(m, n),
    "one column": lambda m, n, dtype: whole(m, 1, dtype=dtype).expand(m, n),
}
DENSE = list(itertools.product(["rows", "columns"], repeat=2))


def operands(m, k, n, layouts, dtype=torch.float32):
    return LAYOUTS[layouts[0]](m, k, dtype), LAYOUTS[layouts[1]](k, n, dtype)


@every_target
@pytest.mark.parametrize("sizes", [(1, 17, 64), (37, 19, 45), (50, 3, 5), (3, 130, 2)], ids=str)
def test_odd_sizes_in_all_transposes(isa, dtype, sizes):
    for layouts in DENSE:
        assert_native_as_eager(torch.mm, *operands(*sizes, layouts, dtype), isa=isa)


@pytest.mark.parametrize("layouts", list(itertools.product(LAYOUTS, repeat=2)), ids=str)
def test_slices_and_zero_strides(layouts):
    assert_native_as_eager(torch.mm, *operands(13, 10, 21, layouts))


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (9, 1, 20), (1, 1001, 1), (200, 16, 1), (16, 201, 1)], ids=str
)
def test_degenerate_sizes(sizes):
    for layouts in DENSE:
        assert_native_as_eager(torch.mm, *operands(*sizes, layouts))


def test_a_sum_of_nothing_is_zero():
    a, b = whole(5, 0), whole(0, 7)
    (found,) = compile_plan(make_plan(optimised(torch.mm, a, b)))(a, b)
    assert torch.equal(found, torch.zeros(5, 7))


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
@pytest.mark.parametrize("sizes", [(203, 1100, 259), (9, 2500, 531), (1, 4200, 70)], ids=str)
def test_several_blocks_and_tasks(isa, sizes):
    def both(a, b, bias):
        return a @ b, torch.relu(a.neg() @ b + bias)

    for layouts in DENSE:
        assert_native_as_eager(both, *operands(*sizes, layouts), whole(sizes[2]), isa=isa)


@every_target
@pytest.mark.parametrize("columns", [17, 34, 51, 292], ids=str)
def test_a_few_columns_past_a_whole_vector(isa, dtype, columns):
    def both(a, b):
        return a @ b, (a.neg() @ b).abs()

    assert_native_as_eager(both, *operands(50, 700, columns, ("rows", "rows"), dtype), isa=isa)


def on_cores(monkeypatch, cores):
    current = target.current
    monkeypatch.setattr(target, "current", lambda: dataclasses.replace(current(), cores=cores))


def test_work_is_cut_for_every_core_of_a_large_machine(monkeypatch):
    on_cores(monkeypatch, 12)
    tensors = operands(192, 1024, 192, ("columns", "rows"))
    (launch,) = compile_kernels(make_plan(optimised(torch.mm, *tensors))).values()
    assert launch.tasks >= 12
    assert_native_as_eager(torch.mm, *tensors)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(250))
def test_random_products(seed, monkeypatch):
    def both(a, b, c):
        return a @ b, (a.neg() @ b + c).abs()

    rng = random.Random(seed)
    on_cores(monkeypatch, rng.choice([1, 2, 6, 32]))
    m, k, n = (rng.randint(2, rng.choice([20, 70, 300, 1100])) for _ in range(3))
    dtype = rng.choice([torch.float32, torch.float64])
    tensors = operands(m, k, n, rng.choice(DENSE), dtype)
    added = LAYOUTS[rng.choice(list(LAYOUTS))](m, n, dtype)
    assert_native_as_eager(both, *tensors, added, isa=rng.choice(target.ISAS))


def test_batches_that_broadcast():
    assert_native_as_eager(torch.matmul, whole(2, 3, 7, 5), whole(3, 9, 5).mT)
    assert_native_as_eager(torch.bmm, whole(40, 33, 20), whole(1, 20, 70).expand(40, 20, 70))


@every_target
@pytest.mark.parametrize("sizes", [(8, 64, 256), (30, 12, 3), (1, 17, 6), (33, 40, 17)], ids=str)
def test_bias_and_activation_are_one_step(isa, dtype, sizes):
    def layer(x, weight, bias):
        return torch.tanh(F.linear(x, weight, bias) / 16)

    m, k, n = sizes
    tensors = whole(m, k, dtype=dtype), whole(n, k, dtype=dtype), whole(n, dtype=dtype)
    assert steps(layer, *tensors) == ["Matmul"]
    assert_native_as_eager(layer, *tensors, isa=isa, exact=False)


@pytest.mark.parametrize("layouts", DENSE, ids=str)
def test_nan_and_infinity_reach_only_their_row_and_column(layouts):
    for sizes in [(11, 13, 19), (2, 13, 3)]:
        a, b = operands(*sizes, layouts)
        a[-1, -1], b[-1, -1] = math.nan, math.inf
        assert_native_as_eager(torch.mm, a, b)


def test_a_long_sum_is_as_accurate_as_eager():
    a, b = torch.rand(4, 200_000), torch.rand(200_000, 20)
    (found,) = compile_plan(make_plan(optimised(torch.mm, a, b)))(a, b)
    torch.testing.assert_close(found, (a.double() @ b.double()).float(), rtol=1e-5, atol=0)


def test_the_number_of_threads_changes_no_bit():
    a, b = torch.randn(300, 500), torch.randn(500, 270)
    program, before = compile_plan(make_plan(optimised(torch.mm, a, b))), torch.get_num_threads()
    found = []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            found += program(a, b)
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(each, found[0]) for each in found)
    torch.testing.assert_close(found[0], a @ b, rtol=1e-4, atol=1e-4)


@every_target
@pytest.mark.parametrize(
    ("product", "sizes"),
    [
        (lambda a, b: (a @ b.T + 1).relu(), lambda n: [(n, 19), (45, 19)]),
        (lambda a, b: a.T @ b, lambda n: [(n, 21), (n, 37)]),
        (lambda a, b: (a @ b).mT.contiguous(), lambda n: [(2, n, n), (2, n, n)]),
    ],
    ids=["rows", "depth", "all"],
)
def test_symbolic_sizes_on_both_sides_of_a_block(isa, dtype, product, sizes):
    jitted = ostinato.jit(product)
    with using_isa(isa):
        for size in (5, 9, 11, 13, 6, 2, 3, 17, 96, 97, 129, 257, 530):
            a, b = (whole(*each, dtype=dtype) for each in sizes(size))
            assert torch.equal(jitted(a, b), product(a, b))
    assert jitted.stats.replays >= 8


def with_weights(weight, bias):
    layer = torch.nn.Linear(1, 1)
    layer.weight, layer.bias = torch.nn.Parameter(weight), torch.nn.Parameter(bias)
    return layer.eval()


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
@pytest.mark.filterwarnings("error")
def test_a_frozen_weight_is_packed_once_for_all_sizes(isa, monkeypatch):
    packed, pack = [], prepacked.InPanels.__call__
    monkeypatch.setattr(
        prepacked.InPanels, "__call__", lambda self, x: packed.append(x.shape) or pack(self, x)
    )
    layer = with_weights(whole(147, 900), whole(147))
    with using_isa(isa), torch.no_grad():
        frozen = ostinato.freeze(ostinato.trace(layer, whole(9, 900)))
        for rows in (9, 1, 2, 50, 131):
            x = whole(rows, 900)
            assert torch.equal(frozen(x), layer(x))
    assert packed == [(147, 900)]


def test_the_padding_of_a_packed_weight_reaches_no_result():
    layer, x = with_weights(whole(21, 13), whole(21)), whole(7, 13)
    x[2, 3], layer.weight.data[20, 5] = math.inf, math.nan
    with torch.no_grad():
        frozen = ostinato.freeze(ostinato.trace(layer, whole(7, 13)))
        torch.testing.assert_close(frozen(x), layer(x), equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("l2_bytes", [256 << 10, 1 << 20, 2 << 20])
@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_a_block_of_the_right_leaves_room_in_the_second_cache(isa, l2_bytes):
    with using_isa(isa) as chosen:
        chosen = dataclasses.replace(chosen, l2_bytes=l2_bytes)
    for m, k, n in [(128, 3072, 768), (128, 768, 3072), (2048, 2048, 2048)]:
        a, b = torch.empty(m, k), torch.empty(n, k).T
        (step,) = make_plan(optimised(torch.mm, a, b)).steps
        first, second = sides(step.form)
        problem = Problem(f32, (), k, [(first, second), (second, first)])
        found = choose(chosen, problem, Epilogue(step.epilogue, 3))
        assert l2_bytes / 32 <= 4 * found.depths.size * found.columns.size <= l2_bytes / 2


@pytest.mark.parametrize(
    ("isa", "cpu", "rows", "columns"),
    [
        ("avx2", "haswell", 6, 16),
        ("avx2", "znver3", 6, 16),
        ("avx2", "znver3", 4, 24),
        ("avx512", "skylake-avx512", 6, 64),
        ("avx512", "skylake-avx512", 8, 48),
        ("avx512", "znver4", 6, 64),
    ],
)
@pytest.mark.parametrize("prefetches", [False, True])
def test_a_tile_keeps_its_vectors_in_registers(isa, cpu, rows, columns, prefetches):
    with using_isa(isa) as chosen:
        module = Module(dataclasses.replace(chosen, cpu=cpu, features="+fma"))
    panels = [pointer(f32), i64, i64, i64]
    parameters = [i64] * 3 + 2 * panels + [pointer(f32), i64, i1, pointer(i64)]
    with module.function("tile", void, parameters) as b:
        Outer(f32, rows, columns, prefetches, (1, columns) if prefetches else (0, 0)).define(b)
    machine = assembler.native_target().create_target_machine(cpu, opt=2)
    with llvm.parse_assembly(str(module.source)) as parsed:
        assembler._simplify(parsed, machine)
        assembly = machine.emit_assembly(parsed)
    assert ("%zmm" if isa == "avx512" else "%ymm") in assembly
    assert not re.findall(r"vmov.*%[yz]mm\d+, .*\(%rsp\)", assembly)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_random_products_of_symbolic_sizes(seed, monkeypatch):
    def both(a, b, c):
        return a @ b, (a.neg() @ b + c).abs()

    rng = random.Random(seed)
    on_cores(monkeypatch, rng.choice([1, 2, 6, 32]))
    sizes = [rng.randint(2, rng.choice([20, 70, 300, 1100])) for _ in range(3)]
    varying = rng.sample(range(3), rng.choice([1, 1, 2, 3]))
    dtype, layouts = rng.choice([torch.float32, torch.float64]), rng.choice(DENSE)
    added, jitted = LAYOUTS[rng.choice(["rows", "columns"])], ostinato.jit(both)
    with using_isa(rng.choice(target.ISAS)):
        for _ in range(14):
            for axis in varying:
                sizes[axis] = rng.randint(2, rng.choice([5, 20, 70, 700]))
            tensors = *operands(*sizes, layouts, dtype), added(sizes[0], sizes[2], dtype)
            assert all(map(torch.equal, jitted(*tensors), both(*tensors)))
    assert jitted.stats.replays

"""The matrix product, in every layout and at each vector width."""

import dataclasses
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.optimised import optimised
from support.product_checks import assert_native_as_eager, every_target, steps, whole
from support.targets import using_isa

import ostinato
from ostinato.cpu import target
from ostinato.cpu.kernels import compile_kernels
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

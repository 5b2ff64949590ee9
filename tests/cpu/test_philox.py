"""Native Philox against the reference, on its own and fused into loops."""

import pytest
import torch
from support.capture import capture
from support.targets import using_isa

from ostinato.cpu import philox, target
from ostinato.ir.philox import PRIMITIVES, philox_rand, reference
from ostinato.passes import optimise
from ostinato.plan import make_plan
from ostinato.plan.steps import Loop, Product
from ostinato.runtime.plans import compile_plan

CPU = torch.device("cpu")
SEED = -0x1234_5678_9ABC_DEF1
KINDS = [
    ("uniform", torch.float32),
    ("uniform", torch.float64),
    ("uniform", torch.int64),
    ("normal", torch.float32),
    ("normal", torch.float64),
]


def filled(count, offset, distribution, dtype):
    padded = torch.full((count + 1,), 7, dtype=dtype)
    philox.fill(PRIMITIVES[distribution].name, padded[:-1], SEED, offset)
    assert padded[-1] == 7
    return padded[:-1]


def test_the_known_answer():
    bits = torch.empty(4, dtype=torch.int64)
    philox.fill("philox", bits, 0, 0)
    assert [n >> 32 & 0xFFFFFFFF for n in bits.tolist()] == [
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    ]


@pytest.mark.parametrize("isa", target.ISAS)
@pytest.mark.parametrize(("distribution", "dtype"), KINDS)
def test_every_width_gives_the_reference(isa, distribution, dtype):
    # The last three cross a carry in the counter, the sign bit, and the end of the stream.
    for count, offset in [(0, 0), (1, 5), (2600, 0), (700, 2**34 - 301), (9, 2**63 - 3), (9, -3)]:
        with using_isa(isa):
            found = filled(count, offset, distribution, dtype)
        state = torch.tensor(SEED), torch.tensor(offset)
        expected, _ = reference([count], *state, distribution, dtype, CPU)
        tolerance = 16 * torch.finfo(dtype).eps if distribution == "normal" else 0
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def planned(use, sizes, distribution="uniform", dtype=torch.float32):
    def fn(seed, offset):
        return use(philox_rand(sizes, seed, offset, distribution, dtype, CPU)[0])

    return fn, make_plan(optimise(capture(fn, torch.tensor(0), torch.tensor(0))))


USES = {
    "one": (lambda r: r * 2, []),
    "short": (lambda r: r * 2, [3]),
    "ragged": (lambda r: r * 2, [1237]),
    "transposed": (lambda r: r.t().contiguous(), [19, 37]),
    "every other": (lambda r: r[1::2] * 2, [301]),
    "part of each row": (lambda r: r[:, 2:23] * 2, [9, 301]),
    "broadcast": (lambda r: r + torch.zeros(5, 40), [5, 1]),
    "largest of rows": (lambda r: r.amax(1), [33, 5]),
    "largest of columns": (lambda r: r.amax(0), [13, 21]),
    "two passes": (lambda r: r - r.amin(1, keepdim=True), [3, 1111]),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_fusion_changes_no_bit(name, isa):
    with using_isa(isa):
        fn, plan = planned(*USES[name])
        program = compile_plan(plan)
        assert all(isinstance(step, Loop) for step in plan.steps)
        for offset in (0, 127, 2**34 - 6):
            state = torch.tensor(SEED), torch.tensor(offset)
            assert torch.equal(program(*state)[0], fn(*state))


@pytest.mark.parametrize(("distribution", "dtype"), KINDS)
def test_threads_change_no_bit(distribution, dtype):
    count, before = 200_003, torch.get_num_threads()
    program = compile_plan(planned(lambda r: r, [count], distribution, dtype)[1])
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            (found,) = program(torch.tensor(SEED), torch.tensor(6))
            assert torch.equal(found, filled(count, 6, distribution, dtype))
    finally:
        torch.set_num_threads(before)


def test_a_chain_of_draws_needs_no_memory():
    def chain(seed, offset, x):
        for _ in range(2):
            values, offset = philox_rand(x.shape, seed, offset, "uniform", x.dtype, CPU)
            x = x * values
        return x

    plan = make_plan(optimise(capture(chain, torch.tensor(0), torch.tensor(0), torch.ones(4096))))
    assert (len(plan.steps), plan.arena_bytes) == (1, 0)


def test_a_draw_stays_out_of_a_products_tiles():
    def noisy(seed, offset, x):
        return (x @ x) * philox_rand(x.shape, seed, offset, "uniform", x.dtype, CPU)[0]

    graph = capture(noisy, torch.tensor(0), torch.tensor(0), torch.ones(64, 64))
    (product,) = [step for step in make_plan(optimise(graph)).steps if isinstance(step, Product)]
    assert "philox" not in {op.name for op in product.epilogue.ops}

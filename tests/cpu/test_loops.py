"""Loop kernels against the interpreter, with each buffer against an unreadable page."""

import math

import pytest
import torch
from support.guarded_plans import assert_runs_as_interpreted
from support.prim_graphs import Sketch
from support.targets import using_isa

from ostinato.cpu import target
from ostinato.cpu.kernels import compile_kernels
from ostinato.cpu.loops.schedule import choose_schedule
from ostinato.ir import prims
from ostinato.ir.graph import Type
from ostinato.plan import make_plan

LENGTHS = (1, 3, 8, 13, 16, 37, 150)


@pytest.fixture(autouse=True, params=["avx2", "avx512"])
def isa(request):
    torch.manual_seed(0)
    with using_isa(request.param):
        yield


def whole(s, *sizes, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return s.input(torch.randint(-3, 4, sizes).to(dtype))


def agrees(s, *outputs, writes=(), exact=True):
    return assert_runs_as_interpreted(s.graph(*outputs, writes=writes), s.examples, exact)


def tasks(plan):
    return [launch.tasks for launch in compile_kernels(plan).values()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_a_ragged_row_stays_within_its_buffers(dtype):
    s = Sketch()
    operands = [(whole(s, 2, n, dtype=dtype), whole(s, n, dtype=dtype)) for n in (3, 13, 37)]
    agrees(s, *(s.map(op, *pair) for pair in operands for op in (prims.mul, prims.lt)))


def test_one_kernel_updates_tensors_of_every_length_once():
    s = Sketch()
    weights = [whole(s, n) for n in LENGTHS]
    plan = agrees(s, writes=[(w, s.map(prims.add, w, 1)) for w in weights])
    assert plan.arena_bytes == 0


@pytest.mark.parametrize("length", [5, 37, 150])
def test_elementary_functions_on_ragged_vectors(length):
    s = Sketch()
    x = s.input(torch.rand(length) + 0.5)
    agrees(s, s.map(prims.log, s.map(prims.add, s.map(prims.tanh, x), x)), exact=False)


@pytest.mark.parametrize("step", [2, 3, 7])
def test_strided_reads_and_writes_stop_at_their_last_element(step):
    s = Sketch()
    x, y = (whole(s, 18 * step + 1) for _ in range(2))
    source, place = (s.view(each, lambda t: t[::step]) for each in (x, y))
    agrees(s, writes=[(y, s.assign(place, s.map(prims.neg, source)))])


@pytest.mark.parametrize("sizes", [(3, 5), (37, 3), (19, 10), (2, 150)], ids=str)
@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)], ids=str)
def test_a_sum_counts_each_element_once(sizes, dims):
    s = Sketch()
    x = whole(s, *sizes)
    agrees(s, s.reduce(prims.total, x, *dims), s.reduce(prims.amin, x, *dims))


@pytest.mark.parametrize("sizes", [(21, 6), (3, 37)], ids=str)
@pytest.mark.parametrize("op", [prims.amax, prims.argmax, prims.argmin], ids=str)
def test_the_first_nan_or_else_the_first_extreme_wins(op, sizes):
    x = torch.randint(3, sizes).float()
    x[0], x[1, 2], x[1, -1], x[2] = -math.inf, math.nan, math.nan, math.inf
    s = Sketch()
    agrees(s, s.reduce(op, s.input(x), 1))


@pytest.mark.parametrize(("rows", "length"), [(37, 3), (19, 10), (3, 13), (2, 150)])
def test_a_softmax_is_one_kernel_of_three_passes(rows, length):
    s = Sketch()
    x = s.randn(rows, length)
    grown = s.map(prims.exp, s.map(prims.sub, x, s.reduce(prims.amax, x, 1)))
    plan = agrees(s, s.map(prims.div, grown, s.reduce(prims.total, grown, 1)), exact=False)
    assert len(plan.steps) == 1


def test_a_long_float32_sum_does_not_drift():
    s = Sketch()
    agrees(s, s.reduce(prims.total, s.input(torch.full((300_007,), 0.1)), 0), exact=False)


@pytest.mark.parametrize("in_place", [False, True])
def test_tasks_cover_a_ragged_loop(in_place):
    s = Sketch()
    x = whole(s, 400_003)
    y = s.map(prims.add, s.map(prims.mul, x, x), 1)
    plan = agrees(s, writes=[(x, y)]) if in_place else agrees(s, y)
    assert max(tasks(plan)) > 1


@pytest.mark.parametrize("last", [6, 7, -1])
def test_a_gather_exits_before_it_reads_out_of_range(last):
    s = Sketch()
    index = torch.randint(7, (1, 19))
    index[0, -1] = last
    agrees(s, s.select(whole(s, 2, 7), 1, s.input(index)))


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("width", [1, 3, 19])
def test_stores_that_collide_keep_their_order(width, add):
    s = Sketch()
    index = s.input(torch.randint(3, (21, 1)))
    agrees(s, s.put(whole(s, 3, width), 0, index, whole(s, 21, width), add))


@pytest.mark.parametrize("failing", [None, 0, 12])
def test_a_check_sees_every_element_and_no_others(failing):
    x = torch.ones(13)
    if failing is not None:
        x[failing] = 0
    s = Sketch()
    s.check(s.map(prims.lt, 0.5, s.input(x)))
    agrees(s)


def test_numbers_have_the_bits_of_pythons_arithmetic():
    s = Sketch()
    bias = s.map(prims.sub, 1.0, s.map(prims.power, 0.999, s.input(7.0)))
    plan = agrees(s, s.map(prims.sqrt, bias))
    assert plan.outputs[0].type == Type.of(0.0)


@pytest.mark.parametrize(("small_steps", "spreads"), [(0, True), (90, False)])
def test_a_plan_that_would_share_little_keeps_to_one_thread(small_steps, spreads):
    s = Sketch()
    h, weight = s.randn(32, 64), s.randn(64, 64)
    for _ in range(small_steps):
        h = s.matmul(h, weight)
    plan = make_plan(s.graph(s.map(prims.tanh, s.randn(80_000)), s.map(prims.neg, h)))
    launches = compile_kernels(plan).values()
    assert max(launch.tasks for launch in launches) > 1
    assert any(launch.spreads for launch in launches) == spreads


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_short_rows_are_turned_within_their_buffers(dtype):
    s = Sketch()
    x = whole(s, 37, 13, dtype=dtype)
    peak = s.map(prims.sub, x, s.reduce(prims.amax, x, 1))
    plan = agrees(s, s.map(prims.sub, peak, s.reduce(prims.total, peak, 1)))
    assert choose_schedule(plan.steps[0].kernel, target.current())[1].transposed

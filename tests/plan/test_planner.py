"""What the planner fuses and where it puts things; and that its plans mean what their graphs do."""

import pytest
import torch
from support.guarded_plans import assert_runs_as_interpreted
from support.optimised import optimised
from support.prim_graphs import RandomSketch, Sketch
from support.targets import using_isa

from ostinato.ir import prims
from ostinato.ir.graph import Type
from ostinato.ir.polynomial import Domain
from ostinato.ir.prims import Exit
from ostinato.plan import make_plan
from ostinato.plan.inlining import along_longest
from ostinato.plan.steps import Loop, Product
from ostinato.runtime.plans import compile_plan


def planned(s, *outputs, writes=()):
    return assert_runs_as_interpreted(s.graph(*outputs, writes=writes), s.examples)


def kinds(plan):
    return [type(step) for step in plan.steps]


def test_a_chain_through_views_is_one_loop_with_no_memory():
    s = Sketch()
    y = s.map(prims.exp, s.randn(6, 8))
    plan = planned(s, s.map(prims.neg, s.view(y, lambda t: t.view(3, 16).T)))
    assert (kinds(plan), plan.arena_bytes) == ([Loop], 0)


def test_bias_and_activation_join_the_product():
    s = Sketch()
    sums = s.matmul(s.randn(5, 7), s.randn(7, 9))
    plan = planned(s, s.map(prims.tanh, s.map(prims.add, sums, s.randn(9))))
    assert (kinds(plan), plan.arena_bytes) == ([Product], 0)


def test_a_costly_value_that_is_broadcast_is_computed_once():
    s = Sketch()
    plan = planned(s, s.map(prims.mul, s.randn(50, 9), s.map(prims.exp, s.randn(9))))
    assert [step.kernel.sizes for step in plan.steps] == [(9,), (50, 9)]


def test_an_unrolled_loop_has_one_steps_kernels_and_memory():
    s = Sketch()
    h, weight = s.randn(4, 16), s.randn(16, 16)
    for _ in range(20):
        h = s.map(prims.tanh, s.matmul(h, weight))
    plan = make_plan(s.graph(h))
    assert len({(step.form, step.epilogue) for step in plan.steps}) == 1
    assert plan.arena_bytes == 2 * 4 * 16 * 4


def test_an_update_that_reads_its_neighbours_is_not_made_in_place():
    s = Sketch()
    x = s.randn(9, 9)
    planned(s, writes=[(x, s.map(prims.add, x, s.view(x, torch.t)))])


def test_two_inputs_can_trade_contents():
    s = Sketch()
    x, y = s.randn(20), s.randn(20)
    planned(s, writes=[(x, y), (y, x)])


def test_a_row_is_written_into_a_buffer_without_copying_the_rest():
    s = Sketch()
    cache, row = s.randn(1000, 8), s.randn(1, 8)
    plan = planned(s, writes=[(cache, s.put(cache, 0, s.input(torch.tensor([[5]])), row))])
    assert plan.arena_bytes <= 256


@pytest.mark.parametrize(("rows", "index"), [(50, 7), (50, 50), (20, 7), (20, 30)])
def test_a_scatter_can_exit_unless_a_gather_has_checked_its_index(rows, index):
    s = Sketch()
    table, sums, places = s.randn(50, 4), s.randn(rows, 4), s.input(torch.tensor([[2], [index]]))
    found = s.select(table, 0, places)
    plan = planned(s, writes=[(sums, s.put(sums, 0, places, found, add=True))])
    assert bool(plan.undo) == (rows != 50)


@pytest.mark.parametrize("limit", [0.0, 1e9])
def test_an_exit_undoes_the_writes_and_draws_before_it(limit):
    s = Sketch()
    cache, count = s.randn(50, 4), s.input(torch.zeros(3))
    noise = s.emit(prims.uniform, Type.contiguous(torch.float32, (3, 4)), 0.0, 1.0)
    filled = s.put(cache, 0, s.input(torch.tensor([[7], [2], [7]])), noise, add=True)
    counted = s.map(prims.add, count, 1)
    largest = s.reduce(prims.amax, filled, 0, 1)
    s.check(s.map(prims.lt, s.map(prims.add, largest, counted), limit))
    writes = [(cache, filled), (count, counted)]
    plan = planned(s, writes=writes)
    assert plan.undo

    given, state = [x.clone() for x in s.examples], torch.get_rng_state()
    if limit:
        compile_plan(plan)(*given)
    else:
        with pytest.raises(Exit):
            compile_plan(plan)(*given)
    unchanged = map(torch.equal, (*given[:2], state), (*s.examples[:2], torch.get_rng_state()))
    assert list(unchanged) == [not limit] * 3


def assert_random_graphs_agree(seeds):
    for seed in seeds:
        s = RandomSketch(seed)
        graph = s.draw(4 + seed % 14)
        with using_isa(("avx2", "avx512")[seed % 2]):
            assert_runs_as_interpreted(graph, s.examples, exact=True)


@pytest.mark.parametrize("first", range(0, 100, 10))
def test_random_graphs(first):
    assert_random_graphs_agree(range(first, first + 10))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 5000, 100))
def test_many_random_graphs(first):
    assert_random_graphs_agree(range(first, first + 100))


def test_pairwise_differences_are_laid_out_along_the_points():
    s = Sketch()
    x = s.randn(37, 3)
    apart = s.map(prims.tanh, s.map(prims.sub, s.view(x, lambda t: t[:, None]), x))
    near = s.reduce(prims.amin, apart, 0)
    plan = planned(s, s.reduce(prims.total, s.map(prims.mul, apart, near), 1))
    (pairs,) = [
        step.kernel for step in plan.steps if any(o.name == "tanh" for o in step.kernel.ops)
    ]
    accesses = [op.detail.strides for op in pairs.ops if op.name in ("load", "store")]
    assert not any(3 in strides for strides in accesses[:3])


def test_an_update_of_a_column_leaves_its_neighbours_alone():
    def update(column):
        least = column.add_(0).amin()
        column[0] += 1
        column[1] += least

    column = torch.randn(4, 2)[:, 1]
    assert_runs_as_interpreted(optimised(update, column), [column])


def test_a_better_layout_has_room_for_a_size_that_is_typically_one():
    domain = Domain([{"n": n} for n in (150, 250, 320, 64)])
    size = domain.symbol("n") // 100 + 1
    better = along_longest(Type.contiguous(torch.float32, (64, size, 3)))
    assert better.strides == (1, 192, 64)

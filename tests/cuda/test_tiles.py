"""Generated Triton kernels in Triton's interpreter, against eager."""

import dataclasses
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support.no_gpu import GPU, needs_interpreter, on_cuda, program, recorded
from support.prim_graphs import RandomSketch, Sketch
from torch.testing import assert_close

from ostinato.cuda import tiles, triton_ops
from ostinato.ir import prims
from ostinato.ir.graph import Node, leaves
from ostinato.ir.interpreter import interpret
from ostinato.ir.prims import Exit, Kind
from ostinato.plan.steps import Access, Kernel, Op
from ostinato.record.philox import Functional

pytestmark = needs_interpreter

FLOATS = [0.0, -0.0, 0.5, -1.5, 2.5, 3.0, -40.0, 1e-40, math.inf, -math.inf, math.nan]
INTEGERS = [0, 1, -1, 7, -7, 3, 2**40, -(2**63)]
EXAMPLES = {torch.float32: FLOATS, torch.float64: FLOATS, torch.int64: INTEGERS, torch.bool: [0, 1]}
ON_ANY = "add mul maximum minimum eq ne"
ON_NUMBERS = f"{ON_ANY} neg abs sub lt le floor ceil trunc round"
NAMES = {
    torch.float32: f"{ON_NUMBERS} sqrt exp expm1 log log1p tanh sigmoid erf sin cos div pow atan2",
    torch.int64: f"{ON_NUMBERS} not and or xor floordiv mod",
    torch.bool: f"{ON_ANY} not and or xor",
}
NAMES[torch.float64] = NAMES[torch.float32]
UNARY = "neg abs floor ceil trunc round sqrt exp expm1 log log1p tanh sigmoid erf sin cos not"


def run(graph, *inputs):
    """The outputs of the kernels themselves: a first replay that differs is an error here."""
    compiled = program(graph)
    try:
        return compiled(*inputs)
    finally:
        assert compiled.refusal is None, compiled.refusal


def assert_as_eager(fn, *tensors, **tolerance):
    graph = recorded(fn, *tensors)
    assert "aten." not in program(graph).explain()
    assert_close(run(graph, *tensors), list(leaves(fn(*tensors))), equal_nan=True, **tolerance)


def test_every_pointwise_primitive_has_a_spelling():
    pointwise = [name for name, prim in prims.PRIMS.items() if prim.kind is Kind.POINTWISE]
    missing = [n for n in pointwise if not triton_ops.pointwise(n, torch.float32, ["a", "b", "c"])]
    assert missing == ["iota"]  # which a plan turns into a position


@pytest.mark.parametrize("dtype", EXAMPLES, ids=str)
def test_pointwise_primitives_on_every_pair_of_awkward_values(dtype):
    sketch = Sketch()
    pairs = zip(*itertools.product(EXAMPLES[dtype], repeat=2))
    x, y = (sketch.input(torch.tensor(values).to(dtype)) for values in pairs)
    outputs = [
        sketch.map(prims.PRIMS[name], *([x] if name in UNARY.split() else [x, y]))
        for name in NAMES[dtype].split()
    ]
    outputs.append(sketch.map(prims.convert, x, dtype=torch.bool))
    outputs.append(sketch.map(prims.convert, x, dtype=torch.float32))
    outputs += [sketch.map(prims.where, outputs[-2], c, y) for c in EXAMPLES[dtype][1::4]]
    graph = sketch.graph(*outputs)
    for found, expected in zip(*(f(graph, sketch.examples) for f in (_kernels, interpret))):
        assert_close(found, expected, equal_nan=True)


def _kernels(graph, examples):
    return run(on_cuda(graph), *examples)


def test_zeros_keep_their_sign_and_constants_their_precision():
    def fn(x):
        return -x, x.double() * 0.1, torch.where(x > 0, x, -0.0), x.clamp(max=math.inf) * 1e-40

    x = torch.tensor([0.0, -0.0, 3.0])
    for found, expected in zip(run(recorded(fn, x), x), fn(x)):
        assert torch.equal(found, expected) and torch.equal(found.signbit(), expected.signbit())


@pytest.mark.parametrize(("sizes", "dim"), [((5, 7), 1), ((2, 1500), 1), ((70, 40), 0)])
def test_reductions_whole_and_in_blocks_with_nans_and_ties(sizes, dim):
    def fn(x):
        extremes = x.amax(dim), x.amin(dim), x.argmax(dim), x.argmin(dim)
        return x.sum(dim), (x > 2).any(dim), (x > -4).all(dim), x.long().amax(dim), *extremes

    x = torch.randint(-3, 4, sizes, generator=torch.Generator().manual_seed(0)).float()
    x[1, 3] = x[1, 5] = x[-1, 3] = math.nan
    assert_as_eager(lambda x: fn(x)[:3] + fn(x)[4:], x)
    assert_as_eager(lambda x: fn(x)[3], x.nan_to_num())


@pytest.mark.parametrize("width", [6, 1100])
def test_reductions_that_feed_each_other(width):
    x = torch.randn(3, width, generator=torch.Generator().manual_seed(0))
    assert_as_eager(lambda x: F.layer_norm(x, [width]).log_softmax(1), x)


def test_gathers_scatters_and_views():
    def fn(table, index):
        rows = table[index].t() * torch.arange(4, device=GPU)
        return rows, table.index_add(0, index, rows.t()), torch.cat([rows, rows[:1]])

    assert_as_eager(fn, torch.randn(5, 3), torch.tensor([4, 0, -1, 0]).abs())


@pytest.mark.parametrize("bad", [5, -6, 2**40])
def test_an_index_out_of_range_touches_no_memory(bad):
    def fn(table, index):
        return table.index_put((index,), table[index] + 1)

    table = torch.zeros(5)
    compiled = program(recorded(fn, table, torch.tensor([0, 1])))
    for _ in range(2):  # By then the indices have a static buffer.
        assert compiled(table, torch.tensor([0, -1]))[0].tolist() == [1, 0, 0, 0, 1]
    with pytest.raises(Exit, match="on the GPU"):
        compiled(table, torch.tensor([0, bad]))


def test_philox_gives_the_values_that_the_cpu_does():
    def draw(x):
        floats = torch.rand_like(x), torch.rand_like(x, dtype=torch.float64)
        integers = torch.randint_like(x, -(2**62), 2**62, dtype=torch.int64)
        return *floats, integers, torch.randn_like(x), torch.randn_like(x, dtype=torch.float64)

    inputs = torch.tensor(-(2**50) - 3), torch.tensor(2**34 - 6), torch.ones(9)
    found = run(recorded(Functional(draw), *inputs, host=[0, 1]), *inputs)
    expected = list(leaves(Functional(draw)(*inputs)))
    assert_close(found, expected)
    assert_close(found[:3], expected[:3], rtol=0, atol=0)


def test_positions_widen_only_where_an_address_needs_it():
    def copy(stride):
        load = Op("load", torch.float32, (), Access(0, (stride,)))
        return Kernel((4,), (load, Op("store", torch.float32, (0,), Access(1, (1,)))))

    assert "int64" not in tiles.write(copy(2**28)).text
    assert "tl.program_id(0).to(tl.int64)" in tiles.write(copy(2**30)).text


def assert_random_graph(seed):
    sketch = RandomSketch(seed)
    graph = sketch.draw(10)
    # In a recorded graph, inputs are written by calls.
    finals = [(old, dataclasses.replace(new, base=None, offset=0)) for old, new in graph.writes]
    aten, nodes = torch.ops.aten, list(graph.nodes)
    nodes += [Node(aten.clone.default, (w[1],), (f[1],)) for w, f in zip(graph.writes, finals)]
    nodes += [Node(aten.copy_.default, pair, (), writes=pair[:1]) for pair in finals]
    graph = dataclasses.replace(graph, nodes=tuple(nodes), writes=())
    found = []
    for runner in (_kernels, interpret):
        inputs = [x.clone() for x in sketch.examples]
        try:
            found.append((runner(graph, inputs), inputs))
        except Exit:
            found.append(((), inputs))
    assert_close(*found)


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs(seed):
    assert_random_graph(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 300))
def test_many_random_graphs(seed):
    assert_random_graph(seed)

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.capture import capture
from support.traces import assert_round_trip, damaged

from ostinato import Graph
from ostinato.ir import prims
from ostinato.ir.graph import Node, Shift, Type, Value
from ostinato.ir.interpreter import interpret
from ostinato.ir.parser import DTYPES, ParseError
from ostinato.passes import stages

aten = torch.ops.aten

TEXT = """\
graph(%0: f32[s0, 4], %1: i64[2, 3]{1, 2} on cuda:1, %2: int, %3: c64[] conj):
  assume in0_dim1 == 4  # (len) model.py:7  n = len(x.T)  # why: it's "four"
  assume s0 % 2 == 0  # no source
  # model.py:8  y = x[1:] * 2
  %4: f32[2] = constant(tensor([-0.0, nan]))
  grad on
  %5: f32[s0 - 1, 4] in %0 + 4 = aten.slice.Tensor(%0, 0, 1, 9223372036854775807)
  %6: f32[4] in %0 + (4*s0 - 8) + (%2 < 2) * 4 = aten.select.int(%0, 0, %2)
  # no source
  %7: f32[s0//2] = aten.full.default([s0//2], -inf, device=device('cpu'), pin_memory=True)
  grad off
  %8: f32[2] in %4 = aten.div_.Tensor_mode(%4, 1e-05, rounding_mode='floor') writes %4
  _, %9: f32[?] = read_window(complex(1.0, inf), [None, [True]], torch.bfloat16)
  return %5, %7"""


def test_text_reads_back_as_it_was_written():
    graph = Graph.parse(TEXT)
    assert str(graph) == TEXT
    assert graph.inputs[1].type == Type(torch.int64, (2, 3), (1, 2), torch.device("cuda:1"))
    constant, sliced, selected, full, divided, _ = graph.nodes
    assert math.copysign(1, constant.args[0][0]) == -1
    assert (sliced.grad, divided.grad) == (True, False)
    assert selected.result.shifts == (Shift(graph.inputs[2], 4, 2),)
    assert full.args[1] == -math.inf
    assert divided.writes == (constant.result,)
    assert (graph.assumptions[0].why, graph.assumptions[0].source.line) == ("len", 7)


@pytest.mark.parametrize(
    ("old", "new"),
    [("-0.0", "0.0"), ("grad off", "grad on"), ("True]", "1]"), ("== 0", "== 1"), (":1", ":0")],
)
def test_graphs_that_mean_different_things_are_not_equal(old, new):
    assert Graph.parse(TEXT.replace(old, new)) != Graph.parse(TEXT)


def test_sources_and_names_do_not_count():
    assert Graph.parse(TEXT.replace("model.py", "b.py").replace("%5", "%y")) == Graph.parse(TEXT)


def test_an_empty_graph():
    assert str(Graph((), (), ())) == "graph():\n  return"
    assert_round_trip(Graph((), (), ()))


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.complex_numbers(allow_nan=True, allow_infinity=True),
    st.text(max_size=8),
    st.sampled_from([*DTYPES.values(), torch.channels_last, torch.sparse_coo]),
    st.sampled_from(["cpu", "cuda:3", "meta"]).map(torch.device),
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3), max_leaves=6))
def test_any_argument_reads_back(argument):
    graph = Graph((), (Node(aten.add.Tensor, (argument,), (), {"alpha": argument}),), ())
    (node,) = Graph.parse(str(graph)).nodes
    assert repr(node.args[0]) == repr(node.kwargs["alpha"]) == repr(argument)


@pytest.mark.parametrize("sizes", [(), (0, 3), (2, 3), (10, 11)])
@pytest.mark.parametrize("name", ["f16", "bf16", "f32", "f64", "c64", "i64", "u8", "bool"])
def test_a_literal_reads_back_exactly(name, sizes):
    literal = (torch.rand(sizes[::-1], dtype=torch.float64) * 100).to(DTYPES[name])
    literal = literal.permute(*reversed(range(len(sizes)))) if sizes else literal
    value = Value(Type.of(literal))
    graph = Graph((), (Node(prims.constant, (literal,), (value,)),), (value,))
    (found,) = interpret(Graph.parse(str(graph)), [])
    torch.testing.assert_close(found, literal, rtol=0, atol=0, check_stride=True)


def test_every_stage_of_a_training_step_reads_back():
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 4, 3), torch.nn.Dropout(), torch.nn.MaxPool1d(2))
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)

    def step(x):
        model(x).sort()[0].cumprod_(0).softmax(1).square().mean().backward()
        optimizer.step()

    recorded = capture(step, torch.randn(3, 2, 8))
    for graph in (recorded, *(graph for _, graph in stages(recorded))):
        assert_round_trip(graph)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("%1: f32[] = aten.sin.default(%7)", "line 2: %7 is not defined"),
        ("%1: f32[] = aten.sin.default(%1)", "%1 is not defined"),
        ("%0: f32[] = aten.sin.default(%0)", "defined twice"),
        ("%1: f33[] = aten.sin.default(%0)", "not a dtype"),
        ("%1: f32[-1] = aten.sin.default(%0)", "not a size"),
        ("%1: f32[] = aten.sine.default(%0)", "no operator"),
        ("%1: f32[] = load_library.__func__.__globals__(%0)", "no operator"),
        ("%1: f32[] = aten.sin.default(__import__('os').getcwd())", "not an expression"),
        ("%1: f32[9**9**9] = aten.sin.default(%0)", "not an expression"),
        ("%1: f32[1000000000000] = constant(tensor([1.0]))", "too few elements"),
        ("%1: f32[] = aten.sin.default(" + "[" * 5000 + ")", "too deeply"),
        ("%1: f32[] = aten.sin.default(%0) and more", "end of the line"),
    ],
    ids=lambda text: text[:40],
)
def test_other_text_is_refused_with_its_line(line, complaint):
    with pytest.raises(ParseError, match=complaint):
        Graph.parse(f"graph(%0: f32[]):\n  {line}\n  return")


@pytest.mark.parametrize("count", [600, pytest.param(20_000, marks=pytest.mark.slow)])
def test_damaged_text_is_refused_or_is_a_graph(count):
    refused = 0
    for seed in range(count):
        try:
            graph = Graph.parse(damaged(TEXT, seed))
        except ParseError:
            refused += 1
        else:
            assert Graph.parse(str(graph)) == graph, seed
    assert count // 3 < refused < count

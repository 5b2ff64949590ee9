"""Each general rule against its operator, through the reference interpreter."""

from dataclasses import replace

import pytest
import torch
from support import rule_examples as examples
from support.agreement import assert_agree, twin, with_special_values
from support.capture import capture
from support.optimised import calls
from support.rule_examples import edges, with_gradient

from ostinato._torch.schemas import functional_variant
from ostinato.ir.cells import CELLS
from ostinato.ir.graph import Type, Value, leaves
from ostinato.ir.interpreter import interpret
from ostinato.passes import optimise
from ostinato.passes.rules import GENERAL

FLOATS = (torch.float32, torch.float64)


def cases(table, dtypes):
    return [
        pytest.param(example, dtype, id=f"{name}-{str(dtype).removeprefix('torch.')}")
        for name, example in table.items()
        for dtype in dtypes
    ]


def both(function, recorded_on, run_on):
    """Pairs of our result and eager's, from a graph without calls but for empty placeholders."""
    graph = optimise(capture(function, *map(twin, recorded_on)))
    assert set(calls(graph)) <= {"aten.empty.memory_format"}
    expected = [x for x in leaves(function(*map(twin, run_on))) if x is not None]
    return zip(interpret(graph, [twin(x) for x in run_on]), expected, strict=True)


def assert_elementwise(function, *tensors):
    """To a few units in the last place of each element, or of 1 where a formula cancels."""
    for found, expected in both(function, [twin(x).fill_(1) for x in tensors], tensors):
        eps = torch.finfo(found.dtype).eps if found.is_floating_point() else 0
        torch.testing.assert_close(found, expected, rtol=16 * eps, atol=4 * eps, equal_nan=True)


@pytest.mark.parametrize(("function", "dtype"), cases(examples.UNARY, FLOATS))
def test_unary_functions_and_their_gradients_at_every_edge(function, dtype):
    assert_elementwise(with_gradient(function), edges(dtype))


@pytest.mark.parametrize(
    ("function", "dtype"),
    cases(examples.UNARY_FLOAT32, [torch.float32, torch.int64])
    + cases(examples.PREDICATES, [*FLOATS, torch.int64, torch.bool]),
)
def test_other_unary_functions_at_every_edge(function, dtype):
    assert_elementwise(function, edges(dtype))


@pytest.mark.parametrize(
    ("function", "dtype"),
    cases(examples.BINARY, [*FLOATS, torch.int64]) + cases(examples.BINARY_FLOAT, FLOATS),
)
def test_binary_functions_at_every_pair_of_edges(function, dtype):
    assert_elementwise(function, edges(dtype)[:, None], edges(dtype))


@pytest.mark.parametrize(("function", "dtype"), cases(examples.BINARY_WHOLE, [torch.int64]))
def test_integer_functions_with_every_pair_of_signs(function, dtype):
    assert_elementwise(function, edges(dtype)[:, None], edges(dtype)[1:])


def arguments(sizes, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(size, dtype=dtype, generator=generator) for size in sizes]


def _differentiated(table):
    return {name: (with_gradient(function), *sizes) for name, (function, *sizes) in table.items()}


SHAPED = (
    cases(_differentiated(examples.DIFFERENTIABLE), FLOATS)
    + cases(_differentiated(examples.DIFFERENTIABLE_FLOAT32), [torch.float32])
    + cases(examples.FORWARD_ONLY, FLOATS)
)


@pytest.mark.parametrize(("example", "dtype"), SHAPED)
def test_operators_on_fresh_and_on_special_values(example, dtype):
    function, *sizes = example
    first, fresh = arguments(sizes, dtype, 0), arguments(sizes, dtype, 1)
    for found, expected in both(function, first, fresh):
        assert_agree(found, expected)
        assert found.stride() == expected.stride()
    for seed in range(2):
        special = [with_special_values(fresh[0], seed), *fresh[1:]]
        for found, expected in both(function, first, special):
            assert_agree(found, expected)


def with_run_time_numbers(graph):
    """The graph with an input for each float in a call, as `jit` makes of numbers that change."""
    numbers = {}

    def lifted(arg):
        if type(arg) is not float:
            return arg
        value = Value(Type.of(arg))
        numbers[value] = arg
        return value

    nodes = [
        replace(
            node,
            args=tuple(map(lifted, node.args)),
            kwargs={name: lifted(arg) for name, arg in node.kwargs.items()},
        )
        if hasattr(node.op, "overloadpacket")
        else node
        for node in graph.nodes
    ]
    return replace(graph, inputs=(*graph.inputs, *numbers), nodes=tuple(nodes)), numbers.values()


@pytest.mark.parametrize(
    ("example", "dtype"),
    [case for case in SHAPED if case.values[1] == torch.float32]
    + cases({k: (with_gradient(f), (9,)) for k, f in examples.UNARY.items()}, [torch.float32]),
)
def test_numbers_that_are_known_only_at_run_time(example, dtype):
    function, *sizes = example
    graph, numbers = with_run_time_numbers(capture(function, *arguments(sizes, dtype, 0)))
    if numbers:
        found, expected = (
            interpret(form, [*arguments(sizes, dtype, 0), *numbers])
            for form in (optimise(graph), graph)
        )
        for pair in zip(found, expected, strict=True):
            assert_agree(*pair)


def test_every_rule_has_an_example():
    x = torch.ones(2)
    graphs = [capture(with_gradient(function), x) for function in examples.UNARY.values()]
    graphs += [capture(f, x) for f in (examples.UNARY_FLOAT32 | examples.PREDICATES).values()]
    graphs += [capture(f, x, x) for f in (examples.BINARY | examples.BINARY_FLOAT).values()]
    graphs += [capture(f, x.long(), x.long()) for f in examples.BINARY_WHOLE.values()]
    for (function, *sizes), dtype in (case.values for case in SHAPED):
        if dtype == torch.float32:
            graphs.append(capture(function, *arguments(sizes, dtype, 0)))
    ops = {
        node.op for graph in graphs for node in graph.nodes if hasattr(node.op, "overloadpacket")
    }
    ops |= set(filter(None, map(functional_variant, ops)))
    missing = map(str, set(GENERAL) - ops - {op.overloadpacket for op in ops})
    # `capture` takes no script object, so each `test_quantised.py` has the examples of those rules.
    quantised = "quantized.", "ostinato.linear_dynamic"
    # Only a trace keeps a recurrent layer whole, so `test_recurrent_layers.py` has those.
    whole = tuple(f"aten.{name}.input" for name in CELLS)
    assert [name for name in missing if not name.startswith(quantised + whole)] == []

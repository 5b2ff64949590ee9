"""Writes, views and aliasing, by example."""

import pytest
import torch
from support.optimised import assert_as_eager, calls, optimised

import ostinato
from ostinato.diagnostics import Unsupported
from ostinato.ir import prims
from ostinato.ir.interpreter import interpret

aten = torch.ops.aten


def matrix(dtype=torch.float32):
    return torch.arange(12).view(3, 4).to(dtype) - 4


def through_a_view(x):
    y = x * 2
    y[1:, ::2].add_(x[0, :2])
    return y


def an_old_view_sees_a_later_write(x):
    y = x.clone()
    row = y[0]
    before = row + 0
    y.t().mul_(3)
    return before, row


def an_input_is_written_and_returned(x):
    x[0] = x[1] + x[2]
    return x, x[1:], x.t()


def rows_are_swapped(x):
    first = x[0].clone()
    x[0].copy_(x[2])
    x[2].copy_(first)


def outputs_share_memory(x):
    y = x + 1
    return y, y[1], y.view(-1)[3:], y


def equal_results_do_not_share(x):
    return x + 1, x + 1, x.clone(), x * 1


def a_diagonal_is_filled(x):
    x.diagonal(1).fill_(7)
    return x.sum(0)


def an_expanded_view_is_filled(x):
    x[0, :1].expand(5).zero_()


def pieces_are_changed_in_place(x):
    a, b = (x * 2).chunk(2, 1)
    return a.relu_() * b.neg_().add_(a)


def many_partial_writes(x):
    y = x.flatten().clone()
    for place in range(1, 12):
        y[place] += y[place - 1]
    return y


def overlapping_writes_keep_their_order(x):
    x[:2].fill_(1)
    x[1:].mul_(2)
    return x[:2] + 0


def by_out(x):
    y = torch.empty(0)
    torch.add(x, 1, out=y)
    torch.mul(y[0], y[1], out=x[2])
    return y


def at_indices(x):
    x[torch.tensor([2, 0]), 1] = torch.tensor([5.0, 6.0])
    x[x < 0] = 9


def reshaped_in_place(x):
    y = x.clone().t_().unsqueeze_(0)
    y[0, 1] = 0
    return y


def resized(x):
    y = x.clone().resize_(20)
    y[12:] = 1
    return y


def empty_views(x):
    x[3:].add_(1)
    x[:, 2:2] = 5
    return x[3:]


def a_literal_is_written(x):
    return torch.tensor([1.0, 2.0, 3.0, 4.0]).add_(x[0])


def as_another_dtype(x):
    x.view(torch.int32)[0].bitwise_and_(0x7FFFFFFF)
    return x + 0


def in_lists(x):
    parts = list(x.unbind(0))
    torch._foreach_add_(parts, [1, 2, 3])
    torch._foreach_addcmul_(parts[:1], parts[1:2], parts[2:], value=0.5)
    return torch._foreach_maximum(parts, 0.0)


NATIVE = [
    through_a_view,
    an_old_view_sees_a_later_write,
    an_input_is_written_and_returned,
    rows_are_swapped,
    outputs_share_memory,
    equal_results_do_not_share,
    a_diagonal_is_filled,
    an_expanded_view_is_filled,
    pieces_are_changed_in_place,
    many_partial_writes,
    overlapping_writes_keep_their_order,
    at_indices,
    reshaped_in_place,
    resized,
    a_literal_is_written,
    in_lists,
]
LAYOUTS = {
    "contiguous": matrix,
    "transposed": lambda: matrix().t().contiguous().t(),
    "with gaps": lambda: torch.stack([matrix(), -matrix()], 2)[..., 1],
}


@pytest.mark.parametrize("function", NATIVE)
def test_writes_become_primitives(function):
    assert_as_eager(function, matrix() + 1, then=[matrix()], native=True, exact=True)


@pytest.mark.parametrize("function", [by_out, empty_views, as_another_dtype])
def test_writes_that_need_a_call(function):
    assert_as_eager(function, matrix() + 1, then=[matrix()], exact=True)


@pytest.mark.parametrize("layout", ["transposed", "with gaps"])
@pytest.mark.parametrize("function", [an_input_is_written_and_returned, a_diagonal_is_filled])
def test_inputs_of_any_layout(function, layout):
    assert_as_eager(function, LAYOUTS[layout](), native=True, exact=True)


@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex64])
@pytest.mark.parametrize("function", [through_a_view, rows_are_swapped, outputs_share_memory])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_dtypes_without_primitives(function, dtype):
    graph = assert_as_eager(function, matrix(dtype), exact=True)
    assert bool(calls(graph)) == (dtype == torch.complex32)


def test_a_read_of_what_was_just_stored_needs_no_scatter():
    graph = optimised(pieces_are_changed_in_place, matrix())
    assert prims.scatter not in [node.op for node in graph.nodes]


def test_an_augmented_assignment_is_one_scatter():
    graph = assert_as_eager(lambda x: next_row(x, 1), matrix(), exact=True)
    assert [node.op for node in graph.nodes].count(prims.scatter) == 1


def test_a_literal_starts_afresh_at_each_run():
    graph = optimised(a_literal_is_written, matrix())
    first, second = (interpret(graph, [matrix()])[0] for _ in range(2))
    assert first.tolist() == second.tolist() == [-3, -1, 1, 3]


def test_an_exit_leaves_the_inputs_as_they_were():
    def function(x, index):
        x.add_(1)
        return x[index]

    graph, x = optimised(function, matrix(), torch.tensor([0])), matrix()
    with pytest.raises(prims.Exit):
        interpret(graph, [x, torch.tensor([3])])
    assert torch.equal(x, matrix())


@pytest.mark.parametrize(
    ("function", "layout", "reason"),
    [
        (lambda x: x[1:, :2].add_(x[:-1, :2]), "contiguous", "the same call reads"),
        (lambda x: x.unfold(1, 2, 1).add_(1), "contiguous", "elements share memory"),
        (lambda x: x.as_strided((4,), (1,)).add_(1), "with gaps", "outside the tensor"),
        (lambda x: aten.as_strided_copy(x[1], (2,), (1,), 0), "contiguous", "whole storage"),
    ],
)
def test_what_has_no_exact_form_is_refused(function, layout, reason):
    with pytest.raises(Unsupported, match=reason):
        optimised(function, LAYOUTS[layout]())


def next_row(x, k):
    x[k] += x[k - 1]


def next_column(x, k):
    x[:, k] += x[:, k - 1]


def itself(x, k):
    x[k] *= x[3]


@pytest.mark.parametrize("function", [next_row, next_column, itself])
def test_positions_that_change_between_calls(function):
    jitted = ostinato.jit(function, strict=True)
    ours, theirs = torch.arange(144.0).view(12, 12), torch.arange(144.0).view(12, 12)
    for k in range(11, 1, -1):
        jitted(ours, k)
        function(theirs, k)
    assert torch.equal(ours, theirs) and jitted.stats.replays >= 5


def test_a_moving_write_that_comes_to_meet_its_source_raises_as_in_eager():
    @ostinato.jit
    def function(x, k):
        x[k : k + 2].add_(x[:2])

    x = torch.ones(12)
    for k in range(10, 1, -1):
        function(x, k)
    assert function.stats.replays
    with pytest.raises(RuntimeError, match="single memory location"):
        function(x, 1)

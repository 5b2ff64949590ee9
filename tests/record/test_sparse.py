"""Sparse tensors are opaque inputs and results, whose shared memory no replay gets wrong."""

import pytest
import torch
from support.same import calls, compare, outcome, replays, runs_eagerly
from torch import nn

import ostinato

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LAYOUTS = [torch.sparse_coo, torch.sparse_csr]
DIAGONAL = torch.arange(3).repeat(2, 1)


def matrix(rows=5, layout=torch.sparse_coo, dtype=torch.float32):
    return (torch.randn(rows, 5) * (torch.rand(rows, 5) < 0.5)).to(dtype).to_sparse(layout=layout)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_recording_serves_any_entries(layout):
    def scenario(wrap):
        f = wrap(lambda a, x: torch.sparse.mm(a, x).relu() / a.shape[0])
        return [f(matrix(layout=layout), torch.randn(5, 2)) for _ in range(10)]

    (wrapper,), _ = compare(scenario)
    assert (wrapper.stats.compiles, wrapper.stats.replays) == (1, 7)


@replays
def test_another_shape_layout_or_dtype_is_noticed(wrap):
    f = wrap(lambda a: a.to_dense().sum() + a.size(0) + a.is_sparse + a.requires_grad)
    others = [matrix(4), matrix(layout=torch.sparse_csr), matrix(dtype=torch.float64)]
    others += [matrix().to_dense(), matrix().requires_grad_()]
    return [f(a) for a in [matrix()] * 5 + others]


@replays
def test_a_held_matrix_is_changed_between_calls(wrap):
    layer = nn.Module()
    layer.register_buffer("edges", matrix())
    f = wrap(lambda x: layer.edges @ x)
    seen = calls(f, (5, 2))
    layer.edges.values().mul_(3)
    seen += calls(f, (5, 2), times=1)
    layer.edges = matrix(3)
    return seen + calls(f, (5, 2), times=1)


@replays
def test_what_python_learns_of_the_parts_is_checked(wrap):
    f = wrap(lambda a, x: x * len(a._values()) + a._nnz() + a.is_coalesced())
    same = matrix()
    loose = torch.sparse_coo_tensor(same.indices(), same.values(), same.shape)
    return [f(a, torch.ones(2)) for a in [same] * 5 + [loose, torch.eye(5).to_sparse()]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("wraps_step", [True, False])
def test_training_through_a_sparse_product(layout, wraps_step):
    def scenario(wrap):
        edges, mix = matrix(layout=layout), nn.Linear(2, 2)
        optimizer = torch.optim.Adam(mix.parameters())

        def loss(x):
            return torch.sparse.mm(edges, mix(x)).square().mean()

        if wraps_step:
            return calls(wrap(lambda x: descend(optimizer, loss(x))), (5, 2)), mix.weight
        f = wrap(loss)
        return [descend(optimizer, f(torch.randn(5, 2))) for _ in range(7)], mix.weight

    (wrapper,), messages = compare(scenario)
    assert wrapper.stats.replays, messages


@replays
def test_training_the_entries_of_a_matrix_that_the_step_makes(wrap):
    weights = nn.Parameter(torch.randn(3))
    optimizer = torch.optim.SGD([weights], lr=0.1)

    def step(x):
        edges = torch.sparse_coo_tensor(DIAGONAL, weights, (3, 3))
        return descend(optimizer, torch.sparse.mm(edges, x).square().sum())

    return calls(wrap(step), (3, 2)), weights


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_gradients_with_a_changing_rate(kind):
    def scenario(wrap):
        table, ids, seen = kind(20, 3, sparse=True), torch.zeros(4, 2, dtype=torch.int64), []
        optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
        f = wrap(lambda ids: descend(optimizer, table(ids).square().sum()))
        for _ in range(10):
            optimizer.param_groups[0]["lr"] *= 0.9
            loss = f(ids.random_(20))
            seen.append((loss, table.weight.grad.to_dense(), table.weight._version))
        return seen, table.weight

    (wrapper,), messages = compare(scenario)
    assert wrapper.stats.replays >= 5, messages


def test_a_sparse_update_does_not_copy_the_table():
    table = nn.Embedding(100_000, 8, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    f = ostinato.jit(lambda ids: descend(optimizer, table(ids).sum()))
    for _ in range(5):
        f(torch.randint(100, (4,)))
    assert f.stats.replays and "add_" not in f.explain() and "_values" not in f.explain()


@replays
def test_a_table_that_is_read_after_its_update(wrap):
    table = torch.zeros(5, 5)
    f = wrap(lambda rows: table.add_(rows, alpha=2).sum())
    return [f(matrix()) for _ in range(7)], table


@replays
def test_an_exit_leaves_the_table_alone(wrap):
    table = torch.zeros(5, 5)

    def update(rows, x):
        table.add_(rows)
        return 1 if x.sum() > 0 else 2

    f = wrap(update)
    return [f(matrix(), torch.tensor(sign)) for sign in [1.0] * 5 + [-1.0]], table


def test_gradients_that_accumulate():
    def scenario(wrap):
        table = nn.Embedding(20, 3, sparse=True)
        f = wrap(lambda ids: table(ids).sum().backward())
        for _ in range(8):
            f(torch.randint(20, (4,)))
        return table.weight.grad.to_dense()

    compare(scenario)


@runs_eagerly("sparse tensor shares")
def test_a_write_to_the_values(wrap):
    edges = matrix()
    return calls(wrap(lambda x: edges.values().mul_(2).sum() * x), 2), edges.to_dense()


@runs_eagerly("sparse tensor shares")
def test_a_write_to_what_it_was_made_from(wrap):
    def fn(x):
        values = x * 2
        made = torch.sparse_coo_tensor(DIAGONAL, values, (3, 3))
        values.add_(1)
        return made.to_dense()

    return calls(wrap(fn), 3)


@replays
def test_a_matrix_made_from_a_clone_keeps_its_values(wrap):
    def fn(x):
        made = torch.sparse_coo_tensor(DIAGONAL, x.clone(), (3, 3))
        x.add_(1)
        return made

    return [made.to_dense() for made in calls(wrap(fn), 3)]


@replays
def test_a_later_input_shares_written_memory(wrap):
    values = torch.ones(3)

    def fn(edges):
        values.add_(1)
        return edges @ torch.ones(3, 1)

    f = wrap(fn)
    held = [torch.ones(3)] * 5 + [values] * 2
    return [f(torch.sparse_coo_tensor(DIAGONAL, each, (3, 3))) for each in held]


@runs_eagerly("sparse tensor shares")
def test_returning_the_values_of_an_input(wrap):
    edges = matrix()
    f = wrap(lambda: edges.values())
    for _ in range(7):
        f().add_(1)
    return edges.to_dense()


@pytest.mark.parametrize(
    "make",
    [
        lambda ids: torch.sparse_coo_tensor(ids[None], torch.ones(2)),
        lambda ids: torch.sparse_csr_tensor(torch.tensor([0, 2]), ids, torch.ones(2)),
    ],
)
def test_a_shape_that_follows_from_the_indices(make):
    def scenario(wrap):
        f = wrap(lambda ids: torch.ones(1) * make(ids).shape[-1])
        return [outcome(f, torch.tensor([0, last])) for last in [3] * 6 + [2, 5]]

    compare(scenario)


@pytest.mark.parametrize("lookups", [1, 2])
@pytest.mark.parametrize("mode", ["sum", "mean", None])
def test_sparse_gradients_of_ragged_batches(mode, lookups):
    def scenario(wrap):
        table = nn.EmbeddingBag(20, 3, mode=mode) if mode else nn.Embedding(20, 3)
        table.sparse, seen = True, []
        optimizer = torch.optim.SGD(table.parameters(), lr=0.01)

        def step(ids, *offsets):
            rows = [table(each, *offsets) for each in (ids, ids // 2)[:lookups]]
            return descend(optimizer, sum(rows).square().sum())

        f = wrap(step)
        for count in range(6, 18):
            offsets = [torch.tensor([0, 2, 2, count // 2])] if mode else []
            seen.append((f(torch.randint(20, (count,)), *offsets), table.weight.grad.to_dense()))
        return seen, table.weight

    (wrapper,), messages = compare(scenario)
    assert wrapper.stats.compiles == 1 and wrapper.stats.replays >= 6, messages


def test_what_python_learns_of_a_sparse_result_of_changing_size():
    def scenario(wrap):
        def fn(x):
            ids = torch.arange(x.shape[0])[None]
            wide = torch.sparse_coo_tensor(ids, x, (20,))
            tight = torch.sparse_coo_tensor(ids, x, x.shape)
            return wide.to_dense() + wide._nnz(), wide._values() * 2, tight.to_dense()

        f = wrap(fn)
        return [f(torch.randn(count)) for count in range(2, 14)]

    compare(scenario)


@replays
def test_bags_that_are_out_of_order_or_of_range(wrap):
    f = wrap(nn.EmbeddingBag(5, 3).requires_grad_(False))
    given = [([1, 2, 3], [0, 1])] * 5 + [
        ([1, 2, 3], [1, 2]),
        ([1, 2, 3], [0, 4]),
        ([1, 5, 3], [0, 1]),
    ]
    return [outcome(f, *map(torch.tensor, pair)) for pair in [*given, ([1, -1, 3], [0, 3])]]


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sparse_result_from_a_block_of_inference_mode(layout):
    def scenario(wrap):
        f = wrap(torch.inference_mode()(lambda a: a * 2))
        results = [f(matrix(layout=layout)) for _ in range(6)]
        with torch.inference_mode():
            return [(result.to_dense(), result.is_inference()) for result in results]

    compare(scenario)

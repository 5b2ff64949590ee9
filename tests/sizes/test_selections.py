"""`jit` with sizes that depend on values, against the same calls in eager."""

import types

import pytest
import torch
import torch.nn.functional as F
from support.same import compare, outcome
from torch import nn

CALLS = 16


def updated(x):
    y = x.clone()
    y[x < 0] *= 0.1
    return y


def twice_over(x):
    y = x[x > 0] - 0.5
    return y[y > 0].exp()


def nonzero_then_written(x):
    places = (x > 0).nonzero()
    x.neg_()
    return places, x[x > 0]


USES = {
    "mask": lambda x: x[x > 0].tanh() * 2,
    "rows": lambda x: x[x[:, 0] > 0].softmax(1).mean(0),
    "columns": lambda x: x.t()[:, x[:, 1] > 0] + 1,
    "with an index": lambda x: x[x[:, 0] > 0, torch.tensor([1])],
    "updated": updated,
    "tied": lambda x: F.mse_loss(x[:, 0][x[:, 1] > 0], x[:, 1][x[:, 1] > 0]),
    "the same twice": lambda x: (x[x > 0] * 2, x[x > 0].sum()),
    "both halves": lambda x: torch.cat([x[x > 0], -x[x <= 0]]),
    "masked_select": lambda x: x.masked_select(x > 0).sum(),
    "broadcast": lambda x: x.masked_select(x[:, :1] > 0) + 1,
    "nonzero": lambda x: x.relu().nonzero() + 1,
    "where": lambda x: x[torch.where(x > 0)] * 3,
    "unique": lambda x: (x * 30).long().unique(return_inverse=True, return_counts=True),
    "unique rows": lambda x: (x * 2).long().unique(dim=0) * 2,
    "repeats": lambda x: x.repeat_interleave((x[:, 0].abs() * 3).long(), dim=0),
    "bincount": lambda x: (x[:, 0].abs() * 100).long().bincount().float().mean(),
    "twice over": twice_over,
    "the count": lambda x: (len(y := x[x > 0]), y.shape, y.sum() / y.numel()),
    "only the count": lambda x: x[x > 0].shape[0] * 2,
    "drawn": lambda x: (F.dropout(x), x[torch.rand(x.shape) < 0.3], torch.randn(2)),
    "draws after": lambda x: F.dropout(x[x > 0]),
    "written before": lambda x: x.add_(0.5)[x > 0],
    "written between": nonzero_then_written,
}


def assert_one_compile(scenario, replays=CALLS - 7):
    (f,), messages = compare(scenario)
    # Two of the first counts may be equal by chance, and are then compiled for.
    assert f.explain().count("It serves every size") == 1 and f.stats.compiles <= 2, f.explain()
    assert f.stats.replays >= replays, f.explain()
    assert not messages
    return f


@pytest.mark.parametrize("use", USES)
def test_one_compile_serves_every_count(use):
    def scenario(wrap):
        f, inputs = wrap(USES[use]), [torch.randn(300, 3) + n / 20 for n in range(CALLS)]
        return [f(x) for x in inputs], inputs

    assert_one_compile(scenario)


@pytest.mark.parametrize("use", ["mask", "rows", "updated", "unique", "twice over", "drawn"])
def test_the_inputs_size_changes_too(use):
    def scenario(wrap):
        f = wrap(USES[use])
        return [f(torch.randn(40 + 7 * n, 3)) for n in range(CALLS)]

    assert_one_compile(scenario)


LOSSES = {
    "by label": lambda out, y: F.cross_entropy(out[y > 0], y[y > 0]),
    "by result": lambda out, y: out[out.argmax(1) != y].square().mean(),
    "masked_select": lambda out, y: out.masked_select(out > 0).mean(),
    "updated": lambda out, y: updated(out).square().mean(),
}


@pytest.mark.parametrize("wraps", ["step", "forward"])
@pytest.mark.parametrize("loss", LOSSES)
def test_training(loss, wraps):
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

        def forward(x, y):
            return LOSSES[loss](model(x), y)

        forward = wrap(forward) if wraps == "forward" else forward

        def step(x, y):
            optimizer.zero_grad()
            (found := forward(x, y)).backward()
            optimizer.step()
            return found.item()

        step = wrap(step) if wraps == "step" else step
        losses = [step(torch.randn(400, 6), torch.randint(4, (400,))) for _ in range(CALLS)]
        return losses, dict(model.state_dict())

    assert_one_compile(scenario)


def first(count):
    return torch.arange(40) < count


COUNTS = [9, 5, 7, 12, 20, 3, 0, 1, 2, 40, 0, 1, 0, 1, 33, 6]


def test_counts_of_zero_and_one_get_recordings_of_their_own():
    def scenario(wrap):
        state = types.SimpleNamespace(seen=0, total=torch.zeros(()))

        @wrap
        def f(x, mask):
            state.total += torch.rand(())
            chosen = x[mask].squeeze()
            state.seen += chosen.numel()
            return chosen

        return [f(torch.randn(40), first(count)) for count in COUNTS], vars(state)

    (f,), _ = compare(scenario)
    assert f.stats.compiles == 3, f.explain()


def test_a_branch_on_a_count_is_assumed():
    def scenario(wrap):
        f = wrap(lambda x, mask: y * 2 if len(y := x[mask]) > x.shape[0] // 4 else y[:3] - 1)
        return [f(torch.randn(40), first(count)) for count in COUNTS * 2]

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 15, f.explain()


def test_a_count_is_compared_with_a_size_that_is_tied():
    def scenario(wrap):
        def f(x, y, mask):
            chosen = x[mask]
            is_most = chosen.shape[0] * 2 > y.shape[0]
            return chosen, x + y, is_most

        f = wrap(f)
        sizes = [(20 + n, count) for n, count in enumerate([3, 4, 5, 6, 7, 8, 25, 4, 26, 3])]
        return [f(torch.ones(n), torch.ones(n), torch.arange(n) < count) for n, count in sizes]

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 3, f.explain()


TIED = {
    "summed": lambda t, x, a, b: t.add_((x[a] + x[b]).sum()),
    "unused": lambda t, x, a, b: (x[a] + x[b]).shape[0],
    "compared": lambda t, x, a, b: x * 2 if len(x[a]) == len(x[b]) else x * 3,
    "assigned": lambda t, x, a, b: x.clone().index_put_((a,), x[b]),
}


@pytest.mark.parametrize("use", TIED)
def test_counts_that_stop_being_equal(use):
    def scenario(wrap):
        f, total, a, b = wrap(TIED[use]), torch.zeros(()), first(0), first(0)
        pairs = [*((n, n) for n in range(2, 12)), (5, 6), (7, 1), (8, 8), (3, 0)]
        masks = ((a.copy_(first(m)), b.copy_(first(n))) for m, n in pairs)
        return [outcome(f, total, torch.randn(40), *each) for each in masks], total

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 6, f.explain()


def test_a_count_that_never_changes_stays_fixed():
    def scenario(wrap):
        def f(x, mask):
            corner = x[first(4)]
            return x[mask], [corner[n] for n in range(len(corner))]

        f = wrap(f)
        return [f(torch.randn(40), first(2 + n)) for n in range(CALLS)]

    assert_one_compile(scenario)


def test_a_probe_checks_its_numbers():
    def scenario(wrap):
        f = wrap(lambda x, n: x[x > 10 // n / 10])
        return [outcome(f, torch.randn(300), n) for n in [*range(1, 14), 0, 5]]

    assert_one_compile(scenario, replays=6)


def test_a_line_that_needs_the_count_is_named():
    def scenario(wrap):
        @wrap
        def f(x, mask):
            chosen = x[mask]
            return [x[n] * 2 for n in range(len(chosen))]

        return [f(torch.randn(40), first(2 + n)) for n in range(30)]

    (f,), (message,) = compare(scenario)
    assert not f.stats.replays
    assert "Python needs the value of a size" in message and "range(len(chosen))" in message


def test_a_long_chain_of_selections_is_refused_at_its_line():
    def scenario(wrap):
        @wrap
        def f(x):
            for _ in range(6):
                x = x[x > x.min()]
            return x

        return [f(torch.arange(200.0).clamp(min=n)) for n in range(30)]

    _, (message,) = compare(scenario)
    assert "too many sizes in a row" in message and "x[x > x.min()]" in message


def test_explain_and_profile_know_the_counts():
    def scenario(wrap):
        f = wrap(USES["mask"])
        return [f(torch.randn(300)) for _ in range(CALLS)]

    f = assert_one_compile(scenario)
    assert "<the size found in line" in f.explain()
    assert "index" in str(f.profile(torch.randn(300)))

"""A view at a changing position can outlive the call, and is then the view that eager gives."""

import types

import pytest
import torch
from support.same import compare, outcome

VIEWS = {
    "window": lambda x, n: [x[n : n + 3]],
    "row from the end": lambda x, n: [x[-n - 1]],
    "two positions": lambda x, n: [x[n, n % 4]],
    "view of a view": lambda x, n: [x[n : n + 2].t()[1:], x[n + 1].unsqueeze(0)],
    "detached": lambda x, n: [x[n].detach()],
    "own counter": lambda x, n: [x.data[n]],
    "computed": lambda x, n: [(x * 2)[n : n + 2]],
    "with its base": lambda x, n: [(y := x + 1)[n], y, y[n : n + 2]],
    "written": lambda x, n: [x[n].add_(1)],
    "read from a tensor": lambda x, n: [x[x[:, 0].argmax()]],
}


def after_a_write(x, views):
    """Return what a write to the first view does to the contents and versions of all."""
    everything = [x, *views]
    before = [tensor._version for tensor in everything]
    views[0].mul_(3)
    bumps = [tensor._version - version for tensor, version in zip(everything, before)]
    layouts = [(view.storage_offset(), view.stride()) for view in views]
    return everything, bumps, layouts, views[0]._is_view(), views[0]._base is x


def assert_one_compile(scenario, replays=8):
    (f,), _ = compare(scenario)
    assert f.stats.compiles == 1, f.explain()
    assert f.stats.replays >= replays, f.explain()


@pytest.mark.parametrize("use", VIEWS)
def test_a_returned_view_needs_one_compile(use):
    def scenario(wrap):
        f, seen = wrap(VIEWS[use]), []
        for n in range(13):
            x = torch.randn(20, 4)[n % 3 :][:16].detach()
            seen.append(after_a_write(x, f(x, n)))
        return seen

    assert_one_compile(scenario)


def test_a_stored_view_follows_a_counter():
    def scenario(wrap):
        state = types.SimpleNamespace(at=0, batch=None, data=torch.randn(60, 2))

        @wrap
        def advance():
            state.batch = state.data[state.at : state.at + 4]
            state.at += 4

        return [advance() or (state.batch, state.batch.storage_offset()) for _ in range(17)]

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 8, f.explain()


def test_a_position_out_of_range_is_eagers():
    def scenario(wrap):
        f, x = wrap(lambda x, n: (x[n : n + 4], x[n])), torch.randn(16)
        return [outcome(f, x, n) for n in [*range(12), 14, 16, -3, -20, 5]]

    assert_one_compile(scenario)


def test_a_view_beside_a_result_with_gradients():
    def scenario(wrap):
        weight, seen = torch.randn(16, 2, requires_grad=True), []
        f = wrap(lambda n: ((y := weight.exp()).sum(), y.detach()[n]))
        for n in range(14):
            loss, row = f(n)
            if n % 2:
                row.zero_()
            seen.append((row, type(outcome(loss.backward)), weight.grad.clone()))
        return seen

    assert_one_compile(scenario)


def test_a_view_of_a_tensor_whose_size_changes():
    def scenario(wrap):
        f = wrap(lambda x, n: x[:, n : n + 2])
        return [f(torch.randn(2 + n, 20), n) for n in range(16)]

    assert_one_compile(scenario)


@pytest.mark.parametrize(
    "view",
    [lambda x, n: x[n].requires_grad_(), lambda x, n: x[n].view(torch.int32)],
    ids=["requires grad", "another dtype"],
)
def test_other_views_keep_their_position(view):
    def scenario(wrap):
        f, x = wrap(view), torch.randn(4, 2)
        return [f(x, n % 3) for n in range(15)]

    compare(scenario)

"""Calls of a trace whose inputs have other strides than the example's, or overlap."""

import pytest
import torch

import ostinato
from ostinato.export.traced_graph import TracedGraph

LAYOUTS = {
    "transposed": lambda: torch.randn(3, 4).t(),
    "sliced": lambda: torch.randn(4, 9)[:, 2:5],
    "expanded": lambda: torch.randn(3).expand(4, 3),
    "one row": lambda: torch.randn(3, 1).t(),
}


def with_itself(x):
    return x.cumsum(1) * 2, x


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_that_has_been_met_is_not_examined_again(layout, monkeypatch):
    traced = ostinato.trace(with_itself, torch.ones(4, 3))
    traced(LAYOUTS[layout]())
    monkeypatch.delattr(TracedGraph, "bind")
    for x in (LAYOUTS[layout](), torch.randn(4, 3), LAYOUTS[layout]()):
        found, itself = traced(x)
        torch.testing.assert_close(found, with_itself(x)[0])
        assert itself is x
    assert traced.stats.replays == 4


def test_it_still_refuses_another_dtype_and_still_trains():
    traced = ostinato.trace(with_itself, torch.ones(4, 3))
    traced(torch.randn(3, 4).t())
    with pytest.raises(ostinato.TraceInputError, match="f64"):
        traced(torch.randn(3, 4).double().t())
    x = torch.randn(3, 4, requires_grad=True)
    traced(x.t())[0].sum().backward()
    assert x.grad.t().tolist() == [[6, 4, 2]] * 4


def update(a, b):
    a.add_(b * 2).mul_(0.5)
    return (a + b).sum()


def test_written_inputs_that_overlap_come_to_be_replayed():
    traced = ostinato.trace(update, (torch.ones(4), torch.ones(4)))
    for start in [2] * 6 + [0, 1, 4, 2]:
        ours = torch.randn(8)
        eagers = ours.clone()
        found = traced(ours[:4], ours[start : start + 4])
        expected = update(eagers[:4], eagers[start : start + 4])
        torch.testing.assert_close((found, ours), (expected, eagers))
    assert traced.stats.replays >= 5 and not traced.stats.eager_calls

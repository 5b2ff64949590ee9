"""Memory from `empty` that C++ fills through its pointer, which no mode sees."""

import pytest
import torch
import torch.nn.functional as F

import ostinato


def test_lengths_that_cpp_makes_from_a_list_are_constants():
    def loss(scores, labels):
        return F.ctc_loss(scores, labels, (9, 9), (4, 3))

    jitted = ostinato.jit(loss)
    for _ in range(5):
        given = torch.randn(9, 2, 5).log_softmax(2), torch.randint(1, 5, (2, 4))
        assert jitted(*given) == loss(*given)
    assert jitted.stats.replays


def test_a_tensor_that_other_cpp_fills_is_not_taken_for_empty():
    def loss(scores, labels):
        return torch.ops.aten.ctc_loss.IntList(scores, labels, (9, 9), (4, 3))

    jitted = ostinato.jit(loss)
    with pytest.warns(ostinato.EagerWarning, match="fills a new tensor"):
        for _ in range(5):
            given = torch.randn(9, 2, 5).log_softmax(2), torch.randint(1, 5, (2, 4))
            assert jitted(*given) == loss(*given)


def test_an_empty_tensor_that_operators_fill_is_replayed():
    @ostinato.jit(strict=True)
    def stacked(x):
        both = x.new_empty(2, 3)
        both[0], both[1] = x, -x
        return torch.mul(both, 2, out=torch.empty(2, 3))

    for _ in range(5):
        x = torch.randn(3)
        assert torch.equal(stacked(x), torch.stack([2 * x, -2 * x]))
    assert stacked.stats.replays

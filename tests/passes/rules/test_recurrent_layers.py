"""A trace keeps a recurrent layer whole, and runs it natively at any length."""

import pytest
import torch
from support.traces import traced
from torch import nn
from torch.testing import assert_close

import ostinato

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True, dropout=0.5),
    "gru": lambda: nn.GRU(3, 5, bias=False),
    "rnn_tanh": lambda: nn.RNN(3, 5, 2).double(),
    "rnn_relu": lambda: nn.RNN(3, 5, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_layer_is_native(name):
    layer = LAYERS[name]().eval()
    dtype = layer.weight_hh_l0.dtype
    frozen = ostinato.freeze(traced(layer, torch.randn(4, 2, 3, dtype=dtype)))
    for sizes in [(4, 2), (7, 9), (1, 1)][: 3 if name == "gru" else 2]:
        x = torch.randn(*sizes, 3, dtype=dtype)
        assert_close(frozen(x), layer(x))
    assert "0 ATen calls" in frozen.explain() and not frozen.stats.eager_calls


@torch.no_grad()
def test_given_states_are_used_and_their_sizes_tested():
    layer = nn.LSTM(3, 5, 2).eval()
    x, states = torch.randn(4, 2, 3), (torch.randn(2, 2, 5), torch.randn(2, 2, 5))
    trace = traced(layer, x, states)
    assert_close(trace(x, states), layer(x, states))
    with pytest.raises(RuntimeError):
        trace(torch.randn(4, 6, 3), states)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{"proj_size": 2}, {"dropout": 0.5}])
@torch.no_grad()
def test_a_layer_that_is_left_to_torch(options):
    layer, x = nn.LSTM(3, 5, 2, **options), torch.randn(4, 2, 3)
    trace, found = traced(layer, x), []
    for each in (trace, layer):
        torch.manual_seed(0)
        found.append(each(x))
    assert_close(*found)

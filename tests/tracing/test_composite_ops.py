import pytest
import torch
import torch.nn.functional as F
from support.traces import assert_same, needs_symbolic_attention, reloaded, traced
from torch import nn
from torch.nn.utils import rnn

from ostinato import TraceInputError, TracerWarning, trace


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True, dropout=0.5),
        nn.GRU(4, 3),
        nn.RNN(4, 3, nonlinearity="relu"),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_recurrent_layer_takes_any_batch_and_length(layer):
    made = reloaded(traced(layer, torch.randn(2, 3, 4), check_inputs=[torch.randn(1, 1, 4)]))
    with torch.no_grad():
        assert_same(made, layer, torch.randn(5, 7, 4))


def test_a_loaded_view_of_a_result_with_the_batch_first():
    layer = nn.GRU(4, 3, batch_first=True).requires_grad_(False)

    def rows(x):
        return layer(x)[0].flatten(0, 1) * 2

    with torch.no_grad():
        assert_same(reloaded(traced(rows, torch.randn(1, 3, 4))), rows, torch.randn(5, 7, 4))


def test_packed_sequences_take_any_lengths():
    layer = nn.GRU(4, 3, batch_first=True).requires_grad_(False)

    def encode(x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(layer(packed)[0], batch_first=True)

    with pytest.warns(TracerWarning):  # The layer reads the batch size out of a tensor.
        made = trace(encode, (torch.randn(3, 5, 4), torch.tensor([2, 5, 3])))
    assert_same(reloaded(made), encode, torch.randn(3, 8, 4), torch.tensor([6, 1, 6]))


def test_interpolation_stays_one_operator():
    def resized(x):
        return F.interpolate(F.interpolate(x, scale_factor=2, mode="bilinear"), size=x.shape[2:])

    made = traced(resized, torch.randn(2, 3, 4, 5))
    assert len(made.graph.nodes) == 2
    assert_same(made, resized, torch.randn(1, 2, 7, 3))


def test_a_write_through_a_position_still_reaches_its_tensor():
    def bump(x, at):
        x[at].add_(1)
        return x * 2

    with pytest.warns(TracerWarning, match="value goes from a tensor"):
        made = trace(bump, (torch.zeros(3, 2), torch.tensor(1)))
    assert_same(made, bump, torch.randn(4, 2), torch.tensor(1))
    with pytest.raises(TraceInputError):
        made(torch.zeros(3, 2), torch.tensor(2))


@needs_symbolic_attention
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_transformer_gives_eagers_rows_for_any_padding_in_either_grad_mode():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8)).eval()
    nn.init.normal_(model.norm.bias)

    def encode(x, padding):
        return model(x, src_key_padding_mask=padding)

    made = traced(encode, torch.randn(2, 3, 8), torch.zeros(2, 3, dtype=torch.bool))
    at_the_end, loaded = torch.arange(5) > torch.arange(3)[:, None], reloaded(made)
    for padding in (at_the_end, at_the_end.flip(1)):
        for mode in (torch.enable_grad, torch.no_grad):
            with mode():
                assert_same(loaded, encode, torch.randn(3, 5, 8), padding)

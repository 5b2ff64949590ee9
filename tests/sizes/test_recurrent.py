"""Recurrent layers under `jit`, against the same calls in eager."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from support.same import compare, outcome
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 32, batch_first=True),
    "deep lstm": lambda: nn.LSTM(5, 19, 2, dropout=0.3, bidirectional=True),
    "gru": lambda: nn.GRU(5, 12, bias=False, bidirectional=True, batch_first=True),
    "tanh": lambda: nn.RNN(5, 3, 2),
    "relu": lambda: nn.RNN(5, 9, nonlinearity="relu").double(),
}
SIZES = {
    "two sizes": [(3, 2)] + [(6, 7)] * 6,
    "one size": [(7, n) for n in (5, 9, 3, 14, 8, 2, 6, 13)],
    "both sizes": [(n + 1, 20 - n) for n in (5, 9, 3, 14, 8, 1, 6, 18)],
}


def parts(result):
    output, last = result
    return [output, *(last if isinstance(last, tuple) else [last])]


def loss_of(result):
    return sum((part + 1).square().mean() for part in parts(result))


def assert_native(f, *args, replays=3):
    text = f.explain()
    assert f.stats.compiles <= 2 and f.stats.replays >= replays, text
    assert "ostinato.recur" not in text and "recurrence" in str(f.profile(*args)), text


@pytest.mark.parametrize(
    ("layer", "sizes"),
    [*((name, "one size") for name in LAYERS), ("lstm", "both sizes"), ("gru", "two sizes")],
)
def test_a_training_step(layer, sizes):
    def scenario(wrap):
        model = LAYERS[layer]()
        optimizer, dtype = torch.optim.SGD(model.parameters(), 0.1), model.weight_hh_l0.dtype

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss_of(result := model(x)).backward()
            optimizer.step()
            return [part.detach() for part in parts(result)]

        found = [step(torch.randn(*each, 5, dtype=dtype)) for each in SIZES[sizes]]
        return found, [part.stride() for each in found for part in each], dict(model.state_dict())

    (f,), messages = compare(scenario)
    assert not messages
    assert_native(f, torch.randn(*SIZES[sizes][-1], 5, dtype=LAYERS[layer]().weight_hh_l0.dtype))


@pytest.mark.parametrize("sizes", ["two sizes", "both sizes"])
def test_gradients_flow_out_of_the_call(sizes):
    def scenario(wrap):
        model, found = nn.LSTM(5, 10), []
        f = wrap(model)
        for n, (steps, batch) in enumerate(SIZES[sizes]):
            x = torch.randn(steps, batch, 5, requires_grad=True)
            first = tuple(torch.randn(1, batch, 10, requires_grad=True) for _ in range(2))
            loss = parts(f(x, first))[n % 3].square().sum()
            found.append(torch.autograd.grad(loss, [x, *first, *model.parameters()]))
        return found

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 3, f.explain()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("wraps", ["step", "forward", "checkpoint"])
def test_second_derivatives(kind, wraps):
    def scenario(wrap):
        model = kind(3, 4).double()

        def forward(x):
            return checkpoint(model, x, use_reentrant=False) if wraps == "checkpoint" else model(x)

        forward = forward if wraps == "step" else wrap(forward)

        def step(x):
            (grad,) = torch.autograd.grad(loss_of(forward(x)), x, create_graph=True)
            return torch.autograd.grad(grad.square().sum() * 1e4, [x, *model.parameters()])

        step = wrap(step) if wraps == "step" else step
        return [step(torch.randn(n, 2, 3).double().requires_grad_()) for n in (3, *[2] * 6)]

    (f,), _ = compare(scenario)
    assert f.stats.replays, f.explain()


def test_values_that_are_not_finite_stay_in_their_sequences():
    def scenario(wrap):
        f, x = wrap(nn.GRU(5, 16).requires_grad_(False)), torch.randn(4, 8, 5)
        x[1, 0, 0], x[2, 3, 1] = torch.nan, torch.inf
        return [f(x[:n]) for n in (3, *[4] * 5)]

    (f,), _ = compare(scenario)
    assert_native(f, torch.randn(4, 8, 5), replays=2)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_other_forms_are_left_to_torch():
    def scenario(wrap):
        projected, gru = nn.LSTM(5, 6, proj_size=2), nn.GRU(5, 4)

        def tangent(x):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(gru(forward_ad.make_dual(x, x))[0]).tangent

        def misfit(x):
            settings = True, 1, 0.0, False, False, False
            return torch.gru(x, torch.zeros(1, 2, 5), [*gru.parameters()], *settings)

        wrapped = map(wrap, (projected, tangent, misfit))
        return [outcome(f, torch.randn(n, 2, 5)) for f in wrapped for n in (2, 3, 3, 3)]

    compare(scenario)


def padded_batch(steps, batch=7):
    return torch.randn(batch, steps, 5), torch.randint(1, steps + 1, (batch,))


@pytest.mark.parametrize(
    "layer",
    ["gru", *(pytest.param(name, marks=pytest.mark.slow) for name in ("lstm", "deep lstm"))],
)
def test_a_training_step_on_packed_sequences(layer):
    def scenario(wrap):
        model = LAYERS[layer]()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x, lengths):
            optimizer.zero_grad()
            x = x.detach().requires_grad_()
            packed, last = model(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
            total = x.shape[1] + 1 if layer == "gru" else None
            output, lengths = pad_packed_sequence(packed, layer != "lstm", 0.5, total)
            loss_of((output, last)).backward()
            optimizer.step()
            found = [*parts((output, last)), x.grad, lengths, packed.data, packed.batch_sizes]
            return [part.detach() for part in found]

        found = [step(*padded_batch(steps)) for steps in (5, 9, 3, 14, 8, 4, 6, 13, 20)]
        return found, [part.stride() for each in found for part in each], dict(model.state_dict())

    (f,), messages = compare(scenario)
    assert not messages
    assert_native(f, *padded_batch(10))


@pytest.mark.slow
def test_gradients_flow_out_of_a_layer_that_is_given_packed_sequences():
    def scenario(wrap):
        model, found = nn.GRU(5, 4, bidirectional=True), []
        f = wrap(model)
        for steps in (5, 9, 4, 14, 8, 6, 7, 11):
            x, lengths = padded_batch(steps)
            packed, last = f(pack_padded_sequence(x.requires_grad_(), lengths, True, False))
            loss = loss_of((packed.data, last))
            grads = torch.autograd.grad(loss, [x, *model.parameters()], create_graph=steps == 7)
            found += [[each.detach() for each in grads]]
            if steps == 7:
                found += torch.autograd.grad(grads[0].square().sum() * 1e4, [*model.parameters()])
        return found

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 3, f.explain()


def test_lengths_that_cannot_be_packed_give_eagers_outcome():
    def scenario(wrap):
        model = nn.GRU(5, 4).requires_grad_(False)
        f = wrap(lambda x, lengths: model(pack_padded_sequence(x, lengths, True))[1])
        valid = [[n, n - 1, 2] for n in (4, 6, 5, 7, 3, 8)]
        lengths = [*valid, [3, 5, 2], [4, 2, 0], [3, 3], [1, 1, 1], [8, 8, 8]]
        return [outcome(f, torch.randn(3, 8, 5), torch.tensor(each)) for each in lengths]

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 2, f.explain()


@pytest.mark.slow
def test_a_weight_that_exceeds_the_cache():
    batch = 6 * torch.get_num_threads() + 7

    def scenario(wrap):
        model = nn.LSTM(5, 320)

        @wrap
        def gradient(x):
            model.zero_grad()
            loss_of(model(x)).backward()
            return model.weight_hh_l0.grad * 1e3

        return [gradient(torch.randn(n, batch, 5)) for n in (2, 3, 4, 5, 2, 3, 4)]

    (f,), _ = compare(scenario)
    assert_native(f, torch.randn(3, batch, 5))

"""The pass that keeps chains of convolutions channels-last."""

import pytest
import torch
import torch.nn.functional as F
from support.changing import assert_native_at
from support.optimised import assert_as_eager, optimised
from support.product_checks import assert_native_as_eager, steps, whole, with_gradients

from ostinato.ir.windows import is_channels_last
from ostinato.passes import channels_last
from ostinato.plan import make_plan


def layouts(fn, *tensors):
    """Whether each convolution's result is channels-last."""
    nodes = optimised(fn, *tensors).nodes
    return [is_channels_last(n.result.type) for n in nodes if "convolution" in str(n.op)]


def chain_with(middle):
    def chain(image, first, second):
        return F.conv2d(middle(F.conv2d(image, first, padding=1)), second, padding=1).sum((2, 3))

    return chain


def tensors():
    return whole(2, 3, 6, 7), whole(16, 3, 3, 3), whole(16, 16, 3, 3)


MIDDLES = {
    "in place": lambda x: x.relu_().add_(1),
    "gated": lambda x: x * (x.amax((2, 3), keepdim=True) > 9),
    "pooled": lambda x: F.avg_pool2d(x, 2),
    "joined": lambda x: torch.cat([x, -x], 2),
    "padded": lambda x: F.pad(x, (0, 1, 2, 0)),
    "padded with ones": lambda x: F.pad(x, (0, 1), value=1),
    "cropped": lambda x: F.pad(x, (-1, 1)),
    "enlarged": lambda x: F.interpolate(x, scale_factor=2),
}


@pytest.mark.parametrize("case", MIDDLES)
def test_the_layout_is_carried_between_convolutions(case):
    chain = chain_with(MIDDLES[case])
    assert layouts(chain, *tensors()) == [True, True]
    assert_as_eager(chain, *tensors())
    assert_native_as_eager(chain, *tensors())


def test_padding_with_zeros_is_part_of_the_convolution():
    assert steps(chain_with(MIDDLES["padded"]), *tensors())[:2] == ["Convolution"] * 2


def test_what_is_outside_a_chain_sees_the_strides_of_eager(monkeypatch):
    monkeypatch.setattr(channels_last, "_CROSSING", 0)

    def taken(image, first, second, state):
        hidden = F.conv2d(image, first)
        state.copy_(hidden)
        seen = hidden, hidden[:, 1], hidden.view(2, -1).cumsum(1), F.dropout(hidden)
        return *seen, F.conv2d(hidden.relu(), second, padding=1)

    given = whole(2, 3, 6, 7), whole(64, 3, 3, 3), whole(64, 64, 3, 3), whole(2, 64, 4, 5)
    assert layouts(taken, *given) == [True, True]
    assert_as_eager(taken, *given)


def test_a_lone_convolution_and_a_chain_of_few_channels_keep_their_layout():
    assert layouts(F.conv2d, whole(2, 64, 6, 7), whole(64, 64, 3, 3)) == [False]
    thin = whole(2, 4, 6, 7), whole(4, 4, 3, 3), whole(4, 4, 3, 3)
    assert layouts(chain_with(torch.relu), *thin) == [False, False]


def test_a_training_step_is_channels_last_in_both_directions():
    def layers(image, first, second, gain):
        hidden = F.batch_norm(F.conv2d(image, first, padding=1), None, None, gain, training=True)
        return F.conv2d(F.max_pool2d(hidden.relu(), 2), second, stride=2).mean((2, 3))

    sizes = (8, 3, 24, 24), (16, 3, 3, 3), (8, 16, 2, 2), (16,)
    image, *weights = (torch.randn(each, dtype=torch.float64) for each in sizes)
    given = torch.randn(8, 8).double(), image, *(each.requires_grad_() for each in weights)
    forms = [
        getattr(step, "form", None)
        for step in make_plan(optimised(with_gradients(layers), *given)).steps
    ]
    assert {getattr(form, "channels_last", True) for form in forms} == {True}
    assert_native_as_eager(with_gradients(layers), *given, exact=False)


def test_a_symbolic_batch_keeps_the_layout():
    image, *weights = (each / 4 for each in tensors())
    chain = chain_with(lambda x: F.max_pool2d(F.avg_pool2d(x, 3, 1, 1), 2))
    batches = [(count,) for count in (2, 5, 3, 4, 7, 6)]
    assert_native_at(chain, lambda n: (torch.randn(n, *image.shape[1:]), *weights), batches)

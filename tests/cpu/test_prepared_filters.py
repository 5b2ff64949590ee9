"""Convolution by the filters of a frozen trace, which are packed or transformed once."""

import math

import pytest
import torch
from support.product_checks import whole
from support.targets import using_isa
from torch import nn

import ostinato
from ostinato.cpu import kernels
from ostinato.plan.forms import Convolution


@pytest.fixture
def forms(monkeypatch):
    """The convolutions that get kernels."""
    found, prepare = [], kernels._PREPARERS[Convolution]

    def noted(step):
        found.append((step := prepare(step)).form)
        return step

    monkeypatch.setitem(kernels._PREPARERS, Convolution, noted)
    return found


def with_whole_weights(*layers):
    model = nn.Sequential(*layers).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(torch.randint(2, weight.shape) * 2 - 1)
    return model


def assert_as_eager(frozen, model, image):
    expected = model(image)
    torch.testing.assert_close(frozen(image), expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(
    ("isa", "layout", "dynamic"),
    [("avx2", torch.contiguous_format, {0: [0]}), ("avx512", torch.channels_last, False)],
)
def test_each_kind_of_filter(forms, isa, layout, dynamic):
    model = with_whole_weights(
        nn.Conv2d(3, 70, 3, 2, 1),
        nn.Hardtanh(-2, 2),
        nn.Conv2d(70, 90, 3, padding=1),
        nn.Hardtanh(-2, 2),
        nn.Conv2d(90, 90, 3, padding=1, groups=90),
        nn.Conv2d(90, 42, 3, 2, groups=2),
    )
    model[2].weight[40, 69, 1, 1] = 0  # This panel is summed directly.
    model.to(memory_format=layout)
    with using_isa(isa):
        frozen = ostinato.freeze(ostinato.trace(model, whole(2, 3, 21, 19), dynamic=dynamic))
        forms.clear()
        for batch in (2, 5) if dynamic else (2,):
            assert_as_eager(frozen, model, whole(batch, 3, 21, 19))
    assert [form.prepared for form in forms] == [True, True, False, True]
    assert all(form.channels_last for form in forms)


def test_transposed_filters_in_several_layers(forms):
    model = with_whole_weights(nn.ConvTranspose2d(530, 20, 3, padding=1))
    image = whole(1, 530, 9, 10)
    assert_as_eager(ostinato.freeze(ostinato.trace(model, image, dynamic=False)), model, image)
    assert forms[-1].prepared


def test_an_infinite_filter_beside_padding_gives_what_eager_gives():
    model = with_whole_weights(nn.Conv2d(16, 16, 3, 2, 1))
    model[0].weight[3, 2, 0, 0], image = math.inf, torch.ones(1, 16, 6, 6)
    frozen = ostinato.freeze(ostinato.trace(model, image, dynamic=False))
    torch.testing.assert_close(frozen(image), model(image), equal_nan=True)

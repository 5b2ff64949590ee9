"""3x3 convolution by Winograd's transform."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from support.product_checks import (
    assert_native_as_eager,
    compiled,
    every_target,
    run_guarded,
    whole,
    with_gradients,
)

from ostinato.cpu.conv import winograd


@pytest.fixture(autouse=True)
def transformed(monkeypatch):
    """Each test must choose the transform, which is made to pay at any size that it can handle."""
    asked = []
    monkeypatch.setattr(winograd, "_saves_time", lambda form, target: not asked.append(form))
    yield
    assert asked


def nonzero(*sizes, dtype=torch.float32):
    """Whole numbers with no zero, which would keep filters from the transform."""
    numbers = whole(*sizes, dtype=dtype)
    return numbers.masked_fill(numbers == 0, 4)


def convolve(**settings):
    return functools.partial(F.conv2d, **settings)


@every_target
def test_odd_sizes_at_each_width(isa, dtype):
    for taps in (nonzero, whole):
        tensors = whole(3, 19, 7, 9, dtype=dtype), taps(37, 19, 3, 3, dtype=dtype)
        assert_native_as_eager(convolve(padding=1), *tensors, isa=isa)


CASES = {
    "bands and layers": ((1, 150, 23, 21), (40, 150, 3, 3), {"padding": 1}),
    "ragged blocks of images": ((13, 16, 6, 8), (16, 16, 3, 3), {"padding": 1}),
    "no padding": ((2, 17, 9, 5), (5, 17, 3, 3), {}),
    "wide padding": ((2, 16, 3, 2), (9, 16, 3, 3), {"padding": (4, 3)}),
    "one pixel": ((5, 16, 1, 1), (18, 16, 3, 3), {"padding": 1}),
    "a long row": ((1, 16, 3, 211), (8, 16, 3, 3), {"padding": 1}),
    "grouped": ((2, 36, 6, 6), (22, 18, 3, 3), {"groups": 2, "padding": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_whole_numbers_are_exact(case):
    for taps in (nonzero, whole):
        image, weight, settings = CASES[case]
        assert_native_as_eager(convolve(**settings), whole(*image), taps(*weight))


@pytest.mark.parametrize("padding", [0, 1, 4])
def test_the_gradient_of_the_image(padding):
    for taps in (nonzero, whole):
        gradient = whole(2, 20, 3 + 2 * padding, 4 + 2 * padding)
        tensors = whole(2, 11, 5, 6).requires_grad_(), taps(20, 11, 3, 3)
        assert_native_as_eager(with_gradients(convolve(padding=padding)), gradient, *tensors)


def test_channels_last():
    image = whole(2, 21, 7, 6).contiguous(memory_format=torch.channels_last)
    assert_native_as_eager(convolve(padding=1), image, nonzero(19, 21, 3, 3), whole(19))


def test_what_is_not_finite_is_as_in_a_direct_sum():
    for taps in (nonzero, whole):
        image, weight = torch.zeros(4, 70, 6, 7), taps(20, 70, 3, 3)
        image[0] = whole(70, 6, 7)
        image[1:, 66, 2, 3] = torch.tensor([math.inf, math.nan, 2.0**126])
        assert_native_as_eager(convolve(padding=1), image, weight)


def test_it_is_as_accurate_as_a_direct_sum():
    image, weight = torch.randn(1, 128, 12, 12) + 1, torch.randn(32, 128, 3, 3)
    exact = F.conv2d(image.double(), weight.double(), padding=1)
    (found,) = run_guarded(convolve(padding=1), image, weight)
    eager = F.conv2d(image, weight, padding=1)
    assert (found - exact).std() < 2 * (eager - exact).std()


def test_a_zero_tap_hides_its_pixel_to_the_bit():
    for marker in (0.5, -1e9, torch.finfo(torch.float32).min):
        image, weight = torch.randn(2, 70, 8, 9), torch.randn(20, 70, 3, 3)
        native = compiled(convolve(padding=1), image, weight)
        for channels in (slice(None), slice(69, None)):  # The filters change after compiling.
            masked = weight.clone()
            masked[:, channels, 1, 1:] = masked[:, channels, 2] = 0
            for pixel in range(8 * 9):
                other = image.clone()
                other.flatten(2)[:, channels, pixel:] = marker
                before, after = (native(x, masked)[0].flatten(2) for x in (image, other))
                assert torch.equal(before[..., : pixel + 1], after[..., : pixel + 1])


def test_no_gradient_reaches_a_hidden_pixel():
    image, weight = torch.randn(1, 16, 8, 8, requires_grad=True), torch.randn(16, 16, 3, 3)
    weight[:, :, 1, 1:] = weight[:, :, 2] = 0
    gradient = torch.zeros_like(image)
    gradient[:, :, 4, 3] = torch.randn(16)
    _, found = run_guarded(with_gradients(convolve(padding=1)), gradient, image, weight)
    assert torch.equal(found[0, :, 3:6, 2:5] != 0, weight[0] != 0)


def test_pixels_outside_a_window_change_no_bit_of_it():
    for marker in (0.0, 1e9, math.inf, math.nan):
        image, weight = torch.randn(1, 20, 9, 9), torch.randn(16, 20, 3, 3)
        native, other = compiled(convolve(padding=1), image, weight), image.clone()
        other[:, :, 4:] = marker
        assert torch.equal(native(image, weight)[0][:, :, :3], native(other, weight)[0][:, :, :3])


def test_point_sources_keep_the_sign_of_their_taps():
    for taps in (torch.relu, lambda weight: (8 * weight).exp()):
        # No other file has these sizes, whose kernel could then come from the cache.
        image = torch.rand(2, 32, 18, 16) * (torch.rand(2, 32, 18, 16) < 0.003)
        weight = taps(torch.randn(32, 32, 3, 3))
        (found,) = run_guarded(convolve(padding=1), image, weight)
        torch.testing.assert_close(found, F.conv2d(image, weight, padding=1), rtol=2e-4, atol=0)

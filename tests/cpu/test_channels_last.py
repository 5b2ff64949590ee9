"""Convolution and pooling with vectors along the channels."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.product_checks import (
    assert_native_as_eager,
    compiled,
    every_target,
    whole,
    with_gradients,
)

from ostinato.cpu import target
from ostinato.ir.prims import Exit


def last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


# The image's sizes, the weight's, and the settings.
CASES = {
    "one by one": ((3, 9, 5, 7), (42, 9, 1, 1), {}),
    "padded": ((2, 5, 9, 11), (19, 5, 3, 2), {"padding": (1, 2), "dilation": (2, 1)}),
    "strided groups": ((2, 8, 9, 8), (10, 4, 3, 3), {"stride": 2, "padding": 1, "groups": 2}),
    "blocks and layers": ((1, 70, 30, 21), (90, 70, 5, 3), {"padding": 1}),
    "shallow": ((23, 19, 9, 17), (43, 19, 1, 1), {}),
    "stem": ((1, 3, 99, 130), (40, 3, 3, 3), {"padding": 1, "stride": 2}),
    "depthwise, long rows": ((1, 256, 4, 15), (256, 1, 2, 13), {"groups": 256, "padding": 3}),
    "depthwise": ((2, 19, 9, 11), (19, 1, 3, 3), {"groups": 19, "padding": 1}),
    "depthwise by steps": ((2, 5, 10, 21), (5, 1, 5, 4), {"groups": 5, "padding": 2, "stride": 2}),
}


def check_convolution(image, weight, settings, isa="avx2", dtype=torch.float32):
    convolve = functools.partial(F.conv2d, **settings)
    tensors = [last(whole(*sizes, dtype=dtype)) for sizes in (image, weight)]
    tensors = [each.requires_grad_() for each in (*tensors, whole(weight[0], dtype=dtype))]
    gradient = last(whole(*convolve(*tensors).shape, dtype=dtype))
    assert_native_as_eager(with_gradients(convolve), gradient, *tensors, isa=isa)


@pytest.mark.parametrize("case", CASES)
def test_convolution_and_its_gradients(case):
    check_convolution(*CASES[case])


@every_target
def test_convolution_at_each_width(isa, dtype):
    for case in ("padded", "depthwise"):
        check_convolution(*CASES[case], isa, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200))
def test_random_convolutions(seed):
    pick = random.Random(seed).choice
    transposed, dtype = pick([False, False, True]), pick([torch.float32, torch.float32, float])
    taps, stride, padding, dilation, extra = (
        [pick(choices) for _ in range(2)]
        for choices in ([1, 2, 3, 3, 3, 5], [1, 1, 2], [0, 1, 3], [1, 1, 2], [2, 3, 6, 13, 30])
    )
    dilation = [1 if step > 1 else each for step, each in zip(stride, dilation)]
    pixels = [(k - 1) * d + 1 + n for k, d, n in zip(taps, dilation, extra)]
    if transposed:
        padding = [min(pad, (k - 1) // 2) for pad, k in zip(padding, taps)]
    mixed = pick([1, 1, 3]), pick([4, 17, 70]), pick([4, 16, 19, 50])
    groups, channels, filters = pick([mixed, mixed, (pick([4, 9, 24]), 1, 1)])
    image = last(whole(pick([1, 2, 5]), groups * channels, *pixels, dtype=dtype))
    rows = (groups * channels, filters) if transposed else (groups * filters, channels)
    weight = whole(*rows, *taps, dtype=dtype)

    def convolve(image, weight):
        settings = stride, padding, dilation, transposed, [0, 0], groups
        return torch.convolution(image, weight, None, *settings)

    tensors = image.requires_grad_(), weight.requires_grad_()
    gradient = last(whole(*convolve(*tensors).shape, dtype=dtype))
    assert_native_as_eager(with_gradients(convolve), gradient, *tensors, isa=pick(target.ISAS))


@pytest.mark.parametrize("case", ["padded", "stem", "depthwise"])
def test_padding_is_never_multiplied_by_what_is_not_finite(case):
    image, weight, settings = CASES[case]
    convolve = functools.partial(F.conv2d, **settings)
    image, weight = last(whole(*image)), whole(*weight).requires_grad_()
    gradient = last(whole(*convolve(image, weight).shape))
    native = compiled(with_gradients(convolve), gradient, image, weight)

    def spoilt(tensor):
        copy = tensor.detach().clone()
        copy[-1, -1, 0, 0] = math.inf
        return copy

    with pytest.raises(Exit):
        native(gradient, image, spoilt(weight))
    with pytest.raises(Exit):
        native(spoilt(gradient), image, weight)
    image[0, 0, 0, 0] = math.nan
    assert_native_as_eager(convolve, image, weight.detach())


def with_settings(pool, *settings, **named):
    return lambda image: pool(image, *settings, **named)


POOLS = {
    "max": with_settings(F.max_pool2d, 3, 2, 1),
    "max, dilated": with_settings(F.max_pool2d, 3, 3, 1, 2, ceil_mode=True),
    "adaptive max": with_settings(F.adaptive_max_pool2d, (4, 3)),
    "global max": with_settings(F.adaptive_max_pool2d, 1),
    "mean": with_settings(F.avg_pool2d, 3, 2, 1, ceil_mode=True),
    "mean without padding": with_settings(F.avg_pool2d, (5, 4), 1, 2, count_include_pad=False),
    "mean with gaps": with_settings(F.avg_pool2d, 2, 3, 1, divisor_override=3),
    "adaptive mean": with_settings(F.adaptive_avg_pool2d, (4, 13)),
}


def check_pool(pool, channels, isa="avx2", dtype=torch.float32):
    image = last(whole(2, channels, 9, 10, dtype=dtype))
    image[0, 0] = -math.inf
    image[0, 1][image[0, 1] == 0] = math.nan
    gradient = whole(*pool(image).shape, dtype=dtype)
    tensors = gradient, image.requires_grad_()
    assert_native_as_eager(with_gradients(pool), *tensors, isa=isa, exact=False)


@pytest.mark.parametrize("case", POOLS)
def test_pooling_and_its_gradient(case):
    check_pool(POOLS[case], 19)


@every_target
def test_pooling_at_each_width(isa, dtype):
    check_pool(POOLS["max"], 32, isa, dtype)
    check_pool(POOLS["mean"], 3, isa, dtype)

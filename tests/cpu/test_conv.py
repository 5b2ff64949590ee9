"""Convolution and max pooling, forward and backward."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from product_checks import assert_native_as_eager, every_target, steps, whole, with_gradients

# The image's sizes, the weight's, and the settings.
CONVOLUTIONS = {
    "same": ((3, 5, 9, 11), (7, 5, 3, 3), {"padding": 1}),
    "valid": ((2, 3, 8, 21), (18, 3, 3, 5), {}),
    "one by one": ((2, 9, 5, 7), (10, 9, 1, 1), {}),
    "dilated": ((1, 4, 12, 10), (6, 4, 2, 3), {"dilation": (3, 2), "padding": (1, 4)}),
    "grouped": ((4, 8, 6, 6), (10, 4, 3, 3), {"groups": 2, "padding": 1}),
    "a long line": ((2, 3, 50), (5, 3, 9), {"padding": 2}),
    "wider than the image": ((1, 2, 4, 3), (4, 2, 5, 5), {"padding": 3}),
}
STRIDED = {
    "stem": ((1, 3, 20, 32), (8, 3, 7, 7), {"stride": 2, "padding": 3}),
    "ragged rows": ((2, 4, 9, 39), (9, 4, 3, 3), {"stride": 2, "padding": 1}),
    "shortcut": ((1, 6, 14, 14), (12, 6, 1, 1), {"stride": 2}),
    "patches": ((2, 3, 16, 20), (5, 3, 4, 4), {"stride": 4}),
}


def check_convolution(image, weight, settings, isa="avx2", dtype=torch.float32):
    convolve = functools.partial(F.conv2d if len(image) == 4 else F.conv1d, **settings)
    tensors = [whole(*sizes, dtype=dtype).requires_grad_() for sizes in (image, weight, weight[:1])]
    tensors[0].requires_grad_("stride" not in settings)
    gradient = whole(*convolve(*tensors).shape, dtype=dtype)
    assert_native_as_eager(with_gradients(convolve), gradient, *tensors, isa=isa)


@pytest.mark.parametrize("case", CONVOLUTIONS | STRIDED)
def test_convolution_and_its_gradients(case):
    check_convolution(*(CONVOLUTIONS | STRIDED)[case])


@every_target
def test_convolution_at_each_width(isa, dtype):
    check_convolution(*CONVOLUTIONS["valid"], isa, dtype)
    check_convolution(*STRIDED["ragged rows"], isa, dtype)


def test_convolution_in_several_blocks_and_tasks():
    check_convolution((2, 130, 19, 23), (70, 130, 3, 3), {"padding": 1})
    check_convolution((7, 20, 12, 12), (16, 20, 5, 5), {"padding": 2})


def test_convolution_of_a_crop_by_a_transposed_weight():
    image, weight = whole(2, 4, 12, 15)[:, 1:, 2:9, 3:], whole(3, 6, 3, 3).transpose(0, 1)
    assert_native_as_eager(functools.partial(F.conv2d, padding=1), image, weight)


def test_nan_reaches_only_the_pixels_whose_windows_cover_it():
    image = whole(1, 2, 6, 7)
    image[0, 1, 2, -1] = math.nan
    assert_native_as_eager(functools.partial(F.conv2d, padding=1), image, whole(4, 2, 3, 3))


def test_batch_norm_shortcut_and_relu_are_part_of_the_convolution():
    def block(image, weight, mean, variance, gain, bias):
        normal = F.batch_norm(F.conv2d(image, weight, padding=1), mean, variance, gain, bias)
        return torch.relu(normal + image)

    tensors = whole(1, 8, 7, 7), whole(8, 8, 3, 3), *(torch.rand(8) + 1 for _ in range(4))
    assert steps(block, *tensors)[-1] == "Convolution"
    assert_native_as_eager(block, *tensors, exact=False)


POOLS = {
    "tiles": {"kernel_size": 2},
    "overlapping": {"kernel_size": 3, "stride": 2, "padding": 1},
    "sliding": {"kernel_size": (2, 5), "stride": 1, "padding": (1, 2)},
    "dilated": {"kernel_size": 3, "stride": 3, "padding": 1, "dilation": 2, "ceil_mode": True},
}


def check_pool(settings, isa="avx2", dtype=torch.float32):
    def pool(gradient, image):
        maxima, indices = F.max_pool2d(image, return_indices=True, **settings)
        return maxima, indices, *torch.autograd.grad(maxima, image, gradient)

    image = whole(2, 3, 9, 38, dtype=dtype)
    image[0, 0] = -math.inf
    image[0, 1][image[0, 1] == 0] = math.nan
    gradient = whole(*F.max_pool2d(image, **settings).shape, dtype=dtype)
    assert_native_as_eager(pool, gradient, image.requires_grad_(), isa=isa)


@pytest.mark.parametrize("case", POOLS)
def test_max_pool_picks_what_eager_picks_among_ties_and_nans(case):
    check_pool(POOLS[case])


@every_target
def test_max_pool_at_each_width(isa, dtype):
    check_pool(POOLS["overlapping"], isa, dtype)

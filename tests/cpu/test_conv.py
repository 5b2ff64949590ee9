"""Convolution and max pooling, forward and backward."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.optimised import optimised
from support.product_checks import (
    assert_native_as_eager,
    compiled,
    every_target,
    steps,
    whole,
    with_gradients,
)

import ostinato
from ostinato.cpu import target
from ostinato.ir.prims import Exit
from ostinato.plan import make_plan
from ostinato.runtime.plans import compile_plan

# The image's sizes, the weight's, and the settings.
CONVOLUTIONS = {
    "same": ((3, 5, 9, 11), (7, 5, 3, 3), {"padding": 1}),
    "valid": ((2, 3, 8, 21), (18, 3, 3, 5), {}),
    "one by one": ((2, 9, 5, 7), (10, 9, 1, 1), {}),
    "dilated": ((1, 4, 12, 10), (6, 4, 2, 3), {"dilation": (3, 2), "padding": (1, 4)}),
    "grouped": ((4, 8, 6, 6), (10, 4, 3, 3), {"groups": 2, "padding": 1}),
    "a long line": ((2, 3, 50), (5, 3, 9), {"padding": 2}),
    "two pixels": ((3, 4, 1, 2), (6, 4, 3, 3), {"padding": 1}),
    "wider than the image": ((1, 2, 4, 3), (4, 2, 5, 5), {"padding": 3}),
}
STRIDED = {
    "stem": ((1, 3, 20, 32), (8, 3, 7, 7), {"stride": 2, "padding": 3}),
    "ragged rows": ((2, 4, 9, 39), (9, 4, 3, 3), {"stride": 2, "padding": 1}),
    "shortcut": ((1, 6, 14, 14), (12, 6, 1, 1), {"stride": 2}),
    "patches": ((2, 3, 16, 20), (5, 3, 4, 4), {"stride": 4}),
}
FEW_FILTERS = {
    "depthwise": ((2, 5, 9, 11), (5, 1, 3, 3), {"groups": 5, "padding": 1}),
    "depthwise by steps": ((2, 3, 10, 37), (6, 1, 5, 5), {"groups": 3, "padding": 2, "stride": 2}),
    "depthwise line": ((4, 3, 30), (3, 1, 13), {"groups": 3, "padding": 5, "dilation": 2}),
    "in bands": ((2, 40, 45, 50), (3, 40, 3, 2), {"padding": (2, 1)}),
    "tall": ((1, 1, 700, 60), (1, 1, 3, 3), {"padding": 1}),
}
CASES = CONVOLUTIONS | STRIDED | FEW_FILTERS


def check_convolution(image, weight, settings, isa="avx2", dtype=torch.float32):
    convolve = functools.partial(F.conv2d if len(image) == 4 else F.conv1d, **settings)
    tensors = [whole(*sizes, dtype=dtype).requires_grad_() for sizes in (image, weight, weight[:1])]
    tensors[0].requires_grad_(settings.get("stride", 1) <= 2)
    gradient = whole(*convolve(*tensors).shape, dtype=dtype)
    assert_native_as_eager(with_gradients(convolve), gradient, *tensors, isa=isa)


@pytest.mark.parametrize("case", CASES)
def test_convolution_and_its_gradients(case):
    check_convolution(*CASES[case])


@every_target
def test_convolution_at_each_width(isa, dtype):
    check_convolution(*CONVOLUTIONS["valid"], isa, dtype)
    check_convolution(*STRIDED["ragged rows"], isa, dtype)
    check_convolution(*FEW_FILTERS["depthwise"], isa, dtype)


@pytest.mark.parametrize(
    "settings",
    [{"stride": 2, "padding": 1, "output_padding": 1}, {"groups": 2, "dilation": 2}],
    ids=str,
)
def test_transposed_convolution_and_its_gradients(settings):
    convolve = functools.partial(F.conv_transpose2d, **settings)
    sizes = (2, 6, 5, 7), (6, 5, 4, 3), (5 * settings.get("groups", 1),)
    tensors = [whole(*each).requires_grad_() for each in sizes]
    assert_native_as_eager(with_gradients(convolve), whole(*convolve(*tensors).shape), *tensors)


@pytest.mark.parametrize("taps", [1, 3])
def test_channels_last_stays_channels_last(taps):
    sizes = (2, 7, 7 - taps, 6 - taps), (2, 6, 6, 5), (7, 6, taps, taps)
    gradient, *tensors = (whole(*s).contiguous(memory_format=torch.channels_last) for s in sizes)
    assert_native_as_eager(with_gradients(F.conv2d), gradient, *map(torch.nn.Parameter, tensors))


def test_an_infinity_beside_a_depthwise_window_stays_out_of_its_gradient():
    image, weight = whole(1, 2, 5, 6), whole(2, 1, 3, 3).requires_grad_()
    image[0, 0, 2, -1] = math.inf
    convolve = with_gradients(functools.partial(F.conv2d, groups=2))
    assert_native_as_eager(convolve, torch.ones(1, 2, 3, 4), image, weight)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(300))
def test_random_convolutions(seed):
    pick = random.Random(seed).choice
    rank, groups, transposed = pick([1, 2, 2, 2]), pick([1, 1, 2, 5]), pick([False, False, True])
    taps, stride, padding, dilation, extra = (
        [pick(choices) for _ in range(rank)]
        for choices in ([1, 2, 3, 3, 3, 5], [1, 1, 2], [0, 1, 3], [1, 1, 2], [0, 1, 6, 13, 30])
    )
    dilation = [1 if step > 1 else each for step, each in zip(stride, dilation)]
    pixels = [(k - 1) * d + 1 + n for k, d, n in zip(taps, dilation, extra)]
    if transposed:
        padding = [min(pad, (k - 1) // 2) for pad, k in zip(padding, taps)]
    channels, filters, dtype = pick([1, 3, 17]), pick([1, 2, 6, 19]), pick([torch.float32, float])
    image = whole(pick([1, 2, 3]), groups * channels, *pixels, dtype=dtype)
    rows = (groups * channels, filters) if transposed else (groups * filters, channels)
    weight = whole(*rows, *taps, dtype=dtype)

    def convolve(image, weight):
        settings = stride, padding, dilation, transposed, [0] * rank, groups
        return torch.convolution(image, weight, None, *settings)

    tensors = image.requires_grad_(), weight.requires_grad_()
    gradient = whole(*convolve(*tensors).shape, dtype=dtype)
    assert_native_as_eager(with_gradients(convolve), gradient, *tensors, isa=pick(target.ISAS))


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


PADDED = {
    "unfolded": ((2, 4, 6, 6), (9, 4, 3, 3), {}),
    "depthwise": ((2, 4, 6, 6), (4, 1, 3, 3), {"groups": 4}),
    "transformed": ((2, 32, 16, 16), (32, 32, 3, 3), {}),
}


@pytest.mark.parametrize("case", PADDED)
@pytest.mark.parametrize("odd", [math.inf, math.nan])
def test_padding_is_never_multiplied_by_what_is_not_finite(case, odd):
    *sizes, settings = PADDED[case]
    convolve = functools.partial(F.conv2d, padding=1, **settings)
    image, weight = map(torch.randn, sizes)
    gradient = torch.randn_like(convolve(image, weight))

    def spoilt(tensor):
        copy = tensor.clone()
        copy[-1, -1, 0, 0] = odd
        return copy

    def backward(*wanted):
        options = None, [1, 1], [1, 1], [1, 1], False, [0, 0], settings.get("groups", 1), wanted
        call = torch.ops.aten.convolution_backward
        return compiled(lambda *x: call(*x, *options)[wanted.index(True)], gradient, image, weight)

    forward = compiled(convolve, image, weight)
    expected = convolve(spoilt(image), weight)
    assert torch.equal(forward(spoilt(image), weight)[0].isfinite(), expected.isfinite())
    with pytest.raises(Exit):
        forward(image, spoilt(weight))
    with pytest.raises(Exit):
        backward(True, False, False)(gradient, image, spoilt(weight))
    with pytest.raises(Exit):
        backward(False, True, False)(spoilt(gradient), image, weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_weight_that_becomes_infinite_gives_what_eager_gives(dtype):
    """Eager skips the padding in float32, and multiplies it in float64."""

    def step(image, weight, count):
        count += 1
        return F.conv2d(image, weight, padding=1)

    image, weight = torch.ones(2, 4, 6, 6, dtype=dtype), torch.ones(4, 4, 3, 3, dtype=dtype)
    fast, count = ostinato.jit(step), torch.zeros(2)
    for first in [1, 1, 1, 1, 1, math.inf, 1]:
        weight[0, 0, 0, 0] = first
        expected = F.conv2d(image, weight, padding=1)
        torch.testing.assert_close(fast(image, weight, count), expected, equal_nan=True)
    assert fast.stats.replays and count.tolist() == [7, 7]


def test_batch_norm_shortcut_and_relu_are_part_of_the_convolution():
    def block(image, weight, mean, variance, gain, bias):
        normal = F.batch_norm(F.conv2d(image, weight, padding=1), mean, variance, gain, bias)
        return torch.relu(normal + image)

    tensors = whole(1, 8, 7, 7), whole(8, 8, 3, 3), *(torch.rand(8) + 1 for _ in range(4))
    assert steps(block, *tensors)[-1] == "Convolution"
    assert_native_as_eager(block, *tensors, exact=False)


def test_the_number_of_threads_changes_no_bit_of_a_training_step():
    def layers(image, dense, depthwise):
        mixed = F.conv2d(F.conv2d(image, dense, padding=1).relu(), depthwise, groups=32)
        return F.max_pool2d(mixed, 2)

    sizes = (8, 32, 24, 24), (32, 32, 3, 3), (32, 1, 3, 3)
    tensors = torch.randn(8, 32, 11, 11), *(torch.randn(each, requires_grad=True) for each in sizes)
    program = compile_plan(make_plan(optimised(with_gradients(layers), *tensors)))
    found, before = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 2, 3):
            torch.set_num_threads(threads)
            found.append(program(*map(torch.detach, tensors)))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(found[1:], found[:-1], rtol=0, atol=0)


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

"""Results that must be eager's to the bit: the signs of zeros, ranges and whole numbers."""

import pytest
import torch
import torch.nn.functional as F
from support.optimised import assert_as_eager, calls, optimised

import ostinato

ZEROS = {
    "sum": lambda x: [x[:, :count].sum(1) for count in (1, 2, 9)],
    "sum of a scalar": lambda x: [x[0, 0].sum(), x[0, 0].mean()],
    "mean": lambda x: x[:, :1].mean(1),
    "nansum": lambda x: x[:1].nansum(0),
    "cumsum": lambda x: [x[:, :1].cumsum(1), x.cumsum(1)],
    "trace": lambda x: x[:1, :1].trace(),
    "extremes": lambda x: [x[:, :1].amax(1), x.amin(1), x[:, :1].prod(1)],
    "dot": lambda x: x[0, :1] @ torch.ones(1),
    "mv": lambda x: x[:, :1] @ torch.ones(1),
    "bmm": lambda x: x[:2, :3, None] @ torch.ones(2, 1, 3),
    "outer": lambda x: torch.outer(x[0], torch.ones(3)),
    "avg_pool": lambda x: [F.avg_pool2d(x[None], size) for size in (1, 2)],
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "batch_norm eval": lambda x: F.batch_norm(x, torch.zeros(16), torch.ones(16)),
    "group_norm": lambda x: [F.group_norm(x[None], 2, gain) for gain in (None, torch.ones(8))],
    "softshrink": lambda x: F.softshrink(x - 0.25),
}


@pytest.mark.parametrize("name", ZEROS)
def test_negative_zeros(name):
    assert_as_eager(ZEROS[name], torch.full((8, 16), -0.0), native=True, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "bounds",
    [
        (0, 1.2e19, 2e18),
        (0, -1.2e19, -2e18),
        (1e30, 2e30, 1e28),
        (2**24 - 20, 2**24 + 99, 3),
        (2**53 - 20, 2**53 + 100, 3),
        (-(2**60), 2**60, 2**55 + 1),
        (-0.0, -40, -1),
        (-5, 70, 2),
    ],
    ids=str,
)
def test_ranges_of_floats(bounds, dtype):
    assert_as_eager(lambda: torch.arange(*bounds, dtype=dtype), native=True, exact=True)


def test_a_fractional_factor_of_integers_is_truncated():
    assert_as_eager(lambda x: x.addcmul(x, x, value=1.5), torch.tensor([2, 3]), exact=True)


def test_a_scan_of_a_length_that_varies_has_a_kernel():
    """The rule for short scans costs the square of the length."""

    def positions(mask):
        return mask.cumsum(-1) - 1

    assert not calls(optimised(positions, torch.ones(8, 20)))
    fast = ostinato.jit(positions)
    for length in range(20, 30):
        assert torch.equal(fast(torch.ones(8, length))[0], torch.arange(length))
    assert fast.stats.replays and "2 native kernels and 0 ATen calls" in fast.explain()

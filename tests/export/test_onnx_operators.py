"""Translations that are easy to get wrong agree with eager, at sizes that the export never saw."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.traces import traced
from torch import nn, randn
from torch.utils._pytree import tree_leaves

import ostinato

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")

from support.onnx_models import exported, one_runtime, run  # noqa: F401


def blind(n):
    mask = torch.rand(n, 1, 5, 7) < 0.7
    mask[:, :, 0] = False
    return randn(n, 4, 5, 8), randn(n, 2, 7, 8), randn(n, 2, 7, 8), mask


def special(*shape):
    choices = torch.tensor([math.nan, math.inf, -math.inf, -math.inf, 0, -0.0, 1, -1, 2.5, -2.5])
    return choices[torch.randint(len(choices), shape)]


def writing(x):
    y = torch.zeros_like(x)
    row, corner = y[0], y.t()[1:, ::2]
    row += x[1]
    corner.mul_(2).add_(1)
    y.view(-1)[-1] = 5
    y[x > 1] = 7
    return y, row, y.unsqueeze_(0).sum(1)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone().div_(2)


def sequence(n):
    return (randn(n, n + 1, 3),)


def picture(n):
    return (randn(2, 2, n + 2, n + 3),)


def integers(n):
    return (torch.arange(-n, n) * (2**55 + 1) + 2,)


torch.manual_seed(0)
#: A program, and its inputs for a size.
PROGRAMS = {
    "attention": (lambda *a: F.scaled_dot_product_attention(*a, enable_gqa=True), blind),
    "lstm": (nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), sequence),
    "gru": (nn.GRU(3, 4, bias=False), sequence),
    "rnn": (nn.RNN(3, 4, nonlinearity="relu"), sequence),
    "integer division": (
        lambda x: (x.div(-7, rounding_mode="trunc"), x // -7, x % -7, x.fmod(7), x**3, x.sum()),
        integers,
    ),
    "scatter": (
        lambda x, at: [x.scatter_reduce(0, at, x, how, include_self=False) for how in HOWS],
        lambda n: (randn(n, 3), torch.randint(2, (n, 3))),
    ),
    "special values": (
        lambda x, y: (x.atan2(y), x.sign(), x // y, x % y, x.max(0), x.argmin(1), x.log1p()),
        lambda n: (special(n, 20), special(n, 20)),
    ),
    "average pools": (
        lambda x: (
            F.avg_pool2d(x, 2, divisor_override=1),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.adaptive_avg_pool2d(x, (3, 4)),
        ),
        picture,
    ),
    "max pool": (
        lambda x: F.max_pool2d(x, 2, 3, 1, ceil_mode=True, return_indices=True),
        lambda n: (special(2, 2, n + 2, 7),),
    ),
    "resizing": (
        lambda x: (
            F.interpolate(x, (7, 9)),
            F.interpolate(x, scale_factor=1.5, mode="bilinear"),
            F.interpolate(x, (3, 2), mode="bilinear", antialias=True),
        ),
        picture,
    ),
    "writes through views": (writing, lambda n: (randn(n, 4),)),
    "indices": (
        lambda x, at: (x[:, at, at], x[at, :, at], x.index_put((at,), x[0], accumulate=True)),
        lambda n: (randn(n, 3, 3), torch.randint(-2, 2, (n, 2))),
    ),
    "sizes from values": (lambda x: x[x[:, 0] > -1].mean(0), lambda n: (randn(n + 9, 2),)),
    "arithmetic on sizes": (
        lambda x: (
            x * ((x.shape[0] - 100) // 4),
            F.pad(x, (0, -x.shape[0] % 8)),
            x[: math.ceil(x.shape[0] ** 0.5)],
            x[: math.ceil(x.shape[0] / 100 * 25)].double() / math.sqrt(x.shape[0]),
        ),
        lambda n: (randn(n + 15),),
    ),
    "autograd function": (lambda x: Halved.apply(x), lambda n: (randn(n),)),
}
HOWS = ("mean", "amax", "prod")


@pytest.mark.parametrize("name", PROGRAMS)
@torch.no_grad()
def test_it_agrees_with_eager(name):
    torch.manual_seed(0)
    program, make = PROGRAMS[name]
    file = exported(traced(program, *make(4)))
    for size in (4, 13, 28):
        inputs = make(size)
        expected = tree_leaves(program(*inputs))
        torch.testing.assert_close(run(file, *inputs), expected, equal_nan=True)


def test_an_lstm_of_fixed_sizes():
    model, x = nn.LSTM(3, 4, bidirectional=True), randn(5, 2, 3)
    file = exported(traced(model, randn(5, 2, 3), dynamic=False))
    torch.testing.assert_close(run(file, x), tree_leaves(model(x)))


@pytest.mark.parametrize(
    ("program", "x"),
    [
        (torch.special.erfcx, torch.zeros(3)),
        (lambda x: torch.histc(x, 4, 0, 1), torch.zeros(3)),
        (
            lambda x: nn.functional.interpolate(x, scale_factor=2, mode="bilinear"),
            torch.zeros(1, 1, 1, 1, dtype=torch.uint8),
        ),
    ],
)
def test_what_disagrees_only_for_some_inputs_is_refused(program, x):
    with pytest.raises(ostinato.TraceError, match=r"known to disagree|in another way"):
        exported(traced(program, x, dynamic=False))


def test_an_empty_cache_is_served():
    file = exported(traced(lambda past, x: torch.cat([past, x], 1), randn(2, 3), randn(2, 4)))
    assert run(file, randn(5, 0), torch.ones(5, 1))[0].tolist() == [[1]] * 5


def test_arithmetic_on_sizes_does_not_wrap():
    made = traced(lambda x: x + (x.shape[0] * 2**58 + 1) % 7, torch.zeros(4))
    file = exported(made)
    assert run(file, torch.zeros(20))[0][0] == (20 * 2**58 + 1) % 7
    with pytest.raises(Exception, match="too large"):
        run(file, torch.zeros(40))


def test_a_size_that_rounding_could_decide_is_refused():
    made = traced(lambda x: x * math.floor(torch.sym_float(x.shape[0]).__round__(1)), randn(4))
    with pytest.raises(ostinato.TraceError, match="round_to"):
        exported(made)

"""Arithmetic on sizes means what it means in Python."""

import decimal
import fractions
import io
import math

import numpy
import pytest
import torch
from formulas import SIZES, formulas, outcome, served

import ostinato

FOLLOWED = [
    ["math.ceil(n ** 0.5)", "math.ceil(n / 100 * 25)", "math.floor(n * (32 / n))", "n // 0.1"],
    ["round(n, -1)", "round(n / 2)", "-(n // 3 // -2)", "n % -7", "abs(n - 20)", "~n & 12"],
    ["1 << (n - 1).bit_length()", "(n + 2**60) % 7", "n + 0.1 - n", "round(n / 7, 2)"],
    ["numpy.int64(3) * n", "numpy.float64(0.1) * n", "min(n, math.inf)", "copy.deepcopy(n)"],
]


@pytest.mark.parametrize("way", ["jit", "archive"])
@pytest.mark.parametrize("texts", FOLLOWED)
def test_one_program_follows_roots_and_rounding(texts, way):
    assert served(texts, way) >= len(SIZES) - 9


@pytest.mark.parametrize("way", ["jit", "trace", "archive"])
def test_generated_expressions(way):
    assert sum(served(formulas(seed), way) for seed in range(4)) > 2 * len(SIZES)


def test_generated_expressions_in_onnx():
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    assert sum(served(formulas(seed), "onnx") for seed in (0, 2)) > len(SIZES)


def or_zero(n):
    try:
        return 8 / (n - 20)
    except ZeroDivisionError:
        return 0.0


def newton(n):
    root = n / 2
    for _ in range(40):
        root = (root + n / root) / 2
    return root


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * round(grad.shape[0], -1)


SIXTY = decimal.Decimal(60)
#: At the first four sizes, each gives what it would if a symbol or its arithmetic were torch's.
TRAPS = {
    "SymInt": lambda n: 2 if isinstance(n, torch.SymInt) or n < 50 else 3,
    "type": lambda n: 3 if type(n) is int and n > 50 else 2,
    "types": lambda n: 3 if set(map(type, (n, n + 1))) == {int} and n > 50 else 2,
    "is True": lambda n: 3 if (n > 50) is True else 2,
    "is": lambda n: 3 if n is (other := 60) and other else 2,
    "attribute": lambda n: 3 if hasattr(n, "numerator") and n.numerator > 50 else 2,
    "float32": lambda n: math.floor(numpy.float32(0.7) * n + 0.5 * (n < 50)),
    "fraction": lambda n: int(n == fractions.Fraction(60)),
    "decimal": lambda n: int(n == SIXTY),
    "modulus": lambda n: pow(n, 3, 7),
    "huge bound": lambda n: int(n * 2**60 > 50 * 2**60),
    "power's type": lambda n: 2 ** (n - 55),
    "caught error": lambda n: or_zero(n - 40),
    "long loop": newton,
    "negative zero": lambda n: math.copysign(1, n * -0.0),
}


@pytest.mark.filterwarnings("ignore::ostinato.TracerWarning", "ignore::ostinato.EagerWarning")
@pytest.mark.parametrize("name", TRAPS)
def test_a_size_acts_as_an_int_or_is_fixed(name):
    def fn(x):
        return (x.long() * TRAPS[name](x.shape[0]),)

    jitted, traced = ostinato.jit(fn), ostinato.trace(fn, torch.ones(10).double())
    for size in (10, 20, 30, 40, 41, 42, 60, 70, 90):
        expected = fn(x := torch.ones(size).double())
        torch.testing.assert_close(jitted(x), expected, rtol=0, atol=0)
        assert outcome(traced, size) in (None, outcome(fn, size))


def test_arithmetic_in_a_backward():
    f = ostinato.jit(lambda x: Doubled.apply(x).sum())
    for size in (10, 20, 30, 40, 50, 24, 25, 35):
        f(x := torch.ones(size, requires_grad=True)).backward()
        assert x.grad.tolist() == [round(size, -1)] * size
    assert f.stats.replays >= 3


def test_a_number_too_large_for_an_operator():
    def fn(x):
        return x.float().fill_(10.0 ** x.shape[0]), x * 3 ** (x.shape[0] + 2)

    f = ostinato.jit(fn)
    for size in [*range(2, 9), 37, 38, 39, 400]:
        assert outcome(f, size) == outcome(fn, size)
    assert f.stats.replays >= 3


def test_a_trace_inside_a_trace_keeps_the_meaning():
    inner = ostinato.trace(lambda x: x[: math.ceil(x.shape[0] ** 0.5)] * 2, torch.ones(16))
    ostinato.trace(lambda x: inner(x) * (x.shape[0] // 0.1), torch.ones(16)).save(
        file := io.BytesIO()
    )
    outer = ostinato.load(io.BytesIO(file.getvalue()))
    assert outer(torch.ones(20)).tolist() == [2 * (20 // 0.1)] * 5


def test_symbols_are_as_they_were_afterwards():
    kinds = torch.SymInt, torch.SymFloat, torch.SymBool
    before = [dict(vars(kind)) for kind in kinds]
    ostinato.trace(lambda x: x / x.shape[0], torch.ones(3))
    assert [dict(vars(kind)) for kind in kinds] == before


@pytest.mark.parametrize("made_inside", [False, True])
def test_sizes_are_symbolic_under_inference_mode(made_inside):
    table, inputs = torch.randn(1, 64), [torch.randn(1, n) for n in range(2, 12)]

    def fn(x):
        return x[:, 1:] + table[:, 1 : x.shape[1]].view(-1)

    f = ostinato.jit(fn)
    with torch.inference_mode():
        for x in inputs:
            x = x.clone() if made_inside else x
            torch.testing.assert_close(f(x), fn(x))
    assert (f.stats.compiles, f.stats.replays >= 5) == (1, True), f.explain()


def test_a_profile_counts_the_keywords_of_a_call_at_its_size():
    f = ostinato.jit(
        lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q, q[..., :1])
    )
    for n in range(2, 8):
        f(torch.randn(1, 2, n, 8))
    small, large = (f.profile(torch.randn(1, 2, n, 8)) for n in (9, 18))
    assert "total" in str(small)
    assert large.bytes > small.bytes

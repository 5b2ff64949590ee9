"""Pointwise primitives: special values against eager, and errors in ulps against mpmath."""

import functools
import math

import mpmath
import numpy as np
import pytest
import torch
from support.elementwise import native_map
from support.targets import using_isa

from ostinato.cpu import philox, target, vmath
from ostinato.cpu.builder import DTYPES
from ostinato.ir import prims
from ostinato.ir.graph import Type

FLOATS = [torch.float32, torch.float64]

# The exact function, and the largest error allowed in ulps.
ELEMENTARY = {
    "exp": (mpmath.exp, 1.5),
    "expm1": (mpmath.expm1, 2.5),
    "log": (mpmath.log, 1),
    "log1p": (mpmath.log1p, 1),
    "tanh": (mpmath.tanh, 4.5),
    "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-x)), 3),
    "erf": (mpmath.erf, 4.5),
    "sin": (mpmath.sin, 2),
    "cos": (mpmath.cos, 2),
    "pow": (mpmath.power, 1),
    "atan2": (mpmath.atan2, 2.5),
}
BINARY = "add sub mul div pow atan2 maximum minimum and or xor eq ne lt le floordiv mod".split()
EXACT = {
    torch.float32: "neg abs sqrt floor ceil trunc round add sub mul div maximum minimum "
    "eq ne lt le",
    torch.int64: "neg abs floor round not add sub mul maximum minimum and or xor eq ne lt le "
    "floordiv mod",
    torch.bool: "not add mul maximum minimum and or xor eq ne lt le",
}
EXACT[torch.float64] = EXACT[torch.float32]


def rule(name, **options):
    return functools.partial(vmath.emit, prims.PRIMS[name], **options)


def eager(name, *operands):
    return prims.PRIMS[name].reference(Type.of(operands[0]), *operands)


def specials(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        ends = torch.iinfo(dtype).max, torch.iinfo(dtype).min
        return torch.tensor([0, 1, -1, 2, -2, 7, -7, 2**53 + 1, *ends]).to(dtype)
    info = torch.finfo(dtype)
    sizes = [
        0,
        info.tiny * info.eps,
        info.tiny,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        2.0**63,
        info.max,
        math.inf,
    ]
    return torch.tensor([*sizes, *(-float(size) for size in sizes), math.nan], dtype=dtype)


def special_operands(name, dtype):
    values = specials(dtype)
    return list(torch.cartesian_prod(values, values).T) if name in BINARY else [values]


def samples(name, dtype):
    """Every magnitude, then the usual ones, then where the function is hard."""
    generator = torch.Generator().manual_seed(0)
    info = torch.finfo(dtype)

    def between(low, high):
        return torch.empty(150, dtype=torch.float64).uniform_(low, high, generator=generator)

    least, most = math.log(info.tiny * info.eps), math.log(info.max)

    def operand():
        sizes = torch.cat([between(least, most).exp(), between(-3, 2).exp(), between(0, 21).exp()])
        return torch.cat([sizes, -sizes, between(least - 1, most + 1), 1 + between(-0.3, 0.4)])

    x = operand()
    if name == "pow":  # results of every magnitude
        x = x.abs().to(dtype).double()
        return [x.to(dtype), (between(least, most).repeat(8) / x.log()).to(dtype)]
    if name == "atan2":
        return [x.to(dtype), operand().roll(150).to(dtype)]
    if name in ("sin", "cos"):
        x = torch.cat([x, between(0, 21).exp().round() * (math.pi / 2)])
    return [x.to(dtype)]


@functools.cache
def measured(name, dtype):
    """Operands for which eager's result is finite and nonzero, and the exact results."""
    operands = samples(name, dtype)
    results = eager(name, *operands)
    operands = [operand[results.isfinite() & (results != 0)] for operand in operands]
    with mpmath.workprec(100):
        columns = (map(mpmath.mpf, operand.tolist()) for operand in operands)
        return operands, list(map(ELEMENTARY[name][0], *columns))


@pytest.mark.parametrize("isa", target.ISAS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ELEMENTARY)
def test_errors_are_a_few_ulps_over_the_whole_range(name, dtype, isa):
    operands, exact = measured(name, dtype)
    with using_isa(isa):
        found = native_map(rule(name), *operands)
    ulps = np.spacing(found.abs().numpy()).tolist()
    errors = [float(abs(y - x) / ulp) for x, y, ulp in zip(found.tolist(), exact, ulps)]
    assert len(errors) > 400
    assert np.max(errors) <= ELEMENTARY[name][1]


@pytest.mark.parametrize("isa", target.ISAS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ELEMENTARY)
def test_special_values_are_eagers(name, dtype, isa):
    operands = special_operands(name, dtype)
    with using_isa(isa):
        found = native_map(rule(name), *operands)
    expected, info = eager(name, *operands), torch.finfo(dtype)
    torch.testing.assert_close(
        found, expected, rtol=4 * info.eps, atol=info.tiny * info.eps, equal_nan=True
    )
    # On some hosts eager's log1p flushes the least subnormal to +0.0, whose sign then says nothing.
    signed = ~expected.isnan() & ((expected != 0) | (found == 0))
    assert torch.equal(found.signbit()[signed], expected.signbit()[signed])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["tanh", "sigmoid", "erf"])
def test_squashing_functions_reach_one_and_never_pass_it(name, dtype):
    found = native_map(rule(name), torch.linspace(0, 50, 200_000, dtype=dtype))
    assert found.max() == found[-1] == 1


def test_sigmoid_is_zero_where_eagers_is():
    x = torch.linspace(-110, -80, 3000)
    assert torch.equal(native_map(vmath.sigmoid, x) == 0, torch.sigmoid(x) == 0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_whole_powers_are_exact(dtype):
    x, y = torch.cartesian_prod(torch.arange(-15, 16), torch.arange(7)).T
    found = native_map(vmath.RULES[prims.power], x.to(dtype), y.to(dtype))
    assert torch.equal(found, (x**y).to(dtype))


@pytest.mark.parametrize("name", ["tanh", "sin", "pow"])
def test_a_result_does_not_depend_on_the_lanes(name):
    operands = samples(name, torch.float32)
    expected = native_map(rule(name), *operands)
    for lanes in (1, 3, 12, 24, 32):
        found = native_map(rule(name), *operands, lanes=lanes)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "name"), [(dtype, name) for dtype, names in EXACT.items() for name in names.split()]
)
def test_exact_primitives_are_eagers(dtype, name):
    operands = special_operands(name, dtype)
    if name == "floordiv":  # eager's own division traps on this pair
        operands = [x[(operands[0] != -(2**63)) | (operands[1] != -1)] for x in operands]
    if name == "sqrt":  # eager's is not correctly rounded on every build
        expected = torch.from_numpy(np.sqrt(operands[0].abs().numpy()))
        expected[operands[0] < 0] = math.nan
    else:
        expected = eager(name, *operands)
    for lanes in (1, 6):
        found = native_map(rule(name), *operands, dtype=expected.dtype, lanes=lanes)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_the_smallest_integer_by_minus_one_wraps():
    x, y = torch.tensor([-(2**63)]), torch.tensor([-1])
    assert native_map(rule("floordiv"), x, y).tolist() == [-(2**63)]


def test_relu_keeps_nan_and_negative_zero():
    x = specials(torch.float32)
    found = native_map(lambda x: vmath.emit(prims.maximum, x, 0), x)
    assert repr(found.tolist()) == repr(x.relu().tolist())


def test_where_takes_constants():
    x = torch.tensor([-1.0, 2.0, math.nan])
    assert native_map(lambda x: vmath.emit(prims.where, x > 0, x, 7), x).tolist() == [7, 2, 7]


@pytest.mark.parametrize("new", DTYPES)
@pytest.mark.parametrize("old", DTYPES)
def test_casts_are_eagers(old, new):
    x = specials(old)
    found = native_map(lambda x: vmath.convert(x, DTYPES[new]), x, dtype=new, lanes=4)
    torch.testing.assert_close(found, x.to(new), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", [name for name in ELEMENTARY if name != "sigmoid"])
def test_numbers_have_the_bits_of_the_math_module(name):
    operands = torch.rand(1 + (name in BINARY), 200, dtype=torch.float64) * 3
    found = native_map(rule(name, exact=True), *operands, lanes=1)
    assert found.tolist() == list(map(getattr(math, name), *operands.tolist()))


def test_every_pointwise_primitive_has_a_rule():
    pointwise = {prim for prim in prims.PRIMS.values() if prim.kind is prims.Kind.POINTWISE}
    elsewhere = {"where", "convert", "iota", *philox.NAMES}
    assert {prim.name for prim in pointwise - set(vmath.RULES)} == elsewhere

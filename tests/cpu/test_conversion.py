"""Conversions of 16-bit floats, bit for bit, on each instruction set."""

import pytest
import torch
from support.elementwise import native_map
from support.targets import using_isa

from ostinato.cpu import linker, vmath
from ostinato.cpu.builder import DTYPES
from ostinato.cpu.target import ISAS

HALVES = (torch.bfloat16, torch.float16)


def every(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def assert_converts(x, dtype, lanes=None):
    found = native_map(lambda x: vmath.convert(x, DTYPES[dtype]), x, dtype=dtype, lanes=lanes)
    expected = x.to(dtype)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit() | x.isnan(), expected.signbit() | x.isnan())


@pytest.mark.parametrize("lanes", [1, None])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("isa", ISAS)
def test_every_value_widens_and_every_tie_rounds(isa, dtype, lanes):
    wide = every(dtype).float().view(torch.int32)
    subnormal_ties = (torch.arange(2050) * 2.0**-25).view(torch.int32)
    steps = torch.tensor([0, 1 << 12, 1 << 15], dtype=torch.int32)
    centres = torch.cat([(wide[:, None] + steps).flatten(), subnormal_ties])
    near = torch.cat([centres - 1, centres, centres + 1]).view(torch.float32)
    with using_isa(isa):
        assert_converts(every(dtype), torch.float32, lanes)
        assert_converts(torch.cat([near, every(torch.bfloat16).float()]), dtype, lanes)


@pytest.mark.parametrize("isa", ISAS)
def test_no_conversion_calls_a_support_routine(isa, monkeypatch):
    asked = []
    monkeypatch.setattr(linker.symbols, "address", asked.append)
    with using_isa(isa):
        for other in (torch.float64, torch.int64, torch.uint8, torch.bfloat16):
            assert_converts(
                torch.tensor([1 + 2**-11 + 2**-40, 200], dtype=torch.float64).to(other),
                torch.float16,
                2,
            )
            assert_converts(torch.tensor([1.5, 200]).half(), other, 2)
    assert not asked

"""Choosing the instruction set."""

import pytest
from support.targets import using_isa

from ostinato.cpu import target
from ostinato.cpu.builder import f32, f64
from ostinato.diagnostics import Unsupported


def test_the_environment_chooses_the_width(monkeypatch):
    monkeypatch.setenv("OSTINATO_ISA", "avx2")
    assert (target.current().lanes(f32), target.current().registers) == (8, 16)
    assert not target.current().has("avx512f")
    with using_isa("avx512") as wide:
        assert (wide.lanes(f32), wide.lanes(f64), wide.registers) == (16, 8, 32)
    assert target.current().isa == "avx2"


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("OSTINATO_ISA", "mmx")
    with pytest.raises(Unsupported, match="OSTINATO_ISA is 'mmx'"):
        target.current()

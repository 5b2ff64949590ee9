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


def test_caches_are_read_from_the_system_or_else_usual(monkeypatch, tmp_path):
    monkeypatch.setattr(target, "_CACHES", tmp_path)
    assert (target.cache_bytes(1), target.cache_bytes(2)) == (32 << 10, 512 << 10)
    caches = [(1, "Data", "48K"), (1, "Instruction", "64K"), (2, "Unified", "16384K")]
    for index, cache in enumerate(caches):
        (folder := tmp_path / f"index{index}").mkdir()
        for name, text in zip(("level", "type", "size"), cache):
            (folder / name).write_text(f"{text}\n")
    assert (target.cache_bytes(1), target.cache_bytes(2)) == (48 << 10, 2 << 20)

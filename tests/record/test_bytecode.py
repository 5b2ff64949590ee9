"""The recorder's reading of bytecode agrees with the compiler that made it."""

import argparse
import asyncio.tasks
import dataclasses
import types

import pytest
import torch
from support.same import calls

import ostinato
from ostinato.record.bytecode import opcodes
from ostinato.record.bytecode.stack import positions_in


def codes_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


@pytest.mark.parametrize("module", [argparse, asyncio.tasks, dataclasses, torch.nn.modules.module])
def test_depths_of_the_stack(module):
    for code in codes_in(module.__loader__.get_code(module.__name__)):
        positions = positions_in(code)
        assert max(position.depth for position in positions) <= code.co_stacksize
        assert all(p.depth == 1 for p in positions if p.instruction.opname == "RETURN_VALUE")


def test_an_unknown_instruction_is_refused(monkeypatch):
    monkeypatch.setattr(opcodes, "_KNOWN", opcodes._KNOWN - {"UNARY_INVERT"})
    f = ostinato.jit(lambda x: x * ~2 + ~len(x))
    with pytest.warns(ostinato.EagerWarning, match="UNARY_INVERT"):
        calls(f, 3)
    assert not f.stats.replays

"""The recorder's reading of bytecode agrees with the compiler that made it."""

import argparse
import asyncio.tasks
import dataclasses
import dis
import types

import pytest
import torch
from support.same import calls

import ostinato
from ostinato.diagnostics import Unsupported
from ostinato.record.bytecode import opcodes
from ostinato.record.bytecode.instructions import ADD, ADD_IN_PLACE, instructions_in, loads_method
from ostinato.record.bytecode.stack import reachable_in


def codes_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


@pytest.mark.parametrize("module", [argparse, asyncio.tasks, dataclasses, torch.nn.modules.module])
def test_depths_of_the_stack(module):
    for code in codes_in(module.__loader__.get_code(module.__name__)):
        steps = reachable_in(code)
        assert max(step.depth for step in steps) <= code.co_stacksize
        assert all(step.depth == 1 for step in steps if step.opname == "RETURN_VALUE")


@pytest.mark.parametrize("module", [argparse, asyncio.tasks, dataclasses, torch.nn.modules.module])
def test_decoding_agrees_with_dis(module):
    named = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasjrel, dis.opmap["LOAD_CONST"]}
    for code in codes_in(module.__loader__.get_code(module.__name__)):
        for ours, its in zip(instructions_in(code), dis.get_instructions(code), strict=True):
            for field in ("opname", "offset", "arg", "is_jump_target"):
                assert getattr(ours, field) == getattr(its, field)
            assert its.opcode not in named or ours.argval == its.argval
            is_method = its.opname == "LOAD_ATTR" and "NULL|self" in its.argrepr
            assert loads_method(ours) == (is_method or its.opname == "LOAD_METHOD")
            if its.opname == "BINARY_OP":
                assert (ours.arg == ADD) == (its.argrepr == "+")
                assert (ours.arg == ADD_IN_PLACE) == (its.argrepr == "+=")


@pytest.mark.parametrize("statement", ["from math import *", "1 + 1"])
def test_an_instruction_with_effects_is_refused(statement):
    with pytest.raises(Unsupported, match="whose effects") as caught:
        instructions_in(compile(f"\n{statement}\n", "typed", "single"))
    assert caught.value.refusal.source.line == 2


def test_an_unknown_instruction_is_refused(monkeypatch):
    monkeypatch.setattr(opcodes, "KNOWN", opcodes.KNOWN - {"UNARY_INVERT"})
    f = ostinato.jit(lambda x: x * ~2 + ~len(x))
    with pytest.warns(ostinato.EagerWarning, match="UNARY_INVERT"):
        calls(f, 3)
    assert not f.stats.replays

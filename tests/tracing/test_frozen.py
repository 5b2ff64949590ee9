"""What a trace can neither check nor repeat fails the default check, and nothing else does."""

import collections
import contextvars
import dataclasses
import functools
import gc
import itertools
import logging
import math
import os
import pathlib
import random
import sys
import time
import types
import warnings
from math import sqrt

import numpy
import pytest
import torch
from support.traces import assert_same, line_of, traced
from torch import nn
from torch.nn.utils import prune

import ostinato
from ostinato import TraceError, TraceInputError, check, trace
from ostinato.report import checker

pytestmark = pytest.mark.filterwarnings("ignore::ostinato.TracerWarning")

STREAM, NUMPY_STREAM, TABLE = random.Random(0), numpy.random.default_rng(0), numpy.ones(4, "f")
STEPS, TICKS, ITEMS = itertools.count(), (n for n in range(999)), iter(range(999))
LOG, RECENT, CACHE, STATE = [], collections.deque([0], 1), {}, types.SimpleNamespace(calls=0)
WEIGHT, LOGGER = torch.ones(4, requires_grad=True), logging.Logger("frozen")
SEEN, CONTEXT, calls = set(), contextvars.ContextVar("frozen", default=0), 0


class Slotted:
    __slots__ = ("calls",)
    total = 0


SLOTTED = Slotted()
SLOTTED.calls = 0

# Each gives a number that is of no consequence this once.
UNREPEATABLE = {
    "python draw": lambda x: random.random() < 2,
    "own stream": lambda x: STREAM.random() < 2,
    "numpy draw": lambda x: numpy.random.rand() < 2,
    "numpy stream": lambda x: NUMPY_STREAM.random() < 2,
    "unseeded stream": lambda x: numpy.random.default_rng().random() < 2,
    "unseeded python stream": lambda x: random.Random().random() < 2,
    "entropy": lambda x: len(os.urandom(1)),
    "clock": lambda x: time.time() > 0,
    "clock through partial": lambda x: functools.partial(time.monotonic)() > 0,
    "file": lambda x: len(pathlib.Path(__file__).read_bytes()) > 0,
    "text": lambda x: float(f"{x.sum():.1f}"),
    "address": lambda x: x.data_ptr() > 0,
    "array": lambda x: torch.from_numpy(TABLE[1:]).sum(),
    "counter": lambda x: next(STEPS) >= 0,
    "generator": lambda x: next(TICKS) >= 0,
    "iterator": lambda x: next(ITEMS) >= 0,
    "print": lambda x: print(end="") is None,
    "print through map": lambda x: len(list(map(print, [""]))),
    "log": lambda x: LOGGER.error("") is None,
    "append": lambda x: LOG.append(1) is None,
    "full deque": lambda x: RECENT.append(x * 2) is None,
    "store": lambda x: CACHE.update(last=x * 2) is None,
    "attribute": lambda x: setattr(STATE, "calls", STATE.calls + 1) is None,
    "the same value": lambda x: setattr(STATE, "rows", x.shape) is None,
    "the same member": lambda x: SEEN.add(1) is None,
    "context variable": lambda x: CONTEXT.set(CONTEXT.get() + 1) is None,
    "apply_": lambda x: x.clone().apply_(abs),
    "dlpack": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x * 2)),
    "slot": lambda x: setattr(SLOTTED, "calls", SLOTTED.calls + 1) is None,
    "class attribute": lambda x: setattr(Slotted, "total", Slotted.total + 1) is None,
    "attribute of a tensor": lambda x: setattr(x, "seen", True) is None,
    "the same seed": lambda x: torch.manual_seed(0) is None,
    "new generator": lambda x: torch.rand((), generator=torch.Generator()),
    "reads grad": lambda x: WEIGHT.grad is None,
    "sets grad": lambda x: setattr(WEIGHT, "grad", None) is None,
    "hook": lambda x: (WEIGHT * 2).register_hook(lambda grad: None) is None,
    "late requires_grad_": lambda x: (x * 2, x.requires_grad_()) is None,
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_what_cannot_be_repeated_fails_the_check(name):
    def program(x):
        return x.detach() + UNREPEATABLE[name](x) * 0

    torch.manual_seed(0)
    with pytest.raises(TraceError) as caught:
        trace(program, torch.ones(4), dynamic=False)
    assert {problem.kind for problem in caught.value.report.problems} <= {"frozen", "generator"}
    unchecked = trace(program, torch.ones(4), dynamic=False, check_trace=False)
    assert unchecked(torch.ones(4)).tolist() == [1] * 4


def test_a_lost_effect_is_named_with_its_line(monkeypatch):
    seen, history = 0, []

    class Model(nn.Module):
        def forward(self, x):
            global calls
            nonlocal seen
            calls += 1
            seen += 1
            self.last = x * 2
            history.append(1)
            self.has_run = True
            CACHE["rows"] = x.shape[0]
            return x + 1

    monkeypatch.setattr(checker, "_MAX_LISTED", 6)
    text = str(check(Model(), [torch.ones(2)], dynamic=False))
    changed = "`calls`", "`seen`", "`last`", "a list", "`has_run`", "`rows`"
    for offset, what in enumerate(changed, 3):
        where = f"test_frozen.py:{line_of(Model.forward, offset)}"
        assert f"changes {what}, which the trace will not do.\n    {where}" in text


def test_the_advice_fits_what_cannot_be_repeated():
    def marking(x):
        return x.detach().requires_grad_() * 2

    def printing(x):
        print("called")
        return marking(x)

    move = "Move that outside the traced function."
    text = str(check(marking, [torch.ones(2)], dynamic=False))
    assert "Return it detached" in text and move not in text
    assert text.endswith("If it does not matter, pass check_trace=False.")
    text = str(check(printing, [torch.ones(2)], dynamic=False))
    assert text.index("Return it detached") < text.index("calls print()") < text.index(move)


def test_a_changed_argument_fails_the_check():
    with pytest.raises(TraceError, match="changes the container `cache`"):
        trace(lambda x, cache: cache.append(x * 2) or x + 1, (torch.ones(2), [torch.ones(2)]))
    box = dataclasses.make_dataclass("Box", ["x"])(torch.ones(2))
    with pytest.raises(TraceError, match="sets `y` on an argument"):
        trace(lambda box: setattr(box, "y", box.x * 2) or box.x, (box,), dynamic=False)


@functools.lru_cache
def table(count):
    return [math.cos(n) for n in range(count)]


class Ordinary(nn.Module):
    """It sets itself up, caches, warns, and has state that it puts back."""

    def __init__(self):
        super().__init__()
        self.layer, self.scale, self.stack = nn.utils.weight_norm(nn.Linear(4, 4)), None, []
        prune.l1_unstructured(self.layer, "bias", 0.5)

    def forward(self, x):
        import json

        if self.scale is None:
            print("setting up")
            self.scale = json.loads("2")
        warnings.warn("deprecated", stacklevel=1)
        logging.getLogger(__name__).debug("no handler hears this")
        self.stack.append(x)
        self.is_busy = True
        self.is_busy = False
        self.layer = self.layer.to(x.device)
        self.shape = [4, {"dtype": x.dtype}]
        order = random.Random(0).sample(range(4), 4)
        weights = torch.from_numpy(numpy.arange(4.0, dtype="f")) + torch.tensor(table(4))
        return self.layer(self.stack.pop())[..., order] * weights * self.scale


@pytest.mark.filterwarnings("ignore")
def test_what_is_the_same_at_every_call_passes():
    model = Ordinary()
    assert_same(trace(model, torch.randn(3, 4), dynamic=False), model, torch.randn(3, 4))


def test_a_callback_of_the_collector_is_no_part_of_the_program():
    gc.callbacks.append(lambda *_: time.time())
    try:
        made = traced(lambda x: x * len([[] for _ in range(3000)]), torch.ones(2))
    finally:
        gc.callbacks.pop()
    assert made(torch.ones(3)).tolist() == [3000] * 3


def test_the_type_of_a_size_is_int():
    def program(x):
        return x * 3 if type(x.shape[0]) is int and x.shape[0] < 4 else x * 2

    with pytest.raises(TraceInputError, match=r"x\.shape\[0\]"):
        trace(program, torch.ones(4))(torch.ones(2))


def test_a_root_stays_symbolic_under_any_name():
    def program(x):
        return x / sqrt(x.shape[0])

    assert_same(traced(program, torch.ones(4)), program, torch.ones(7))


def test_no_patch_outlives_a_trace(tmp_path, monkeypatch):
    (tmp_path / "imported_meanwhile.py").write_text(
        "from math import sqrt\nfrom torch.jit import is_tracing\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def patchable():
        classes = nn.Module, nn.TransformerEncoder, torch.Tensor, torch.ScriptMethod
        hooks = sys.getprofile(), sys.gettrace(), torch.jit.is_tracing.__code__
        return [dict(vars(each)) for each in classes], hooks, math.sqrt

    def program(x):
        __import__("imported_meanwhile")
        raise ZeroDivisionError

    before = patchable()
    with pytest.raises(ZeroDivisionError):
        ostinato.trace(program, torch.ones(2))
    module = sys.modules.pop("imported_meanwhile")
    assert (module.sqrt, module.is_tracing) == (math.sqrt, torch.jit.is_tracing)
    assert patchable() == before

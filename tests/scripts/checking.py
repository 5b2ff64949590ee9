"""Runs a script eagerly and in regions, and compares all that it observes."""

import ast
import contextlib
import io
import linecache
import logging
import math
import random
import sys
import traceback
import types
import warnings

import numpy
import torch
from support import outlining

import ostinato
from ostinato.patches import Assigned
from ostinato.replay import budget, policy
from ostinato.wrappers.regions import spending, unit
from ostinato.wrappers.regions.auto import Auto
from scripts.statements import PRELUDE

_FILE = "<script>.py"
_PRELUDE = compile(PRELUDE, "<prelude>.py", "exec")
#: Regions compile in the first steps, and scripts take other paths and raise in the later ones.
_STEPS, _LATE_STEPS = (*range(4), *range(12)), range(6, 11)
_HASTY = policy.RegionPolicy(hot_runs=2, explores=True)


def _places(error):
    """Return the function, the lines and the columns of a traceback's entries in the script."""
    places = [
        (each.name, each.lineno, each.end_lineno, each.colno, each.end_colno)
        for each in traceback.extract_tb(error.__traceback__)
        if each.filename == _FILE
    ]
    if type(error) is UnboundLocalError and sys.version_info < (3, 12):
        places[-1] = places[-1][0]  # Warm code blames the instruction before the one that raised.
    return places


class _Snapshot:
    """Describes values as a flat list, with which of them are one object or share memory."""

    def __init__(self, thing):
        self.found, self._seen, self._memories = [], [], []
        self._add(thing)

    def _add(self, thing):
        if isinstance(thing, torch.Tensor | numpy.ndarray):
            self._add_array(thing)
        elif isinstance(thing, dict):
            self._add([*thing.items()])
        elif isinstance(thing, list | tuple):
            self.found.append(len(thing))
            for each in thing:
                self._add(each)
        elif isinstance(thing, BaseException):
            self.found.append(f"{type(thing).__name__}: {thing}, at {_places(thing)}")
            self._add([thing.__cause__, thing.__context__])
        elif isinstance(thing, types.FunctionType) and thing.__name__ == "<lambda>":
            try:
                self._add([thing.__qualname__, thing()])
            except NameError as error:
                self.found.append(str(error))
        else:
            is_plain = type(thing) in (int, float, bool, str, type(None))
            self.found.append(thing if is_plain else type(thing).__qualname__)

    def _add_array(self, thing):
        self._seen.append(thing)
        first = next(at for at, each in enumerate(self._seen) if each is thing)
        if is_tensor := isinstance(thing, torch.Tensor):
            memory = thing.untyped_storage().data_ptr()
        else:
            memory = (thing.base if type(thing.base) is numpy.ndarray else thing).ctypes.data
        self._memories.append(memory)
        history = is_tensor and (thing.requires_grad, thing.is_leaf)
        shares = self._memories.index(memory)
        self.found.append(f"{thing.dtype} {thing.shape} {history}, is {first}, shares {shares}")
        self.found += thing.reshape(-1).tolist()


def _observe(source, steps, run):
    """Return all that a script observes, when `run(scope)` runs it."""
    notes, output = [], io.StringIO()

    def note(thing):
        notes.append((len(output.getvalue()), _Snapshot(thing).found))
        output.write("noted\n")

    def note_variables():
        found = {name: scope[name] for name in sorted(scope) if name not in hidden}
        note([found, vars(scope["box"])])

    scope = {"__name__": "__main__", "__file__": _FILE, "wrap": lambda fn: fn}
    scope |= {"steps": steps, "note": note, "note_variables": note_variables, "output": output}
    linecache.cache[_FILE] = len(source), None, source.splitlines(keepends=True), _FILE
    torch.default_generator.manual_seed(0), numpy.random.seed(0), random.seed(0)
    dtype = torch.get_default_dtype()
    try:
        exec(_PRELUDE, scope)
        hidden = {*scope, "step", "__annotations__", "__warningregistry__"}
        hidden -= {"shared", "count", "buffer"}
        with contextlib.redirect_stdout(output), warnings.catch_warnings(action="ignore"):
            run(scope)
            note_variables()
            text = output.getvalue()
    finally:
        torch.set_default_dtype(dtype)
        del linecache.cache[_FILE]
    parameters, ticks = list(scope["net"].parameters()), scope["ticks"]
    note([scope[name] for name in ("log", "kept", "table")] + [scope.get("__annotations__")])
    note([parameters, [p.grad for p in parameters], list(scope["optimizer"].state.values())])
    note([torch.rand(1), torch.rand(1, generator=scope["own_generator"]), scope["rng"].random()])
    note([random.random(), numpy.random.random(), next(scope["numbers"]), next(scope["batches"])])
    note([len(set(ticks)), ticks == sorted(ticks), text])
    scope.clear()  # Gated code holds it as a constant, where the collector cannot see that.
    return notes


def _is_same(found, expected):
    if type(found) is type(expected) is float:
        return math.isclose(found, expected, rel_tol=1e-7, abs_tol=1e-7)
    return type(found) is type(expected) and found == expected


def _compare(script, steps, run):
    """Raise `AssertionError` unless `run(tree, code, scope)` does what running the code does."""
    tree = ast.parse(script.source)
    code = compile(tree, _FILE, "exec")
    expected = _observe(script.source, steps, lambda scope: exec(code, scope))
    found = _observe(script.source, steps, lambda scope: run(tree, code, scope))
    for number, notes in enumerate(zip(found, expected, strict=True)):
        ours, eagers = ([*values, f"{length} characters were printed"] for length, values in notes)
        for at, pair in enumerate(zip(ours, eagers)):
            assert _is_same(*pair), (
                f"{script.source}\nnote {number}, after {eagers[max(at - 7, 0) : at]}:\n"
                f"{pair[0]}\nand eagerly\n{pair[1]}"
            )


def check_outlined(script, way):
    """Compare with the script cut in this way, and run as plain calls. Return how many ran."""
    outliner = outlining.Outlining(way)

    def outlined(tree, code, scope):
        exec(outliner.module(tree, code, scope), scope)

    _compare(script, _LATE_STEPS, outlined)
    return outliner.ran.total()


class _Faults(logging.Handler):
    """Notes the errors in our own code, which users see only as a loss of speed."""

    def __init__(self):
        super().__init__()
        self.found = []

    def emit(self, record):
        if record.exc_info:
            self.found.append(self.format(record))


def check_replayed(script):
    """Compare with the script under `jit` or `Auto`. Return how often its regions replayed."""
    counts, faults, log = [], _Faults(), logging.getLogger("ostinato")

    def under_jit(tree, code, scope):
        scope["wrap"] = ostinato.jit
        exec(code, scope)
        counts.append(scope["step"].stats.region_replays)

    def under_auto(tree, code, scope):
        with Assigned(policy, AUTO=_HASTY), Auto() as auto:
            exec(auto.gate(tree, code, scope), scope)
        counts.append(auto.regions.replays)

    level = log.level
    try:
        log.setLevel(logging.DEBUG)
        with (
            Assigned(log, handlers=[faults], propagate=False),
            # So few steps leave no time for long surveys, or for regions to wait their turn.
            Assigned(unit, _LEAST_EVENTS=0),
            Assigned(spending.SharedAccount, admits=lambda *_: True),
            Assigned(budget.process, debt=0.0),
        ):
            _compare(script, _STEPS, under_jit if script.is_wrapped else under_auto)
    finally:
        log.setLevel(level)
    assert not faults.found, "\n".join([script.source, *faults.found])
    return counts[0]


def way_for(seed):
    return outlining.WAYS_TO_CUT[seed % len(outlining.WAYS_TO_CUT)]

"""Runs a program at many sizes, so that `jit` and `trace` use symbols for them."""

import contextlib
import random
import warnings

import pytest

import ostinato
from programs.stages import compare, compare_gradients, observe
from programs.writer import values

_ERRORS = (RuntimeError, IndexError, ValueError)


def _calls(program):
    """The function, and makers of its arguments in which one or two of the sizes keep changing."""
    counted, arguments = program.load()
    chance = random.Random(program.source)
    sizes = sorted({size for tensor in arguments(0) for size in tensor.shape})
    varying = chance.sample(sizes, min(len(sizes), chance.choice([1, 1, 2])))

    def resized(new):
        def changed(seed, sizes, *rest, **options):
            return values(seed, [new.get(size, size) for size in sizes], *rest, **options)

        return program.load(changed)[1]

    choices = [[2, 3, 4, 5, 6, 7, 9, 18]] * 4 + [[0, 1, 2, 3, 4, 6, 9, 33]] * 8
    others = [resized({size: chance.choice(each) for size in varying}) for each in choices]
    return (lambda *tensors: counted(*tensors, 0)), [arguments, *others]


def _check(name, ours, function, makers, compare_all):
    for arguments in makers:
        try:
            given = arguments(0)
        except _ERRORS:  # One is a view that another no longer has.
            continue
        try:
            expected = observe(function, arguments(0))
        except _ERRORS:
            with pytest.raises(_ERRORS):
                ours(*given)
            continue
        with contextlib.suppress(ostinato.TraceInputError):
            found = observe(ours, given)
            compare(f"{name} at {[x.shape for x in given]}", found, expected, strides=None)
            if compare_all:
                compare_gradients(found, expected)


def check_at_other_sizes(program):
    """Raises if a call differs from eager's. A trace may refuse sizes instead."""
    function, makers = _calls(program)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jitted = ostinato.jit(function)
        _check("jit", jitted, function, makers, compare_all=True)
        try:
            trace = ostinato.trace(function, tuple(makers[0](1)), check_trace=False)
        except _ERRORS:
            trace = None
        if trace and not any(w.category is ostinato.TracerWarning for w in caught):
            # A trace does not repeat `requires_grad_()`.
            _check("trace", trace, function, makers, "clone().requires_grad_" not in program.source)
    assert not any("as a bug" in str(w.message) for w in caught)
    return "replayed" if jitted.stats.replays else "not replayed"

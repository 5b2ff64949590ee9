"""Reads torch's settings through C, in a few nanoseconds where a Python getter takes fifty or more.

A getter's *witnesses* are numbers that decide what it says. While they are as they were at the
compile, the getter's answer is known; otherwise the getter is called.
"""

import ctypes
import functools
import operator
from typing import Any, NamedTuple

from ostinato._torch import ambient
from ostinato._torch.tensor_abi import word_at
from ostinato.cpu import symbols

ARGUMENTS = 3
NO_FIELD = -1
_PROTOTYPE = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * ARGUMENTS)
_MASKS = {1: 0xFF, 8: -1}


class Reading(NamedTuple):
    """A witness as words. With no `function`, the first argument stands for its result."""

    function: int
    first: int
    second: int
    third: int
    field: int
    other_field: int
    mask: int
    expected: int


class Shortcut(NamedTuple):
    """While each of the `readings` is as expected, the getter would return `answer`."""

    readings: list[Reading]
    answer: Any


def find(probe: Any) -> Shortcut | None:
    """Return the shortcut for a setting's getter, or None if it has none in this build of torch."""
    witnesses = next((each for known, each in ambient.WITNESSES.items() if known is probe), [])
    readings = [reading for reading in map(_read, witnesses) if reading]
    if not readings:
        return None
    answer = probe()
    return Shortcut(readings, answer) if readings == list(map(_read, witnesses)) else None


def _read(witness: ambient.Witness) -> Reading | None:
    """Return a witness with its present value, or None if it is missing or decides nothing."""
    if not (function := symbols.find(witness.symbol)):
        return None
    arguments = witness.arguments
    if witness.is_variable:
        function, arguments = 0, (function,)
    if witness.of_context:
        if not (context := symbols.find(ambient.CONTEXT)):
            return None
        arguments = (ctypes.PYFUNCTYPE(ctypes.c_int64)(context)(), *arguments)
    arguments += (0,) * (ARGUMENTS - len(arguments))
    found = _PROTOTYPE(function)(*arguments) if function else arguments[0]
    if witness.fields:
        found = functools.reduce(operator.xor, [word_at(found + at) for at in witness.fields])
    mask, fields = _MASKS[witness.bytes], (*witness.fields, NO_FIELD, NO_FIELD)[:2]
    if witness.only_if not in (None, found & mask):
        return None
    return Reading._make((function, *arguments, *fields, mask, found & mask))

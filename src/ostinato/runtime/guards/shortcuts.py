"""Reads torch's settings through C, in a few nanoseconds where a Python getter takes fifty or more.

Each C function here gives a byte that decides what a getter says. While it gives the byte that it
gave at the compile, the getter's answer is known; otherwise the getter is called.
"""

import ctypes
from typing import Any, NamedTuple

from ostinato._torch import ambient
from ostinato.cpu import symbols

ARGUMENTS = 3
_PROTOTYPE = ctypes.PYFUNCTYPE(ctypes.c_uint8, *[ctypes.c_int64] * ARGUMENTS)


class Shortcut(NamedTuple):
    """While the C `function` returns `byte` for `arguments`, the getter would return `answer`."""

    function: int
    arguments: tuple[int, ...]
    byte: int
    answer: Any


def find(probe: Any) -> Shortcut | None:
    """Return the shortcut for a setting's getter, or None if it has none in this build of torch."""
    witness = next((each for known, each in ambient.WITNESSES.items() if known is probe), None)
    if witness is None or not (function := symbols.find(witness.symbol)):
        return None
    arguments = witness.arguments
    if witness.of_context:
        if not (context := symbols.find(ambient.CONTEXT)):
            return None
        arguments = (ctypes.PYFUNCTYPE(ctypes.c_int64)(context)(), *arguments)
    arguments += (0,) * (ARGUMENTS - len(arguments))
    ask = _PROTOTYPE(function)
    byte, answer = ask(*arguments), probe()
    if ask(*arguments) != byte or (witness.only_if_true and not byte):
        return None
    return Shortcut(function, arguments, byte, answer)

"""Refusals for objects and calls that cannot be guarded or repeated."""

from typing import Any

import torch

from ostinato.diagnostics import Unsupported
from ostinato.record.state.calls import describe
from ostinato.record.state.tracked import TrackedObject

MOVE_IT = "Move that call outside the function, or return what it needs and make it afterwards."


def impure_call(function: Any) -> Unsupported:
    return Unsupported(f"it calls {describe(function)}(), which a replay would not", advice=MOVE_IT)


def draws(generator: str = "numpy.random") -> Unsupported:
    return Unsupported(
        f"it draws from {generator}, a generator that a replay would not move",
        advice="Draw with torch, or draw outside the function and pass the result in as a tensor.",
    )


def advances(iterator: TrackedObject) -> Unsupported:
    return Unsupported(
        f"it can advance the iterator {iterator.path}, which a replay would not",
        advice="Call next() outside the function, and pass in what it gives.",
    )


def unheard(function: Any, how: str) -> Unsupported:
    reason = f"it can call {describe(function)}() through {how}, where the recorder cannot see it"
    return Unsupported(reason, advice=MOVE_IT)


def unknown(tracked: TrackedObject) -> Unsupported:
    name = type(tracked.thing).__name__
    if isinstance(tracked.thing, torch.Tensor):
        what = (
            "a nested, quantised, conjugate or wrapped tensor" if name == "Tensor" else f"a {name}"
        )
        return Unsupported(f"{tracked.path} is {what}, which cannot be an input")
    if hasattr(type(tracked.thing), "__next__"):
        return advances(tracked)
    return Unsupported(
        f"it can use {tracked.path}, a {name} whose state cannot be guarded",
        advice="Use that object outside the function, and pass in what it gives.",
    )

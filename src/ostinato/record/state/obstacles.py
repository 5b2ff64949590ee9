"""Refusals for objects that a walk reaches and cannot guard."""

import torch

from ostinato.diagnostics import Unsupported
from ostinato.record.state.seen import Seen


def advances(iterator: Seen) -> Unsupported:
    return Unsupported(
        f"it can advance the iterator {iterator.path}, which a replay would not",
        advice="Call next() outside the function, and pass in what it gives.",
    )


def reseeds(seen: Seen) -> Unsupported:
    return Unsupported(
        f"it can set the state of a generator through {seen.path}, which a replay would not",
        advice="Seed outside the function.",
    )


def unknown(seen: Seen) -> Unsupported:
    name = type(seen.thing).__name__
    if isinstance(seen.thing, torch.Tensor):
        what = "a sparse, nested, conjugate or wrapped tensor" if name == "Tensor" else f"a {name}"
        return Unsupported(f"{seen.path} is {what}, which cannot be an input")
    if hasattr(type(seen.thing), "__next__"):
        return advances(seen)
    return Unsupported(
        f"it can use {seen.path}, a {name} whose state cannot be guarded",
        advice="Use that object outside the function, and pass in what it gives.",
    )

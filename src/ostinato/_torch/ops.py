"""Private names for describing and calling operators."""

import contextlib
from collections.abc import Iterator

import torch
from torch._ops import OpOverload

__all__ = ["UNSAFE_VIEW", "OpOverload", "below_autograd", "without_autocast"]

UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
#: A context with autocast off, since recorded operators already hold its casts.
without_autocast = torch._C._DisableAutocast


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Call operators where the recorder saw them: no history, no version bump, no autocast."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), without_autocast():
        yield

"""Private names for describing and calling operators."""

import contextlib
from collections.abc import Iterator

import torch
from torch._ops import OpOverload as OpOverload

UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
#: A context with autocast off, since recorded operators already hold its casts.
without_autocast = torch._C._DisableAutocast
#: A context without `torch.func`'s transforms, for bookkeeping that dispatch modes should see.
untransformed = torch._C._DisableFuncTorch
#: `(condition, message)` raises `RuntimeError` unless the one element of `condition` is true.
assert_true = torch.ops.aten._assert_async.msg


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Call operators where the recorder saw them: no history, no version bump, no autocast."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), without_autocast():
        yield

"""Private names for replaying on a device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In one call, and on a GPU in a few launches."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def share_memory(a: Tensor, b: Tensor) -> bool:
    return torch._C._is_alias_of(a, b)

"""Private names for replaying on a GPU."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target in one call, which on a GPU takes only a few launches."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def share_memory(a: Tensor, b: Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def distinct(generators: Iterable[T]) -> tuple[T, ...]:
    """Drop repeated generators and devices. Each operator gets a new wrapper of its generator."""
    return tuple({getattr(each, "_cdata", each): each for each in generators}.values())

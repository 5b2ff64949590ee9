"""Functional replacements for what ATen does only by writing or by sharing memory."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ostinato.ir import interpreter
from ostinato.ir.graph import Type, leaves


@dataclass(frozen=True, repr=False)
class OnCopies:
    """An operator that writes, made functional by running it on copies of what it writes.

    `written` has an entry for each written operand: its places among the leaves of the arguments.
    The call returns the leaves of `op`'s result at the places `fresh`, and then the copies.
    """

    op: Any
    written: tuple[tuple[int, ...], ...]
    fresh: tuple[int, ...] = ()

    @property
    def tags(self) -> Sequence[torch.Tag]:
        return getattr(self.op, "tags", ())

    def __repr__(self) -> str:
        return f"on_copies({self.op})"

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        tree = (args, tuple(kwargs.values()))
        flat = list(leaves(tree))
        copies = [_copy(flat[places[0]]) for places in self.written]
        for places, copy in zip(self.written, copies):
            for place in places:
                flat[place] = copy
        args, keywords = _refill(tree, iter(flat))
        returned = list(leaves(self.op(*args, **dict(zip(kwargs, keywords)))))
        return [*(returned[place] for place in self.fresh), *copies]


def _refill(tree: Any, supply: Iterator[Any]) -> Any:
    if isinstance(tree, list | tuple):
        return type(tree)(list(map(_refill, tree, itertools.repeat(supply))))
    return next(supply)


def _copy(tensor: Tensor) -> Tensor:
    """Copy a tensor with its gaps, since the numbers that a draw takes depend on the strides."""
    if tensor.is_contiguous():
        return tensor.clone()
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
    span = (Type.of(tensor).extent,), (1,)
    copy.as_strided(*span).copy_(tensor.as_strided(*span))
    return copy


@dataclass(frozen=True, repr=False)
class Routine:
    """A Python function on tensors that has no effects and raises no errors of its own."""

    function: Callable[..., Tensor]

    def __repr__(self) -> str:
        return self.function.__name__

    def __call__(self, *args: Any) -> Tensor:
        return self.function(*args)


def _window(
    base: Tensor,
    dtype: torch.dtype,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    conj: bool,
    neg: bool,
) -> Tensor:
    if int(base.storage_offset()) * base.itemsize % dtype.itemsize:
        raise ValueError(f"this memory cannot be seen as {dtype}")
    return interpreter.window(base, Type(dtype, sizes, strides, conj=conj, neg=neg), offset)


@Routine
def read_window(base: Tensor, window: Sequence[Any]) -> Tensor:
    """Return a copy of what a view shows, where `prims.view` and `prims.gather` cannot."""
    return _window(base, *window).clone()


@Routine
def write_window(base: Tensor, window: Sequence[Any], source: Tensor) -> Tensor:
    """Return a copy of `base` with `source` stored through a view that `prims.scatter` lacks."""
    copy = _copy(base)
    target = _window(copy, *window)
    # Only a fill may write through an expanded view, and its repeats are all equal.
    once = tuple(slice(None if stride else 1) for stride in target.stride())
    target[once].copy_(source.expand_as(target)[once])
    return copy

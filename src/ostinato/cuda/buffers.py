"""Views of a root's memory, batched copies between buffers, and saved copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.cuda import copy_each
from ostinato.ir.graph import Type, Value
from ostinato.ir.interpreter import window
from ostinato.ir.prims import Exit
from ostinato.ir.sizes import is_dense

ALIGNMENT = 16


def span(tensor: Tensor) -> Tensor:
    """Return a view of all of a tensor's memory, gaps included, that can be written to."""
    if is_dense(tensor.shape, tensor.stride()):
        return tensor
    return tensor.as_strided((Type.of(tensor).extent,), (1,))


@dataclass(frozen=True, repr=False)
class View:
    """An operator that makes the view `value` from its root and an index for each shift."""

    value: Value

    def __repr__(self) -> str:
        return "view"

    def __call__(self, root: Tensor, *indices: int) -> Tensor:
        offset = self.value.offset
        for index, shift in zip(indices, self.value.shifts):
            if not 0 <= index < shift.limit:
                raise Exit("an index is out of range")
            offset += index * shift.step
        return window(root, self.value.type, offset)


class Saved:
    """A copy of the contents of some tensors and the states of some generators."""

    def __init__(self, tensors: Sequence[Tensor], generators: Sequence[torch.Generator]) -> None:
        self._tensors, self._generators = tensors, generators
        self.contents = [torch.empty_like(tensor) for tensor in tensors]
        copy_across(self.contents, tensors)
        self.states = [generator.get_state() for generator in generators]

    def restore(self) -> None:
        copy_across(self._tensors, self.contents)
        for generator, state in zip(self._generators, self.states):
            generator.set_state(state)


def copy_across(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source to its target, in batches of one device and dtype, which are fast."""
    batches: dict[Any, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources):
        batches.setdefault((target.device, target.dtype), []).append((target, source))
    for pairs in batches.values():
        copy_each(*zip(*pairs))

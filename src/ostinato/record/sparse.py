"""Follows the dense memory that sparse tensors share, of which a graph knows nothing.

To a graph, a sparse tensor and each part that is taken from it are values of their own. That is
exact as long as no write to shared memory can be seen through another of them.
"""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import opaque
from ostinato._torch.recording import RUN_BACKWARD, storage_of
from ostinato.diagnostics import Unsupported
from ostinato.ir.graph import Type, Value
from ostinato.record.sources import Owner, owner_of
from ostinato.record.tape import Tape

_WRITES = "it writes to memory that a sparse tensor shares"
_CLONE = "Clone the indices and values that go into the sparse tensor, or that come out of it."


@dataclass(frozen=True, repr=False)
class RequireShape:
    """An operator that raises unless a sparse tensor has this shape, which its type leaves out."""

    shape: torch.Size

    def __call__(self, sparse: Tensor) -> None:
        if sparse.shape != self.shape:
            raise ValueError("the shape of a sparse tensor has changed")

    def __repr__(self) -> str:
        return f"require_shape({'x'.join(map(str, self.shape))})"


@dataclass(frozen=True)
class Sketch:
    """What a symbolic run needs of a sparse result, to make a stand-in with at most one entry."""

    layout: torch.layout
    shape: torch.Size
    #: The type of each part, and the place among the operands of a dense one whose memory it holds.
    parts: tuple[tuple[Type, int | None], ...]


@dataclass
class _Shared:
    """The values whose tensors lie in one storage."""

    sparse: list[Value] = field(default_factory=list)
    #: Dense roots that were taken out of a sparse tensor.
    parts: list[Value] = field(default_factory=list)
    #: Dense roots that went into one. A replay gives it copies of those that are not `lent`.
    sources: list[Value] = field(default_factory=list)
    #: Whether a replay's sparse tensors look at this very memory, as it belongs to an input.
    lent: bool = False


class SparseMemory:
    """The storages that the sparse tensors of one call hold."""

    def __init__(self, tape: Tape, inputs: Mapping[Value, Tensor]) -> None:
        self.tape, self._inputs = tape, inputs
        self._shared: dict[object, _Shared] = {}
        self._storages: dict[Value, list[object]] = {}
        #: Values whose memory has been written through another.
        self.stale: set[Value] = set()
        #: Parts that only autograd has asked for, so that Python knows nothing of their sizes.
        self.inspected: set[Value] = set()
        #: The sparse results of the call's operators, in order.
        self.sketches: list[Sketch] = []

    @property
    def is_used(self) -> bool:
        return bool(self._storages)

    def add(self, tensor: Tensor, value: Value) -> None:
        """Note a new value that has no memory of its own in the graph."""
        if opaque.is_sparse(tensor):
            parts = [part for part in opaque.parts_of(tensor) if part.untyped_storage().nbytes()]
            self._storages[value] = list(map(storage_of, parts))
            for storage in self._storages[value]:
                shared = self._shared.setdefault(storage, _Shared())
                shared.sparse.append(value)
                shared.lent |= value in self._inputs

    def sketch(self, tensor: Tensor, storages: list[object]) -> None:
        """Note the sparse result of a call whose operands lie in `storages`."""
        places = {storage: at for at, storage in enumerate(storages)}
        parts = [(Type.of(part), places.get(storage_of(part))) for part in opaque.parts_of(tensor)]
        self.sketches.append(Sketch(tensor.layout, tensor.shape, tuple(parts)))

    def holds(self, value: Value, storage: object) -> bool:
        """Return whether `value` is a sparse tensor with a part in `storage`."""
        return storage in self._storages.get(value, ())

    def add_part(self, root: Value, storage: object) -> None:
        self._shared[storage].parts.append(root)

    def source(self, value: Value, storage: object) -> Value:
        """Return what to make a sparse tensor from in place of `value`, whose memory it holds.

        That is a copy which no pass removes, unless `value` views an input that is not trained.
        """
        shared, given = self._shared[storage], self._inputs.get(value.root)
        shared.sources.append(value.root)
        if given is not None and not given.requires_grad:
            shared.lent = True
            return value
        copy = Value(Type.contiguous(value.type.dtype, value.type.sizes, value.type.device))
        self.tape.call(torch.ops.aten.alias_copy.default, [value], [copy])
        return copy

    def note_call(self, func: Any, results: list[Value | None]) -> None:
        if func in opaque.INSPECT_GRADIENT and opaque.is_accumulating_gradient():
            frame: FrameType | None = sys._getframe(1)
            while frame and owner_of(frame.f_code.co_filename) is Owner.OSTINATO:
                frame = frame.f_back
            if frame and frame.f_code is RUN_BACKWARD:
                self.inspected.update(filter(None, results))

    def note_write(self, root: Value, storage: object) -> None:
        if shared := self._shared.get(storage):
            if shared.lent or root in shared.parts:
                raise Unsupported(_WRITES, advice=_CLONE)
            self.stale.update(shared.sparse, shared.parts)

    def require_fresh(self, value: Value) -> None:
        if value.root in self.stale:
            raise Unsupported(_WRITES, advice=_CLONE)

    def require_separable(self, outputs: Collection[Value]) -> None:
        """Refuse results that share memory in eager, and would not in a replay."""
        made = {value.root for value in outputs} - self._inputs.keys()
        for shared in self._shared.values():
            members = {*shared.sparse, *shared.parts, *shared.sources}
            seen = {value for value in members if value in made or value in self._inputs}
            is_lost = any(
                value in made or not shared.lent for value in seen if not value.type.opaque
            )
            if is_lost and len(seen) > 1 and not made.isdisjoint(seen):
                reason = "it returns or stores memory that a sparse tensor shares"
                raise Unsupported(reason, advice=_CLONE)

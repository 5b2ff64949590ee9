"""Stand-ins for the sparse results of a symbolic run, such as an embedding's gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ostinato._torch import fake, opaque
from ostinato._torch.recording import unseen
from ostinato.ir.graph import Type
from ostinato.record.sparse import Sketch


def stand_in(sketch: Sketch | None, operands: Sequence[Tensor]) -> Tensor:
    """Return a sparse tensor of the real one's shape, which holds the same operands' memory.

    No kernel may read it, as its indices are arbitrary.
    """
    if sketch is None or sketch.layout != torch.sparse_coo:
        raise ValueError("it gives a compressed, nested or quantised tensor")

    def part(type_: Type, within: int | None, dim: int) -> Tensor:
        sizes = [min(size, 1) if at == dim else size for at, size in enumerate(type_.sizes)]
        type_ = Type.contiguous(type_.dtype, sizes, type_.device)
        with unseen():
            if within is None or operands[within].untyped_storage().nbytes() < _bytes(type_):
                return type_.empty()
        return fake.over(operands[within], type_.dtype, type_.sizes, type_.strides, 0)

    indices, values = sketch.parts
    return opaque.unchecked_coo(part(*indices, dim=1), part(*values, dim=0), sketch.shape)


def _bytes(type_: Type) -> int:
    return int(type_.numel) * type_.dtype.itemsize

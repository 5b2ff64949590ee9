"""Says which memory a step of fixed sizes reads and writes, and whether it can fail."""

import math
from typing import NamedTuple

from ostinato.plan import forms
from ostinato.plan.steps import (
    Access,
    ArenaSlice,
    Buffer,
    Constant,
    Draw,
    Kernel,
    Loop,
    Product,
    Ref,
)


class Footprint(NamedTuple):
    """`size` bytes that lie between the bytes `start` and `stop` of a buffer."""

    buffer: Buffer
    start: int
    stop: int
    size: int
    writes: bool


def kernel_of(step: Loop | Product) -> Kernel:
    return step.kernel if isinstance(step, Loop) else step.epilogue


def can_fail(step: Loop | Product | Draw) -> bool:
    """Return whether a step's kernel checks anything."""
    if isinstance(step, Draw) or (isinstance(step, Product) and forms.can_exit(step.form)):
        return True
    return any(
        op.name == "check" or (type(op.detail) is Access and op.detail.terms)
        for op in kernel_of(step).ops
    )


def footprints(step: Loop | Product | Draw) -> list[Footprint]:
    """Return the memory of each of a step's accesses."""
    if isinstance(step, Draw):
        return [_whole(ref, ref is step.out) for ref in step.refs]
    kernel = kernel_of(step)
    accesses = {(op.detail, op.name != "load"): 0 for op in kernel.ops if type(op.detail) is Access}
    found = [_of_access(step.operands[a.operand], a, kernel, writes) for a, writes in accesses]
    if isinstance(step, Product):
        own = min((access.operand for access, _ in accesses), default=len(step.operands))
        found += [_whole(ref, at >= step.reads) for at, ref in enumerate(step.operands[:own])]
    return found


def bytes_in(buffer: Buffer) -> int:
    """Return how many bytes a buffer spans."""
    if isinstance(buffer, ArenaSlice):
        return buffer.size
    if isinstance(buffer, Constant):
        return buffer.tensor.nbytes
    return buffer.type.extent * buffer.type.dtype.itemsize


def _whole(ref: Ref, writes: bool) -> Footprint:
    return _strided(ref, ref.type.sizes, ref.type.strides, writes)


def _of_access(ref: Ref, access: Access, kernel: Kernel, writes: bool) -> Footprint:
    if not access.terms:
        return _strided(ref, kernel.sizes, access.strides, writes)
    size = math.prod(kernel.sizes) * ref.type.dtype.itemsize
    return Footprint(ref.buffer, 0, bytes_in(ref.buffer), size, writes)


def _strided(ref: Ref, sizes: tuple[int, ...], strides: tuple[int, ...], writes: bool) -> Footprint:
    first, last, count = ref.offset, ref.offset, 1
    for size, stride in zip(sizes, strides):
        if stride and size:
            first += min(stride, 0) * (size - 1)
            last += max(stride, 0) * (size - 1)
            count *= size
    each = ref.type.dtype.itemsize
    return Footprint(ref.buffer, first * each, (last + 1) * each, count * each, writes)

"""Cuts steps of fixed sizes along their first dimension, so that two threads can take half each.

Where a chain of steps is cut by the rows of a batch, each thread reads only what it wrote.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ostinato.plan import forms
from ostinato.plan.footprints import can_fail, footprints, kernel_of
from ostinato.plan.partial_sums import partial_sums
from ostinato.plan.steps import Access, Buffer, Constant, Draw, Kernel, Loop, Matmul, Product, Ref

# The fewest rows that fill a tile, and that repay packing the other operand once more.
_FEWEST_ROWS, _FEWEST_PACKING_ROWS = 4, 32
# An operand that this many steps read, such as a recurrence's weight, stays in both caches.
_MANY_READERS = 8
# Up to this many elements, an operand takes no time to pack.
_TINY = 256

#: By a step, its two halves, and for partial sums the loop that adds them.
Halves = dict[Any, tuple[Any, ...]]


def choose_halves(
    steps: Sequence[Loop | Product | Draw], heavy: Collection[Any], free: int
) -> Halves:
    """Return the halves of the `heavy` steps, and of those whose halves would share little.

    A loop does little work on each byte, so it is cut only if the step that it reads from is.
    Partial sums lie in the arena from the byte `free` on.
    """
    readers = Counter(buffer for step in steps for buffer in {ref.buffer for ref in step.refs})
    found: Halves = {}
    in_halves: set[Buffer] = set()
    for step in steps:
        follows = isinstance(step, Product) or any(ref.buffer in in_halves for ref in step.refs)
        if isinstance(step, Draw) or not (follows or step in heavy):
            continue
        if parts := partial_sums(step, in_halves, free):
            found[step] = parts
        if parts or not (halves := halve(step)):
            continue
        apart, shared, written = 0, 0, []
        for one, other in zip(*map(footprints, halves), strict=True):
            if other.start >= one.stop:
                apart += one.size + other.size
                written += [one.buffer] * one.writes
            elif one.writes:
                break
            elif readers[one.buffer] < _MANY_READERS:
                shared += one.size
        else:
            if apart >= shared or step in heavy:
                found[step] = halves
                in_halves.update(written)
    return found


def halve(step: Loop | Product) -> tuple[Any, Any] | None:
    """Return two steps that do the work of one between them, if its form allows that."""
    kernel = kernel_of(step)
    is_even = kernel.sizes and kernel.sizes[0] % 2 == 0
    if not is_even or 0 in kernel.reduced or kernel.ordered or can_fail(step):
        return None
    half, first = kernel.sizes[0] // 2, step
    strides: dict[int, int] = {}
    if isinstance(step, Product):
        if not (found := _half_form(step.form, half)):
            return None
        strides.update(enumerate(found[1]))
        own = list(zip(step.operands, found[1]))
        if not all(_can_narrow(ref, 2 * half, stride) for ref, stride in own if stride):
            return None
        narrowed = [_narrowed(ref, half) if stride else ref for ref, stride in own]
        first = replace(step, form=found[0], operands=(*narrowed, *step.operands[len(own) :]))
    for access in (op.detail for op in kernel.ops if type(op.detail) is Access):
        if strides.setdefault(access.operand, access.strides[0]) != access.strides[0]:
            return None
    if len(strides) != len(step.operands):
        return None
    kernel = replace(kernel, sizes=(half, *kernel.sizes[1:]))
    moved = [Ref(r.buffer, r.type, r.offset + half * strides[n]) for n, r in enumerate(first.refs)]
    return _with(first, kernel, first.operands), _with(first, _from(kernel, half), tuple(moved))


def _half_form(form: Any, half: int) -> tuple[Any, list[int]] | None:
    """Return a form whose first size is `half`, and that dimension's stride in each own operand."""
    match form:
        case Matmul(batch=(_, *rest)):
            return replace(form, batch=(half, *rest)), [form.a_strides[0], form.b_strides[0]]
        case Matmul():
            packs = form.b_strides[1] != 1 and form.n * form.k > _TINY
            if half >= (_FEWEST_PACKING_ROWS if packs else _FEWEST_ROWS):
                return replace(form, m=half), [form.a_strides[0], 0]
        case forms.Attention(batch=(_, *rest)):
            return replace(form, batch=(half, *rest)), [each[0] for each in form.strides]
        case forms.AttentionGradient() if found := _half_form(form.forward, half):
            return replace(form, forward=found[0]), found[1] + [each[0] for each in form.strides]
    return None


def _can_narrow(ref: Ref, rows: int, stride: int) -> bool:
    """Return whether an operand's first dimension is the one to cut. A constant is packed whole."""
    is_first = ref.type.sizes[:1] == (rows,) and ref.type.strides[0] == stride
    return is_first and not isinstance(ref.buffer, Constant)


def _narrowed(ref: Ref, rows: int) -> Ref:
    return replace(ref, type=replace(ref.type, sizes=(rows, *ref.type.sizes[1:])))


def _with(step: Loop | Product, kernel: Kernel, operands: tuple[Ref, ...]) -> Loop | Product:
    if isinstance(step, Loop):
        return replace(step, kernel=kernel, operands=operands)
    return replace(step, epilogue=kernel, operands=operands)


def _from(kernel: Kernel, start: int) -> Kernel:
    """Return the kernel with its indices counted from position `start` of the first dimension."""
    ops = list(kernel.ops)
    for line, op in enumerate(ops):
        if op.name == "index":
            offset, strides = op.detail
            ops[line] = op._replace(detail=(offset + start * strides[0], strides))
    return kernel if tuple(ops) == kernel.ops else replace(kernel, ops=tuple(ops))

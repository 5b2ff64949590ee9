"""A plan as plain data: buffers, kernels, and the steps that apply one to the other.

Kernels are hashable and name no buffer or offset, so steps that do the same work share their code.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ostinato.diagnostics import Source
from ostinato.ir.graph import Node, Type, Value, leaves
from ostinato.ir.immutable import immutable, remembered

ALIGNMENT = 64


def aligned(size: int) -> int:
    """Round a number of bytes up to a multiple of `ALIGNMENT`."""
    return -(-size // ALIGNMENT) * ALIGNMENT


# Buffers, which compare by identity


@immutable(eq=False)
class Input:
    """The tensor or number at `index` among the inputs. A number takes 8 bytes, or 1 if a bool."""

    index: int
    type: Type


@immutable(eq=False)
class Fresh:
    """A tensor that each run allocates anew, because an output lies in it. Never a number."""

    type: Type


@immutable(eq=False)
class ArenaSlice:
    """`size` bytes of the arena from `start`, which is a multiple of `ALIGNMENT`."""

    start: int
    size: int


@immutable(eq=False)
class Constant:
    """A tensor that the plan holds. Nothing writes it, and no output lies in it."""

    tensor: torch.Tensor


@immutable(eq=False)
class Returned:
    """What a `Call` returned, brought to this type: a tensor, an opaque tensor or a number."""

    type: Type


Buffer = Input | Fresh | ArenaSlice | Constant | Returned


@immutable()
class Ref:
    """A value of `type` that starts `offset` of its elements after a buffer's first element."""

    buffer: Buffer
    type: Type
    offset: int = 0

    @property
    def byte_offset(self) -> int:
        return self.offset * self.type.dtype.itemsize


# Kernels


class Access(NamedTuple):
    """A read or write of element `p . strides + sum(index * step)` of an operand, at position `p`.

    Each of `terms` is `(step, limit)` for one index, which must be in `range(limit)`.
    """

    operand: int
    strides: tuple[int, ...]
    terms: tuple[tuple[int, int], ...] = ()
    #: For an `accumulate`, the primitive of the old element and the new one.
    combine: str | None = None


class Op(NamedTuple):
    """One line of a kernel; `args` are the positions of earlier lines.

    | name                         | args            | detail                                |
    |------------------------------|-----------------|---------------------------------------|
    | a pointwise primitive's      | its operands    | True for Python's exact arithmetic    |
    | a reduction's                | the operand, and for `argmax` and `argmin` its index   ||
    | `literal`                    |                 | its `repr`, which tells 0.0 from -0.0 |
    | `index`                      |                 | `(offset, strides)`                   |
    | `load`                       | indices         | an `Access`                           |
    | `store`, `accumulate`        | value, indices  | an `Access`                           |
    | `check`                      | a condition     |                                       |
    | `product`                    |                 | (only in an epilogue)                 |
    """

    name: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    detail: Any = None


@immutable(slots=False)
class Kernel:
    """A loop nest that runs `ops` at each position. Reductions run over all `reduced` dimensions.

    Positions may be visited in any order and more than once, unless the kernel is `in_place` (once
    each) or `ordered` (once each, and those that store at one address in row-major order).
    """

    sizes: tuple[int, ...]
    ops: tuple[Op, ...]
    reduced: tuple[int, ...] = ()
    in_place: bool = False
    ordered: bool = False

    def __hash__(self) -> int:
        return self._hash

    @remembered
    def _hash(self) -> int:
        return hash((self.sizes, self.ops, self.reduced))


@immutable()
class Matmul:
    """`[*batch, m, k] @ [*batch, k, n]`, with no size 0. The epilogue covers `[*batch, m, n]`."""

    dtype: torch.dtype
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    a_strides: tuple[int, ...]
    b_strides: tuple[int, ...]


@immutable()
class Claim:
    """A node, or a part of one, that becomes a `Product` of this `form`.

    The kernel takes `reads` and fills `fills` by itself. It hands each element of `result` to the
    epilogue, at a position in `sizes`; `strides` lead from there into the memory of `result`.
    """

    form: Hashable
    reads: tuple[Value, ...]
    result: Value | None
    sizes: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    fills: tuple[Value, ...] = ()


# Steps


@immutable(eq=False)
class Loop:
    """A fused loop nest. It gets the address of each operand's first element."""

    kernel: Kernel
    operands: tuple[Ref, ...]
    sources: tuple[Source, ...] = ()
    #: The one of `sources` that gives it the most arithmetic.
    busiest: Source | None = None

    @property
    def refs(self) -> Sequence[Ref]:
        return self.operands


@immutable(eq=False)
class Product:
    """A `Matmul` or another claimed form, whose results only its pointwise epilogue stores.

    `operands` are the claim's `reads` (for a `Matmul`, a and b), then its `fills`, then what the
    epilogue accesses. No memory is both read and stored, so an element may be finished twice.
    The first of `sources` is the product's own line.
    """

    form: Hashable
    epilogue: Kernel
    operands: tuple[Ref, ...]
    sources: tuple[Source, ...] = ()
    #: How many `reads` the claim has.
    reads: int = 0

    @property
    def refs(self) -> Sequence[Ref]:
        return self.operands


@immutable(eq=False)
class Call:
    """An ATen call, `op(*args, **kwargs)` with a `Ref` for each value. `results` are as in `Node`.

    After the step, the run may drop the tensors in `Plan.releases` for it.
    """

    node: Node
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Returned | None, ...]
    sources: tuple[Source, ...] = ()

    @property
    def refs(self) -> list[Ref]:
        """The values among its arguments, in order."""
        return [leaf for leaf in leaves((self.args, *self.kwargs.values())) if type(leaf) is Ref]


@immutable(eq=False)
class Draw:
    """A draw of the primitive `name` into `out`. An argument is a float, or a number's `Ref`."""

    name: str
    args: tuple[Any, ...]
    out: Ref
    sources: tuple[Source, ...] = ()

    @property
    def refs(self) -> Sequence[Ref]:
        return [self.out, *(arg for arg in self.args if type(arg) is Ref)]


Step = Loop | Product | Call | Draw


def main_source(step: Step) -> Source | None:
    """Return the source that a step's time belongs to: a product's own, or a loop's busiest."""
    return (
        step.busiest if isinstance(step, Loop) and step.busiest else next(iter(step.sources), None)
    )


@immutable(eq=False)
class Plan:
    """The steps and buffers that compute a graph. A run takes `steps` in order and gives `outputs`.

    An output that is a number may lie in any buffer; a tensor lies in an `Input`, a `Fresh` or a
    `Returned`. `releases[i]` are the `Returned` buffers that nothing needs after step `i`.

    A step that changes an input comes after every step that can exit, or else has an entry in
    `undo`: an exit at step `i` runs, last first, the loop of each `(j, loop)` with `j < i`.
    """

    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Ref, ...]
    arena_bytes: int
    written: tuple[Input, ...]
    releases: dict[int, list[Returned]]
    undo: tuple[tuple[int, Loop], ...] = ()
    #: The last step that can exit, or -1. It is None if that is not known.
    last_exit: int | None = None

    def __str__(self) -> str:
        from ostinato.plan.printer import show

        return show(self)

"""Cuts a sum over a batch's rows in two, so that each thread adds up the rows that it made.

Such a step, as for the gradient of a weight or a bias, becomes two partial sums and a loop that
adds them. It pays if the result is much smaller than the rows, as only the result changes cores.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from ostinato.ir.graph import Type
from ostinato.ir.prims import PRIMS, Kind
from ostinato.plan.footprints import can_fail, footprints, kernel_of
from ostinato.plan.steps import (
    Access,
    ArenaSlice,
    Buffer,
    Kernel,
    Loop,
    Matmul,
    Op,
    Product,
    Ref,
    aligned,
)

_LEAST_READ_PER_RESULT = 8
_DTYPES = (torch.float32, torch.float64)
_PARTS = (-1, -2)  # keys for the lines that load two partial sums
_SUMS = ("product", *(name for name, prim in PRIMS.items() if prim.kind is Kind.REDUCTION))

#: By a line of a kernel that is a sum, where each half of the rows leaves its part of it.
_Places = dict[int, list[Ref]]


def partial_sums(step: Loop | Product, in_halves: Collection[Buffer], free: int) -> tuple[Any, ...]:
    """Return the three parts of a step that sums rows which lie `in_halves`, or else nothing.

    The partial sums lie in the arena from the byte `free` on.
    """
    kernel = kernel_of(step)
    sizes = kernel.sizes[: len(kernel.sizes) - len(kernel.reduced)]
    places: _Places = {}
    at = free
    for line, op in enumerate(kernel.ops):
        if op.name == "index" or (op.name in _SUMS and not _is_float_sum(op)):
            return ()
        for _ in range(2 * (op.name in _SUMS)):
            room = ArenaSlice(at, aligned(math.prod(sizes) * op.dtype.itemsize))
            places.setdefault(line, []).append(Ref(room, Type(op.dtype)))
            at += room.size
    if not places or kernel.in_place or kernel.ordered or can_fail(step):
        return ()
    strides = Type.contiguous(torch.float32, sizes).strides
    cut: Any = _of_loop if isinstance(step, Loop) else _of_product
    halves, last = cut(step, places, strides), _adding(step, places, strides)
    if not (halves and last):
        return ()
    rows = [(x, y) for x, y in zip(*map(footprints, halves)) if not x.writes and x != y]
    is_local = all(x.buffer in in_halves and x.stop <= y.start for x, y in rows)
    is_long = 4 * sum(x.size for x, _ in rows) >= _LEAST_READ_PER_RESULT * (at - free)
    return (*halves, last) if is_local and is_long else ()


def _is_float_sum(op: Op) -> bool:
    return op.name in ("product", "sum") and op.dtype in _DTYPES


def _of_product(step: Product, places: _Places, strides: tuple[int, ...]) -> list[Product]:
    form = step.form
    if type(form) is not Matmul or form.batch or form.k % 2 or step.reads != 2:
        return []
    (a, b, *_), half, ((line, totals),) = step.operands, form.k // 2, places.items()
    found = a.type.sizes, a.type.strides, b.type.sizes, b.type.strides
    if found != ((form.m, form.k), form.a_strides, (form.k, form.n), form.b_strides):
        return []
    left, right = replace(a.type, sizes=(form.m, half)), replace(b.type, sizes=(half, form.n))
    product = step.epilogue.ops[line]
    bare = Kernel(
        step.epilogue.sizes, (product, Op("store", product.dtype, (0,), Access(2, strides)))
    )
    parts = []
    for start, total in zip((0, half), totals):
        x = Ref(a.buffer, left, a.offset + start * form.a_strides[1])
        y = Ref(b.buffer, right, b.offset + start * form.b_strides[0])
        parts.append(
            replace(step, form=replace(form, k=half), epilogue=bare, operands=(x, y, total))
        )
    return parts


def _of_loop(step: Loop, places: _Places, strides: tuple[int, ...]) -> list[Loop]:
    kernel, dim = step.kernel, len(strides)
    summed = _needed(kernel.ops, [kernel.ops[line].args[0] for line in places], stops=places)
    if kernel.sizes[dim] % 2 or not places.keys().isdisjoint(summed):
        return []
    half, parts = kernel.sizes[dim] // 2, []
    for number in (0, 1):
        writer = _Writer()
        for line in summed:
            op = kernel.ops[line]
            if type(op.detail) is Access:
                ref, along = step.operands[op.detail.operand], op.detail.strides[dim]
                writer.copy(line, op, replace(ref, offset=ref.offset + number * half * along))
            else:
                writer.copy(line, op)
        for line, totals in places.items():
            op, access = kernel.ops[line], Access(0, strides + (0,) * len(kernel.reduced))
            writer.copy(line, op)
            writer.copy(None, Op("store", op.dtype, (line,), access), totals[number])
        parts.append(
            writer.loop(step, (*kernel.sizes[:dim], half, *kernel.sizes[dim + 1 :]), kernel.reduced)
        )
    return parts


def _adding(step: Loop | Product, places: _Places, strides: tuple[int, ...]) -> Loop | None:
    """Return the loop that adds the partial sums and does the rest, unless that needs the rows."""
    kernel, rank, writer = kernel_of(step), len(strides), _Writer()
    stores = [line for line, op in enumerate(kernel.ops) if op.name == "store"]
    for line in _needed(kernel.ops, stores, stops=places):
        op = kernel.ops[line]
        if line in places:
            for name, total in zip(_PARTS, places[line]):
                writer.copy(name, Op("load", op.dtype, (), Access(0, strides)), total)
            writer.copy(line, Op("add", op.dtype, _PARTS))
        elif type(op.detail) is not Access:
            writer.copy(line, op)
        elif any(op.detail.strides[rank:]):
            return None
        else:
            access = op.detail._replace(strides=op.detail.strides[:rank])
            writer.copy(line, op._replace(detail=access), step.operands[access.operand])
    return writer.loop(step, kernel.sizes[:rank], ())


def _needed(ops: Sequence[Op], roots: Sequence[int], stops: Collection[int]) -> list[int]:
    """Return in order the `roots` and the lines that they need, going no further than `stops`."""
    found = set(roots)
    for line in reversed(range(len(ops))):
        if line in found and line not in stops:
            found.update(ops[line].args)
    return sorted(found)


class _Writer:
    """Makes a loop of ops that name their arguments by keys, and have operands of their own."""

    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._operands: list[Ref] = []
        self._lines: dict[Any, int] = {}

    def copy(self, key: Any, op: Op, operand: Ref | None = None) -> None:
        if operand:
            op = op._replace(detail=op.detail._replace(operand=len(self._operands)))
            self._operands.append(operand)
        self._ops.append(op._replace(args=tuple(self._lines[arg] for arg in op.args)))
        self._lines[key] = len(self._ops) - 1

    def loop(self, like: Loop | Product, sizes: tuple[int, ...], reduced: tuple[int, ...]) -> Loop:
        return Loop(Kernel(sizes, tuple(self._ops), reduced), tuple(self._operands), like.sources)

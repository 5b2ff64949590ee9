"""Flattens a nest's expressions into a `Kernel`, with as few loops and operands as it can have."""

import functools
from collections.abc import Callable
from typing import Any

from ostinato.ir.graph import Value
from ostinato.plan.axes import Axis, Index, Strides, finest, resolve, stride_along
from ostinato.plan.pending import Expr, Nest, Place
from ostinato.plan.steps import Access, Kernel, Op

Operand = tuple[Value, int]
_as_op = functools.partial(tuple.__new__, Op)  # `Op._make`, without a call of Python


def flatten(nest: Nest, owner: Callable[[Value], Value]) -> tuple[Kernel, list[Operand]]:
    """Return the kernel, and each operand's root and offset. Values with one `owner` alias."""
    sizes, reduced, strides_of = _product_loops(nest) if nest.claim else _fewest_loops(nest)
    first = len(nest.claim.reads) + len(nest.claim.fills) if nest.claim else 0
    operands: dict[Operand, int] = {}
    lines: dict[tuple[Any, ...], int] = {}
    line_of: dict[Expr, int] = {}

    def emit(expr: Expr) -> int:
        while expr.forwarded:
            expr = expr.forwarded
        line = line_of.get(expr)
        if line is None:
            args, detail = tuple(map(emit, expr.args)) if expr.args else (), expr.detail
            if type(detail) is Place:
                at = detail.at
                operand = operands.setdefault(
                    (owner(detail.root), at.offset), first + len(operands)
                )
                detail = Access(operand, strides_of(at.strides), detail.terms, detail.combine)
            elif type(detail) is Index:
                detail = detail.offset, strides_of(detail.strides)
            line = line_of[expr] = lines.setdefault(
                (expr.name, expr.dtype, args, detail), len(lines)
            )
        return line

    # Stores come last, so that a kernel which updates an input has read all of it by then.
    for expr in (*nest.checks, *[store.args[0] for store in nest.stores], *nest.stores):
        emit(expr)
    loaded = {owner(load.detail.root) for load in nest.loads}
    in_place = any(s.name == "accumulate" or owner(s.detail.root) in loaded for s in nest.stores)
    return Kernel(sizes, tuple(map(_as_op, lines)), reduced, in_place, nest.ordered), list(operands)


_Loops = tuple[tuple[int, ...], tuple[int, ...], Callable[[Strides], tuple[int, ...]]]


def _fewest_loops(nest: Nest) -> _Loops:
    """Merge neighbouring axes into one loop wherever every address runs straight through them."""
    if not nest.axes:
        return (), (), lambda strides: ()
    indices = [access.detail.at for access in (*nest.loads, *nest.stores)]
    indices += [expr.detail for expr in nest.indices]
    known = {id(index.strides): resolve(index.strides) for index in indices}
    every = known.values()
    reduced = set(finest(nest.reduced))
    loops: list[Axis] = []
    sizes: list[int] = []
    for axis in sorted(finest(nest.axes), key=reduced.__contains__):
        if (
            loops
            and (loops[-1] in reduced) == (axis in reduced)
            and all(s.get(loops[-1], 0) == s.get(axis, 0) * axis.size for s in every)
        ):
            loops[-1] = axis
            sizes[-1] *= axis.size
        else:
            loops.append(axis)
            sizes.append(axis.size)
    zeros = [0] * len(loops)

    def strides_of(strides: Strides) -> tuple[int, ...]:
        resolved = known.get(id(strides)) or resolve(strides)
        return tuple(map(resolved.get, loops, zeros))

    return tuple(sizes), tuple(d for d, axis in enumerate(loops) if axis in reduced), strides_of


def _product_loops(nest: Nest) -> _Loops:
    assert nest.claim
    sizes = nest.claim.sizes

    def strides_of(strides: Strides) -> tuple[int, ...]:
        resolved = resolve(strides)
        along = iter([stride_along(axis, resolved) or 0 for axis in nest.axes])
        return tuple([0 if size == 1 else next(along) for size in sizes])

    return sizes, (), strides_of

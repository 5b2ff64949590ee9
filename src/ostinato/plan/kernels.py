"""Flattens a nest's expressions into a `Kernel`, with as few loops and operands as it can have."""

from collections.abc import Callable

from ostinato.ir.graph import Value
from ostinato.plan.axes import Axis, Strides, finest, resolve, stride_along
from ostinato.plan.pending import Expr, Nest
from ostinato.plan.steps import Access, Kernel, Op

Operand = tuple[Value, int]


def flatten(nest: Nest, owner: Callable[[Value], Value]) -> tuple[Kernel, list[Operand]]:
    """Return the kernel, and each operand's root and offset. Values with one `owner` alias."""
    sizes, reduced, strides_of = _product_loops(nest) if nest.claim else _fewest_loops(nest)
    first = len(nest.claim.reads) + len(nest.claim.fills) if nest.claim else 0
    operands: dict[Operand, int] = {}
    lines: dict[Op, int] = {}
    line_of: dict[Expr, int] = {}

    def emit(expr: Expr) -> int:
        while expr.forwarded:
            expr = expr.forwarded
        if expr not in line_of:
            args, detail = tuple(map(emit, expr.args)), expr.detail
            if expr.name == "index":
                detail = detail.offset, strides_of(detail.strides)
            elif expr.name in ("load", "store", "accumulate"):
                root, at, terms = detail
                operand = operands.setdefault((owner(root), at.offset), first + len(operands))
                detail = Access(operand, strides_of(at.strides), terms)
            line_of[expr] = lines.setdefault(Op(expr.name, expr.dtype, args, detail), len(lines))
        return line_of[expr]

    # Stores come last, so that a kernel which updates an input has read all of it by then.
    for expr in (*nest.checks, *(store.args[0] for store in nest.stores), *nest.stores):
        emit(expr)
    loaded = {owner(load.detail.root) for load in nest.loads}
    in_place = any(s.name == "accumulate" or owner(s.detail.root) in loaded for s in nest.stores)
    return Kernel(sizes, tuple(lines), reduced, in_place, nest.ordered), list(operands)


_Loops = tuple[tuple[int, ...], tuple[int, ...], Callable[[Strides], tuple[int, ...]]]


def _fewest_loops(nest: Nest) -> _Loops:
    """Merge neighbouring axes into one loop wherever every address runs straight through them."""
    indices = [access.detail.at for access in (*nest.loads, *nest.stores)]
    every = [resolve(index.strides) for index in indices + [e.detail for e in nest.indices]]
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

    def strides_of(strides: Strides) -> tuple[int, ...]:
        resolved = resolve(strides)
        return tuple([resolved.get(axis, 0) for axis in loops])

    return tuple(sizes), tuple(d for d, axis in enumerate(loops) if axis in reduced), strides_of


def _product_loops(nest: Nest) -> _Loops:
    assert nest.claim
    sizes = nest.claim.sizes

    def strides_of(strides: Strides) -> tuple[int, ...]:
        resolved = resolve(strides)
        along = (stride_along(axis, resolved) or 0 for axis in nest.axes)
        return tuple([0 if size == 1 else next(along) for size in sizes])

    return sizes, (), strides_of

"""Checks that a symbolic run recorded the same computation as the real call."""

from itertools import groupby, zip_longest
from typing import Any

import torch

from ostinato.diagnostics import Source
from ostinato.ir import prims
from ostinato.ir.diff import literal_key
from ostinato.ir.graph import Graph, Type, Value
from ostinato.record.sizes.assumptions import SymbolicRunFailed

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten.copy_.default, aten.new_empty_strided.default)
_DIFFERS = "it does something else when it runs again with symbols for sizes"


def require_same(real: Graph, symbolic: Graph) -> None:
    """Fail unless two graphs of fixed sizes agree. They may reach a view by different steps."""
    for ours, theirs in zip_longest(_lines(real), _lines(symbolic), fillvalue=(None, None)):
        if ours[0] != theirs[0]:
            raise SymbolicRunFailed(_DIFFERS, ours[1] or theirs[1])


def require_same_path(real: Graph, symbolic: Graph) -> None:
    """Fail unless the same lines compute in both. Torch may have split operators differently."""
    for ours, theirs in zip_longest(_path(real), _path(symbolic)):
        if ours != theirs:
            raise SymbolicRunFailed(_DIFFERS, ours or theirs)
    ends = [[(v.type.dtype, v.type.sizes) for v in g.outputs] for g in (real, symbolic)]
    fixed = [
        [_constant(n.args) for n in g.nodes if n.op is prims.constant] for g in (real, symbolic)
    ]
    if ends[0] != ends[1] or fixed[0] != fixed[1] or len(real.inputs) != len(symbolic.inputs):
        raise SymbolicRunFailed(_DIFFERS)


def _path(graph: Graph) -> list[Source | None]:
    """Return the lines that compute, in order. Those of a backward are torch's choice."""
    lines = (node.source for node in graph.nodes if not node.is_view and node.op not in _COPIES)
    return [line for line, _ in groupby(None if at and at.backward else at for at in lines)]


def _lines(graph: Graph) -> list[tuple[Any, Source | None]]:
    numbers: dict[Value, int] = {}

    def part(arg: Any) -> Any:
        if isinstance(arg, Value):
            root = numbers.setdefault(arg.root, len(numbers))
            shifts = [(part(s.index), s.step, s.limit) for s in arg.shifts]
            return root, _layout(arg.type), arg.offset if arg.type.numel else 0, shifts
        return list(map(part, arg)) if isinstance(arg, list | tuple) else _constant(arg)

    lines: list[tuple[Any, Source | None]] = [(part(graph.inputs), None)]
    for node in graph.nodes:
        if not node.is_view:
            operands = part((node.args, sorted(node.kwargs.items()), node.writes, node.results))
            lines.append(((node.op, operands), node.source))
    return [*lines, (part(graph.outputs), None)]


def _layout(type_: Type) -> Any:
    strides = [stride for size, stride in zip(type_.sizes, type_.strides) if size > 1]
    return type_.dtype, type_.sizes, strides if type_.numel else [], type_.conj, type_.neg


def _constant(arg: Any) -> Any:
    if isinstance(arg, list | tuple):
        return list(map(_constant, arg))
    if isinstance(arg, torch.Tensor | torch.Generator):
        return literal_key(arg)
    # Torch's C++ takes the root of a symbol as a power, which may round in another way.
    return f"{arg:.13e}" if type(arg) is float else repr(arg)

"""Chooses the pointwise values that are computed wherever they are read, rather than stored."""

import math
from collections.abc import Iterable
from dataclasses import replace

from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.polynomial import typical
from ostinato.ir.prims import Prim
from ostinato.plan.pending import weight_of

# Bounds on one expression, which also bound the recursion that builds it.
MAX_WEIGHT = 96
MAX_STREAMS = 6
# Computing this much again from one array costs no more than reading a stored copy.
CHEAP_WEIGHT = 3
# Rows shorter than this fill vectors badly, if another dimension is this many times as long.
SHORT_ROW, LONGER = 16, 4
_READ_MEMORY = prims.DRAWS | {prims.matmul}


def choose_inlined(
    graph: Graph, stored: Iterable[Value]
) -> tuple[dict[Value, Node], dict[Node, Node]]:
    """Return the values to inline, each with its node, and the nodes that get a better layout.

    Such a node is replaced by one that computes a copy in that layout, from which its value is
    read. Values in `stored` must have memory, of their own layout.
    """
    needs_memory = {value.root for value in stored}
    elements_read: dict[Value, int] = {}
    pointwise = []
    bernoullis = set()
    for node in graph.nodes:
        op = node.op
        if op is prims.view:
            continue
        operands = node.operands
        if op is prims.bernoulli:
            bernoullis.add(node.result)
        if type(op) is not Prim or op in _READ_MEMORY:
            needs_memory.update([value.root for value in operands])
            continue
        if op is prims.ne and operands and operands[0] in bernoullis:
            needs_memory.add(node.result)  # as bits, so that the floats need not be held
        if op is prims.gather:
            needs_memory.add(node.args[0].root)
        numel = None
        if op in prims.POINTWISE:
            numel = typical(node.result.type.numel)
            pointwise.append((node, operands, numel))
        for value in set(operands):
            root, count = value.base or value, typical(value.type.numel) if numel is None else numel
            elements_read[root] = elements_read.get(root, 0) + count

    inlined: dict[Value, Node] = {}
    relayouts: dict[Node, Node] = {}
    copies: set[Value] = set()
    costs: dict[Value, tuple[int, set[Value]]] = {}
    for node, operands, numel in pointwise:
        value = node.result
        if value in needs_memory or not value.type.is_dense:
            continue
        weight = weight_of(node.op.name)
        streams: set[Value] = set()
        for operand in operands:
            more_weight, more_streams = costs.get(operand.base or operand) or (0, {operand})
            weight += more_weight
            if operand.type is value.type or typical(_distinct_elements(operand.type)) >= numel:
                streams |= more_streams
        read_once = elements_read.get(value, 0) <= numel
        max_weight, max_streams = (MAX_WEIGHT, MAX_STREAMS) if read_once else (CHEAP_WEIGHT, 1)
        if weight <= max_weight and len(streams) <= max_streams:
            inlined[value] = node
            costs[value] = weight, streams
        elif streams <= copies and (better := along_longest(value.type)):
            # The value is made by broadcasting, so no operand has a layout to keep to.
            copy = Value(better)
            copies.add(copy)
            relayouts[node] = replace(node, results=(copy,))
            inlined[value] = Node(prims.convert, (copy,), (value,), source=node.source)
            costs[value] = 0, {copy}
    return inlined, relayouts


def along_longest(type_: Type, short: int = SHORT_ROW) -> Type | None:
    """Return the layout with the longest dimension innermost, if rows are shorter than `short`."""
    sizes = [typical(size) for size in type_.sizes]
    dims = [dim for dim, size in enumerate(type_.sizes) if size not in (0, 1)]
    order = sorted(dims, key=lambda dim: typical(type_.strides[dim]))
    if not order:
        return None
    row, longest = sizes[order[0]], max(order, key=sizes.__getitem__)
    if row >= short or row == SHORT_ROW // 2 or sizes[longest] < max(LONGER * row, SHORT_ROW):
        return None
    strides, step = list(type_.strides), 1
    for dim in sorted(order, key=longest.__ne__):
        strides[dim], step = step, step * type_.sizes[dim]
    return replace(type_, strides=tuple(strides))


def _distinct_elements(type_: Type) -> int:
    if 0 not in type_.strides:
        return type_.numel
    return math.prod(size for size, stride in zip(type_.sizes, type_.strides) if stride)

"""Lowers the peak of memory by computing pointwise values again rather than holding them.

In a training step the peak lies between forward and backward. Of what is held across it, an
activation's result follows from its operand, which is held too, and a dropout mask from its bits.
"""

import itertools
from dataclasses import replace

import torch

from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Value
from ostinato.ir.philox import PRIMITIVES
from ostinato.ir.prims import Kind, Prim
from ostinato.passes.layout import dense
from ostinato.passes.prune import prune

# Less than this stays in the cache, where reading it back is faster than computing it.
_MIN_PEAK = 8 << 20
_MIN_VALUE = 128 << 10
_MAX_OPERATIONS = 12
_POOL_GRADIENT = torch.ops.aten.max_pool2d_with_indices_backward.default


def recompute(graph: Graph) -> Graph:
    graph = _without_pool_inputs(graph)
    made = {
        result: index
        for index, node in enumerate(graph.nodes)
        for result in node.results
        if result and not result.base and _bytes(result) >= _MIN_VALUE
    }
    if sum(map(_bytes, made)) < _MIN_PEAK:
        return graph
    last = {value.root: index for index, node in enumerate(graph.nodes) for value in node.operands}
    final = {value.root for value in (*graph.outputs, *(new for _, new in graph.writes))}
    last.update(dict.fromkeys(final, len(graph.nodes)))
    changes = [0] * (len(graph.nodes) + 1)
    for value, index in made.items():
        changes[index] += _bytes(value)
        changes[last.get(value, index)] -= _bytes(value)
    peak, cut = max(zip(itertools.accumulate(changes), itertools.count(1)))
    if peak < _MIN_PEAK:
        return graph
    held = [value for value, index in made.items() if index < cut <= last.get(value, index)]
    rewriter = _Rewriter(graph.nodes[:cut], set(made) - set(held))
    for value in held:
        if value not in final:
            rewriter.consider(value)
    return prune(replace(graph, nodes=rewriter.rewritten(graph.nodes[cut:])))


def _without_pool_inputs(graph: Graph) -> Graph:
    """Give max pooling's gradient zeros in place of the image, of which it reads only the type."""
    nodes = []
    for node in graph.nodes:
        if node.op is _POOL_GRADIENT and (image := node.args[1].type).is_native:
            zeros = Value(dense(image))
            nodes.append(Node(prims.convert, (0,), (zeros,), source=node.source))
            node = replace(node, args=(node.args[0], zeros, *node.args[2:]))
        nodes.append(node)
    return graph if len(nodes) == len(graph.nodes) else prune(replace(graph, nodes=tuple(nodes)))


def _bytes(value: Value) -> int:
    """Return the size of `value` in bytes, or zero if that is symbolic."""
    numel = value.type.numel
    return numel * value.type.dtype.itemsize if isinstance(numel, int) else 0


def _is_cheap(node: Node) -> bool:
    """Return whether `node` is cheap to repeat.

    A Bernoulli draw is, since it comes back from its saved bits. Philox numbers are not: they take
    longer to make than to read.
    """
    pointwise = isinstance(node.op, Prim) and node.op.kind is Kind.POINTWISE
    return (pointwise and node.op not in PRIMITIVES.values()) or node.op is prims.bernoulli


class _Rewriter:
    """Repeats cheap nodes after the peak. The large `freed` values do not outlive `early`."""

    def __init__(self, early: tuple[Node, ...], freed: set[Value]) -> None:
        self.early, self.freed = early, freed
        self.definitions = {result: node for node in early for result in node.results if result}
        #: The values that are computed again for late nodes, each with its count of operations.
        self.recomputed: dict[Value, int] = {}
        self.bits: dict[Value, Value] = {}
        self.copies: dict[Value, Value] = {}
        self.late: list[Node] = []

    def consider(self, value: Value) -> None:
        """Choose to recompute a held value, if all that it needs is cheap or held anyway."""
        cone: dict[Value, None] = {}
        pending, operations = [value], 0
        while pending:
            each = pending.pop()
            is_mask = each.type.dtype == torch.bool and each is not value
            if each in self.recomputed:
                operations += self.recomputed[each]
            elif each not in cone and not is_mask and (each is value or each in self.freed):
                node = self.definitions[each]
                if not _is_cheap(node) or len(cone) > _MAX_OPERATIONS:
                    return
                cone[each] = None
                pending += [operand.root for operand in node.operands]
        if operations + len(cone) <= _MAX_OPERATIONS:
            self.recomputed.update(dict.fromkeys(cone, 1) | {value: operations + len(cone)})

    def rewritten(self, late: tuple[Node, ...]) -> tuple[Node, ...]:
        for node in late:
            # `_copy` remakes such a view where it is first read, and pruning drops this one.
            if node.op is prims.view and node.result.root in self.recomputed:
                self.late.append(node)
            else:
                self.late.append(node.with_operands(self._copy))
        early = []
        for node in self.early:
            if node.op is prims.bernoulli and (bits := self.bits.get(node.result)):
                # Early nodes read the bits too, or the planner would put off making them.
                drawn = Value(node.result.type)
                early.append(replace(node, results=(drawn,)))
                early.append(Node(prims.ne, (drawn, 0), (bits,), source=node.source))
                early.append(Node(prims.convert, (bits,), node.results, source=node.source))
            else:
                early.append(node)
        return (*early, *self.late)

    def _copy(self, value: Value) -> Value:
        if value.root not in self.recomputed:
            return value
        if value not in self.copies:
            copy, node = Value(value.type), self.definitions[value.root]
            if value.base:
                copy = replace(value, base=self._copy(value.base))
                node = Node(prims.view, (copy.base, copy.offset), (), source=node.source)
            elif node.op is prims.bernoulli:
                bits = self.bits[value] = Value(replace(value.type, dtype=torch.bool))
                node = Node(prims.convert, (bits,), (), source=node.source)
            else:
                node = node.with_operands(self._copy)
            self.late.append(replace(node, results=(copy,)))
            self.copies[value] = copy
        return self.copies[value]

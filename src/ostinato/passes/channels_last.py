"""Keeps a chain of convolutions channels-last, with the pooling and pointwise work between them.

Vectors then run along the channels, which fill them whatever the size of the image. Whatever is
not part of a chain still sees the strides that eager gave it.
"""

from collections import Counter
from dataclasses import replace

import torch

from ostinato._torch.schemas import aten_name
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.polynomial import typical
from ostinato.ir.windows import channels_last, has_kernels, is_channels_last, padded_convolution
from ostinato.passes.builder import Builder
from ostinato.passes.calls import OnCopies
from ostinato.passes.layout import same_places
from ostinato.passes.prune import prune

aten = torch.ops.aten

# Like pointwise operators, these compute the same in any layout, and as fast in this one.
_FOLLOW = frozenset(
    """
    _adaptive_avg_pool2d _native_batch_norm_legit_no_training _prelu_kernel adaptive_max_pool2d
    avg_pool2d cat constant_pad_nd hardsigmoid hardswish hardtanh leaky_relu
    max_pool2d_with_indices native_batch_norm upsample_bilinear2d upsample_nearest2d
    """.split()
)
_REDUCE = frozenset({"mean", "sum", "amax"})
# In multiply-adds: what a convolution gains for each element of its result, at the least, and what
# it costs to transpose an element at either end of a chain.
_GAIN, _TRANSPOSING = 16, 24
_GAINED_SHARE = 0.1  # of its own multiply-adds


def carry_channels_last(graph: Graph) -> Graph:
    """Return a functional graph in which the chains that gain by it are channels-last."""
    if not any(node.op is aten.convolution.default for node in graph.nodes):
        return graph
    graph = prune(graph)
    moved = _Chains(graph).worthwhile()
    return prune(_rebuilt(graph, moved)) if moved else graph


def _name(node: Node) -> str:
    return aten_name(node.op.op if isinstance(node.op, OnCopies) else node.op).removesuffix("_")


def _can_move(type_: Type) -> bool:
    return type_.is_native and channels_last(type_) is not None


def _starts(node: Node) -> bool:
    """Return whether a node is a convolution that has a kernel for a channels-last result."""
    if node.op is not aten.convolution.default or not _can_move(node.result.type):
        return False
    image, weight, *_, transposed, _, groups = node.args
    is_float = node.result.type.dtype in (torch.float32, torch.float64)
    return is_float and not transposed and has_kernels(image.type, weight.type, groups)


def _follows(node: Node) -> bool:
    op = node.op.op if isinstance(node.op, OnCopies) else node.op
    name, first = _name(node), node.results[0] if node.results else None
    if not (name and first and _can_move(first.type)) or node.draws:
        return False
    if name == "native_batch_norm":
        return not node.args[5]  # Training would reduce over all but the adjacent dimension.
    return name in _FOLLOW or torch.Tag.pointwise in op.tags


def _whole(value: Value) -> Value:
    """Return the root of a view that shows all of it as it is, or else the value itself."""
    return value.root if value.offset == 0 and same_places(value.type, value.root.type) else value


class _Chains:
    """The values that could be channels-last, in sets that must all be so or none."""

    def __init__(self, graph: Graph) -> None:
        self._parents: dict[Value, Value] = {}
        self._gains: Counter[Value] = Counter()
        leaving = {value.root for value in (*graph.outputs, *(new for _, new in graph.writes))}
        for node in graph.nodes:
            if node.op is prims.view:
                continue
            linked = [value for value in map(_whole, node.operands) if value in self._parents]
            if _starts(node) or (linked and _follows(node)):
                self._add(node, linked)
            elif _name(node) in _REDUCE:
                continue
            leaving.update(
                value.root
                for value in map(_whole, node.operands)
                if value.base or not (node.results and node.results[0] in self._parents)
            )
        for value in leaving & self._parents.keys():
            if not is_channels_last(value.type):
                self._gains[value] -= _TRANSPOSING * typical(value.type.numel)

    def _add(self, node: Node, linked: list[Value]) -> None:
        first = node.results[0]
        assert first
        for result in node.results:
            if result and result.type.sizes == first.type.sizes:
                self._parents[result] = first
        for value in linked:
            self._parents[self._find(value)] = first
        if _starts(node):
            depth = node.args[1].type.numel // first.type.sizes[1]
            self._gains[first] += int(typical(first.type.numel) * (_GAIN + _GAINED_SHARE * depth))

    def _find(self, value: Value) -> Value:
        while (parent := self._parents[value]) is not value:
            self._parents[value] = self._parents[parent]
            value = parent
        return value

    def worthwhile(self) -> set[Value]:
        """Return the values of the sets that gain more than their ends cost."""
        totals: Counter[Value] = Counter()
        for value, gain in self._gains.items():
            totals[self._find(value)] += gain
        return {value for value in self._parents if totals[self._find(value)] > 0}


def _rebuilt(graph: Graph, moved: set[Value]) -> Graph:
    """Emit each node again. A moved value is also copied to its old layout, for any who need it."""
    builder, renamed = Builder(), {value: value for value in graph.inputs}
    twins: dict[Value, Value] = {}

    def twin(value: Value) -> Value:
        return twins.get(_whole(value)) or renamed[value]

    for node in graph.nodes:
        builder.source = node.source
        if moved.isdisjoint(node.results) and _name(node) not in _REDUCE:
            builder.repeat(node, renamed)
            continue
        results = tuple(
            Value(channels_last(old.type) or old.type) if old and old in moved else old
            for old in node.results
        )
        call = _without_padding(node.with_operands(twin).with_results(results), builder)
        for old, new in zip(node.results, builder.call(call)):
            if old and new:
                twins[old], renamed[old] = new, builder.conform(new, old.type)
    writes = [(target, renamed[final]) for target, final in graph.writes]
    return builder.finish(graph, renamed.__getitem__, writes)


def _without_padding(node: Node, builder: Builder) -> Node:
    """Return a convolution of an image that was padded with zeros as one that pads by itself."""
    before = builder.definitions.get(node.args[0]) if node.op is aten.convolution.default else None
    if not (before and before.op is aten.constant_pad_nd.default):
        return node
    (image, widths, *fill), (_, weight, bias, stride, padding, dilation, *_) = (
        before.args,
        node.args,
    )
    is_plain = len(widths) <= 4 and all(type(width) is int and width >= 0 for width in widths)
    if not (is_plain and image.type.is_native and repr(fill) in ("[]", "[0]", "[0.0]")):
        return node
    own = padding[-1], padding[-1], padding[0], padding[0]
    margins = [width + more for width, more in zip([*widths, 0, 0, 0, 0], own)]
    args = image, weight, bias, stride, margins, dilation, node.args[-1]
    return replace(node, op=padded_convolution, args=args)

"""Keeps a chain of convolutions channels-last, with the pooling and pointwise work between them.

Vectors then run along the channels, which fill them whatever the size of the image. Whatever is
not part of a chain still sees the strides that eager gave it.
"""

from collections import Counter
from collections.abc import Container, Sequence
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

# Like pointwise operators, these and their gradients compute the same in any layout.
_FOLLOW = frozenset(
    """
    _adaptive_avg_pool2d _native_batch_norm_legit_no_training _prelu_kernel adaptive_max_pool2d
    amax avg_pool2d cat constant_pad_nd hardsigmoid hardswish hardtanh leaky_relu
    max_pool2d_with_indices mean native_batch_norm sum upsample_bilinear2d upsample_nearest2d
    """.split()
)
_FLOATS = torch.float32, torch.float64
# In multiply-adds for each element: what a convolution's result gains at the least, what its kernel
# takes to transpose an image, and what pointwise work takes to cross from one layout to the other.
_GAIN, _TRANSPOSING, _CROSSING = 16, 12, 64
# It also gains this share of its multiply-adds, up to so many of them.
_GAINED_SHARE, _MOST_DEPTH = 0.05, 512
_LANES = 12  # between the usual widths; fewer channels leave vectors partly empty


def carry_channels_last(graph: Graph) -> Graph:
    """Return a functional graph in which the chains that gain by it are channels-last."""
    if not any(map(_convolves, graph.nodes)):
        return graph
    graph = prune(graph)
    moved = _Chains(graph).worthwhile()
    return prune(_rebuilt(graph, moved)) if moved else graph


def _name(node: Node) -> str:
    return aten_name(node.op.op if isinstance(node.op, OnCopies) else node.op).removesuffix("_")


def _can_move(type_: Type) -> bool:
    return type_.is_native and channels_last(type_) is not None


def _convolves(node: Node) -> bool:
    """Return whether a node is a convolution, or its gradient, that has channels-last kernels."""
    if node.op is aten.convolution.default:
        result, (image, weight, *_, transposed, _, groups) = node.results[0], node.args
    elif node.op is aten.convolution_backward.default:
        result, image, weight, *_, transposed, _, groups, _ = node.args
    else:
        return False
    if not (result and _can_move(result.type)) or result.type.dtype not in _FLOATS:
        return False
    return not transposed and has_kernels(image.type, weight.type, groups)


def _follows(node: Node) -> bool:
    op, name = node.op.op if isinstance(node.op, OnCopies) else node.op, _name(node)
    if not name or node.draws:
        return False
    is_known = name.removesuffix("_backward") in _FOLLOW or torch.Tag.pointwise in op.tags
    return is_known and all(result.type.is_native for result in node.results[:1] if result)


def _images(node: Node) -> list[Value]:
    """Return the results that take their layout from a node's images. Pooling has two."""
    results = node.results if "max_pool" in _name(node) else node.results[:1]
    return [result for result in results if result and _can_move(result.type)]


def _whole(value: Value) -> Value:
    """Return the root of a view that shows all of it as it is, or else the value itself."""
    could_be = value.base and _can_move(value.type) and value.offset == 0
    return value.root if could_be and same_places(value.type, value.root.type) else value


def _gain(node: Node, chained: Container[Value]) -> int:
    """Return what a node gains by the layout, less the cost of reading images that lack it."""

    def lacking(values: Sequence[Value]) -> list[Type]:
        outside = (value.type for value in map(_whole, values) if value not in chained)
        return [
            each
            for each in filter(_can_move, outside)
            if each.is_dense and not is_channels_last(each)
        ]

    if not _convolves(node):
        return -_CROSSING * sum(typical(each.numel) for each in lacking(node.operands))
    is_forward = node.op is aten.convolution.default
    result, weight = (node.result, node.args[1]) if is_forward else (node.args[0], node.args[2])
    groups, filters = node.args[8 if is_forward else 9], weight.type.sizes[0]
    depth, across = weight.type.numel // filters, filters // groups if filters > groups else filters
    each = _GAIN + _GAINED_SHARE * min(depth, _MOST_DEPTH) - depth * max(0, _LANES / across - 1) / 2
    gain = typical(result.type.numel) * each
    for type_ in lacking(node.args[:1]):
        gain -= typical(type_.numel) * _TRANSPOSING * max(1, _LANES / type_.sizes[1])
    return int(gain)


class _Chains:
    """The nodes that could work channels-last, in sets that must all do so or none."""

    def __init__(self, graph: Graph) -> None:
        self._parents: dict[Node, Node] = {}
        self._gains: Counter[Node] = Counter()
        makers: dict[Value, Node] = {}
        leaving = {value.root for value in (*graph.outputs, *(new for _, new in graph.writes))}
        for node in graph.nodes:
            if node.op is prims.view:
                continue
            operands, images = [*map(_whole, node.operands)], _images(node)
            linked = [makers[value] for value in operands if value in makers]
            if _convolves(node) or (linked and _follows(node)):
                self._add(node, linked)
                self._gains[node] = _gain(node, makers)
                makers.update(dict.fromkeys(images, node))
            leaving.update(v.root for v in operands if v.base or node not in self._parents)
        for value in leaving & makers.keys():
            if not is_channels_last(value.type):
                self._gains[makers[value]] -= _CROSSING * typical(value.type.numel)

    def _add(self, node: Node, linked: list[Node]) -> None:
        self._parents[node] = node
        for other in linked:
            self._parents[self._find(other)] = node

    def _find(self, node: Node) -> Node:
        while (parent := self._parents[node]) is not node:
            self._parents[node] = self._parents[parent]
            node = parent
        return node

    def worthwhile(self) -> set[Node]:
        """Return the nodes of the sets that gain more than their ends cost."""
        totals: Counter[Node] = Counter()
        for node, gain in self._gains.items():
            totals[self._find(node)] += gain
        return {node for node in self._parents if totals[self._find(node)] > 0}


def _rebuilt(graph: Graph, moved: set[Node]) -> Graph:
    """Emit each node again. A moved result is also copied to its old layout, for other readers."""
    builder, renamed = Builder(), {value: value for value in graph.inputs}
    twins: dict[Value, Value] = {}

    def twin(value: Value) -> Value:
        return twins.get(_whole(value)) or renamed[value]

    for node in graph.nodes:
        builder.source = node.source
        if node not in moved:
            builder.repeat(node, renamed)
            continue
        images = _images(node)
        results = tuple(
            Value(channels_last(old.type) or old.type) if old and old in images else old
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
    image, widths, *fill = before.args
    _, weight, bias, stride, padding, dilation, *_, groups = node.args
    is_plain = len(widths) <= 4 and all(type(width) is int and width >= 0 for width in widths)
    if not (is_plain and image.type.is_native and repr(fill) in ("[]", "[0]", "[0.0]")):
        return node
    own = padding[-1], padding[-1], padding[0], padding[0]
    margins = [width + more for width, more in zip([*widths, 0, 0, 0, 0], own)]
    args = image, weight, bias, stride, margins, dilation, groups
    return replace(node, op=padded_convolution, args=args)

"""Folds a batch norm, a scale or a shift into the convolution or linear layer that it follows."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.schemas import aten_name
from ostinato.ir.graph import Graph, Node, Value, substitute
from ostinato.tracing.freezing.constants import Known, folded_name

aten = torch.ops.aten

# Views that show each element of their operand once.
_REARRANGING = frozenset("view _unsafe_view t transpose permute squeeze unsqueeze alias".split())
# Where each batch norm takes `training` and `eps`. All begin with x, weight, bias, mean, variance.
_BATCH_NORMS = {
    aten.native_batch_norm.default: (5, 7),
    aten.cudnn_batch_norm.default: (5, 7),
    aten.miopen_batch_norm.default: (5, 7),
}
#: `x * scale + shift`, in float64, with one number for each channel or one for all.
_Affine = tuple[Tensor, Tensor]


@dataclass
class _Layer:
    """A product with frozen weights, at `place` among the nodes. Only views of it are taken yet."""

    node: Node
    place: int
    weight: Value
    bias: Value | None
    #: The views of its result that show each element once.
    whole: set[Value]

    @property
    def channels(self) -> Any:
        return self.node.result.type.sizes[1]


def fold_affine(graph: Graph, known: Known) -> Graph:
    """Return the graph with each such step folded that is the only use of its layer's result."""
    last = {value.root: at for at, node in enumerate(graph.nodes) for value in node.operands}
    last |= dict.fromkeys((value.root for value in graph.outputs), len(graph.nodes))
    renamed: dict[Value, Value] = {}
    layers: dict[Value, _Layer] = {}
    nodes: list[Node] = []

    def rename(value: Value) -> Value:
        if value not in renamed and value.base in renamed:
            renamed[value] = replace(value, base=renamed[value.base].root)
        return renamed.get(value, value)

    for at, old in enumerate(graph.nodes):
        node = old.with_operands(rename).with_results(substitute(old.results, rename))
        touched = [value for value in node.operands if value.root in layers]
        if touched and node.is_view and aten_name(node.op) in _REARRANGING:
            layer = layers[touched[0].root]
            if touched[0] in layer.whole and node.result.type.dtype == touched[0].type.dtype:
                layer.whole.add(node.result)
        elif touched:
            x, result = touched[0], old.results[0] if old.results else None
            layer = layers[x.root]
            is_free = node.writes == (x,) or (not node.writes and last[x.root] == at)
            is_alone = len(touched) == 1 and not any(last.get(v) for v in old.results[1:] if v)
            fits = result and result.type == x.type and node.grad == layer.node.grad
            if result and is_free and is_alone and fits and x in layer.whole:
                if _fold(layer, _affine(node, x, layer, known), known):
                    nodes[layer.place], renamed[result] = layer.node, x
                    last[x.root] = max(last[x.root], last.get(result.root, at))
                    continue
            for value in touched:
                layers.pop(value.root, None)
        if layer_found := _layer(node, len(nodes), known):
            layers[node.result] = layer_found
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), outputs=substitute(graph.outputs, rename))


def _layer(node: Node, place: int, known: Known) -> _Layer | None:
    if node.op is aten.convolution.default:
        weight, bias = node.args[1:3]
    elif node.op is aten.addmm.default and not node.kwargs:
        bias, _, weight = node.args
    elif node.op is aten.mm.default:
        weight, bias = node.args[1], None
    else:
        return None
    type_ = node.result.type
    if weight not in known or type_.dtype not in (torch.float32, torch.float64):
        return None
    if bias is not None and (bias not in known or bias.type.sizes != type_.sizes[1:2]):
        return None
    return _Layer(node, place, weight, bias, {node.result})


def _affine(node: Node, x: Value, layer: _Layer, known: Known) -> _Affine | None:
    """Return what a node does to each channel of `x`, if that is all that it does."""
    one, zero = (torch.tensor(n, dtype=torch.float64, device=x.type.device) for n in (1, 0))
    if places := _BATCH_NORMS.get(node.op):
        training, eps = (node.args[at] for at in places)
        given = node.args[1:5]
        if training or node.args[0] is not x or not _is_channel(x, 1, layer):
            return None
        if not all(each is None or each in known for each in given) or type(eps) is not float:
            return None
        weight, bias, mean, variance = (each and known[each].double() for each in given)
        scale = (one if weight is None else weight) / (variance + eps).sqrt()
        return scale, (zero if bias is None else bias) - mean * scale
    name = aten_name(node.op).removesuffix("_")
    if name not in ("mul", "div", "add", "sub") or node.kwargs or len(node.args) != 2:
        return None
    if node.args[0] is not x and name in ("div", "sub"):
        return None
    other = _by_channel(node.args[node.args[0] is x], x, layer, known)
    if other is None:
        return None
    if name in ("mul", "div"):
        return other if name == "mul" else 1 / other, zero
    return one, other if name == "add" else -other


def _by_channel(operand: Any, x: Value, layer: _Layer, known: Known) -> Tensor | None:
    """Return an operand as one number, or as one for each channel, if it broadcasts like that."""
    if type(operand) in (int, float):
        return _as_read(torch.tensor(operand, dtype=torch.float64, device="cpu"), x)
    if operand not in known:
        return None
    first = len(x.type.sizes) - len(operand.type.sizes)
    long = [dim for dim, size in enumerate(operand.type.sizes, first) if size != 1]
    if len(long) > 1 or (long and not _is_channel(x, long[0], layer)):
        return None
    return _as_read(known[operand], x).flatten()


def _as_read(operand: Tensor, x: Value) -> Tensor:
    """Return in float64 what is left of an operand in the dtype of `x`, where it may overflow."""
    return operand.to(x.type.device, x.type.dtype).double()


def _is_channel(x: Value, dim: int, layer: _Layer) -> bool:
    """Return whether `dim` of a whole view of the layer's result counts its channels."""
    own = layer.node.result.type
    return x.type.sizes[dim] == own.sizes[1] and x.type.strides[dim] == own.strides[1]


def _fold(layer: _Layer, affine: _Affine | None, known: Known) -> bool:
    """Give the layer new weights, unless any overflows or underflows. Return whether it did."""
    if affine is None:
        return False
    scale, shift = (each.expand(layer.channels) for each in affine)
    node, weight, name = layer.node, known[layer.weight], folded_name(known.name_of(layer.weight))
    scaled = torch.empty_like(weight).copy_(_scaled(node, weight.double(), scale))
    bias = shift if layer.bias is None else known[layer.bias].double() * scale + shift
    bias = bias.to(weight.dtype, copy=True).contiguous()
    tiny = torch.finfo(weight.dtype).tiny
    underflows = ((scaled.abs() < tiny) & (weight.abs() >= tiny)).any()
    if underflows or not (scaled.isfinite().all() and bias.isfinite().all()):
        return False
    if not (scale == 1).all():
        layer.weight = known.add(scaled, name)
    if layer.bias is not None or shift.any():
        layer.bias = known.add(
            bias, folded_name(known.name_of(layer.bias)) if layer.bias else f"{name}_bias"
        )
    if node.op is aten.convolution.default:
        layer.node = replace(node, args=(node.args[0], layer.weight, layer.bias, *node.args[3:]))
    elif layer.bias is None:
        layer.node = replace(node, args=(node.args[-2], layer.weight))
    else:
        layer.node = replace(
            node, op=aten.addmm.default, args=(layer.bias, node.args[-2], layer.weight)
        )
    return True


def _scaled(node: Node, weight: Tensor, scale: Tensor) -> Tensor:
    if node.op is not aten.convolution.default:
        return weight * scale
    window = (1,) * (weight.dim() - 2)
    is_transposed, groups = node.args[6], node.args[8]
    if not is_transposed:
        return weight * scale.reshape(-1, 1, *window)
    return (weight.unflatten(0, (groups, -1)) * scale.reshape(groups, 1, -1, *window)).flatten(0, 1)

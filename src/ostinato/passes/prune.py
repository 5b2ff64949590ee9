"""Drops the nodes and results that nothing needs, keeping every draw and whatever could raise."""

from dataclasses import replace

import torch

from ostinato._torch.schemas import aten_name
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node
from ostinato.ir.prims import Prim
from ostinato.passes.calls import OnCopies, Routine

# Like pointwise operators, these succeed on any values once they have succeeded on some.
_NEVER_RAISE = frozenset(
    """
    _local_scalar_dense _log_softmax _scaled_dot_product_flash_attention_for_cpu _softmax _to_copy
    _scaled_dot_product_flash_attention_for_cpu_backward
    addmm amax amin arange bmm cat clone convolution convolution_backward copy empty empty_like
    empty_strided fill full full_like max_pool2d_with_indices
    max_pool2d_with_indices_backward mean mm native_layer_norm new_empty new_empty_strided new_full
    new_ones new_zeros ones ones_like scalar_tensor stack sum zero zeros zeros_like
    """.split()
)
_RAISE_ON_INTEGERS = frozenset({"div", "floor_divide", "fmod", "remainder"})


def prune(graph: Graph) -> Graph:
    needed = {*graph.outputs, *(contents for _, contents in graph.writes)}
    kept = []
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.results) and not _has_effect(node):
            continue
        if len(node.results) > 1 and not _has_effect(node):
            results = tuple(result if result in needed else None for result in node.results)
            node = node.with_results(results)
        kept.append(node)
        needed.update(node.operands)
    return replace(graph, nodes=tuple(reversed(kept)))


def _has_effect(node: Node) -> bool:
    op = node.op
    if op is prims.gather:
        return bool(node.args[3])
    if op is prims.scatter:
        return bool(node.args[4])
    if op is prims.check or node.draws:
        return True
    if isinstance(op, Prim | Routine):
        return False
    name = aten_name(op.op if isinstance(op, OnCopies) else op).removesuffix("_")
    if not name or any(operand.type.number for operand in node.operands):
        return True
    if name in _RAISE_ON_INTEGERS:
        return not node.result.type.dtype.is_floating_point
    return name not in _NEVER_RAISE and torch.Tag.pointwise not in op.tags

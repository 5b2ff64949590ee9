"""Leaves to ATen the operators whose operands might not fit each other at other sizes.

Their kernels raise an error then, but the rules for sizes made no assumption of it, and a
decomposition would read outside its operands.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ostinato._torch.schemas import aten_name
from ostinato.ir.graph import Graph, Node
from ostinato.ir.sizes import is_symbolic

# For these, the rules for sizes or `record.sizes.requirements` assume all that the kernel checks.
_FULLY_CHECKED = frozenset(
    """mm bmm addmm baddbmm mv addmv dot vdot cat stack copy where masked_fill fill lerp embedding
    index index_select gather convolution native_batch_norm native_layer_norm native_group_norm
    nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits _scaled_dot_product_flash_attention_for_cpu
    _native_multi_head_attention _transformer_encoder_layer_fwd _prelu_kernel linalg_cross
    scatter scatter_add _embedding_bag _embedding_bag_forward_only
    _linalg_solve_ex linalg_lu_solve linalg_solve_triangular cholesky_solve""".split()
)
# The decompositions of these compare the sizes themselves, and decline unless they fit.
_SELF_CHECKED = frozenset(
    """index_add index_copy index_fill index_reduce index_put _index_put_impl scatter_reduce
    segment_reduce slice_scatter select_scatter take lstm gru rnn_tanh rnn_relu""".split()
)


@dataclass(frozen=True, repr=False)
class Opaque:
    """An operator that stays a call, since no pass and no rule of the planner recognises it."""

    op: Any

    @property
    def tags(self) -> Any:
        return getattr(self.op, "tags", ())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*args, **kwargs)

    def __repr__(self) -> str:
        return str(self.op)


def left_to_aten(graph: Graph) -> Graph:
    """Wrap in `Opaque` each call whose operands might not fit."""
    nodes = (replace(n, op=Opaque(n.op)) if _is_unchecked(n) else n for n in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def _is_unchecked(node: Node) -> bool:
    name = aten_name(node.op)
    tensors = [value for value in node.operands if value.type.sizes]
    varies = any(is_symbolic(size) for value in tensors for size in value.type.sizes)
    if not (name and len(tensors) > 1 and varies):
        return False
    # The operands of a gradient's formula fit if those of its forward did.
    is_listed = name.rstrip("_") in _FULLY_CHECKED | _SELF_CHECKED
    is_trusted = is_listed or "backward" in name or name.startswith("_foreach")
    return not (is_trusted or node.is_view or torch.Tag.pointwise in node.op.tags)

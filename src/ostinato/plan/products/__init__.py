"""Turns convolution, pooling, attention, recurrence and solves into `Product` steps.

A rule takes the call's arguments by name, and gives up by raising `Declined`.
"""

import functools
from collections.abc import Callable, Container
from typing import Any

import torch

from ostinato.ir.graph import Node, Type, Value
from ostinato.ir.quantised import byte_product
from ostinato.ir.recurrence import recur, recur_backward
from ostinato.ir.windows import padded_convolution
from ostinato.plan.products import (
    attention,
    linalg,
    pooling,
    quantised,
    recurrence,
    scans,
    windows,
)
from ostinato.plan.products.parts import Declined, Parts, require
from ostinato.plan.steps import Claim

aten = torch.ops.aten

_RULES: dict[Any, Callable[..., None]] = {
    aten.convolution.default: windows.convolution,
    padded_convolution: windows.padded_convolution,
    aten.convolution_backward.default: windows.convolution_backward,
    aten.max_pool2d_with_indices.default: pooling.max_pool,
    aten.max_pool2d_with_indices_backward.default: pooling.max_pool_backward,
    aten.adaptive_max_pool2d.default: pooling.adaptive_max_pool,
    aten.adaptive_max_pool2d_backward.default: pooling.max_pool_backward,
    aten.avg_pool2d.default: pooling.avg_pool,
    aten.avg_pool2d_backward.default: pooling.avg_pool_backward,
    aten._adaptive_avg_pool2d.default: pooling.adaptive_avg_pool,
    aten._adaptive_avg_pool2d_backward.default: pooling.adaptive_avg_pool_backward,
    aten._scaled_dot_product_flash_attention_for_cpu.default: attention.attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: attention.attention_backward,
    byte_product: quantised.byte_product,
    recur: recurrence.recur,
    recur_backward: recurrence.recur_backward,
    **linalg.RULES,
    **{op: functools.partial(scans.scan, op) for op in scans.OPERATORS},
}


def claim(node: Node, constants: Container[Value] = ()) -> list[Claim | Node] | None:
    """Return the products and primitives that replace an ATen call, or None if it stays a call."""
    rule = _RULES.get(node.op)
    if rule is None:
        return None
    parts = Parts(node, constants)
    try:
        values = [*node.operands, *filter(None, node.results)]
        dtype = values[0].type.dtype
        require(dtype in (torch.float32, torch.float64) or node.op in scans.OPERATORS)
        require(all(_is_plain(value.type, dtype) for value in values))
        rule(parts, *node.args, **node.kwargs)
    except Declined:
        return None
    return parts.found


def _is_plain(type_: Type, dtype: torch.dtype) -> bool:
    tensor = not (type_.number or type_.opaque) and type_.device.type == "cpu"
    return (
        tensor and type_.dtype in (dtype, torch.int64, torch.int32, torch.int8) and type_.numel > 0
    )

"""Rules for attention, in which a row whose keys are all masked gives zeros."""

import math
from typing import Any

import torch

from ostinato.export.onnx.rules import Call, rule
from ostinato.export.onnx.values import constant, converted, op, sizes_of


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: Call, q: Any, k: Any, v: Any, _: float, causal: bool, mask: Any, scale: Any
) -> Any:
    dtype = torch.promote_types(call.dtype, torch.float32)
    heads, rows, width = (call.sizes.value(size, is_size=True) for size in sizes_of(q)[1:])
    shared, columns = (call.sizes.value(size, is_size=True) for size in sizes_of(k)[1:3])
    q, k, v = (converted(x, dtype) for x in (q, k, v))
    if sizes_of(k)[1] != sizes_of(q)[1]:
        owners = op.Div(op.Mul(op.Range(0, heads, 1), shared), heads)
        k, v = op.Gather(k, owners, axis=1), op.Gather(v, owners, axis=1)
    if scale is None:
        scale = op.Reciprocal(op.Sqrt(converted(width, dtype)))
    else:
        scale = converted(scale, dtype)
    scores = op.Mul(op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2])), scale)
    if causal:
        is_ahead = op.Greater(op.Range(0, columns, 1), op.Unsqueeze(op.Range(0, rows, 1), [1]))
        scores = op.Where(is_ahead, constant(-math.inf, dtype), scores)
    if mask is None:
        weights = op.Softmax(scores, axis=-1)
    else:
        scores = op.Add(scores, converted(mask, dtype))
        weights = _softmax_or_zeros(scores, -1, dtype)
    return op.MatMul(weights, v), op.ReduceLogSumExp(scores, [-1], keepdims=0)


@rule("_safe_softmax")
def _safe_softmax(call: Call, x: Any, dim: int, _: Any) -> Any:
    if not sizes_of(x):
        return NotImplemented
    return _softmax_or_zeros(converted(x, call.dtype), dim, call.dtype)


def _softmax_or_zeros(x: Any, axis: int, dtype: torch.dtype) -> Any:
    is_seen = op.Not(op.Equal(x, constant(-math.inf, dtype)))
    sees_any = op.Greater(op.ReduceMax(op.CastLike(is_seen, x), [axis]), constant(0, dtype))
    return op.Where(sees_any, op.Softmax(x, axis=axis), constant(0, dtype))

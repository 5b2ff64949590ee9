"""The fused inference paths of `nn.Transformer`'s layers, and attention for forward mode."""

import math

import torch

from ostinato.passes.expr import Expr, exp, iota, log, require, where
from ostinato.passes.rules.activations import gelu, relu, softmax
from ostinato.passes.rules.norms import layer_norm
from ostinato.passes.rules.products import matmul
from ostinato.passes.rules.table import FORWARD_MODE, aten, decomposes

_BY_POSITION, _BY_PADDING = 0, 1


def _linear(x: Expr, weight: Expr, bias: Expr) -> Expr:
    rows = x.reshape((x.numel // x.sizes[-1], x.sizes[-1]))
    return (matmul(rows, weight.transposed) + bias).reshape((*x.sizes[:-1], weight.sizes[0]))


def _score_mask(mask: Expr, kind: int | None, scores: Expr) -> Expr:
    batch, _, queries, keys = scores.sizes
    if mask.sizes != scores.sizes:
        sizes = {_BY_POSITION: (queries, keys), _BY_PADDING: (batch, keys), None: None}.get(kind)
        require(mask.sizes == sizes)
        mask = mask.reshape((batch, 1, 1, keys)) if kind == _BY_PADDING else mask
    return mask.to(torch.bool)


@decomposes(aten._native_multi_head_attention)
def multi_head_attention(
    query: Expr,
    key: Expr,
    value: Expr,
    width: int,
    heads: int,
    in_weight: Expr,
    in_bias: Expr,
    out_weight: Expr,
    out_bias: Expr,
    mask: Expr | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_kind: int | None = None,
) -> tuple[Expr, Expr]:
    def project(x: Expr, start: int) -> Expr:
        if query.value is key.value is value.value:
            y = _linear(x, in_weight, in_bias).narrow(2, start, width)
        else:
            y = _linear(x, in_weight.narrow(0, start, width), in_bias.narrow(0, start, width))
        (batch, length, _), (across, down, step) = y.sizes, y.strides
        return y.view((batch, heads, length, each), (across, each * step, down, step))

    require(mask is None or mask.dtype == torch.bool)  # or eager warns
    each = width // heads
    q, k, v = project(query, 0), project(key, width), project(value, 2 * width)
    scores = matmul(q, k.transposed) * (1 / math.sqrt(each))
    if mask is not None:
        scores = where(_score_mask(mask, mask_kind, scores), -math.inf, scores)
    weights = softmax(scores, -1)
    mixed = matmul(weights, v).permute((0, 2, 1, 3)).reshape(query.sizes)
    shown = weights.mean(1, keepdim=False) if average_weights else weights
    return _linear(mixed, out_weight, out_bias), shown


@decomposes(aten._transformer_encoder_layer_fwd)
def encoder_layer(
    x: Expr,
    width: int,
    heads: int,
    in_weight: Expr,
    in_bias: Expr,
    out_weight: Expr,
    out_bias: Expr,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_gain: Expr,
    first_shift: Expr,
    second_gain: Expr,
    second_shift: Expr,
    up_weight: Expr,
    up_bias: Expr,
    down_weight: Expr,
    down_bias: Expr,
    mask: Expr | None = None,
    mask_kind: int | None = None,
) -> Expr:
    def attend(y: Expr) -> Expr:
        weights = in_weight, in_bias, out_weight, out_bias
        hidden = None if mask is None else mask.to(torch.bool)
        return multi_head_attention(y, y, y, width, heads, *weights, hidden, mask_kind=mask_kind)[0]

    def feed(y: Expr) -> Expr:
        grown = _linear(y, up_weight, up_bias)
        return _linear(gelu(grown) if use_gelu else relu(grown), down_weight, down_bias)

    blocks = (attend, first_gain, first_shift), (feed, second_gain, second_shift)
    for block, gain, shift in blocks:
        if norm_first:
            x = x + block(layer_norm(x, [width], gain, shift, eps)[0])
        else:
            x = layer_norm(x + block(x), [width], gain, shift, eps)[0]
    return x


def _scores(q: Expr, k: Expr, causal: bool, mask: Expr | None, scale: float) -> Expr:
    require(q.sizes[:2] == k.sizes[:2] and (mask is None or mask.is_float))
    scores = matmul(q, k.transposed) * scale
    if causal:
        scores = where(iota(k.sizes[2]) <= iota(q.sizes[2], 0, 2), scores, -math.inf)
    return scores if mask is None else scores + mask


def _scale(q: Expr, scale: float | None) -> float:
    return 1 / math.sqrt(q.sizes[-1]) if scale is None else scale


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu, table=FORWARD_MODE)
def attention(
    q: Expr,
    k: Expr,
    v: Expr,
    dropout: float = 0,
    causal: bool = False,
    attn_mask: Expr | None = None,
    scale: float | None = None,
) -> tuple[Expr, Expr]:
    """Return attention and its log-sum-exp. A query whose keys are all masked gets zeros."""
    scores = _scores(q, k, causal, attn_mask, _scale(q, scale))
    blind = scores.amax(-1) == -math.inf
    peak = where(blind, 0, scores.amax(-1))
    grown = exp(scores - peak)
    total = where(blind, 1, grown.sum(-1))
    return matmul(grown / total, v), (peak + log(total)).squeeze([3])

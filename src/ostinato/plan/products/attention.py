"""Rules for fused attention and its gradient."""

import math
from collections.abc import Sequence
from typing import Any

from ostinato.ir.graph import Value
from ostinato.plan import forms
from ostinato.plan.products.parts import Parts, blank, require
from ostinato.plan.steps import Claim


def _attention_form(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    sums: Value,
    causal: bool,
    scale: Any,
) -> forms.Attention:
    images, heads, queries, width = query.type.sizes
    _, shared_heads, keys, _ = key.type.sizes
    require(key.type.sizes == value.type.sizes == (images, shared_heads, keys, width))
    require(heads % shared_heads == 0 and type(width) is int and keys <= forms.MAX_KEYS)
    require(all(each.type.strides[-1] == 1 for each in (query, key, value)))
    sharing = heads // shared_heads
    strides = [_by_query_head(query.type.strides, sharing)]
    strides += [(*each.type.strides[:2], 0, *each.type.strides[2:]) for each in (key, value)]
    if mask:
        require(mask.type.dtype == query.type.dtype and len(mask.type.sizes) in (2, 4))
        spread = [0 if n == 1 else step for n, step in zip(mask.type.sizes, mask.type.strides)]
        strides.append(_by_query_head([0, 0, *spread][-4:], sharing))
    strides.append(_by_query_head(sums.type.strides, sharing))
    scale = 1 / math.sqrt(width) if scale is None else float(scale)
    batch, settings = (images, shared_heads, sharing), (scale, causal, tuple(strides))
    return forms.Attention(query.type.dtype, batch, queries, keys, width, *settings)


def _by_query_head(strides: Sequence[int], sharing: int) -> tuple[int, ...]:
    """Return strides with the heads split into groups of `sharing`, one for each head of keys."""
    image, head, *rest = strides
    return image, head * sharing, head, *rest


def _over_queries(
    form: forms.Attention, claimed: Any, reads: Sequence[Value | None], result: Value, *fills: Value
) -> Claim:
    sizes = (*form.batch, form.queries, form.width)
    strides = _by_query_head(result.type.strides, form.batch[-1])
    return Claim(claimed, tuple(filter(None, reads)), result, sizes, strides, fills)


def attention(
    parts: Parts,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> None:
    result, sums = parts.results
    require(result and not dropout_p)
    assert result
    sums = sums or blank(query, query.type.sizes[:-1])
    form = _attention_form(query, key, value, attn_mask, sums, is_causal, scale)
    parts.found.append(_over_queries(form, form, (query, key, value, attn_mask), result, sums))


def attention_backward(
    parts: Parts,
    gradient: Value,
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    sums: Value,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> None:
    of_query, of_key, of_value = (
        result or blank(like) for result, like in zip(parts.results, (query, key, value))
    )
    forward = _attention_form(query, key, value, attn_mask, sums, is_causal, scale)
    if gradient.type.strides[-1] != 1:
        gradient = parts.contiguous(gradient)
    more = output, gradient, of_key, of_value
    require(not dropout_p and forward.batch[-1] == 1)
    require(all(each.type.strides[-1] == 1 for each in more))
    strides = tuple(_by_query_head(each.type.strides, 1) for each in more)
    form = forms.AttentionGradient(forward, strides)
    reads = query, key, value, attn_mask, sums, output, gradient
    parts.found.append(_over_queries(forward, form, reads, of_query, of_key, of_value))

"""Operators that keep their own kernels while sizes change, against eager."""

import pytest
import torch
import torch.nn.functional as F
from support.changing import assert_native_at
from torch import nn

LENGTHS = [(3, 9, 12), (4, 7, 5), (2, 40, 33), (5, 2, 2), (2, 33, 3), (3, 64, 131), (2, 71, 64)]


def heads(batch, length, width=12):
    return torch.randn(batch, length, 2, width).transpose(1, 2)


MASKS = {
    "none": lambda b, q, k: None,
    "of padding": lambda b, q, k: torch.arange(k) < torch.randint(1, k, (b, 1, 1, 1)),
    "of positions": lambda b, q, k: torch.randn(q, k),
    "with blind queries": lambda b, q, k: torch.rand(b, 1, q, k) < 0.3,
}


@pytest.mark.parametrize(("mask", "causal"), [*((name, False) for name in MASKS), ("none", True)])
def test_attention_at_any_batch_and_lengths(mask, causal):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)

    def arguments(b, q, k):
        return heads(b, q), heads(b, k), heads(b, k), MASKS[mask](b, q, k)

    assert_native_at(attend, arguments, LENGTHS, differentiate=3)


@pytest.mark.parametrize("queries", [1, 2])
def test_a_few_queries_against_a_growing_cache(queries):
    def arguments(keys):
        return heads(1, queries, 16), heads(1, keys, 16), heads(1, keys, 16), torch.randn(1, keys)

    sizes = [(n,) for n in (5, 6, 7, 2, 3, 10, 65, 200)]
    assert_native_at(F.scaled_dot_product_attention, arguments, sizes)


def test_attention_goes_to_aten_once_there_are_too_many_keys():
    sizes = [(5,), (6,), (7,), (2048,), (2049,), (2500,), (9,)]
    assert_native_at(
        F.scaled_dot_product_attention,
        lambda keys: (heads(1, 3), heads(1, keys), heads(1, keys)),
        sizes,
        compiles=2,
    )


def test_a_layer_whose_batch_is_not_outermost():
    layer = nn.MultiheadAttention(16, 2)

    def attend(x, memory, padding):
        return layer(x, memory, memory, padding, need_weights=False)[0]

    def arguments(b, q, k):
        return torch.randn(q, b, 16), torch.randn(k, b, 16), ~MASKS["of padding"](b, q, k)[:, 0, 0]

    assert_native_at(attend, arguments, LENGTHS, differentiate=2)

"""Fused attention, forward and backward."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from support.product_checks import assert_native_as_eager, every_target, with_gradients


def heads(length, width, dtype=torch.float32, count=3):
    """Heads as they lie in the result of one projection."""
    return torch.randn(2, length, count, width, dtype=dtype).transpose(1, 2)


def check(queries, keys, width, *mask, isa="avx2", dtype=torch.float32, **settings):
    attend = functools.partial(F.scaled_dot_product_attention, **settings)
    tensors = [heads(n, width, dtype).requires_grad_() for n in (queries, keys, keys)]
    gradient = heads(queries, width, dtype)
    assert_native_as_eager(with_gradients(attend), gradient, *tensors, *mask, isa=isa, exact=False)


@every_target
@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_its_gradients(isa, dtype, causal):
    check(37, 37, 12, isa=isa, dtype=dtype, is_causal=causal)


@pytest.mark.parametrize(
    "sizes", [(1, 20, 8), (2, 150, 19), (9, 1, 3), (70, 23, 1), (18, 90, 40)], ids=str
)
def test_other_numbers_of_queries_and_keys(sizes):
    check(*sizes, scale=0.3)
    check(*sizes, is_causal=True)


@pytest.mark.parametrize("sizes", [(19, 21), (2, 1, 1, 21), (1, 3, 19, 21)], ids=str)
def test_masks_that_broadcast(sizes):
    check(19, 21, 8, torch.randn(sizes))
    check(19, 21, 8, torch.rand(sizes) < 0.7)


def test_a_query_that_may_attend_to_nothing_gets_zeros():
    mask = torch.zeros(10, 12)
    mask[4] = -math.inf
    check(10, 12, 8, mask)


def test_a_nan_query_spoils_only_its_own_row():
    query = heads(20, 8)
    query[1, 2, -1, 0] = math.nan
    attend = F.scaled_dot_product_attention
    assert_native_as_eager(attend, query, heads(20, 8), heads(20, 8), exact=False)


def test_heads_that_share_keys():
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    tensors = heads(11, 8, count=6), heads(14, 8, count=2), heads(14, 8, count=2)
    assert_native_as_eager(attend, *tensors, exact=False)

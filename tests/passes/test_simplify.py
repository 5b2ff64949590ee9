"""Identities that hold bit for bit, and those that only seem to."""

import math

import pytest
import torch
from support.optimised import assert_as_eager

from ostinato.ir import prims

SPECIAL = torch.tensor([0.0, -0.0, 1.5, math.inf, -math.inf, math.nan, 1e-45])


def operators(fn):
    graph = assert_as_eager(lambda x: fn(x).abs() + 1 / fn(x), SPECIAL, exact=True)
    return [node.op.name for node in graph.nodes if node.op is not prims.view][:-3]


@pytest.mark.parametrize(
    "same",
    [lambda x: x * 1, lambda x: x / 1, lambda x: x - 0, lambda x: x.neg().neg(), torch.clone],
)
def test_what_changes_nothing_is_dropped(same):
    assert operators(same) == []


@pytest.mark.parametrize(
    ("fn", "kept"),
    [(lambda x: x + 0, "add"), (lambda x: x * 0, "mul"), (lambda x: x - x, "sub")],
)
def test_what_changes_a_zero_or_a_nan_is_kept(fn, kept):
    assert operators(fn) == [kept]


def test_a_division_is_a_product_only_if_the_reciprocal_is_exact():
    assert (operators(lambda x: x / 4), operators(lambda x: x / 3)) == (["mul"], ["div"])


def test_constants_fold():
    assert operators(lambda x: x * (torch.ones(7) + 2).sqrt()) == ["mul"]


def test_pieces_that_lie_side_by_side_are_not_joined():
    assert operators(lambda x: torch.cat([x[:3], x[3:]])) == []

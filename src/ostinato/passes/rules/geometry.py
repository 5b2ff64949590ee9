"""Cross products, distances between sets of points, and bilinear forms."""

import math
from collections.abc import Sequence
from typing import Any

from ostinato.passes.expr import (
    Expr,
    concatenate,
    full,
    is_at_most,
    require,
    result,
    sqrt,
    where,
    worthwhile,
)
from ostinato.passes.layout import broadcast
from ostinato.passes.rules.arithmetic import clamp_min, sign
from ostinato.passes.rules.products import matmul
from ostinato.passes.rules.table import aten, decomposes

# Up to this many products, a fused loop beats ATen's loop over matrix products.
_FEW_PRODUCTS = 1 << 20


@decomposes(aten.linalg_cross)
def cross(a: Expr, b: Expr, dim: int = -1) -> Expr:
    def component(i: int, j: int) -> Expr:
        return a.narrow(dim, i, 1) * b.narrow(dim, j, 1) - a.narrow(dim, j, 1) * b.narrow(dim, i, 1)

    dim = a.axis(dim)
    return concatenate([component(1, 2), component(2, 0), component(0, 1)], dim)


def _differences(a: Expr, b: Expr) -> Expr:
    return a.unsqueeze(-2) - b.unsqueeze(-3)


def _root(squares: Expr) -> Expr:
    """Return the square root, with a tangent of zero where two points coincide."""
    return where(squares == 0, 0, sqrt(squares))


@decomposes(aten._cdist_forward)
def cdist(a: Expr, b: Expr, order: float, mode: int | None) -> Expr:
    through_product = mode == 1 or (not mode and max(a.sizes[-2], b.sizes[-2]) > 25)
    require(a.dtype == b.dtype and (order == 1 or (order == 2 and not through_product)))
    apart = _differences(a, b)
    if order == 1:
        return abs(apart).sum(-1, keepdim=False)
    return _root((apart * apart).sum(-1, keepdim=False))


@decomposes(aten._cdist_backward)
def cdist_backward(grad: Expr, a: Expr, b: Expr, order: float, distances: Expr) -> Expr:
    require(order in (1, 2))
    apart, grad, distances = _differences(a, b), grad.unsqueeze(-1), distances.unsqueeze(-1)
    if order == 1:  # Unlike `sign`, the kernel keeps a NaN.
        return (grad * where(apart != apart, apart, sign(apart))).sum(-2, keepdim=False)
    pulls = where(distances == 0, 0, grad * apart / distances)
    return pulls.sum(-2, keepdim=False)


@decomposes(aten._euclidean_dist)
def euclidean_dist(a: Expr, b: Expr) -> Expr:
    """Use one matrix product, as eager does, of points with their squared lengths appended."""
    require(a.sizes[:-2] == b.sizes[:-2])
    a_ones, b_ones = (full((*x.sizes[:-1], 1), 1, x.dtype) for x in (a, b))
    left = concatenate([a * -2, (a * a).sum(-1), a_ones], a.rank - 1)
    right = concatenate([b, b_ones, (b * b).sum(-1)], b.rank - 1)
    return sqrt(clamp_min(matmul(left, right.transposed), 0))


@decomposes(aten._trilinear)
def trilinear(a: Expr, b: Expr, c: Expr, *dims: Any) -> Expr:
    """Serve `nn.Bilinear` and its gradients. `dims` has what each factor lacks, then the sum's."""

    def spread(x: Expr, lacking: Sequence[int]) -> Expr:
        for dim in sorted(dim % (x.rank + len(lacking)) for dim in lacking):
            x = x.unsqueeze(dim)
        return x

    a, b, c = map(spread, (a, b, c), dims)
    require(dims[3] and a.dtype == b.dtype == c.dtype)
    worthwhile(is_at_most(math.prod(broadcast((a.sizes, b.sizes, c.sizes))), _FEW_PRODUCTS))
    return (a * b * c).sum(dims[3]).reshape(result().sizes)

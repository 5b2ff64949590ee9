"""Rules for the kernels on 16-bit floats that round neither once nor at each step."""

import functools
from typing import Any

import torch

from ostinato.ir import prims
from ostinato.ir.graph import HALF_DTYPES
from ostinato.passes.expr import (
    Expr,
    Operand,
    apply,
    cast,
    common_dtype,
    exp,
    is_at_most,
    log,
    power,
    require,
    result,
)
from ostinato.passes.rules import activations, arithmetic, indexing
from ostinato.passes.rules.table import HALVES, aten, decomposes, promoted

for_halves = functools.partial(decomposes, table=HALVES)
# Eager's vector loop takes no fewer elements than this.
_VECTOR_STEP = 32


def _wide(x: Operand) -> Any:
    return x.widened() if isinstance(x, Expr) else x


@for_halves(aten.add)
def add(a: Operand, b: Operand, alpha: Operand = 1, op: prims.Prim = prims.add) -> Expr:
    """Round `alpha`. Eager's scalar loop also rounds its product, and its vector loop does not."""
    dtype = common_dtype((a, b))
    a, b = promoted(a, b)
    require(dtype.is_floating_point)
    if type(alpha) is int and alpha == 1:
        return apply(op, a, b)
    if is_at_most(result().numel, _VECTOR_STEP - 1):
        return apply(op, a, apply(prims.mul, b, alpha))
    return apply(op, _wide(a), _wide(cast(alpha, dtype)) * _wide(b)).to(dtype)


@for_halves(aten.sub)
def sub(a: Operand, b: Operand, alpha: Operand = 1) -> Expr:
    return add(a, b, alpha, prims.sub)


@for_halves(aten.rsub)
def rsub(a: Operand, b: Operand, alpha: Operand = 1) -> Expr:
    return sub(b, a, alpha)


@for_halves(aten.mul)
def mul(a: Operand, b: Operand, op: prims.Prim = prims.mul) -> Expr:
    """Keep the second operand in float32, if it is a single number."""
    dtype = common_dtype((a, b))
    if dtype not in HALF_DTYPES or (isinstance(b, Expr) and (b.dtype == dtype or b.numel != 1)):
        return apply(op, a, b)
    return apply(op, _wide(cast(a, dtype)), cast(_wide(b), torch.float32)).to(dtype)


@for_halves(aten.mul_.Scalar)
def mul_in_place(x: Expr, factor: Operand) -> Expr:
    """Round the number, which this overload puts first. Optimizers reach it through lists."""
    return x * factor


@for_halves(aten.div)
def div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Expr:
    require(rounding_mode is None)
    return mul(a, b, prims.div)


@for_halves(aten.pow.Tensor_Scalar)
def pow_scalar(x: Expr, exponent: Any) -> Expr:
    require(x.dtype in HALF_DTYPES)
    if exponent in (0, 1) or (x.dtype == torch.bfloat16 and exponent in (2, 3, -2)):
        return arithmetic.pow_scalar(x, exponent)
    if x.dtype == torch.bfloat16 and exponent in (0.5, -0.5, -1):
        return arithmetic.pow_scalar(x.widened(), exponent).to(x.dtype)
    return power(x, exponent)


@for_halves(aten._log_softmax)
def log_softmax(x: Expr, dim: int, half_to_float: bool) -> Expr:
    """Along the last dimension, round the sum and its logarithm."""
    wide = x.widened()
    if x.axis(dim) < x.rank - 1:
        return activations.log_softmax(wide, dim, half_to_float)
    shifted = wide - wide.amax(dim)
    return shifted - log(exp(shifted).sum(dim).to(x.dtype)).widened()


@for_halves(aten.sigmoid_backward)
def sigmoid_backward(grad: Expr, y: Expr) -> Expr:
    """Round once in bfloat16, and at each step in float16."""
    grad, y = promoted(grad, y)
    if y.dtype == torch.bfloat16:
        return activations.sigmoid_backward(grad.widened(), y.widened()).to(y.dtype)
    return activations.sigmoid_backward(grad, y)


@for_halves(aten.index_add)
def index_add(x: Expr, dim: int, index: Expr, source: Expr, alpha: Operand = 1) -> Expr:
    """Round once where eager hands the call to `scatter_add`, and else at each addition."""
    require(alpha == 1)
    if x.rank > 1 and x.axis(dim) in (0, x.rank - 1) and index.dtype == torch.int64:
        x, source = x.widened(), source.widened()
    return indexing.index_add(x, dim, index, source)

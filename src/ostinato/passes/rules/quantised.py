"""Dynamically quantised linear layers, as pointwise work around a product of bytes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ostinato.ir import prims, quantised
from ostinato.ir.graph import Type
from ostinato.ir.quantised import STEPS
from ostinato.passes.expr import (
    SITE,
    Decline,
    Expr,
    apply,
    call,
    check,
    emit,
    is_at_most,
    maximum,
    minimum,
    require,
    result,
    where,
    worthwhile,
)
from ostinato.passes.rules.table import decomposes

quantized = torch.ops.quantized

# Only a packed object of few weights is taken apart, since that makes two more copies of them.
_FEW_WEIGHTS = 1 << 17
# A longer sum could overflow 32 bits.
_DEEPEST = 1 << 16
# Torch's kernel gives activations that are nearly all zero a scale of its own.
_LEAST_SCALE = 6.1e-5


@dataclass(frozen=True, eq=False, repr=False)
class _Bias:
    """An operator that copies a packed layer's bias, which unlike its weight can be written."""

    bias: Tensor

    def __call__(self) -> Tensor:
        return self.bias.clone()

    def __repr__(self) -> str:
        return "packed_bias"


@decomposes(quantised.linear_dynamic)
def on_tensors(x: Expr, weight: Expr, scales: Expr, zeros: Expr | None, bias: Expr | None) -> Expr:
    made = SITE.get().builder.definitions.get(weight.value)
    require(made and made.op is prims.constant)  # Its kernel packs it.
    require((x.dtype, weight.dtype, scales.dtype) == (torch.float32, torch.int8, torch.float32))
    rows, (columns, inner) = math.prod(x.sizes[:-1]), weight.sizes
    require(inner <= _DEEPEST)
    steps, zero, scale = _quantised(x.reshape((rows, inner)))
    sums = Type.contiguous(x.dtype, (rows, columns))
    (product,) = call(quantised.byte_product, (steps, zero, weight), [sums])
    if zeros is not None:
        product -= (steps - zero).sum([1], True) * zeros.to(x.dtype)
    product *= scale * scales
    return (product if bias is None else product + bias).reshape(result().sizes)


@decomposes(quantized.linear_dynamic.default)
def linear_dynamic(x: Expr, packed: Any, reduce_range: bool = False) -> Expr:
    require(reduce_range)
    worthwhile(is_at_most(x.sizes[-1] * result().sizes[-1], _FEW_WEIGHTS))
    if (layer := quantised.unpacked(packed)) is None:
        raise Decline
    zeros = None if layer.zeros is None else _constant(layer.zeros)
    bias = (
        None
        if layer.bias is None
        else call(_Bias(layer.bias.detach()), (), [Type.of(layer.bias)])[0]
    )
    return on_tensors(x, _constant(layer.weight), _constant(layer.scales), zeros, bias)


@decomposes(quantized.linear_relu_dynamic.default)
def linear_relu_dynamic(x: Expr, packed: Any, reduce_range: bool = False) -> Expr:
    return maximum(linear_dynamic(x, packed, reduce_range), 0)


def _quantised(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Return each element in steps from the lowest, the step of zero, and the size of a step."""
    low = minimum(x.amin(), 0).to(torch.float64)
    high = maximum(x.amax(), 0).to(torch.float64)
    exact = (high - low) / STEPS
    check(exact < math.inf, "a quantised layer is given an infinity or a NaN")
    is_tiny = exact < _LEAST_SCALE
    check(~is_tiny | (exact == 0), "a quantised layer is given only tiny values")
    exact = where(is_tiny, 1, exact)
    below, above = abs(low / exact), high / exact
    zero = apply(prims.nearest, where(-below < STEPS - above, below, STEPS - above))
    scale = exact.to(torch.float32)
    # The kernel rounds once, as it uses a fused multiply-add.
    shifted = (x.to(torch.float64) * (1 / scale).to(torch.float64) + zero).to(torch.float32)
    return minimum(maximum(apply(prims.nearest, shifted), 0), STEPS), zero.to(torch.float32), scale


def _constant(tensor: Tensor) -> Expr:
    return emit(prims.constant, (tensor,), Type.of(tensor))

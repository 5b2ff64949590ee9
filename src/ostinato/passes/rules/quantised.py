"""Small dynamically quantised layers, whose library kernel spends most of its time setting up."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ostinato.ir import prims
from ostinato.ir.graph import Node, Type, Value
from ostinato.passes.expr import (
    SITE,
    Expr,
    apply,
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
from ostinato.passes.rules.products import matmul
from ostinato.passes.rules.table import decomposes

quantized = torch.ops.quantized

# Beyond these, integer arithmetic saves more than its call costs.
_FEW_WEIGHTS, _FEW_PRODUCTS = 1 << 17, 1 << 20
# Activations take 7 bits, and the kernel gives those that are nearly all zero a scale of its own.
_STEPS, _LEAST_SCALE = 127, 6.1e-5


@dataclass(frozen=True, eq=False, repr=False)
class _Bias:
    """An operator that copies a packed layer's bias, which unlike its weight can be written."""

    bias: Tensor

    def __call__(self) -> Tensor:
        return self.bias.clone()

    def __repr__(self) -> str:
        return "packed_bias"


@decomposes(quantized.linear_dynamic.default)
def linear_dynamic(x: Expr, packed: Any, reduce_range: bool = False) -> Expr:
    """Multiply the quantised values as floats, which hold such integers exactly."""
    require(reduce_range and x.dtype == torch.float32)
    inner, columns = x.sizes[-1], result().sizes[-1]
    worthwhile(is_at_most(inner * columns, _FEW_WEIGHTS))
    worthwhile(is_at_most(x.numel * columns, _FEW_PRODUCTS))
    require(inner > 1 and _reduces_range(packed, inner))
    weight, bias = quantized.linear_unpack(packed)
    weight_scales, weight_zeros = _parameters(weight)
    steps, scale = _quantised(x.reshape((math.prod(x.sizes[:-1]), inner)))
    product = matmul(steps, _constant((weight.int_repr() - weight_zeros[:, None]).t()))
    product *= scale * _constant(weight_scales)
    if bias is not None:
        node = Node(_Bias(bias.detach()), (), (Value(Type.of(bias)),))
        product += Expr(SITE.get().builder.call(node)[0] or node.result)
    return product.reshape(result().sizes)


@decomposes(quantized.linear_relu_dynamic.default)
def linear_relu_dynamic(x: Expr, packed: Any, reduce_range: bool = False) -> Expr:
    return maximum(linear_dynamic(x, packed, reduce_range), 0)


def _quantised(x: Expr) -> tuple[Expr, Expr]:
    """Return each element's distance from zero in steps, and the size of a step."""
    low = minimum(x.amin(), 0).to(torch.float64)
    high = maximum(x.amax(), 0).to(torch.float64)
    exact = (high - low) / _STEPS
    check(exact < math.inf, "a quantised layer is given an infinity or a NaN")
    is_tiny = exact < _LEAST_SCALE
    check(~is_tiny | (exact == 0), "a quantised layer is given only tiny values")
    exact = where(is_tiny, 1, exact)
    below, above = abs(low / exact), high / exact
    zero = apply(prims.nearest, where(-below < _STEPS - above, below, _STEPS - above))
    scale = exact.to(torch.float32)
    # The kernel rounds once, as it uses a fused multiply-add.
    shifted = (x.to(torch.float64) * (1 / scale).to(torch.float64) + zero).to(torch.float32)
    return maximum(apply(prims.nearest, shifted), 0) - zero.to(torch.float32), scale


def _parameters(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and the zero point of each row, or of all rows."""
    if weight.qscheme() == torch.per_tensor_affine:
        return torch.tensor([weight.q_scale()]), torch.tensor([float(weight.q_zero_point())])
    return weight.q_per_channel_scales(), weight.q_per_channel_zero_points().float()


def _constant(tensor: Tensor) -> Expr:
    tensor = tensor.to(torch.float32).contiguous()
    return emit(prims.constant, (tensor,), Type.of(tensor))


def _reduces_range(packed: Any, inner: int) -> bool:
    """Return whether the engine that packed the weight drops what only an eighth bit would hold."""
    faint = torch.full((1, inner), 0.4 / _STEPS, dtype=torch.float32, device="cpu")
    faint[0, 0] = 1
    outputs = [quantized.linear_dynamic(x, packed, True) for x in (faint, faint.floor())]
    return torch.equal(*outputs)

"""Activation functions and softmax, each beside its derivative."""

import math
from typing import Any

import torch

from ostinato.passes.expr import (
    Expr,
    Operand,
    concatenate,
    erf,
    exp,
    expm1,
    log,
    log1p,
    minimum,
    require,
    result,
    sigmoid,
    tanh,
    where,
)
from ostinato.passes.rules.arithmetic import clamp, clamp_min
from ostinato.passes.rules.table import aten, decomposes, pointwise

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_SIXTH = 0.1666666716337204  # Eager rounds it to float32, whatever the dtype.


@decomposes(aten.relu)
def relu(x: Expr) -> Expr:
    return clamp_min(x, 0)


@decomposes(aten.threshold)
def threshold(x: Expr, limit: Operand, value: Operand) -> Expr:
    require(x.is_float)
    return where(x <= limit, value, x)


@decomposes(aten.threshold_backward)
def threshold_backward(grad: Expr, x: Expr, limit: Operand) -> Expr:
    require(x.is_float)
    return where(x <= limit, 0, grad)


@decomposes(aten.leaky_relu, aten._prelu_kernel)
def leaky_relu(x: Expr, slope: Operand = 0.01) -> Expr:
    return where(x > 0, x, x * slope)


@decomposes(aten.leaky_relu_backward)
def leaky_relu_backward(grad: Expr, x: Expr, slope: Operand, is_result: bool) -> Expr:
    require(not is_result or slope >= 0)
    return where(x > 0, grad, grad * slope)


@decomposes(aten._prelu_kernel_backward)
def prelu_backward(grad: Expr, x: Expr, weight: Expr) -> tuple[Expr, Expr]:
    return where(x > 0, grad, grad * weight), where(x > 0, 0, grad * x)


@decomposes(aten.hardtanh)
def hardtanh(x: Expr, low: Operand = -1, high: Operand = 1) -> Expr:
    require(x.is_float)
    return clamp(x, low, high)


@decomposes(aten.hardtanh_backward)
def hardtanh_backward(grad: Expr, x: Expr, low: Operand, high: Operand) -> Expr:
    return where((x <= low) | (x >= high), 0, grad)


@decomposes(aten.hardsigmoid)
def hardsigmoid(x: Expr) -> Expr:
    return clamp(x + 3, 0, 6) / 6


@decomposes(aten.hardsigmoid_backward)
def hardsigmoid_backward(grad: Expr, x: Expr) -> Expr:
    return where((x > -3) & (x < 3), grad * _SIXTH, 0)


@decomposes(aten.hardswish)
def hardswish(x: Expr) -> Expr:
    return x * clamp(x + 3, 0, 6) / 6


@decomposes(aten.hardswish_backward)
def hardswish_backward(grad: Expr, x: Expr) -> Expr:
    return where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad))


@decomposes(aten.elu)
def elu(x: Expr, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Expr:
    return where(x < 0, expm1(x * input_scale) * alpha * scale, x * scale)


@decomposes(aten.celu)
def celu(x: Expr, alpha: float = 1.0) -> Expr:
    return elu(x, alpha, 1, 1 / float(alpha))


@decomposes(aten.elu_backward)
def elu_backward(
    grad: Expr, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Expr
) -> Expr:
    require(not is_result or alpha >= 0)
    slope = x + alpha * scale if is_result else exp(x * input_scale) * alpha * scale
    return where(x <= 0, grad * input_scale * slope, grad * scale)


@pointwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Expr, y: Expr) -> Expr:
    return grad * (1 - y) * y


@pointwise(aten.tanh_backward)
def tanh_backward(grad: Expr, y: Expr) -> Expr:
    return grad * (1 - y * y)


@decomposes(aten.silu)
def silu(x: Expr) -> Expr:
    return x * sigmoid(x)


@pointwise(aten.silu_backward)
def silu_backward(grad: Expr, x: Expr) -> Expr:
    s = sigmoid(x)
    return grad * s * (1 + x * (1 - s))


def _gelu_tanh(x: Expr) -> Expr:
    return tanh(_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x)))


@decomposes(aten.gelu)
def gelu(x: Expr, approximate: str = "none") -> Expr:
    return 0.5 * x * (1 + (_gelu_tanh(x) if approximate == "tanh" else erf(x * math.sqrt(0.5))))


@pointwise(aten.gelu_backward)
def gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        t = _gelu_tanh(x)
        inner = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x))
        return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * inner)
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + erf(x * math.sqrt(0.5))) + x * density)


@decomposes(aten.softplus)
def softplus(x: Expr, beta: Operand = 1, limit: Operand = 20) -> Expr:
    return where(x * beta > limit, x, log1p(exp(x * beta)) / beta)


@decomposes(aten.softplus_backward)
def softplus_backward(grad: Expr, x: Expr, beta: Operand, limit: Operand) -> Expr:
    z = exp(x * beta)
    return where(x * beta > limit, grad, grad * z / (z + 1))


@decomposes(aten.mish)
def mish(x: Expr) -> Expr:
    return x * tanh(log1p(exp(x)))


@pointwise(aten.mish_backward)
def mish_backward(grad: Expr, x: Expr) -> Expr:
    t = tanh(log1p(exp(x)))
    return grad * (t + x * sigmoid(x) * (1 - t * t))


def log_sigmoid(x: Expr) -> Expr:
    wide = x.widened()
    return (minimum(wide, 0) - log1p(exp(-abs(wide)))).to(x.dtype)


@decomposes(aten.log_sigmoid_forward)
def log_sigmoid_forward(x: Expr) -> tuple[Expr, Expr]:
    return log_sigmoid(x), exp(-abs(x))


@decomposes(aten.log_sigmoid_backward)
def log_sigmoid_backward(grad: Expr, x: Expr, decay: Expr) -> Expr:
    tail = decay / (1 + decay)
    return grad * where(x < 0, 1 - tail, tail)


@decomposes(aten.glu)
def glu(x: Expr, dim: int = -1) -> Expr:
    dim = x.axis(dim)
    half = x.sizes[dim] // 2
    return x.narrow(dim, 0, half) * sigmoid(x.narrow(dim, half, half))


@decomposes(aten._softmax)
def softmax(x: Expr, dim: int, half_to_float: bool = False) -> Expr:
    grown = exp(x - x.amax(dim))
    return grown * (1 / grown.sum(dim))


@decomposes(aten._safe_softmax)
def safe_softmax(x: Expr, dim: int, dtype: torch.dtype | None = None) -> Expr:
    x = x.to(result().dtype)
    return where(x.amax(dim) == -math.inf, 0, softmax(x, dim))


@decomposes(aten._softmax_backward_data)
def softmax_backward(grad: Expr, y: Expr, dim: int, input_dtype: torch.dtype) -> Expr:
    return y * (grad - (grad * y).sum(dim))


@decomposes(aten._log_softmax)
def log_softmax(x: Expr, dim: int, half_to_float: bool) -> Expr:
    shifted = x - x.amax(dim)
    return shifted - log(exp(shifted).sum(dim))


@decomposes(aten._log_softmax_backward_data)
def log_softmax_backward(grad: Expr, y: Expr, dim: int, input_dtype: torch.dtype) -> Expr:
    return grad - exp(y) * grad.sum(dim)


@decomposes(aten.glu_backward)
def glu_backward(grad: Expr, x: Expr, dim: int) -> Expr:
    dim = x.axis(dim)
    half = x.sizes[dim] // 2
    value, gate = x.narrow(dim, 0, half), sigmoid(x.narrow(dim, half, half))
    return concatenate([grad * gate, (1 - gate) * gate * grad * value], dim)


@decomposes(aten.hardshrink)
def hardshrink(x: Expr, limit: Operand = 0.5) -> Expr:
    return shrink_backward(x, x, limit)


@decomposes(aten.softshrink)
def softshrink(x: Expr, limit: float = 0.5) -> Expr:
    return where(x > float(limit), x - limit, where(x < -limit, x + limit, abs(x) * 0))


@decomposes(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_backward(grad: Expr, x: Expr, limit: Operand) -> Expr:
    return where(abs(x) <= limit, 0, grad)

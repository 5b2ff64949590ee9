"""Rules for random operators, which draw as eager does. No rule may decline after a draw."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ostinato._torch.ops import assert_true
from ostinato.ir import prims
from ostinato.ir.graph import Type
from ostinato.ir.philox import PRIMITIVES, philox_rand
from ostinato.ir.sizes import Size
from ostinato.passes.expr import Expr, Operand, check, emit, iota, require, result
from ostinato.passes.layout import is_contiguous, same_places
from ostinato.passes.rules.table import RANDOM, aten, decomposes

draws = functools.partial(decomposes, table=RANDOM)


def _draw(op: prims.Prim, type_: Type, generator: Any, *parameters: Operand) -> Expr:
    require(generator is None and type_.dtype.is_floating_point)
    return emit(op, tuple(map(_parameter, parameters)), type_)


def _parameter(number: Operand) -> Any:
    is_input = isinstance(number, Expr) and number.value.type == Type.of(0.0)
    return number.value if isinstance(number, Expr) and is_input else float(number)


def _in_place_type(x: Expr) -> Type:
    """Return the result's type. Decline memory with gaps, which eager fills with other numbers."""
    require(same_places(x.value.type, result()))
    return result()


@draws(aten.rand.default, aten.rand.generator, aten.rand_like)
def rand(like: Any, generator: Any = None, **options: Any) -> Expr:
    return _draw(prims.uniform, result(), generator, 0, 1)


@draws(aten.uniform_)
def uniform(x: Expr, low: Operand = 0, high: Operand = 1, generator: Any = None) -> Expr:
    return _draw(prims.uniform, _in_place_type(x), generator, low, high)


@draws(aten.randn.default, aten.randn.generator, aten.randn_like)
def randn(like: Any, generator: Any = None, **options: Any) -> Expr:
    return _draw(prims.normal, result(), generator, 0, 1)


@draws(aten.normal_)
def normal(x: Expr, mean: Operand = 0, std: Operand = 1, generator: Any = None) -> Expr:
    return _draw(prims.normal, _in_place_type(x), generator, mean, std)


@draws(aten.normal.float_float)
def normal_sized(
    mean: float, std: float, sizes: Any, generator: Any = None, **options: Any
) -> Expr:
    return _draw(prims.normal, result(), generator, mean, std)


@draws(aten.normal.Tensor_float)
def normal_around(mean: Expr, std: float = 1, generator: Any = None) -> Expr:
    return _draw(prims.normal, result(), generator, 0, std) + mean


@draws(aten.normal.Tensor_Tensor, aten.normal.float_Tensor)
def normal_scaled(mean: Operand, std: Expr, generator: Any = None) -> Expr:
    check(std >= 0, "a standard deviation is negative")
    return _draw(prims.normal, result(), generator, 0, 1) * std + mean


def _bernoulli(type_: Type, p: Operand, generator: Any) -> Expr:
    """Draw zeros and ones as floats. Eager takes the same numbers for every dtype."""
    floats = type_ if type_.dtype == torch.float64 else replace(type_, dtype=torch.float32)
    return _draw(prims.bernoulli, floats, generator, p)


@draws(aten.bernoulli_.float)
def bernoulli_in_place(x: Expr, p: Operand = 0.5, generator: Any = None) -> Expr:
    return _bernoulli(_in_place_type(x), p, generator)


@draws(aten.bernoulli.p)
def bernoulli_like(x: Expr, p: Operand, generator: Any = None) -> Expr:
    return _bernoulli(result(), p, generator)


@draws(aten.bernoulli.default)
def bernoulli(p: Expr, generator: Any = None) -> Expr:
    require(is_contiguous(result()) and is_contiguous(p.value.type))
    check((p >= 0) & (p <= 1), "a probability is not in [0, 1]")
    return _draw(prims.uniform, result(), generator, 0, 1) < p


@draws(aten.native_dropout)
def dropout(x: Expr, p: float, training: bool | None) -> tuple[Expr, Expr]:
    require(training is not False and x.is_float and p < 1 and same_places(result(), result(1)))
    kept = _bernoulli(result(), 1 - p, None)
    return x * kept * (1 / (1 - p)), kept


@draws(philox_rand)
def philox(
    sizes: Sequence[Size], seed: Expr, offset: Expr, distribution: str, *_: Any
) -> tuple[Expr, Expr]:
    """Compute each element from its row-major index. No generator advances."""
    type_ = Type.contiguous(result().dtype, result().sizes)
    index = iota(type_.numel).reshape(type_.sizes)
    values = emit(PRIMITIVES[distribution], (seed.value, offset.value, index.value), type_)
    return values, offset + type_.numel


@draws(assert_true)
def valid_parameters(condition: Expr, message: str) -> None:
    check(condition.to(torch.bool), message)


@decomposes(aten.native_dropout_backward)
def dropout_backward(grad: Expr, kept: Expr, scale: Operand) -> Expr:
    return grad * kept * scale

"""The rule for running sums, products and extremes."""

import math
from typing import Any

import torch

from ostinato._torch.schemas import aten_name
from ostinato.ir import prims
from ostinato.ir.graph import Type, Value
from ostinato.plan import forms
from ostinato.plan.products.parts import Parts, blank, is_contiguous, require
from ostinato.plan.steps import Claim

aten = torch.ops.aten

OPERATORS = (aten.cumsum.default, aten.cumprod.default, aten.cummax.default, aten.cummin.default)


def scan(op: Any, parts: Parts, x: Value, dim: int, dtype: Any = None) -> None:
    values, *more = parts.results
    values, sizes = values or blank(x), x.type.sizes
    fills = values, *(each or Value(Type.contiguous(torch.int64, sizes)) for each in more)
    require(sizes and x.type.is_native and all(map(is_contiguous, fills)))
    require(values.type.dtype in (torch.float32, torch.float64, torch.int64))
    if x.type.dtype != values.type.dtype or not is_contiguous(x):
        x = parts.apply(prims.convert, blank(values), x)
    dim %= len(sizes)
    outer, inner = math.prod(sizes[:dim]), math.prod(sizes[dim + 1 :])
    form = forms.Scan(x.type.dtype, aten_name(op), outer, sizes[dim], inner)
    parts.found.append(Claim(form, (x,), None, sizes, values.type.strides, fills))

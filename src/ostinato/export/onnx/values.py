"""ONNX values that know their dtype and sizes, as onnxscript's translations need them."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

from ostinato._torch.onnx import onnx_dtype, onnx_tensor
from ostinato.ir.graph import Type
from ostinato.ir.sizes import Size, is_symbolic, show

#: ONNX's operators. A call adds a node to the model that is being made.
op: Any = opset18

_ORDER = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def onnx_sizes(type_: Type) -> tuple[Size, ...]:
    """Return a type's sizes in ONNX, where a complex number is a pair in a last dimension."""
    return (*type_.sizes, 2) if type_.dtype.is_complex else type_.sizes


def typed(value: Any, type_: Type) -> Any:
    """Declare `value` to have this type."""
    value.dtype = onnx_dtype(type_.dtype.to_real())
    value.shape = ir.Shape([show(n) if is_symbolic(n) else int(n) for n in onnx_sizes(type_)])
    value.meta["type"] = type_
    return value


def type_of(value: Any) -> Type:
    found: Type = value.meta["type"]
    return found


def sizes_of(value: Any) -> tuple[Size, ...]:
    return type_of(value).sizes


def cast(value: Any, dtype: torch.dtype) -> Any:
    return op.Cast(value, to=onnx_dtype(dtype.to_real()))


def converted(value: Any, dtype: torch.dtype) -> Any:
    """Convert a typed value, or a number, to a typed value of this dtype."""
    if not isinstance(value, ir.Value):
        return constant(value, dtype)
    if (old := type_of(value)).dtype == dtype:
        return value
    if old.dtype.is_complex and not dtype.is_complex:
        real, imaginary = (op.Gather(value, at, axis=-1) for at in (0, 1))
        value = op.Or(cast(real, dtype), cast(imaginary, dtype)) if dtype == torch.bool else real
    elif dtype.is_complex and not old.dtype.is_complex:
        value = op.Pad(op.Unsqueeze(cast(value, dtype), [-1]), [0, 1], None, [-1])
    return typed(cast(value, dtype), Type.contiguous(dtype, old.sizes))


def constant(data: Any, dtype: torch.dtype | None = None) -> Any:
    """Return a tensor, number or list of numbers as a typed value. Numbers convert as in torch."""
    if not isinstance(data, torch.Tensor):
        exact = {float: torch.float64, complex: torch.complex128}.get(type(data))
        is_wide = isinstance(data, list) and dtype == torch.float64
        data = torch.tensor(data, dtype=dtype if is_wide else exact, device="cpu")
    data = data.to(dtype or data.dtype)
    return typed(op.Constant(value=onnx_tensor(data)), Type.of(data))


def vector(items: Sequence[Any]) -> Any:
    """Join integers, and values that hold one each, into one value with a dimension."""
    if not any(isinstance(item, ir.Value) for item in items):
        return constant(list(items), torch.int64)
    parts = [op.Unsqueeze(x, [0]) if isinstance(x, ir.Value) else vector([x]) for x in items]
    return op.Concat(*parts, axis=0)


def compared(name: str, a: Any, b: Any) -> Any:
    """Return the comparison that Python's `operator` module calls `name`."""
    return op.Not(op.Equal(a, b)) if name == "ne" else getattr(op, _ORDER[name])(a, b)


def flat(value: Any) -> Any:
    return op.Reshape(value, [-1])


def after(zero: Any, value: Any) -> Any:
    """Return a typed `value`, computed in a way that needs the scalar `zero` first."""
    if not len(value.shape):
        return typed(op.Gather(op.Unsqueeze(value, [0]), zero), type_of(value))
    return typed(op.Reshape(value, op.Add(op.Shape(value), zero), allowzero=1), type_of(value))


def positions_in(value: Any) -> Any:
    """Return each element's index in row-major order."""
    return op.Reshape(op.Range(0, op.Size(value), 1), op.Shape(value), allowzero=1)


def scattered(value: Any, positions: Any, contents: Any, reduction: str = "none") -> Any:
    """Return `value` with `contents`, broadcast, at `positions`, which are row-major."""
    contents = flat(op.Expand(contents, op.Shape(positions)))
    changed = op.ScatterElements(flat(value), flat(positions), contents, reduction=reduction)
    return op.Reshape(changed, op.Shape(value), allowzero=1)

"""Decides whether two results differ by more than rounding."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ostinato._torch.onnx import as_onnx_has_it

_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def difference(found: Tensor, expected: Tensor, operands: Iterable[Tensor] = ()) -> str:
    """Return how ONNX's result differs from torch's beyond rounding, or "" if it does not.

    What cancels to nothing keeps the rounding of its `operands`, so their scale counts too.
    """
    expected = as_onnx_has_it(expected)
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return (
            f"{found.dtype}{list(found.shape)} in place of {expected.dtype}{list(expected.shape)}"
        )
    if expected.is_floating_point():
        relative = _TOLERANCES.get(expected.dtype, 0.25)
        share = 0.1 if expected.itemsize > 2 else 1
        scale = max([_scale(expected), *(_scale(as_onnx_has_it(x)) / 10 for x in operands)])
        wide = torch.float64 if expected.itemsize > 4 else torch.float32
        floor = max(relative * share * scale, torch.finfo(expected.dtype).tiny)
        found, expected = found.to(wide), expected.to(wide)
        agrees = torch.isclose(found, expected, relative, floor, equal_nan=True)
    else:
        agrees = found == expected
    if agrees.all():
        return ""
    at = int((~agrees).flatten().byte().argmax())
    return f"{found.flatten()[at].item()!r} in place of {expected.flatten()[at].item()!r}"


def _scale(tensor: Tensor) -> float:
    """Return the size of a typical element. Zeros, and the huge numbers of a mask, do not count."""
    if not tensor.is_floating_point():
        return 0.0
    sample = tensor.flatten()[:: tensor.numel() // 4096 | 1].double().abs()
    sample = sample[(sample > 0) & (sample < min(1e9, torch.finfo(tensor.dtype).max / 2))]
    return float(sample.quantile(0.75, interpolation="lower")) if len(sample) else 0.0

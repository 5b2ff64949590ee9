"""Compares the first replay of a capture with the interpreter."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.cuda.capture import Capture
from ostinato.cuda.memory import duplicate
from ostinato.ir.prims import Exit

#: How far a tensor may be from the interpreter's, as a part of its norm.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}
#: Or, if that is more, this many times as far as rounding the inputs moves the interpreter's.
_ROUNDINGS = 20

Run = Callable[[Sequence[Any]], list[Any]]


def replay_if_right(capture: Capture, reference: Run, inputs: Sequence[Any]) -> list[Any] | None:
    """The outputs of a replay; or None, with nothing changed, if it differs from `reference`."""
    before = capture.save_all(inputs)

    def observed(run: Run, given: Sequence[Any]) -> list[Any]:
        try:
            outputs = [x.clone() if isinstance(x, Tensor) else x for x in run(given)]
            after = capture.save_all(given)
            return [*outputs, *after.contents, *after.states]
        finally:
            before.restore()

    expected = observed(reference, inputs)
    try:
        outputs = capture(inputs)
    except Exit:
        return None
    after = capture.save_all(inputs)
    found = [*outputs, *after.contents, *after.states]
    excess = [_distance(a, b) - _allowance(b) for a, b in zip(found, expected, strict=True)]
    if max(excess, default=0) <= 0:
        return outputs
    # A gradient that should be zero is all rounding, and Adam makes a whole step of it.
    before.restore()
    try:
        nearby = observed(reference, [_nudged(x) for x in inputs])
    except Exception:
        return None
    if any(over > _ROUNDINGS * _noise(a, b) for over, a, b in zip(excess, nearby, expected)):
        return None
    return capture(inputs)


def _doubles(x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        return torch.tensor(x, dtype=torch.float64, device="cpu")
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).double()


def _precision(x: Any) -> torch.dtype | None:
    if not isinstance(x, Tensor):  # A float may have been read from a tensor of any precision.
        return torch.float16 if isinstance(x, float) else None
    return x.dtype.to_real() if x.is_complex() or x.is_floating_point() else None


def _distance(found: Any, expected: Any) -> float:
    if _precision(expected) is None:
        same = torch.equal(found, expected) if isinstance(found, Tensor) else found == expected
        return 0.0 if same else float((_doubles(found) - _doubles(expected)).norm()) or 1.0
    a, b = _doubles(found), _doubles(expected)
    apart = torch.where((a == b) | (a.isnan() & b.isnan()), 0, a - b)
    return float(apart.nan_to_num(math.inf, math.inf, math.inf).norm())


def _allowance(expected: Any) -> float:
    dtype = _precision(expected)
    if dtype is None:
        return 0.0
    return _TOLERANCES.get(dtype, 0.25) * float(_doubles(expected).nan_to_num(0, 0, 0).norm())


def _noise(nearby: Any, expected: Any) -> float:
    distance = _distance(nearby, expected)
    return distance if math.isfinite(distance) else 0.0


def _nudged(x: Any) -> Any:
    """A copy whose floats are off by a last digit or so."""
    if not isinstance(x, Tensor):
        return x
    copy = duplicate(x)
    if x.dtype in _TOLERANCES and x.dim() and x.is_contiguous():
        signs = torch.arange(x.numel(), device=x.device).view(x.shape) % 3 - 1
        copy += x * signs * torch.finfo(x.dtype).eps
    return copy

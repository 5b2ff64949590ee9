"""Says how two results differ. `assert_same`, the trace checker and verification all use it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.autograd import gradients
from ostinato.ir.graph import Type
from ostinato.ir.printer import show_type

#: Gives the relative and the absolute tolerance for an expected tensor of floats.
Tolerance = Callable[[Tensor], tuple[float, float]]

#: Elements this large are taken for masks, and say nothing of the scale of the others.
_MASK = 1e8
_ROUNDINGS = 4
_VERIFIED = {torch.float64: 1e-7, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def elementwise(relative: float) -> Tolerance:
    """Return a tolerance that holds each element to its own size, for runs of the same kernels."""

    def bounds(expected: Tensor) -> tuple[float, float]:
        is_double = expected.dtype in (torch.float64, torch.complex128)
        return relative, min(relative, 1e-12 if is_double else 1e-5)

    return bounds


def scaled(
    relative: float, halves: Collection[torch.dtype] = (), peers: Sequence[Tensor] = ()
) -> Tolerance:
    """Return a tolerance that goes by the largest element, since a replay reorders sums.

    `halves` are the 16-bit floats that results came through, which limit the digits of all.
    No scale is less than a tenth of the largest element of `peers`.
    """
    least = max([1.0, *(_largest(_dense(peer), _MASK, at_least=0) for peer in peers)]) / 10

    def bounds(expected: Tensor) -> tuple[float, float]:
        eps = max(torch.finfo(dtype).eps for dtype in (expected.dtype, *halves))
        rtol = max(relative, _ROUNDINGS * eps)
        return rtol, rtol * _largest(expected, below=_MASK, at_least=least)

    return bounds


def verifying(halves: Collection[torch.dtype]) -> Tolerance:
    """Return the tolerance of `OSTINATO_VERIFY`: wide, as a false alarm would stop a program."""

    def bounds(expected: Tensor) -> tuple[float, float]:
        rtol = max(_VERIFIED.get(dtype, 1e-3) for dtype in (expected.dtype, *halves))
        return rtol, rtol * _largest(expected, below=torch.inf, at_least=1e-2)

    return bounds


def compare(found: Any, expected: Any, tolerance: Tolerance) -> str:
    """Return how two tensors or plain values differ, or "" if they do not."""
    if not (isinstance(found, Tensor) and isinstance(expected, Tensor)):
        if type(found) is type(expected) and (found == expected or repr(found) == repr(expected)):
            return ""
        if type(found) is not type(expected) or not isinstance(expected, float | complex):
            return f"{_brief(found)}, where {_brief(expected)} was expected"
        dtype = torch.float64 if isinstance(expected, float) else torch.complex128
        found, expected = (torch.tensor(x, dtype=dtype, device="cpu") for x in (found, expected))
    if found.is_meta and expected.is_meta:
        return ""
    found, expected = _dense(found), _dense(expected)
    is_inexact = expected.is_floating_point() or expected.is_complex()
    rtol, atol = tolerance(expected) if is_inexact else (0, 0)
    if _is_plainly_close(found, expected, rtol, atol):
        return ""
    try:
        torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        return "\n".join(filter(None, str(error).splitlines()))
    return ""


def _is_plainly_close(found: Tensor, expected: Tensor, rtol: float, atol: float) -> bool:
    """Spare the usual case `assert_close`, whose first call spends seconds on imports."""
    kinds = {(type(x), x.dtype, x.device, x.shape) for x in (found, expected)}
    if len(kinds) > 1 or type(found) is not Tensor or found.dtype is torch.complex32:
        return False
    if not (rtol or atol):
        return torch.equal(found, expected)
    return torch.allclose(found, expected, rtol, atol, equal_nan=True)


def differences(
    found: Mapping[str, Any], expected: Mapping[str, Any], tolerance: Tolerance
) -> dict[str, str]:
    """Return, by name, how each value differs that does."""
    names = dict.fromkeys([*expected, *found])
    whys = {name: compare(found.get(name), expected.get(name), tolerance) for name in names}
    return {name: why for name, why in whys.items() if why}


def weighted_gradients(results: Sequence[Any], inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the gradients of a fixed random weighting of the results. No `.grad` changes."""
    outputs, weights = [], []
    for at, result in enumerate(results):
        if isinstance(result, Tensor) and result.grad_fn and result.layout == torch.strided:
            source = torch.Generator().manual_seed(at)
            weight = torch.rand(result.shape, generator=source, device="cpu") + 0.5
            outputs.append(result)
            weights.append(weight.to(result.device, result.dtype))
    if not outputs or not inputs:
        return {}
    grads = gradients(outputs, weights, list(inputs.values()))
    return {name: grad for name, grad in zip(inputs, grads) if grad is not None}


def _largest(tensor: Tensor, below: float, at_least: float) -> float:
    sizes = tensor.abs().double()
    return float(torch.cat([sizes[sizes < below], sizes.new_tensor([at_least])]).max())


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_floating_point() and tensor.itemsize == 1:  # Few operators take float8.
        return tensor.to(torch.bfloat16)
    if tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def _brief(thing: Any) -> str:
    if isinstance(thing, Tensor):
        return f"a tensor {show_type(Type.of(thing))}"
    return "nothing" if thing is None else repr(thing)

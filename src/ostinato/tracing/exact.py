"""Replacements for the torch functions that would freeze a value or a size into a trace."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.ir.graph import leaves

_ZEROS = {bool: False, int: 0, float: 0.0, torch.SymInt: 0, torch.SymFloat: 0.0}


def holds_symbols(data: Any) -> bool:
    return any(isinstance(leaf, torch.SymInt | torch.SymFloat) for leaf in leaves(data))


def of_numbers(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """Run `torch.tensor` or its like a number at a time. The data is the last argument."""
    *rest, data = args
    if not all(type(leaf) in _ZEROS for leaf in leaves(data)) or not list(leaves(data)):
        return func(*args, **kwargs)
    like = func(*rest, [_ZEROS[type(leaf)] for leaf in leaves(data)], **kwargs)

    def made(part: Any) -> Tensor:
        if isinstance(part, list | tuple):
            return torch.stack([made(item) for item in part])
        return torch.scalar_tensor(part, dtype=like.dtype, device=like.device)

    return made(data).requires_grad_(like.requires_grad)


def gathered(tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Return a tensor and an index that give the same values, with no 0-dim tensor as a position.

    What such a position picks is then a copy, where eager has a view.
    """
    parts = list(index) if type(index) is tuple else [index]
    if not any(map(_is_position, parts)) or None in (widths := list(map(_width, parts))):
        return tensor, index
    skipped, dim = tensor.dim() - sum(width or 0 for width in widths), 0
    for at, (part, width) in enumerate(zip(parts, widths)):
        if _is_position(part) and skipped >= 0:
            tensor, parts[at] = tensor[(*[slice(None)] * dim, part.reshape(1))], 0
        dim += skipped if part is Ellipsis else width or 0
    return tensor, tuple(parts)


def _is_position(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dim() == 0 and part.dtype in (torch.int64, torch.int32)


def _width(part: Any) -> int | None:
    """Return how many dimensions a part of an index takes, or None if that is not plain."""
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, Tensor):
        return part.dim() if part.dtype in (torch.bool, torch.uint8) else 1
    return 1 if type(part) in (int, torch.SymInt, slice) else None

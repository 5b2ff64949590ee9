"""Indexing with integers that change between calls: the view moves, and its size stays."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ostinato.ir.graph import Shift
from ostinato.record.aliases import Memory
from ostinato.record.scalars import numbers
from ostinato.record.scalars.symbolic import symbol_for


def _can_move(tensor: Any) -> bool:
    """Return whether a view of `tensor` may move. Autograd takes positions for constants."""
    return isinstance(tensor, Tensor) and not (tensor.requires_grad and torch.is_grad_enabled())


def _moves(index: Any) -> bool:
    return type(index) is numbers.Int


def _window(memory: Memory, tensor: Tensor, dim: int, start: Any, length: int) -> Tensor | None:
    """Return `tensor.narrow(dim, start, length)` with `start` left free; None if it cannot be."""
    size = tensor.shape[dim]
    if not _moves(start) or length <= 0 or tensor.numel() == 0:
        return None
    start = start + size if start < 0 else start
    index, now = numbers.value_of(start), numbers.real(start)
    if index is None or not 0 <= now <= size - length:
        return None
    window = tensor.narrow(dim, now, length)
    with memory.tape.working():
        node, fixed = memory.tape.nodes[-1], memory.value_of(window)
        shift = Shift(index, tensor.stride(dim), size - length + 1)
        offset = fixed.offset - now * shift.step
        moving = replace(fixed, offset=offset, shifts=(*fixed.shifts, shift))
        memory.tape.nodes.pop()
        args = node.args[0], dim, index, length
        memory.tape.call(torch.ops.aten.narrow.default, args, [moving])
        memory.storages[fixed.root].positions.append((index, now))
        memory.bind(window, moving)
    # Later calls must meet the same range, even if nothing ever reads the view.
    return window if start <= size - length else None


def _narrowed(memory: Memory, tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Apply the moving parts of an index. Return the view, and what is left of the index."""
    parts = list(index) if type(index) is tuple else [index]
    widths = [_dimensions_taken(part) for part in parts]
    if None in widths or not _can_move(tensor) or sum(w or 0 for w in widths) > tensor.dim():
        return tensor, numbers.pin_all(index)
    dim = 0
    for at, (part, width) in enumerate(zip(parts, widths)):
        window = None
        rest: Any = 0
        if _moves(part):
            window = _window(memory, tensor, dim, part, 1)
        elif type(part) is slice and part.step is None and _moves(part.start):
            if part.stop is not None and part.start >= 0 and part.stop >= 0:
                length = numbers.pin(part.stop - part.start)
                window, rest = _window(memory, tensor, dim, part.start, length), slice(None)
        if window is not None:
            tensor, parts[at] = window, rest
        dim += tensor.dim() - sum(w or 0 for w in widths) if part is Ellipsis else width or 0
    return tensor, numbers.pin_all(tuple(parts) if type(index) is tuple else parts[0])


def _dimensions_taken(part: Any) -> int | None:
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, Tensor):
        return part.dim() if part.dtype in (torch.bool, torch.uint8) else 1
    return 1 if type(part) in (int, slice, numbers.Int) else None


def _getitem(memory: Memory, func: Any, tensor: Tensor, index: Any) -> Any:
    return func(*_narrowed(memory, tensor, index))


def _setitem(memory: Memory, func: Any, tensor: Tensor, index: Any, value: Any) -> Any:
    if numbers.value_of(value):
        value = torch.zeros((), dtype=tensor.dtype, device=tensor.device).fill_(symbol_for(value))
    return func(*_narrowed(memory, tensor, index), numbers.pin_all(value))


def _narrow(memory: Memory, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Handle `narrow(tensor, dim, start, length)`, and `select`, which has no length."""
    if not kwargs and len(args) > 2 and _can_move(args[0]):
        tensor, start = args[0], args[2]
        dim, *length = numbers.pin_all((args[1], *args[3:]))
        if type(dim) is int and -tensor.dim() <= dim < tensor.dim():
            window = _window(memory, tensor, dim, start, *(length or [1]))
            if window is not None:
                return func(window, dim, 0, *length)
    return func(*numbers.pin_all(args), **numbers.pin_all(kwargs))


def _arange(memory: Memory, func: Any, *args: Any, **kwargs: Any) -> Any:
    is_whole = all(type(numbers.real(arg)) is int for arg in args)
    if len(args) == 2 and is_whole and kwargs.get("dtype") in (None, torch.int64):
        counted = func(0, numbers.pin(args[1] - args[0]), **numbers.pin_all(kwargs))
        return torch.ops.aten.add_.Scalar(counted, symbol_for(args[0]))
    return func(*numbers.pin_all(args), **numbers.pin_all(kwargs))


HANDLED: dict[str, Callable[..., Any]] = {
    "__getitem__": _getitem,
    "__setitem__": _setitem,
    "narrow": _narrow,
    "select": _narrow,
    "arange": _arange,
}

"""Rules for views. Each gives the strides that eager does, even for a dimension of size 1."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.fake import example_of
from ostinato.record.sizes.rules.table import F, Shape, covers, equal, replaced, require

aten = torch.ops.aten

#: For each overload, what takes its arguments and returns a `View` or a list of them.
VIEWS: dict[Any, Callable[..., Any]] = {}


#: The operators that turn their operand into one of those views.
IN_PLACE: dict[Any, Any] = {
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
}


@dataclass(frozen=True, slots=True)
class View:
    """A view of an operator's first operand, which starts `shift` elements after it.

    It may have another `dtype`, and flip torch's lazy bits.
    """

    sizes: Sequence[Any]
    strides: Sequence[Any]
    shift: Any = 0
    dtype: torch.dtype | None = None
    conjugates: bool = False
    negates: bool = False


def _view_of(*ops: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        VIEWS.update(dict.fromkeys(ops, function))
        return function

    return register


@_view_of(aten.alias.default, aten.detach.default)
def _alias(x: Tensor) -> View:
    return View(x.shape, x.stride())


@_view_of(aten.diagonal.default)
def _diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> View:
    covers(type(offset) is int and offset == 0)
    length = torch.sym_min(x.shape[first], x.shape[second])
    others = [dim for dim in range(x.dim()) if dim not in (first % x.dim(), second % x.dim())]
    sizes, strides = [x.shape[dim] for dim in others], [x.stride(dim) for dim in others]
    return View((*sizes, length), (*strides, x.stride(first) + x.stride(second)))


@_view_of(aten._conj.default)
def _conj(x: Tensor) -> View:
    covers(isinstance(x, Tensor))
    return View(x.shape, x.stride(), conjugates=True)


@_view_of(aten._neg_view.default)
def _neg_view(x: Tensor) -> View:
    return View(x.shape, x.stride(), negates=True)


@_view_of(aten.view_as_real.default)
def _view_as_real(x: Tensor) -> View:
    strides = (*(2 * stride for stride in x.stride()), 1)
    return View((*x.shape, 2), strides, x.storage_offset(), x.dtype.to_real())


@_view_of(aten.view_as_complex.default)
def _view_as_complex(x: Tensor) -> View:
    *steps, start = (*x.stride()[:-1], x.storage_offset())
    require(x.shape[-1] == 2, x.stride(-1) == 1, *(each % 2 == 0 for each in (*steps, start)))
    return View(x.shape[:-1], [step // 2 for step in steps], -(start // 2), x.dtype.to_complex())


@_view_of(aten.permute.default)
def _permute(x: Tensor, dims: Sequence[int]) -> View:
    sizes, strides = x.shape, x.stride()
    return View([sizes[dim] for dim in dims], [strides[dim] for dim in dims])


@_view_of(aten.transpose.int, aten.t.default)
def _transpose(x: Tensor, first: int = 0, second: int = -1) -> View:
    dims = list(range(x.dim()))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return _permute(x, dims)


@_view_of(aten.unsqueeze.default)
def _unsqueeze(x: Tensor, dim: int) -> View:
    sizes, strides, dim = list(x.shape), list(x.stride()), dim % (x.dim() + 1)
    strides.insert(dim, sizes[dim] * strides[dim] if dim < x.dim() else 1)
    sizes.insert(dim, 1)
    return View(sizes, strides)


@_view_of(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(x: Tensor, dims: Any = None) -> View:
    dims = range(x.dim()) if dims is None else [dims] if type(dims) is int else dims
    named = {dim % max(x.dim(), 1) for dim in dims}
    return _permute(x, [dim for dim, size in enumerate(x.shape) if dim not in named or size != 1])


@_view_of(aten.expand.default)
def _expand(x: Tensor, sizes: Sequence[Any], implicit: bool = False) -> View:
    sizes, strides, added = list(sizes), [0] * len(sizes), len(sizes) - x.dim()
    for dim in reversed(range(len(sizes)) if x.dim() else ()):
        if dim >= added:
            size, stride = x.shape[dim - added], x.stride(dim - added)
        else:
            size, stride = 1, sizes[dim + 1] * strides[dim + 1]
        if equal(sizes[dim], -1):
            sizes[dim] = size
        # A size that may grow from 1 needs a stride of 0, which is also right while it is 1.
        grows = type(size) is int and size == 1 and type(sizes[dim]) is not int
        if grows or not equal(size, sizes[dim]):
            require(size == 1)
        else:
            strides[dim] = stride
    require(*(size >= 0 for size in sizes))
    return View(sizes, strides)


@_view_of(aten.select.int)
def _select(x: Tensor, dim: int, index: Any) -> View:
    size = x.shape[dim]
    index = index + size if index < 0 else index
    require(index >= 0, size > index)
    return View(replaced(x.shape, dim), replaced(x.stride(), dim), index * x.stride(dim))


@_view_of(aten.unbind.int)
def _unbind(x: Tensor, dim: int = 0) -> list[View]:
    return [_select(x, dim, index) for index in range(x.shape[dim])]


def sliced(size: Any, start: Any, end: Any, step: Any) -> tuple[Any, Any]:
    """Return where a slice of a dimension starts, and its length."""

    def clamped(index: Any, least: Any) -> Any:
        if type(index) is int and index >= sys.maxsize:
            return size
        index = index + size if index < 0 else index
        return size if index > size else least if index < least else index

    require(step > 0)
    start = 0 if start is None else clamped(start, 0)
    end = size if end is None else clamped(end, start)
    return start, (end - start + step - 1) // step


@_view_of(aten.slice.Tensor)
def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> View:
    (start, length), stride = sliced(x.shape[dim], start, end, step), x.stride(dim)
    sizes, strides = replaced(x.shape, dim, length), replaced(x.stride(), dim, stride * step)
    return View(sizes, strides, start * stride)


@_view_of(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def _split_with_sizes(x: Tensor, lengths: Sequence[Any], dim: int = 0) -> list[View]:
    require(*(length >= 0 for length in lengths), sum(lengths) == x.shape[dim])
    views, start = [], 0
    for length in lengths:
        views.append(View(replaced(x.shape, dim, length), x.stride(), start * x.stride(dim)))
        start += length
    return views


@_view_of(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(x: Tensor, length: Any, dim: int = 0) -> list[View]:
    size = x.shape[dim]
    require(length > 0)
    whole = max(example_of(size) - 1, 0) // example_of(length)
    rest = size - whole * length
    require(rest <= length, not whole or rest > 0)
    return _split_with_sizes(x, [*[length] * whole, rest], dim)


@_view_of(aten._reshape_alias.default)
def _reshape_alias(x: Tensor, sizes: Sequence[Any], strides: Sequence[Any]) -> View:
    return View(sizes, strides)


@_view_of(aten.view.default, aten._unsafe_view.default)
def _view(x: Tensor, wanted: Sequence[Any]) -> View:
    """Match each run of dimensions that lie back to back with a run of the new ones."""
    old, steps = x.shape, x.stride()
    covers(0 not in map(example_of, old))
    sizes = _completed(wanted, math.prod(old))
    strides: list[Any] = [1] * len(sizes)
    held: Any = 1
    at, step = len(sizes) - 1, steps[-1] if old else 1
    for dim in reversed(range(len(old))):
        held *= old[dim]
        if dim and (equal(steps[dim - 1], held * step) or equal(old[dim - 1], 1)):
            continue
        taken: Any = 1
        while at >= 0 and (example_of(taken) < example_of(held) or example_of(sizes[at]) == 1):
            strides[at], taken, at = taken * step, taken * sizes[at], at - 1
        require(taken == held)
        held, step = 1, steps[dim - 1]
    require(at < 0 or not old)
    return View(sizes, strides)


def _completed(wanted: Sequence[Any], count: Any) -> Shape:
    """Return the sizes that `view` is given, with the one that -1 stands for."""
    given = [size for size in wanted if not equal(size, -1)]
    require(*(size >= 0 for size in given))
    product = math.prod(given)
    if len(given) == len(wanted):
        require(count == product)
        return tuple(wanted)
    require(count % product == 0)
    return tuple(count // product if example_of(size) == -1 else size for size in wanted)

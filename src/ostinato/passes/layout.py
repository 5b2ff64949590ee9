"""Answers questions about where a tensor's elements lie in memory."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import replace
from operator import index

import torch

from ostinato._torch.tensor_abi import plainly
from ostinato.ir.graph import CPU, Type, Value, shared_type
from ostinato.ir.sizes import Size


@functools.lru_cache(maxsize=4096)
def strides_like(sizes: tuple[Size, ...], model: tuple[Size, ...]) -> tuple[Size, ...]:
    """Return dense strides in the order of `model`'s. Expanded dimensions keep their place."""
    moving = [dim for dim, stride in enumerate(model) if stride != 0 and sizes[dim] != 1]
    order = list(range(len(sizes)))
    for place, dim in zip(moving, sorted(moving, key=lambda dim: -model[dim])):
        order[place] = dim
    strides: list[Size] = [1] * len(sizes)
    step: Size = 1
    for dim in reversed(order):
        strides[dim] = step
        step *= sizes[dim] or 1
    return tuple(strides)


@functools.lru_cache(maxsize=4096)
def type_like(dtype: torch.dtype, sizes: tuple[Size, ...], model: tuple[Size, ...]) -> Type:
    """Return a dense type on the CPU, with strides in the order of `model`'s."""
    return shared_type(dtype, sizes, strides_like(sizes, model), CPU)


def broadcast(all_sizes: Iterable[tuple[Size, ...]]) -> tuple[Size, ...]:
    sizes: tuple[Size, ...] = ()
    for other in all_sizes:
        if not sizes:
            sizes = other
        elif other and other != sizes:
            long, short = (sizes, other) if len(sizes) > len(other) else (other, sizes)
            padded = (1,) * (len(long) - len(short)) + short
            sizes = tuple([a if b == 1 else b for a, b in zip(long, padded)])
    return sizes


def unexpanded(type_: Type) -> Type:
    """Return the type of the smallest view that broadcasts to the same elements."""
    dims = [(size if stride else 1, stride) for size, stride in zip(type_.sizes, type_.strides)]
    dims = list(itertools.dropwhile(lambda dim: dim[0] == 1, dims))
    sizes, strides = tuple(size for size, _ in dims), tuple(stride or 1 for _, stride in dims)
    return Type(type_.dtype, sizes, strides)


def dense(type_: Type) -> Type:
    """Return the type of a compact copy."""
    strides = type_.strides if type_.is_dense else strides_like(type_.sizes, type_.strides)
    return shared_type(type_.dtype, type_.sizes, strides, type_.device)


def without_lazy_bits(type_: Type) -> Type:
    return replace(type_, conj=False, neg=False) if type_.conj or type_.neg else type_


def same_places(a: Type, b: Type) -> bool:
    """Return whether each element has one address in both types. Sizes of 1 may have any stride."""
    if a.sizes != b.sizes:
        return False
    if a.strides is b.strides:
        return True
    return all(s == t or size == 1 for size, s, t in zip(a.sizes, a.strides, b.strides))


def is_contiguous(type_: Type) -> bool:
    return same_places(type_, Type.contiguous(type_.dtype, type_.sizes))


def is_plain_view(value: Value) -> bool:
    """Return whether `value` reads its root's elements as they are, at a fixed place."""
    type_ = value.type
    return type_.dtype == value.root.type.dtype and not (value.shifts or type_.conj or type_.neg)


def covers_root(value: Value) -> bool:
    """Return whether `value` holds each element of its root exactly once."""
    own, whole = value.type, value.root.type
    if value.offset != 0 or not is_plain_view(value):
        return False
    if same_places(own, whole):
        return True
    return own.numel == whole.numel and own.is_dense and whole.is_dense


def overlaps_itself(type_: Type) -> bool:
    """Return whether two elements of this type have one address."""
    if type_.is_fixed and type_.numel and type_.is_dense:
        return False
    reach = 0
    for stride, size in sorted(zip(type_.strides, type_.sizes)):
        if size > 1 and stride <= reach:
            with plainly():
                return len(_addresses(type_).unique()) != type_.numel
        reach += (size - 1) * stride
    return False


def same_view(a: Value, b: Value) -> bool:
    """Return whether two views of one root show the same elements in the same way."""
    x, y = a.type, b.type
    if (a.offset, a.shifts, x.dtype, x.conj, x.neg) != (b.offset, b.shifts, y.dtype, y.conj, y.neg):
        return False
    return same_places(x, y)


def surely_apart(a: Value, b: Value) -> bool:
    """Return True if a quick test shows that two views of one root and shifts are disjoint."""
    (a_start, a_stop), (b_start, b_stop) = _byte_range(a), _byte_range(b)
    if max(a_start, b_start) >= min(a_stop, b_stop):
        return True
    if a.type.dtype != b.type.dtype:
        return False
    for period in filter(None, a.type.strides):  # such as the length of a row, for columns
        (a_start, a_stop), (b_start, b_stop) = _phases(a, period), _phases(b, period)
        if max(a_stop, b_stop) <= period and max(a_start, b_start) >= min(a_stop, b_stop):
            return True
    return False


def overlap(a: Value, b: Value) -> bool:
    """Return whether two views of one root share memory. Unequal widths are judged by range."""
    if surely_apart(a, b):
        return False
    if a.type.dtype.itemsize != b.type.dtype.itemsize:
        return True
    with plainly():
        return bool(torch.isin(_addresses(a.type, a.offset), _addresses(b.type, b.offset)).any())


def lies_in_root(value: Value) -> bool:
    start, stop = _byte_range(value)
    return start == stop or 0 <= start < stop <= _byte_range(value.root)[1]


def shows_gaps(value: Value) -> bool:
    """Return whether a view could show memory that lies between its root's elements."""
    own, whole = value.type, value.root.type
    if whole.is_dense or covers_root(value):
        return False
    if own.dtype.itemsize != whole.dtype.itemsize:
        return True
    with plainly():
        return not torch.isin(_addresses(own, value.offset), _addresses(whole)).all()


def span_modulo(type_: Type, period: Size) -> Size:
    """Return how far a tensor's addresses run past its first, with strides modulo `period`."""
    return sum((size - 1) * (stride % period) for size, stride in zip(type_.sizes, type_.strides))


def _phases(value: Value, period: Size) -> tuple[Size, Size]:
    """Return the range of a view's addresses modulo `period`. It holds if it ends by `period`."""
    start = value.offset % period
    return start, start + span_modulo(value.type, period) + 1


def _byte_range(value: Value) -> tuple[Size, Size]:
    width = value.type.dtype.itemsize
    return value.offset * width, (value.offset + value.type.extent) * width


def _addresses(type_: Type, offset: Size = 0) -> torch.Tensor:
    found = torch.tensor(index(offset), device=CPU)
    for size, stride in zip(type_.sizes, type_.strides):
        found = found[..., None] + torch.arange(index(size), device=CPU) * index(stride)
    return found.ravel()

"""Loop axes that split on demand, and the affine indices over them to which views are reduced."""

import operator
from collections.abc import Sequence

from ostinato.ir.graph import Type
from ostinato.ir.immutable import immutable


class Axis:
    """A loop of at least two iterations. Once it has `parts`, its index is their weighted sum."""

    __slots__ = ("parts", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.parts: tuple[tuple[Axis, int], ...] = ()

    def split(self, inner_size: int) -> tuple["Axis", "Axis"]:
        outer, inner = Axis(self.size // inner_size), Axis(inner_size)
        self.parts = ((outer, inner_size), (inner, 1))
        return outer, inner

    def become(self, other: "Axis") -> None:
        self.parts = ((other, 1),)


Strides = dict[Axis, int]


@immutable(eq=False)
class Index:
    """The affine index `offset + sum(axis * stride)`. No stride is zero."""

    offset: int
    strides: Strides


ZERO = Index(0, {})
Position = Sequence[Index]
_STRIDE = operator.itemgetter(1)


def resolve(strides: Strides) -> Strides:
    """Return the same sum in terms of axes that have no parts, outer parts first."""
    for axis in strides:
        if axis.parts:
            break
    else:
        return strides
    found: Strides = {}
    for axis, stride in strides.items():
        while len(axis.parts) == 1:  # It has become another axis.
            axis = axis.parts[0][0]
        if axis.parts:
            for part, weight in resolve(dict(axis.parts)).items():
                found[part] = found.get(part, 0) + stride * weight
        else:
            found[axis] = found[axis] + stride if axis in found else stride
    return found


def finest(axes: list[Axis]) -> list[Axis]:
    """Return the unsplit axes of which `axes` consist, outer parts first."""
    for axis in axes:
        if axis.parts:
            return list(resolve(dict.fromkeys(axes, 1)))
    return axes


def span(sizes: Sequence[int], order: Sequence[int] | None = None) -> tuple[list[Axis], Position]:
    """Return new axes that cover `sizes`, by descending `order`, and the position they give."""
    axes, position = {}, []
    for dim, size in enumerate(sizes):
        if size == 1:
            position.append(ZERO)
        else:
            axis = axes[dim] = Axis(size)
            position.append(Index(0, {axis: 1}))
    if not order or len(axes) < 2:
        return list(axes.values()), position
    return [axes[dim] for dim in sorted(axes, key=order.__getitem__, reverse=True)], position


def address(position: Position, strides: Sequence[int], offset: int = 0) -> Index:
    """Return the index in memory of the element at `position`."""
    found: Strides = {}
    for index, stride in zip(position, strides):
        if stride:
            if index.offset:
                offset += index.offset * stride
            for axis, weight in index.strides.items():
                found[axis] = found[axis] + weight * stride if axis in found else weight * stride
    return Index(offset, found)


def broadcast(position: Position, sizes: Sequence[int]) -> Position:
    """Return where an operand of `sizes` is read for the result's `position`."""
    if len(sizes) == len(position) and 1 not in sizes:
        return position
    trailing = position[len(position) - len(sizes) :]
    return [ZERO if size == 1 else index for index, size in zip(trailing, sizes)]


def locate(at: Index, dense: Type) -> Position | None:
    """Return the position in a dense tensor of the element at an address, if that is affine."""
    sizes, steps = dense.sizes, dense.strides
    dims = sorted((d for d, size in enumerate(sizes) if size != 1), key=lambda d: -steps[d])

    def digits(number: int) -> dict[int, int]:
        found = {}
        for dim in dims:
            if number >= steps[dim]:
                found[dim], number = divmod(number, steps[dim])
        return found

    starts = digits(at.offset)
    position = [Index(starts.get(dim, 0), {}) for dim in range(len(sizes))]
    pending = list(resolve(at.strides).items())
    while pending:
        axis, stride = pending.pop()
        for dim, weight in digits(stride).items():
            if weight * (axis.size - 1) < sizes[dim]:
                position[dim].strides[axis] = weight
                continue
            # The axis runs on into the next dimension, as after a reshape.
            fitting, rest = divmod(sizes[dim], weight)
            if rest or fitting < 2 or axis.size % fitting or stride != weight * steps[dim]:
                return None
            outer, inner = axis.split(fitting)
            pending += [(outer, stride * fitting), (inner, stride)]
    for index, size in zip(position, sizes):
        reach = sum([weight * (axis.size - 1) for axis, weight in index.strides.items()])
        if index.offset + reach >= size:
            return None
    return position


def pair(links: Sequence[tuple[Strides, Strides]]) -> dict[Axis, Axis] | None:
    """Match each axis on the right to one on the left, so that both sides of each link agree."""
    # What one link splits, an earlier link may have to follow.
    for _ in range(1 + (len(links) > 1)):
        pairs: list[tuple[Axis, Axis]] = []
        for left, right in links:
            found = _pair_by_stride(resolve(left), resolve(right)) if left or right else []
            if found is None:
                return None
            pairs += found
    pairing: dict[Axis, Axis] = {}
    for ours, theirs in pairs:
        if pairing.setdefault(theirs, ours) is not ours or ours.parts or theirs.parts:
            return None
    return pairing if len(set(pairing.values())) == len(pairing) else None


def _divide(a: int, b: int) -> bool:
    """Return whether one size divides the other. No symbolic size always divides a fixed one."""
    if type(a) is type(b):
        return not max(a, b) % min(a, b)
    return not (b % a if type(a) is int else a % b)


def _pair_by_stride(left: Strides, right: Strides) -> list[tuple[Axis, Axis]] | None:
    lefts = sorted(left.items(), key=_STRIDE, reverse=True)
    rights = sorted(right.items(), key=_STRIDE, reverse=True)
    pairs = []
    while lefts and rights:
        (a, stride), (b, other_stride) = lefts.pop(), rights.pop()
        if stride != other_stride:
            return None
        if a.size is not b.size and not _divide(a.size, b.size):
            return None
        if a.size > b.size:
            outer, a = a.split(b.size)
            lefts.append((outer, stride * b.size))
        elif b.size > a.size:
            outer, b = b.split(a.size)
            rights.append((outer, stride * a.size))
        pairs.append((a, b))
    return None if lefts or rights else pairs


def same_layout(a: Type, b: Type) -> bool:
    """Return whether two tensors of the same sizes have each element at the same offset."""
    if a.strides is b.strides:
        return True
    return all(size == 1 or s == t for size, s, t in zip(a.sizes, a.strides, b.strides))


def row_major(axes: Sequence[Axis]) -> Strides:
    """Return the strides that count through `axes` in order."""
    strides, step = {}, 1
    for axis in reversed(axes):
        strides[axis] = step
        step *= axis.size
    return strides


def stride_along(axis: Axis, resolved: Strides) -> int | None:
    """Return the stride of `resolved` along an axis, or None if the axis's parts disagree."""
    if not axis.parts:
        return resolved.get(axis, 0)
    parts = resolve({axis: 1})
    stride = resolved.get(next(reversed(parts)), 0)
    uniform = all(resolved.get(part, 0) == stride * weight for part, weight in parts.items())
    return stride if uniform else None

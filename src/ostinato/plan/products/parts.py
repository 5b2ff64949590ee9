"""What the rules share: how to give up, and how to list the parts that replace a call."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from ostinato.ir import prims
from ostinato.ir.graph import Node, Type, Value
from ostinato.ir.sizes import contiguous_strides
from ostinato.ir.windows import channels_last, is_channels_last, summed_first
from ostinato.plan.steps import Claim


class Declined(Exception):
    """Raised by a rule to leave its call to ATen."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


class Parts:
    """The products and primitives that replace a node, in the order in which they run."""

    def __init__(self, node: Node, constants: Container[Value]) -> None:
        self.constants = constants
        self.results = node.results
        self.source = node.source
        self.found: list[Claim | Node] = []

    def apply(self, op: prims.Prim, result: Value, *args: Any) -> Value:
        self.found.append(Node(op, args, (result,), source=self.source))
        return result

    def contiguous(self, value: Value) -> Value:
        return value if is_contiguous(value) else self.apply(prims.convert, blank(value), value)

    def channels_last(self, value: Value) -> Value:
        """Return images with adjacent channels, as contiguous ones of one pixel have too."""
        wanted = channels_last(value.type)
        if wanted is None:
            return self.contiguous(value)
        return (
            value
            if is_channels_last(value.type)
            else self.apply(prims.convert, Value(wanted), value)
        )

    def total(self, result: Value, value: Value, dims: list[int]) -> None:
        def blank_over(summed: Sequence[int]) -> Value:
            return blank(result, [1 if d in summed else n for d, n in enumerate(value.type.sizes)])

        if first := summed_first(value.type, dims):
            plain = blank_over(first).type
            value = self.apply(prims.total, Value(channels_last(plain) or plain), value, first)
        sums = self.apply(prims.total, blank_over(dims), value, dims)
        self.apply(prims.convert, result, view(sums, result.type.sizes))

    def product(self, form: Any, reads: Sequence[Value], result: Value, *sizes: int) -> None:
        """Add a product that gives the elements of `result` in row-major order, over `sizes`."""
        direct = result if is_contiguous(result) else blank(result)
        self.found.append(Claim(form, tuple(reads), direct, sizes, contiguous_strides(sizes)))
        if direct is not result:
            self.apply(prims.convert, result, direct)


def blank(like: Value, sizes: Sequence[int] | None = None) -> Value:
    """Return a new contiguous value with the dtype of `like`, and by default its sizes."""
    return Value(Type.contiguous(like.type.dtype, like.type.sizes if sizes is None else sizes))


def view(
    value: Value, sizes: Sequence[int], strides: Sequence[int] | None = None, offset: int = 0
) -> Value:
    strides = contiguous_strides(sizes) if strides is None else strides
    type_ = replace(value.type, sizes=tuple(sizes), strides=tuple(strides))
    return Value(type_, value.root, value.offset + offset)


def is_contiguous(value: Value) -> bool:
    sizes, strides = value.type.sizes, value.type.strides
    return all(n == 1 or s == t for n, s, t in zip(sizes, strides, contiguous_strides(sizes)))

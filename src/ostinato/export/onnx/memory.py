"""Expresses a recorded graph's writes and views in ONNX, which has no mutable memory.

A write makes a new version of its root. A view that is read after a write is taken again from that
version, by the call that made it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ostinato._torch.ops import OpOverload
from ostinato._torch.schemas import aten_name
from ostinato.export.onnx.errors import Untranslatable
from ostinato.export.onnx.sizes import Sizes
from ostinato.export.onnx.values import constant, converted, op, positions_in, scattered, typed
from ostinato.ir.graph import Node, Type, Value

# The views that keep every element, in row-major order.
_RESHAPES = frozenset("view _unsafe_view reshape squeeze unsqueeze alias detach lift_fresh".split())
_OUT_OF_RANGE = 2**62


class Memory:
    """The ONNX value that each value of a recorded graph holds now."""

    def __init__(self, sizes: Sizes, call: Callable[[Node], list[Any]]) -> None:
        """`call` translates a node that writes nothing, and gives its results."""
        self._sizes, self._call = sizes, call
        self._contents: dict[Value, tuple[Any, int]] = {}
        self._versions: dict[Value, int] = {}
        self._makers: dict[Value, Node] = {}
        self._aliases: dict[Value, Value] = {}

    def __contains__(self, value: Value) -> bool:
        return self._original(value) in self._contents

    def define(self, value: Value, contents: Any, maker: Node | None = None) -> None:
        self._contents[self._original(value)] = contents, self._versions.get(value.root, 0)
        if maker:
            self._makers[value] = maker

    def alias(self, result: Value, target: Value) -> None:
        """Note that an in-place operator's `result` is its operand `target`."""
        self._aliases[result] = self._original(target)

    def read(self, value: Value) -> Any:
        """Return what `value` holds now."""
        value = self._original(value)
        if value not in self._contents:
            raise Untranslatable("it needs a result that an earlier call does not give in ONNX")
        if self._contents[value][1] != self._versions.get(value.root, 0):
            maker = self._view_maker(value)
            for view, found in zip(maker.results, self._call(maker)):
                if view and view.base:
                    self.define(view, found)
        return self._contents[value][0]

    def write(self, target: Value, contents: Any) -> None:
        target, root = self._original(target), target.root
        if target is root:
            whole = contents
        elif self._is_reshaped_root(target):
            whole = op.Reshape(contents, op.Shape(self.read(root)), allowzero=1)
        elif root.type.dtype.is_complex or target.type.dtype != root.type.dtype:
            raise Untranslatable("it writes through a view of complex numbers or of another dtype")
        else:
            whole = scattered(self.read(root), self._positions(target), contents)
        self._versions[root] = self._versions.get(root, 0) + 1
        self.define(root, typed(whole, root.type))

    def strided(self, view: Value, whole: Any) -> Any:
        """Return the elements that `view` addresses in its root, which holds `whole`."""
        root, type_ = view.root.type, view.type
        if (type_.dtype, type_.conj, type_.neg) != (root.dtype, root.conj, root.neg):
            raise Untranslatable("it reads memory as another dtype, or with another sign")
        pair = [2] * (len(whole.shape) - len(root.sizes))
        order, steps = _dense_order(root), _dense_order(type_)
        if order is not None:
            whole = _permuted(whole, order, pair)
            if steps is not None and view.offset == 0 and type_.numel == root.numel:
                shape = self._sizes.shape([*(type_.sizes[dim] for dim in steps), *pair])
                back = [steps.index(dim) for dim in range(len(steps))]
                return _permuted(op.Reshape(whole, shape, allowzero=1), back, pair)
        addresses = self._addresses(type_, view.offset)
        if order is None:  # The model fails for an address in a gap.
            held = self._addresses(root, 0)
            gaps = op.Expand(constant(_OUT_OF_RANGE), self._sizes.shape([root.extent]))
            addresses = op.Gather(scattered(gaps, held, positions_in(held)), addresses)
        return op.Gather(op.Reshape(whole, [-1, *pair]), addresses)

    def _original(self, value: Value) -> Value:
        return self._aliases.get(value, value)

    def _view_maker(self, view: Value) -> Node:
        maker = self._makers[view]
        if not (isinstance(maker.op, OpOverload) and maker.op.namespace in ("aten", "prims")):
            raise Untranslatable(f"it uses memory that {maker.op} shares, across a write")
        return maker

    def _parent(self, view: Value) -> Value:
        return self._original(self._view_maker(view).operands[0])

    def _is_reshaped_root(self, value: Value) -> bool:
        while value.base and aten_name(self._view_maker(value).op) in _RESHAPES:
            value = self._parent(value)
        return not value.base

    def _positions(self, value: Value) -> Any:
        """Return the row-major position in its root of each element of a view."""
        type_ = replace(value.type, dtype=torch.int64)
        if not value.base:
            return typed(positions_in(self.read(value)), type_)
        maker = self._view_maker(value)
        if aten_name(maker.op) == "as_strided":
            return typed(self.strided(value, self._positions(value.root)), type_)
        parent = Value(replace(maker.operands[0].type, dtype=torch.int64))
        self.define(parent, self._positions(self._parent(value)))
        results = tuple(v and Value(replace(v.type, dtype=torch.int64)) for v in maker.results)
        found = self._call(replace(maker.with_operands(lambda _: parent), results=results))
        return found[maker.results.index(value)]

    def _addresses(self, type_: Type, offset: Any) -> Any:
        found = converted(self._sizes.value(offset, is_size=True), torch.int64)
        for size, stride in zip(type_.sizes, type_.strides):
            size, stride = (self._sizes.value(n, is_size=True) for n in (size, stride))
            found = op.Add(op.Unsqueeze(found, [-1]), op.Mul(op.Range(0, size, 1), stride))
        return found


def _permuted(x: Any, order: list[int], pair: list[int]) -> Any:
    """Permute the dimensions of `x`. The `pair` of a complex number stays last."""
    return x if order == sorted(order) else op.Transpose(x, perm=order + [len(order)] * len(pair))


def _dense_order(type_: Type) -> list[int] | None:
    """Return the dimensions, outermost in memory first, or None unless surely dense."""
    order = [dim for dim, size in enumerate(type_.sizes) if size == 1]
    rest = [dim for dim in range(len(type_.sizes)) if dim not in order]
    step: Any = 1
    inner: list[int] = []
    while rest:
        if (dim := next((dim for dim in rest if type_.strides[dim] == step), None)) is None:
            return None
        rest.remove(dim)
        inner.insert(0, dim)
        step = step * type_.sizes[dim]
    return sorted(order + inner) if inner == sorted(inner) else order + inner

"""Builds a functional graph node by node, and eliminates common subexpressions as it goes."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ostinato._torch.schemas import aten_name
from ostinato.diagnostics import Source, Unsupported
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value, substitute
from ostinato.ir.polynomial import typical
from ostinato.ir.prims import Prim
from ostinato.ir.sizes import Size
from ostinato.passes.calls import Routine
from ostinato.passes.layout import (
    covers_root,
    is_plain_view,
    overlaps_itself,
    same_places,
    without_lazy_bits,
)

# Up to this many elements, copying an output costs less than making a view of it at run time.
_CHEAP_COPY = 4096
_NO_KEYWORDS: Mapping[str, Any] = {}


class Builder:
    """A functional graph under construction.

    Inside the graph a value is only its contents. `finish` gives the outputs memory of their own.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.definitions: dict[Value, Node] = {}
        self.source: Source | None = None
        self._known: dict[Hashable, Any] = {}

    def emit(self, op: Prim | Routine, args: tuple[Any, ...], type_: Type) -> Value:
        """Return the result of `op(*args)`, which an earlier node may already have given."""
        if op in prims.DRAWS:
            return self._define(op, args, Value(type_))
        key = (op, type_, *_hashable(args))
        found = self._known.get(key)
        if found is None:
            found = self._known[key] = self._define(op, args, Value(type_))
        return found

    def check(self, condition: Value, what: str) -> None:
        if (prims.check, condition) not in self._known:
            self._known[prims.check, condition] = True
            self.nodes.append(Node(prims.check, (condition, what), (), source=self.source))

    def call(self, node: Node) -> tuple[Value | None, ...]:
        """Add a call whose operands are already in this graph, and return its results."""
        if aten_name(node.op) and not node.draws:
            key = [id(node.op), node.grad, _hashable(node.args)]
            if node.kwargs:
                key.append(_hashable(node.kwargs.items()))
            for result in node.results:
                if result and result.type.opaque:
                    break
                key.append(result and result.type)
            else:
                earlier = self._known.setdefault(tuple(key), node)
                if earlier is not node:
                    return earlier.results
        self.nodes.append(node)
        for result in node.results:
            if result:
                self.definitions[result] = node
        return node.results

    def view(self, value: Value, type_: Type, offset: Size = 0) -> Value:
        """Return a view, from `offset`, of the memory of `value`, which may be a view itself."""
        base, offset = value.base or value, value.offset + offset
        if offset == 0 and type_ == base.type:
            return base
        if base.type.number:
            return self.view(self.copy(base, Type(base.type.dtype)), type_)
        key = (base, offset, type_)
        found = self._known.get(key)
        if found is None:
            found = self._known[key] = self._new_view(base, type_, offset)
        return found

    def copy(self, value: Value, type_: Type) -> Value:
        """Return the contents of `value` in this type, and not as a view. It may be `value`."""
        if type_.is_native and value.type.is_native:
            return self.emit(prims.convert, (value,), type_)
        return self._new_copy(value, type_)

    def conform(self, value: Value, type_: Type) -> Value:
        """Return the contents of `value` with exactly this type, copied only if necessary."""
        own = value.type
        if own is type_ or own == type_:
            return value
        if own.dtype == type_.dtype and own.number == type_.number and same_places(own, type_):
            return self.view(value, type_)
        return self.copy(value, type_)

    def own(self, value: Value) -> Value:
        """Return the same contents and type in a value that is not a view."""
        if value.base is None:
            return value
        return self.copy(value, value.type)

    def repeat(self, node: Node, renamed: dict[Value, Value]) -> None:
        """Add a node of another functional graph; `renamed` maps its values to this graph's."""
        op, rename = node.op, renamed.__getitem__
        if op is prims.view:
            base, offset = node.args
            renamed[node.result] = self.view(renamed[base], node.result.type, offset)
        elif op is prims.check:
            self.check(*substitute(node.args, rename))
        elif type(op) is Prim or type(op) is Routine:
            args, result = substitute(node.args, rename), node.result
            if op is prims.gather or op is prims.scatter:
                args = self._rebased(node, args)
            renamed[result] = self.emit(op, args, result.type)
        else:
            results = self.call(node.with_operands(rename))
            renamed.update((old, new) for old, new in zip(node.results, results) if old and new)

    def _rebased(self, node: Node, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return a gather's or scatter's arguments, mended if its base is now a view."""
        if node.op is prims.gather:
            base, strides, offset, terms = args
            return base.root, strides, base.offset + offset, terms
        return self.own(args[0]), *args[1:]

    def finish(
        self,
        old: Graph,
        contents: Callable[[Value], Value],
        writes: Sequence[tuple[Value, Value]],
    ) -> Graph:
        """Return the graph, with outputs that hold `contents` and alias as those of `old` do."""
        sharing: dict[Value, list[Value]] = {}
        for output in dict.fromkeys(old.outputs):
            sharing.setdefault(output.root, []).append(output)
        inputs = set(old.inputs)
        taken = set(inputs)
        outputs: dict[Value, Value] = {}
        lines = {r: node.source for node in old.nodes for r in node.results if r in sharing}
        for root, group in sharing.items():
            # A copy belongs to the line that made the tensor, not to the one that returns it.
            first, self.source = group[0], lines.get(root)
            if root not in inputs and len(group) == 1 and self._stands_alone(first, contents):
                type_ = without_lazy_bits(first.type)
                outputs[first] = self._claim(self.conform(contents(first), type_), taken)
                continue
            if not all(map(is_plain_view, group)):
                raise Unsupported("it returns shared memory under another dtype or conjugated")
            memory = root if root in inputs else self._claim(contents(root), taken)
            for output in group:
                is_view = output.base is not None
                outputs[output] = (
                    self._new_view(memory, output.type, output.offset) if is_view else memory
                )
        found = tuple(outputs[output] for output in old.outputs)
        return Graph(old.inputs, tuple(self.nodes), found, tuple(writes))

    def _stands_alone(self, output: Value, contents: Callable[[Value], Value]) -> bool:
        """Return whether the only output in some memory is best made a tensor of its own."""
        if output.base is None:
            return True
        if not is_plain_view(output):
            return not overlaps_itself(output.type)
        if not covers_root(output):
            return False
        cheap = output.type.is_native and typical(output.type.numel) <= _CHEAP_COPY
        return cheap or contents(output).base is None

    def _claim(self, value: Value, taken: set[Value]) -> Value:
        """Return `value`, or a copy if its memory is not free to become an output's."""
        if value.type.number or value.type.opaque:
            return value
        if value.base or value in taken or self.definitions[value].op is prims.constant:
            value = self._new_copy(value, value.type)
        taken.add(value)
        return value

    def _new_view(self, base: Value, type_: Type, offset: Size) -> Value:
        return self._define(prims.view, (base, offset), Value(type_, base, offset))

    def _new_copy(self, value: Value, type_: Type) -> Value:
        if type_.is_native and value.type.is_native:
            return self._define(prims.convert, (value,), Value(type_))
        node = self.definitions.get(value)
        if node and node.op is prims.as_complex and value.type == type_:
            return self._define(node.op, node.args, Value(type_))
        # `clone` serves any strides, since a call's result is laid out as its type says.
        assert replace(value.type, strides=type_.strides) == type_
        return self._define(torch.ops.aten.clone.default, (value,), Value(type_))

    def _define(self, op: Any, args: tuple[Any, ...], result: Value) -> Value:
        node = self.definitions[result] = Node(op, args, (result,), _NO_KEYWORDS, self.source)
        self.nodes.append(node)
        return result


def _hashable(args: Iterable[Any]) -> tuple[Any, ...]:
    """Return a key that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    key = []
    for arg in args:
        kind = type(arg)
        if kind is Value or kind is int:
            pass
        elif kind is float or kind is bool or kind is complex:
            arg = kind, arg if kind is float and abs(arg) > 0 else repr(arg)
        elif isinstance(arg, (list, tuple)):
            arg = _hashable(arg)
        elif isinstance(arg, torch.Tensor):
            arg = kind, id(arg)
        key.append(arg)
    return tuple(key)

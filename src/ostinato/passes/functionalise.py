"""Removes writes: each one makes a new version of its memory, and reads see the latest version."""

from dataclasses import replace
from typing import Any

import torch

from ostinato._torch.schemas import aten_name
from ostinato.diagnostics import Unsupported
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value, leaves
from ostinato.ir.prims import Prim
from ostinato.passes import layout
from ostinato.passes.builder import Builder
from ostinato.passes.calls import OnCopies, read_window, write_window

aten = torch.ops.aten

_INT = Type(torch.int64, number=True)
_BOOL = Type(torch.bool, number=True)
# These can show the gaps between a tensor's elements; other views show only elements.
_RAW_VIEWS = frozenset({"as_strided", "as_strided_", "set_", "resize_"})
# These store the same thing however often, and in whichever order, they visit an address.
_FILLS = frozenset({"fill_", "zero_"})


def functionalise(graph: Graph) -> Graph:
    memory = _Memory(graph)
    for node in graph.nodes:
        memory.run(node)
    if any(output.root in memory.entangled for output in graph.outputs if not output.type.opaque):
        raise Unsupported("it returns memory that a sparse or nested tensor shares")
    written = [value for value in graph.inputs if value in memory.written]
    writes = [(value, memory.versions[value]) for value in written]
    return memory.builder.finish(graph, memory.read, writes)


class _Memory:
    """What each root of a recorded graph holds now, as a value of the root's own type."""

    def __init__(self, graph: Graph) -> None:
        self.builder = Builder()
        self.versions = {value: value for value in graph.inputs}
        self.written = {target.root for node in graph.nodes for target in node.writes}
        self.entangled: set[Value] = set()

    def run(self, node: Node) -> None:
        self.builder.source = node.source
        views = [result for result in node.results if result and result.base]
        if any(view.type.opaque or view.root.type.opaque for view in views):
            self._run_opaque(node, views)
            return
        for view in views:
            self._admit(view, node)
        if node.writes:
            self._run_on_copies(node)
        elif isinstance(node.op, Prim):
            if not views:
                self._run_prim(node)
        elif not (views and len(views) == len(node.results) and aten_name(node.op)):
            results = tuple(None if result in views else result for result in node.results)
            self._call(node, results)

    def read(self, value: Value) -> Value:
        known = self.versions.get(value)
        if known is not None:
            return known
        version, type_ = self.versions[value.root], value.type
        if layout.is_plain_view(value):
            return self.builder.view(version, type_, value.offset)
        if _is_addressable(value):
            args = (version.root, type_.strides, version.offset + value.offset, self._terms(value))
            return self.builder.emit(prims.gather, args, layout.dense(type_))
        return self.builder.emit(read_window, (version, self._window(value)), layout.dense(type_))

    def _write(self, target: Value, contents: Value) -> None:
        builder, root = self.builder, target.root
        if target.type.numel == 0:
            return
        if layout.covers_root(target):
            version = builder.view(builder.conform(contents, target.type), root.type)
        elif _is_addressable(target):
            place = (target.type.strides, target.offset, self._terms(target))
            args = (builder.own(self.versions[root]), contents, *place, False)
            version = builder.emit(prims.scatter, args, root.type)
        else:
            args = (self.versions[root], self._window(target), contents)
            version = builder.emit(write_window, args, root.type)
        self.versions[root] = version

    def _call(self, node: Node, results: tuple[Value | None, ...]) -> None:
        call = node.with_operands(self._read_strided if node.draws else self.read)
        found = self.builder.call(
            call if results == node.results else replace(call, results=results)
        )
        self.versions.update((old, new) for old, new in zip(results, found) if old and new)

    def _read_strided(self, value: Value) -> Value:
        """With its recorded strides, which decide the numbers that a draw takes."""
        found = self.read(value)
        if value.type.opaque or layout.overlaps_itself(value.type):
            return found
        return self.builder.conform(found, replace(value.type, conj=False, neg=False))

    def _run_prim(self, node: Node) -> None:
        call = node.with_operands(self.read)
        if node.op is prims.check:
            self.builder.check(*call.args)
        elif node.op is prims.convert and node.result.type.number and call.operands:
            self.versions[node.result] = self._item(call.args[0], node.result.type)
        else:
            self.versions[node.result] = self.builder.emit(node.op, call.args, node.result.type)

    def _item(self, tensor: Value, number: Type) -> Value:
        if not layout.is_native(tensor.type):
            item = Node(aten._local_scalar_dense.default, (tensor,), (Value(number),))
            return self.builder.call(replace(item, source=self.builder.source))[0] or item.result
        if tensor.type.sizes:
            tensor = self.builder.view(tensor, Type(tensor.type.dtype))
        return self.builder.emit(prims.convert, (tensor,), number)

    def _run_on_copies(self, node: Node) -> None:
        targets = list(dict.fromkeys(node.writes))
        flat = list(leaves((node.args, tuple(node.kwargs.values()))))
        places: dict[Value, list[int]] = {}
        neighbours: dict[Value, list[Value]] = {}
        for place, leaf in enumerate(flat):
            if isinstance(leaf, Value):
                places.setdefault(leaf, []).append(place)
                neighbours.setdefault(leaf.root, []).append(leaf)
        for target in targets:
            _require_orderless(node, target, neighbours[target.root])
        fresh = {place: r for place, r in enumerate(node.results) if r and not r.base}
        op = OnCopies(node.op, tuple(tuple(places[target]) for target in targets), tuple(fresh))
        copies = [Value(layout.dense(target.type)) for target in targets]
        call = node.with_operands(self._read_strided if node.draws else self.read)
        results = (*fresh.values(), *copies)
        self.builder.call(Node(op, call.args, results, call.kwargs, node.source, grad=node.grad))
        self.versions.update((result, result) for result in fresh.values())
        for target, copy in zip(targets, copies):
            self._write(target, copy)

    def _run_opaque(self, node: Node, views: list[Value]) -> None:
        """Views into and out of opaque tensors stay calls, so their memory must never change."""
        if node.writes or any(view.root in self.written for view in views):
            raise Unsupported("it writes memory that a sparse or nested tensor shares", node.source)
        self.entangled.update(view.root for view in views)
        results = tuple(result and Value(result.type) for result in node.results)
        self._call(node, results)
        for old, new in zip(node.results, results):
            if old and new:
                self.versions[old] = self.versions[new]

    def _admit(self, view: Value, node: Node) -> None:
        """Refuse a view that shows more than its root, and check its run-time positions."""
        root = view.root
        shows_gaps = root in self.written and aten_name(node.op) in _RAW_VIEWS
        if not layout.lies_in_root(view) or (shows_gaps and not layout.has_no_gaps(root.type)):
            raise Unsupported("it views memory outside the tensor that it was given", node.source)
        emit = self.builder.emit
        for index, _, limit in self._terms(view):
            bounds = emit(prims.le, (0, index), _BOOL), emit(prims.lt, (index, limit), _BOOL)
            self.builder.check(emit(prims.both, bounds, _BOOL), "an index is out of range")

    def _terms(self, view: Value) -> tuple[tuple[Value, Any, Any], ...]:
        return tuple((self.read(shift.index), shift.step, shift.limit) for shift in view.shifts)

    def _window(self, view: Value) -> tuple[Any, ...]:
        offset: Any = view.offset
        for index, step, _ in self._terms(view):
            moved = self.builder.emit(prims.mul, (index, step), _INT)
            offset = self.builder.emit(prims.add, (moved, offset), _INT)
        type_ = view.type
        return type_.dtype, type_.sizes, type_.strides, offset, type_.conj, type_.neg


def _is_addressable(view: Value) -> bool:
    return layout.is_native(view.type) and view.type.dtype == view.root.type.dtype


def _require_orderless(node: Node, target: Value, neighbours: list[Value]) -> None:
    """Refuse a write whose outcome depends on the order in which a kernel visits elements."""
    if target.type.opaque:
        raise Unsupported("it changes a sparse or nested tensor in place", node.source)
    repeats = layout.overlaps_itself(target.type) and aten_name(node.op) not in _FILLS
    if repeats or layout.overlaps_itself(target.root.type):
        raise Unsupported("it writes a tensor whose elements share memory", node.source)
    for other in neighbours:
        if other is target or other.shifts != target.shifts:
            continue
        same = other.offset == target.offset and layout.same_places(other.type, target.type)
        if (not same or other in node.writes) and layout.overlap(target, other):
            advice = "Clone the operand first."
            raise Unsupported("it writes memory that the same call reads", node.source, advice)

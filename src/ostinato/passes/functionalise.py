"""Removes writes: each one makes a new version of its memory, and reads see the latest version."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ostinato._torch.lapack import FACTORING
from ostinato._torch.schemas import aten_name
from ostinato.diagnostics import Unsupported
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value, leaves, substitute
from ostinato.ir.prims import Prim
from ostinato.passes import layout
from ostinato.passes.builder import Builder
from ostinato.passes.calls import OnCopies, read_window, write_window
from ostinato.passes.lazy_bits import resolve_lazy_results

aten = torch.ops.aten

_INT = Type(torch.int64, number=True)
_BOOL = Type(torch.bool, number=True)
# These reach past their operand into its storage, of which a graph knows nothing.
_READ_STORAGE = frozenset(
    {"as_strided_copy", "as_strided_scatter", "is_set_to", "_reshape_alias_copy"}
)
# These store the same thing however often, and in whichever order, they visit an address.
_FILLS = frozenset({"fill_", "zero_"})
# How many partial writes a read looks back through.
_LOOK_BACK = 8


def functionalise(graph: Graph) -> Graph:
    """Return a graph in which no node writes. Raise `Unsupported` if none is exact."""
    graph = resolve_lazy_results(graph)
    memory = _Memory(graph)
    for node in graph.nodes:
        memory.run(node)
    if any(
        output.root in memory.shared_with_opaque
        for output in graph.outputs
        if not output.type.opaque
    ):
        raise Unsupported("it returns memory that a sparse or nested tensor shares")
    written = [value for value in graph.inputs if value in memory.written]
    writes = [(value, memory.versions[value]) for value in written]
    return memory.builder.finish(graph, memory.read, writes)


@dataclass(frozen=True, slots=True)
class _Store:
    """A partial write, and the version of its root before it."""

    target: Value
    contents: Value
    before: Value


class _Memory:
    """Tracks what each root of a recorded graph holds now, as a value of the root's own type."""

    def __init__(self, graph: Graph) -> None:
        self.builder = Builder()
        self.versions = {value: value for value in graph.inputs}
        self.written = graph.written_roots()
        self.shared_with_opaque: set[Value] = set()
        self._inputs = frozenset(graph.inputs)
        self._stores: dict[Value, list[_Store]] = {}

    def run(self, node: Node) -> None:
        self.builder.source = node.source
        name = aten_name(node.op)
        if name in _READ_STORAGE:
            raise Unsupported(f"{node.op} depends on a tensor's whole storage", node.source)
        views = [result for result in node.results if result and result.base]
        for view in views:
            if view.type.opaque or view.root.type.opaque:
                self._run_opaque(node, views)
                return
        for view in views:
            self._check_view(view, node)
        if node.writes:
            if not _copies_onto_itself(node):
                self._run_on_copies(node)
        elif type(node.op) is Prim:
            if not views:
                self._run_prim(node)
        elif not views:
            self._call(node, node.results)
        elif not (name and len(views) == len(node.results)):
            self._call(node, tuple(None if result in views else result for result in node.results))

    def read(self, value: Value) -> Value:
        """Return what `value` holds now, in any layout.

        A read takes what was just stored at its place, so that a program which works in place on
        pieces of a tensor, as recurrent cells do, never has to put the pieces together.
        """
        known = self.versions.get(value)
        if known is not None:
            return known
        version = latest = self.versions[value.root]
        stores = self._stores.get(value.root)
        if not stores:
            return self._view_of(latest, value)
        for store in reversed(stores[-_LOOK_BACK:]):
            if layout.same_view(store.target, value):
                return store.contents
            if store.target.shifts != value.shifts or not layout.surely_apart(store.target, value):
                break
            version = store.before
        # An old version that stays alive stops a buffer from being updated in place.
        is_buffer = value.root in self._inputs or len(stores) > _LOOK_BACK
        return self._view_of(latest if is_buffer else version, value)

    def _view_of(self, version: Value, value: Value) -> Value:
        type_ = value.type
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
        if target is root and contents.type is root.type:
            self.versions[root] = contents
            self._stores.pop(root, None)
            return
        if layout.covers_root(target):
            self.versions[root] = builder.view(builder.conform(contents, target.type), root.type)
            self._stores.pop(root, None)
            return
        self._stores.setdefault(root, []).append(_Store(target, contents, self.versions[root]))
        if _is_addressable(target):
            place = (target.type.strides, target.offset, self._terms(target))
            args = (builder.own(self.versions[root]), contents, *place, None)
            version = builder.emit(prims.scatter, args, root.type)
        else:
            window = self._window(target)
            version = builder.emit(write_window, (self.versions[root], window, contents), root.type)
        self.versions[root] = version

    def _call(self, node: Node, results: tuple[Value | None, ...]) -> None:
        call = self._with_contents(node)
        found = self.builder.call(call if results is node.results else call.with_results(results))
        for old, new in zip(results, found):
            if old and new:
                self.versions[old] = new

    def _with_contents(self, node: Node) -> Node:
        """Return `node` with the current contents of its operands.

        A draw keeps its operands' strides, which decide the numbers that it takes. So does a custom
        operator, to which they could matter, and a factorisation whose form they decide.
        """
        any_layout = aten_name(node.op) and not node.draws and node.op not in FACTORING
        return node.with_operands(self.read if any_layout else self._read_strided)

    def _read_strided(self, value: Value) -> Value:
        known = self.versions.get(value)
        found = known or self._view_of(self.versions[value.root], value)
        if value.type.opaque or layout.overlaps_itself(value.type):
            return found
        return self.builder.conform(found, layout.without_lazy_bits(value.type))

    def _run_prim(self, node: Node) -> None:
        args = substitute(node.args, self.read)
        if node.op is prims.check:
            self.builder.check(*args)
        elif node.op is prims.convert and node.result.type.number and type(args[0]) is Value:
            self.versions[node.result] = self._item(args[0], node.result.type)
        else:
            self.versions[node.result] = self.builder.emit(node.op, args, node.result.type)

    def _item(self, tensor: Value, number: Type) -> Value:
        if not tensor.type.is_native:
            item = Node(aten._local_scalar_dense.default, (tensor,), (Value(number),))
            return self.builder.call(replace(item, source=self.builder.source))[0] or item.result
        if tensor.type.sizes:
            tensor = self.builder.view(tensor, Type(tensor.type.dtype))
        return self.builder.emit(prims.convert, (tensor,), number)

    def _run_on_copies(self, node: Node) -> None:
        targets = list(dict.fromkeys(node.writes))
        flat = leaves((*node.args, *node.kwargs.values()))
        places: dict[Value, list[int]] = {}
        neighbours: dict[Value, list[Value]] = {}
        for place, leaf in enumerate(flat):
            if isinstance(leaf, Value):
                places.setdefault(leaf, []).append(place)
                neighbours.setdefault(leaf.root, []).append(leaf)
        for target in targets:
            _require_order_independent(node, target, neighbours[target.root])
            for other in neighbours[target.root]:
                if other.shifts != target.shifts and other.type.numel and target.type.numel:
                    self._check_order_independent(node, target, other)
        fresh = {place: r for place, r in enumerate(node.results) if r and not r.base}
        op = OnCopies(node.op, tuple(tuple(places[target]) for target in targets), tuple(fresh))
        copies = [Value(layout.dense(target.type)) for target in targets]
        call = self._with_contents(node)
        results = (*fresh.values(), *copies)
        self.builder.call(Node(op, call.args, results, call.kwargs, node.source, grad=node.grad))
        self.versions.update((result, result) for result in fresh.values())
        for target, copy in zip(targets, copies):
            self._write(target, copy)

    def _check_order_independent(self, node: Node, target: Value, other: Value) -> None:
        """Emit `layout.surely_apart` as a check, for views whose distance varies at run time."""
        ours, theirs, emit = target.type, other.type, self.builder.emit
        if ours.dtype != theirs.dtype:
            raise Unsupported("it writes memory that the same call reads", node.source)

        def between(low: Any, x: Value, high: Any) -> Value:
            bounds = emit(prims.lt, (low, x), _BOOL), emit(prims.lt, (x, high), _BOOL)
            return emit(prims.both, bounds, _BOOL)

        distance = emit(prims.sub, (self._offset(other), self._offset(target)), _INT)
        safe = emit(prims.invert, (between(-theirs.extent, distance, ours.extent),), _BOOL)
        if layout.same_places(ours, theirs) and other not in node.writes:
            safe = emit(prims.either, (safe, emit(prims.eq, (distance, 0), _BOOL)), _BOOL)
        for period in filter(None, ours.strides):
            phase = emit(prims.mod, (distance, period), _INT)
            low, high = (layout.span_modulo(type_, period) for type_ in (ours, theirs))
            apart = between(low, phase, period - high)
            safe = emit(prims.either, (safe, apart), _BOOL)
        self.builder.check(safe, "a call writes memory that it also reads")

    def _run_opaque(self, node: Node, views: list[Value]) -> None:
        """Keep a view into or out of an opaque tensor as a call. Its memory must not change."""
        if node.writes or any(view.root in self.written for view in views):
            raise Unsupported("it writes memory that a sparse or nested tensor shares", node.source)
        self.shared_with_opaque.update(view.root for view in views)
        results = tuple(result and Value(result.type) for result in node.results)
        self._call(node, results)
        for old, new in zip(node.results, results):
            if old and new:
                self.versions[old] = self.versions[new]

    def _check_view(self, view: Value, node: Node) -> None:
        """Refuse a view that shows more than its root, and check its run-time positions."""
        if not layout.lies_in_root(view) or (view.root in self.written and layout.shows_gaps(view)):
            raise Unsupported("it views memory outside the tensor that it was given", node.source)
        emit = self.builder.emit
        for index, _, limit in self._terms(view) if view.shifts else ():
            bounds = emit(prims.le, (0, index), _BOOL), emit(prims.lt, (index, limit), _BOOL)
            self.builder.check(emit(prims.both, bounds, _BOOL), "an index is out of range")

    def _terms(self, view: Value) -> tuple[tuple[Value, Any, Any], ...]:
        return tuple((self.read(shift.index), shift.step, shift.limit) for shift in view.shifts)

    def _offset(self, view: Value) -> Any:
        offset: Any = view.offset
        for index, step, _ in self._terms(view):
            moved = self.builder.emit(prims.mul, (index, step), _INT)
            offset = self.builder.emit(prims.add, (moved, offset), _INT)
        return offset

    def _window(self, view: Value) -> tuple[Any, ...]:
        type_ = view.type
        return type_.dtype, type_.sizes, type_.strides, self._offset(view), type_.conj, type_.neg


def _copies_onto_itself(node: Node) -> bool:
    """Return whether `node` copies a view onto itself, as at the end of `x[i] += y`."""
    if node.op is not aten.copy_.default or not isinstance(node.args[1], Value):
        return False
    target, source = node.args[:2]
    return target.root is source.root and layout.same_view(target, source)


def _is_addressable(view: Value) -> bool:
    return view.type.is_native and view.type.dtype == view.root.type.dtype


def _require_order_independent(node: Node, target: Value, neighbours: list[Value]) -> None:
    """Refuse a write whose outcome depends on the order in which a kernel visits elements."""
    if target.type.opaque:
        raise Unsupported("it changes a sparse or nested tensor in place", node.source)
    repeats = layout.overlaps_itself(target.type) and aten_name(node.op) not in _FILLS
    if repeats or layout.overlaps_itself(target.root.type):
        raise Unsupported("it writes a tensor whose elements share memory", node.source)
    for other in neighbours:
        if other is target or other.shifts != target.shifts:
            continue
        in_step = layout.same_view(other, target) and other not in node.writes
        if not in_step and layout.overlap(target, other):
            advice = "Clone the operand first."
            raise Unsupported("it writes memory that the same call reads", node.source, advice)

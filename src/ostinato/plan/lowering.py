"""Turns each node of a functional graph into pending steps, with a rule for each primitive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ostinato.diagnostics import Source, Unsupported
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.polynomial import typical
from ostinato.ir.prims import Kind, Prim
from ostinato.plan import forms, products
from ostinato.plan.axes import (
    ZERO,
    Axis,
    Index,
    Position,
    address,
    broadcast,
    locate,
    same_layout,
    span,
)
from ostinato.plan.fusion import Schedule
from ostinato.plan.inlining import along_longest, choose_inlined
from ostinato.plan.pending import Expr, Invocation, Nest, PendingStep, Place, literal, weight_of
from ostinato.plan.steps import Claim, Matmul

# A reduction of this many elements to fewer than `SHARES` is first made in that many parts.
SHARED_VOLUME = 1 << 17
SHARES = 8
# Rows of up to `COORDINATES` elements that a nest reads `REREADS` times are transposed first.
REREADS, COORDINATES = 12, 7


@dataclass(frozen=True, slots=True)
class Scatter:
    """The two nests of a scatter: `copy` fills `result` from `base`, then `nest` stores into it."""

    base: Value
    result: Value
    copy: Nest
    nest: Nest


@dataclass(frozen=True, slots=True)
class Lowered:
    """A graph as pending steps. `updates` gives each written input its own value of its layout."""

    steps: list[PendingStep]
    constants: dict[Value, torch.Tensor]
    scatters: list[Scatter]
    updates: dict[Value, Value]


def lower(graph: Graph) -> Lowered:
    return _Lowering(graph).run()


def copy_nest(target: Value, source: Value) -> Nest:
    nest, position = _nest_over(target.type)
    nest.store(_place(target, position), nest.load(_place(source, position)))
    return nest


class _Lowering:
    """The state of one call of `lower`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.schedule = Schedule()
        self.constants: dict[Value, torch.Tensor] = {}
        self.scatters: list[Scatter] = []
        self.transposed: dict[Value, Value] = {}
        #: Each index that a gather checks, with its limit. A later step cannot fail on it.
        self.checked: set[tuple[Value, int]] = set()
        self.returned = {value.root for value in graph.outputs}
        self.writes = [(old, new) for old, new in graph.writes if old.type.numel and old is not new]
        self.direct = self._direct_updates()
        self.inlined, self.relayouts = choose_inlined(graph, [*graph.outputs, *self.direct])

    def _direct_updates(self) -> dict[Value, Value]:
        """Return the results that could be computed straight into an input, each with the input."""
        computed = {
            node.result
            for node in self.graph.nodes
            if isinstance(node.op, Prim) and node.results and node.op not in _UNCOMPUTED
        }
        return {
            new: old
            for old, new in self.writes
            if new in computed and new not in self.returned and same_layout(old.type, new.type)
        }

    def run(self) -> Lowered:
        for node in self.graph.nodes:
            if node.op is not prims.view:
                self.lower(node)
        updates = {old: self.final_contents(old, new) for old, new in self.writes}
        return Lowered(self.schedule.ordered(), self.constants, self.scatters, updates)

    def lower(self, node: Node) -> None:
        op = node.op
        if type(op) is not Prim:
            self.call(node)
        elif op is prims.constant:
            self.constant(node)
        elif not node.results:
            _RULES[op](self, node)
        elif not (type_ := node.result.type).has_kernels:
            raise Unsupported(f"`{op}` has no kernel for this type", node.source)
        elif type_.numel:
            _RULES[op](self, node)

    def final_contents(self, old: Value, new: Value) -> Value:
        """Return a value that holds `new`, and that only the update of the input `old` uses."""
        if self.direct.get(new) is old:
            return new
        if not old.type.has_kernels:
            return self.clone(
                new, Value(Type.contiguous(old.type.dtype, old.type.sizes, old.type.device))
            )
        contents = Value(old.type)
        nest, position = _nest_over(contents.type)
        nest.updates = True
        nest.store(_place(contents, position), self.read(nest, new, position))
        self.schedule.fuse(nest)
        return contents

    # Expressions

    def read(self, nest: Nest, value: Value, position: Position) -> Expr:
        """Return the element of `value` at `position`, computed on the spot if it is inlined."""
        node = self.inlined.get(value.base or value)
        if node and not value.base:
            return self.compute(nest, node, position)
        place = _place(value, position)
        if node:
            within = locate(place.at, value.root.type)
            if within is not None:
                return self.compute(nest, node, within)
            self.materialise(value.root)
        return nest.load(self.best_copy(nest, place))

    def best_copy(self, nest: Nest, place: Place) -> Place:
        """Return `place`, or the same elements in a transposed copy if that is faster to read."""
        root, type_ = place.root, place.root.type
        if len(type_.sizes) < 2 or typical(nest.volume) < REREADS * typical(type_.numel):
            return place
        better = type_.is_dense and along_longest(type_, COORDINATES + 1)
        within = better and locate(place.at, type_)
        if not (better and within):
            return place
        if root not in self.transposed:
            self.transposed[root] = Value(better)
            self.schedule.fuse(copy_nest(self.transposed[root], root))
        return _place(self.transposed[root], within)

    def materialise(self, root: Value) -> None:
        """Give memory to a value that was to be inlined."""
        node = self.inlined.pop(root, None)
        if node:
            self.pointwise(node)

    def compute(self, nest: Nest, node: Node, position: Position) -> Expr:
        op, result = node.op, node.result.type
        nest.note(node.source, weight_of(op.name))
        if op is prims.iota:
            return nest.index(position[node.args[0]])
        dtype = result.dtype
        if op is not prims.where:
            for arg in node.args:
                if type(arg) is Value:
                    dtype = arg.type.dtype
                    break
        args = []
        for arg in node.args:
            args.append(self.operand(nest, arg, position, dtype))
        if op is prims.convert and dtype == result.dtype:
            return args[0]
        return nest.apply(op.name, result.dtype, *args, exact=result.number)

    def operand(self, nest: Nest, arg: Any, position: Position, dtype: torch.dtype) -> Expr:
        if not isinstance(arg, Value):
            return literal(arg, dtype)
        if not arg.type.has_kernels:
            raise Unsupported("a primitive reads a type that has no kernels")
        return self.read(nest, arg, position and broadcast(position, arg.type.sizes))

    def indexed(
        self, nest: Nest, root: Value, at: Index, terms: Sequence[Any], position: Position
    ) -> tuple[Place, tuple[Expr, ...]]:
        indices = tuple(self.operand(nest, index, position, torch.int64) for index, _, _ in terms)
        nest.exits |= bool(terms)
        return Place(root, at, tuple((step, limit) for _, step, limit in terms)), indices

    # Rules

    def pointwise(self, node: Node) -> None:
        node = self.relayouts.get(node, node)
        if node.result not in self.inlined:
            nest, position = _nest_over(node.result.type)
            nest.updates = node.result in self.direct
            nest.store(_place(node.result, position), self.compute(nest, node, position))
            self.schedule.fuse(nest)

    def zeros(self, node: Node) -> None:
        self.pointwise(replace(node, op=prims.convert, args=(0,)))

    def reduction(self, node: Node) -> None:
        (x, dims), result, name = node.args, node.result, node.op.name
        if not x.type.numel:
            if node.op is not prims.total:
                raise Unsupported(f"`{name}` of nothing has no value", node.source)
            return self.zeros(node)
        nest, position = _nest_over(x.type, node.source)
        dims = {dim % len(position) for dim in dims} if position else set()
        kept = [ZERO if dim in dims else index for dim, index in enumerate(position)]
        place = _place(result, kept)
        nest.reduced = [axis for axis in nest.axes if axis not in place.at.strides]
        finds_index = node.op in (prims.argmax, prims.argmin)
        share = None if finds_index else _split_for_threads(nest, result.type.numel)
        args = [self.operand(nest, x, position, x.type.dtype)]
        if finds_index:
            args.append(nest.index(position[min(dims)] if dims else ZERO))
        found = nest.apply(name, result.type.dtype, *args) if nest.reduced else args[-1]
        if share is None:
            nest.store(place, found)
            return self.schedule.fuse(nest)
        parts = Value(Type.contiguous(found.dtype, (share.size, *result.type.sizes)))
        nest.store(_place(parts, [Index(0, {share: 1}), *kept]), found)
        self.schedule.fuse(nest)
        nest, position = _nest_over(parts.type, node.source)
        nest.reduced = nest.axes[:1]
        found = nest.apply(name, found.dtype, nest.load(_place(parts, position)))
        nest.store(_place(result, position[1:]), found)
        self.schedule.fuse(nest)

    def cat(self, node: Node) -> None:
        (pieces, dim), result = node.args, node.result
        parts: list[PendingStep] = []
        start = 0
        for piece in pieces:
            if piece.type.numel:
                window = replace(result.type, sizes=piece.type.sizes)
                nest, position = _nest_over(window, node.source)
                at = address(position, window.strides, start * window.strides[dim])
                nest.store(Place(result, at), self.read(nest, piece, position))
                self.schedule.fuse(nest, early=True)
                parts.append(nest)
                start += piece.type.sizes[dim]
        self.schedule.seal(result, parts)

    def gather(self, node: Node) -> None:
        base, strides, offset, terms = node.args
        nest, position = _nest_over(node.result.type, node.source)
        at = address(position, strides, base.offset + offset)
        found = nest.load(*self.indexed(nest, base.root, at, terms, position))
        if terms:
            nest.checks.append(found)
            self.checked.update((index, limit) for index, _, limit in terms if type(limit) is int)
        nest.store(_place(node.result, position), found)
        self.schedule.fuse(nest)

    def scatter(self, node: Node) -> None:
        base, source, strides, offset, terms, combine = node.args
        result = node.result
        while True:
            axes, position = span(source.type.sizes)
            nest = Nest(axes=axes, alone=True)
            if not source.type.numel:
                break
            nest.note(node.source)
            nest.ordered = bool(terms) or _may_overlap(source.type.sizes, strides)
            at = address(position, strides, offset)
            place, indices = self.indexed(nest, result, at, terms, position)
            nest.exits &= not all(type(n) is int and (i, n) in self.checked for i, _, n in terms)
            value = self.read(nest, source, position)
            place = replace(place, combine=combine)
            nest.store(place, value, indices, "accumulate" if combine else "store")
            # A source that is computed from the base must be ready before the base can change.
            if source.root not in self.inlined or base not in nest.reads():
                break
            self.materialise(source.root)

        memory = Type.contiguous(result.type.dtype, (result.type.extent,))
        copy, position = _nest_over(memory, node.source)
        copy.alone = not base.base and base not in self.inlined
        flat = Value(memory, base.root, base.offset)
        copy.store(Place(result, address(position, (1,))), self.read(copy, flat, position))
        self.schedule.append(copy)
        parts: list[PendingStep] = [copy]
        if nest.stores:
            self.schedule.append(nest)
            parts.append(nest)
            if copy.alone:
                self.scatters.append(Scatter(base, result, copy, nest))
        self.schedule.seal(result, parts)

    def check(self, node: Node) -> None:
        condition = node.args[0]
        if condition.type.numel:
            nest, position = _nest_over(condition.type, node.source)
            nest.exits = True
            nest.checks.append(Expr("check", torch.bool, (self.read(nest, condition, position),)))
            self.schedule.fuse(nest)

    def matmul(self, node: Node) -> None:
        (a, b), result = node.args, node.result.type
        *batch, m, n = result.sizes
        k = a.type.sizes[-1]
        if not k:
            return self.zeros(node)
        form = Matmul(result.dtype, tuple(batch), m, n, k, a.type.strides, b.type.strides)
        self.product(Claim(form, (a, b), node.result, result.sizes, result.strides), node.source)

    def product(self, claim: Claim, source: Source | None) -> None:
        axes, position = span(claim.sizes)
        nest = Nest(axes=axes, claim=claim, alone=claim.result is None)
        nest.exits = forms.can_exit(claim.form)
        nest.note(source)
        if claim.result:
            place = Place(claim.result, address(position, claim.strides))
            nest.store(place, Expr("product", claim.result.type.dtype))
        self.schedule.append(nest)

    def call(self, node: Node) -> None:
        parts = products.claim(node, self.constants)
        for part in parts or ():
            if isinstance(part, Claim):
                self.product(part, node.source)
            else:
                self.lower(part)
        if parts is None:
            self.schedule.pin_exits()
            self.invoke(node)

    def invoke(self, node: Node) -> None:
        sources = {node.source: 1.0} if node.source else {}
        self.schedule.append(Invocation(sources, pinned=True, exits=True, node=node))

    def clone(self, source: Value, result: Value) -> Value:
        self.invoke(Node(torch.ops.aten.clone.default, (source,), (result,)))
        return result

    def constant(self, node: Node) -> None:
        (tensor,), value = node.args, node.result
        type_ = value.type
        layout = type_.sizes, type_.strides
        is_paired = tensor.is_complex() and not type_.dtype.is_complex
        seen = torch.view_as_real(tensor) if is_paired else tensor
        if not type_.opaque and (tuple(seen.shape), seen.stride()) != layout:
            blank = torch.empty_strided(*layout, dtype=type_.dtype, device=type_.device)
            tensor = blank.copy_(seen)
        # The caller may change an output, so one is never the constant itself.
        held = Value(type_) if value in self.returned else value
        self.constants[held] = tensor
        if held is value:
            return
        if not type_.has_kernels:
            self.clone(held, value)
        elif type_.numel:
            self.schedule.fuse(copy_nest(value, held))


_UNCOMPUTED = (prims.view, prims.constant)
_BY_KIND: dict[Kind, Callable[[_Lowering, Node], None]] = {
    Kind.POINTWISE: _Lowering.pointwise,
    Kind.REDUCTION: _Lowering.reduction,
    Kind.DRAW: _Lowering.invoke,
}
_RULES = {prim: _BY_KIND[prim.kind] for prim in prims.PRIMS.values() if prim.kind in _BY_KIND} | {
    prims.cat: _Lowering.cat,
    prims.gather: _Lowering.gather,
    prims.scatter: _Lowering.scatter,
    prims.check: _Lowering.check,
    prims.matmul: _Lowering.matmul,
}


def _nest_over(type_: Type, source: Source | None = None) -> tuple[Nest, Position]:
    """Return an empty nest that visits a tensor's elements in the order of its memory."""
    order: Sequence[int] = type_.strides
    if 0 in order:  # A broadcast dimension goes outermost, and so breaks up no run of memory.
        order = [stride or type_.extent for stride in order]
    axes, position = span(type_.sizes, order)
    nest = Nest(axes=axes)
    nest.note(source)
    return nest, position


def _place(value: Value, position: Position) -> Place:
    return Place(value.base or value, address(position, value.type.strides, value.offset))


def _may_overlap(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 0
    for stride, size in sorted((abs(t), s) for s, t in zip(sizes, strides) if s != 1):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _split_for_threads(nest: Nest, results: int) -> Axis | None:
    """Split an outer axis off a long reduction, for threads to share. Return that axis."""
    if typical(results) >= SHARES or typical(nest.volume) < SHARED_VOLUME:
        return None
    for axis in nest.reduced:
        for count in range(2 * SHARES, 1, -1):
            if axis.size % count == 0 and typical(axis.size) > count:
                share, rest = axis.split(axis.size // count)
                nest.reduced = [rest if other is axis else other for other in nest.reduced]
                return share
    return None

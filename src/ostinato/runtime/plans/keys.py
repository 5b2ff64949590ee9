"""Describes a graph by a digest that is the same in every process, for the cache of plans."""

import functools
import hashlib
import marshal
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch

from ostinato._torch.ops import OpOverload
from ostinato._torch.schemas import signature_of
from ostinato.diagnostics import Range, Source
from ostinato.ir.graph import Graph, Stream, Type, Value
from ostinato.ir.polynomial import Derived, Domain, Polynomial, typical
from ostinato.ir.prims import Prim
from ostinato.ir.printer import bytes_of
from ostinato.ir.sizes import show
from ostinato.ir.specialise import Shape
from ostinato.ir.weights import is_frozen
from ostinato.passes.opaque import Opaque

_PLAIN = frozenset({int, float, bool, complex, str, bytes, type(None)})
_NAMED = frozenset({torch.dtype, torch.device, torch.layout, torch.memory_format})
# Later versions of the format depend on which equal objects are also identical.
_MARSHAL_VERSION = 2


class Nameless(Exception):
    """Raised for an object that another process could not tell from others of its kind."""


class GraphKey:
    """The `digest` of all that the passes and the planner can see of a graph.

    `borrowed` are the graph's operators, source lines, tensors and generators, in the order in
    which they occur. A stored plan has only their positions, so it is loaded with the objects of
    the graph that asks for it. Of the lines, the digest has only which nodes share one,
    and which of those share their ranges.

    Of the `domain` of symbolic sizes it has all but the samples, as any that lie inside will do.
    """

    def __init__(self, graph: Graph, domain: Domain | None = None) -> None:
        self._is_symbolic = domain is not None
        self.borrowed: list[Any] = []
        #: Each one's position, by its `id`.
        self.positions: dict[int, int] = {}
        self._descriptions: list[Any] = []
        self._values: dict[Value, int] = {}
        self._types: dict[int, int] = {}
        self._distinct_types: dict[Any, int] = {}
        self._lines: dict[Source, int] = {}
        self._sources: dict[tuple[Source, tuple[Range, ...]], int] = {}
        declare, items, positions = self._declare, self._items, self.positions
        parts: list[Any] = [list(map(declare, graph.inputs))]
        for node in graph.nodes:
            op, line = positions.get(id(node.op)), positions.get(id(node.source))
            parts += (
                self._operator(node.op) if op is None else op,
                self._line(node.source) if line is None else line,
                items(node.args),
                items(node.kwargs.items()) if node.kwargs else None,
                items(node.writes) if node.writes else None,
                node.grad,
                list(map(declare, node.results)),
            )
        if domain:
            parts += [(name, typical(domain.symbol(name))) for name in domain.names]
            parts += [self._computed(function, rest) for function, *rest in domain.definitions]
            parts += items(domain.assumptions.values())
        parts += items((graph.outputs, graph.writes)), self._descriptions
        self.digest = hashlib.sha256(marshal.dumps(parts, _MARSHAL_VERSION)).hexdigest()

    def _declare(self, value: Value | None) -> Any:
        if value is None:
            return None
        type_ = self._types.get(id(value.type))
        if type_ is None:
            type_ = self._types[id(value.type)] = self._type(value.type)
        found: Any = type_
        if value.base is not None:
            shifts = [(shift.index, shift.step, shift.limit) for shift in value.shifts]
            found = type_, self._items((value.base, value.offset, *shifts))
        self._values[value] = len(self._values)
        return found

    def _type(self, t: Type) -> int:
        fields = t.dtype, t.device, t.sizes, t.strides, t.number, t.opaque, t.conj, t.neg
        key: Any = fields
        if self._is_symbolic:  # Comparing two polynomials may add an assumption.
            sizes = [x if type(x) is int else (id(x),) for x in (*t.sizes, *t.strides)]
            key = *fields[:2], *sizes, *fields[4:]
        found = self._distinct_types.get(key)
        if found is None:
            found = self._distinct_types[key] = len(self._distinct_types)
            self._descriptions.append(self._items(fields))
        return found

    def _items(self, items: Iterable[Any]) -> list[Any]:
        """Describe arguments. Only a value becomes a tuple of one, so no two kinds are confused."""
        values = self._values
        return [
            x if type(x) in _PLAIN else (values[x],) if type(x) is Value else self._item(x)
            for x in items
        ]

    def _item(self, item: Any) -> Any:
        kind = type(item)
        if kind is list or kind is tuple or kind is torch.Size or kind is Shape:
            return kind.__name__, self._items(item)
        if kind is Polynomial:
            return "polynomial", sorted(item.terms.items())
        if kind is Derived:
            return "derived", self._computed(item.function, item.operands)
        if kind in _NAMED:
            return "named", str(item)
        if id(item) not in self.positions:
            self._borrow(item, _described(item))
        return "borrowed", self.positions[id(item)]

    def _computed(self, function: Any, operands: Iterable[Any]) -> Any:
        """Describe a number that is a function of sizes. A partial evaluates an expression."""
        if type(function) is not functools.partial:
            return function.__module__, function.__name__, self._items(operands)
        description = function.func.__name__, show(function.args[0])
        return self._borrow(function, description), self._items(operands)

    def _operator(self, op: Any) -> int:
        if type(op) is Prim:
            return self._borrow(op, op.name)
        if isinstance(op, OpOverload):
            return self._borrow(op, signature_of(op))
        inner = None
        if type(op) is Opaque:
            inner = self.positions.get(id(op.op))
            inner = self._operator(op.op) if inner is None else inner
        # No pass looks into any other callable, and the plan calls the borrowed one.
        named = op if type(op) is FunctionType else type(op)
        tags = list(map(str, getattr(op, "tags", ())))
        return self._borrow(op, (named.__module__, named.__qualname__, tags, inner))

    def _line(self, source: Source | None) -> int | None:
        if source is None:
            return None
        position = self._sources.get((source, source.ranges))
        if position is None:
            line = self._lines.setdefault(source, len(self._lines)), source.backward
            position = self._sources[source, source.ranges] = self._borrow(source, line)
        self.positions[id(source)] = position
        return position

    def _borrow(self, thing: Any, description: Any) -> int:
        position = self.positions[id(thing)] = len(self.borrowed)
        self.borrowed.append(thing)
        self._descriptions.append(description)
        return position


def _described(thing: Any) -> Any:
    if isinstance(thing, torch.Generator | Stream):  # A draw from one stays a call.
        return type(thing).__name__
    if type(thing) is not torch.Tensor or Type.of(thing).opaque or thing.is_meta:
        raise Nameless
    if is_frozen(thing) and thing.numel() > 1:
        return repr(Type.of(thing))
    return repr(Type.of(thing)), hashlib.sha256(bytes_of(thing)).digest()

"""Finds the sizes that depend on values, such as the length of `x[mask]`, before a replay.

A *probe* is the part of a graph that decides some of those sizes. It runs among the guards, and the
whole graph then runs with every size known. What a probe finds need not be trusted: the graph still
calls the operator, and exits if its result has another size.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ostinato.diagnostics import Source, Unsupported
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value, leaves
from ostinato.ir.prims import Exit, Prim
from ostinato.ir.ranges import without_ranges
from ostinato.ir.sizes import Assumption, is_symbol, symbols_of
from ostinato.ir.specialise import Sizes, require

aten = torch.ops.aten

#: A probe may repeat most of the work of those before it, so there can be only a few.
MAX_PROBES = 4
_MAX_REMEMBERED = 4096
_INT, _MASKS = Type.of(0), (torch.bool, torch.uint8)
ADVICE = "Multiply by a mask, or use torch.where."

#: An operator, and the line that calls it.
Site = tuple[Any, Source | None]

_reported = threading.local()


def selections(graph: Graph) -> list[Node]:
    """Return the nodes whose results have sizes that depend on values."""
    return [
        node
        for node in graph.nodes
        if torch.Tag.dynamic_output_shape in getattr(node.op, "tags", ())
        and (node.op is not aten.index.Tensor or any(map(_is_mask, node.args[1])))
    ]


@dataclass
class Probe:
    """A graph that gives the values of the symbols `names`, from some of a call's inputs."""

    graph: Graph
    names: tuple[str, ...]
    #: The place of each of its inputs among those of the whole graph.
    places: tuple[int, ...]
    #: The symbols that are known before it runs, if its graph has any symbol.
    given: frozenset[str]
    #: The assumptions that can be tested once it has run, and no sooner.
    assumptions: tuple[Assumption, ...]
    #: The compiled graph, which the recording's entry supplies.
    run: Callable[..., list[Any]] | None = None

    def measure(self, inputs: Sequence[Any], sizes: Sizes) -> Sequence[int]:
        """Return the value of each of `names`. Raise `Exit` if the call would not get that far."""
        assert self.run
        operands = [inputs[place] for place in self.places]
        try:
            return self.run(*operands, sizes) if self.given else self.run(*operands)
        except Exit:
            if (found := vars(_reported).pop("sizes", None)) is None:
                raise
            return found


class Prober:
    """Adds the sizes that depend on values to those of a call's inputs, or raises `Exit`."""

    def __init__(self, graph: Graph, known: Collection[str], assumptions: Sequence[Assumption]):
        """`known` are the symbols that the inputs give. Raises `Unsupported`."""
        self.probes: list[Probe] = []
        self._known: dict[tuple[Any, ...], Sizes] = {}
        bound = frozenset(known)
        waiting = _measures(graph, bound)
        while waiting:
            ready = {
                name: measure
                for name, measure in waiting.items()
                if _symbols_in(_deciding(graph, [measure])) <= bound
            }
            if not ready or len(self.probes) == MAX_PROBES:
                reason = "too many sizes in a row depend on values"
                raise Unsupported(reason, next(iter(waiting.values())).before.source, ADVICE)
            after = bound | ready.keys()
            due = [
                each
                for each in assumptions
                if (names := symbols_of(each.condition)) <= after and not names <= bound
            ]
            self.probes.append(_probe(graph, ready, bound, due))
            waiting, bound = {k: v for k, v in waiting.items() if k not in ready}, after
        #: Every symbol that has a value once the probes have run.
        self.bound = bound

    def __call__(self, sizes: Sizes, *inputs: Any) -> Sizes:
        for probe in self.probes:
            key = sizes, *probe.measure(inputs, sizes)
            sizes = self._known.get(key) or self._learn(key, probe)
        return sizes

    def _learn(self, key: tuple[Any, ...], probe: Probe) -> Sizes:
        bindings = key[0].bindings | dict(zip(probe.names, key[1:], strict=True))
        require(probe.assumptions, bindings)
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        sizes = self._known[key] = Sizes(bindings)
        return sizes


@dataclass(frozen=True)
class _Measure:
    """Nodes that compute a size of the result of the node `before`, from that node's operands."""

    before: Node
    nodes: tuple[Node, ...]


@dataclass(frozen=True, repr=False)
class _SizeOf:
    """Calls an operator, and returns size `dim` of its result number `place`."""

    op: Any
    place: int
    dim: int

    def __call__(self, *args: Any, **kwargs: Any) -> int:
        return list(leaves(self.op(*args, **kwargs)))[self.place].shape[self.dim]

    def __repr__(self) -> str:
        return f"size_of({self.op})"


class _Report:
    """Hands over a probe's results and makes it exit, which takes back its draws and writes."""

    def __call__(self, *sizes: int) -> int:
        _reported.sizes = sizes
        raise Exit("a probe has ended")

    def __repr__(self) -> str:
        return "report_sizes"


def _measures(graph: Graph, known: Collection[str]) -> dict[str, _Measure]:
    """Return how to measure each symbol, at the first selection that has it for a size."""
    found: dict[str, _Measure] = {}
    for node in selections(graph):
        for place, result in enumerate(node.results):
            for dim, size in enumerate(result.type.sizes if result else ()):
                if is_symbol(size) and str(size) not in (*known, *found):
                    found[str(size)] = _Measure(node, _measuring(node, place, dim))
    return found


def _measuring(node: Node, place: int, dim: int) -> tuple[Node, ...]:
    size, mask = Value(_INT), _counted(node)
    if mask is None:
        return (replace(node, op=_SizeOf(node.op, place, dim), results=(size,)),)
    chosen = Value(Type.contiguous(torch.bool, mask.type.sizes))
    count = Value(Type(torch.int64))
    return (
        Node(aten.ne.Scalar, (mask, 0), (chosen,), source=node.source),
        Node(aten.sum.default, (chosen,), (count,), source=node.source),
        Node(prims.convert, (count,), (size,), source=node.source),
    )


def _counted(node: Node) -> Value | None:
    """Return the tensor whose nonzero elements a node selects, if counting those is enough.

    A probe then does without the tensor that is selected from, which is often the costly one.
    """
    if node.op is aten.nonzero.default:
        return node.args[0]
    if node.op is aten.masked_select.default:
        x, mask = node.args
        return mask if x.type.sizes == mask.type.sizes else None
    if node.op is aten.index.Tensor:
        first, *others = filter(None, node.args[1])
        return None if others else first
    return None


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.type.dtype in _MASKS


def _probe(
    graph: Graph, measures: dict[str, _Measure], bound: frozenset[str], due: list[Assumption]
) -> Probe:
    nodes = _deciding(graph, measures.values())
    outputs = tuple(measure.nodes[-1].result for measure in measures.values())
    used = {value.root for node in nodes for value in _values_in(node)}
    places = tuple(place for place, value in enumerate(graph.inputs) if value in used)
    part = Graph(tuple(graph.inputs[place] for place in places), tuple(nodes), outputs)
    if part.written_inputs() or any(node.draws for node in nodes):
        ending = Node(_Report(), outputs, (Value(_INT),))
        part = replace(part, nodes=(*nodes, ending), outputs=(ending.result,))
    given = bound if _symbols_in(nodes) else frozenset()
    return Probe(without_ranges(part), tuple(measures), places, given, tuple(due))


def _deciding(graph: Graph, measures: Iterable[_Measure]) -> list[Node]:
    """Return the measures' nodes, with all that they need of the graph, in the graph's order."""
    measures = list(measures)
    ends = {node for measure in measures for node in measure.nodes}
    nodes = []
    for node in graph.nodes:
        nodes += [each for measure in measures if measure.before is node for each in measure.nodes]
        nodes.append(node)
    needed: set[Value] = set()
    kept, draws = set(), False
    for node in reversed(nodes):
        changed = (*node.results, *(value.root for value in node.writes))
        # A draw's numbers depend on how many were drawn before it.
        if node in ends or not needed.isdisjoint(changed) or (draws and node.draws):
            kept.add(node)
            draws |= node.draws
            needed.update(part for value in _values_in(node) for part in (value, value.root))
    return _with_checks(nodes, kept, graph.inputs)


def _with_checks(nodes: list[Node], kept: set[Node], inputs: Sequence[Value]) -> list[Node]:
    """Return the `kept` nodes, and the checks on their numbers, such as that of a divisor."""
    last = max(at for at, node in enumerate(nodes) if node in kept)
    found, known = [], set(inputs)
    for node in nodes[: last + 1]:
        on_numbers = isinstance(node.op, Prim) and node.op is not prims.constant
        on_numbers = on_numbers and all(v.type.number and v in known for v in node.operands)
        if node in kept or on_numbers:
            found.append(node)
            known.update(filter(None, node.results))
    return found


def _values_in(node: Node) -> list[Value]:
    values = [*node.operands, *filter(None, node.results)]
    return [*values, *(shift.index for value in values for shift in value.shifts)]


def _symbols_in(nodes: Iterable[Node]) -> set[str]:
    found: set[str] = set()
    for node in nodes:
        parts = [*leaves((node.args, tuple(node.kwargs.values())))]
        for value in _values_in(node):
            parts += (*value.type.sizes, *value.type.strides, value.offset)
        found.update(*map(symbols_of, parts))
    return found

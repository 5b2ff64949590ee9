"""Splits a recorded graph into work for the host, work for the GPU, and the crossings between.

A crossing is an operator that makes the host wait for the GPU. Between two crossings neither side
needs anything from the other but the host values that the GPU reads, so there all the host's work
comes first, those values are staged together, and all the GPU's work follows as one part.
"""

import enum
import re
from dataclasses import dataclass, field, replace

import torch

from ostinato._torch.schemas import aten_name
from ostinato.cuda.buffers import View
from ostinato.cuda.devices import device_of, on_gpu, values_of
from ostinato.cuda.triton_ops import DTYPES
from ostinato.diagnostics import Source, Unsupported
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.philox import philox_rand
from ostinato.ir.prims import Prim

aten = torch.ops.aten

_TRANSFERS = frozenset({"_to_copy", "copy_", "copy", "_foreach_copy_"})
# Besides pointwise operators, these mean the same with a copy of a host operand on the GPU.
_TAKE_COPIES = frozenset(
    {"index", "index_put", "index_put_", "_index_put_impl_", "fill", "fill_", "masked_fill_"}
)
_SOLVERS = re.compile(r"_?linalg_(?!vector_norm|cross)|_?cholesky|lu_|geqrf|ormqr|triangular_solve")


class Side(enum.Enum):
    """Where a part runs. A crossing runs between the two, and makes the host wait."""

    HOST = enum.auto()
    GPU = enum.auto()
    CROSSING = enum.auto()


@dataclass(frozen=True, slots=True)
class Split:
    """Why a capture ends."""

    reason: str
    source: Source | None

    def __str__(self) -> str:
        return self.reason + (f"\n    {self.source}" if self.source else "")


@dataclass(frozen=True, slots=True)
class Part:
    """A recorded graph whose inputs and outputs are roots of the whole graph.

    On the GPU, each input in `staged` is a copy of the host value that it maps to.
    """

    side: Side
    graph: Graph
    staged: dict[Value, Value] = field(default_factory=dict)
    split: Split | None = None


def split(graph: Graph) -> list[Part]:
    """Return the parts that, run in order, compute the graph's outputs and make its writes."""
    if any(value.type.opaque for value in values_of(graph)):
        raise Unsupported("it uses a sparse, nested or quantised tensor together with the GPU")
    splitter = _Splitter(graph)
    for node in graph.nodes:
        splitter.add(node)
    splitter.end_phase()
    needed = {value.root for value in graph.outputs}
    parts = []
    for part in reversed(splitter.parts):
        closed = _closed(part, needed)
        needed.update(part.staged.get(value, value) for value in closed.inputs)
        parts.append(replace(part, graph=closed))
    return parts[::-1]


def blocking(node: Node) -> Node:
    """Make a copy synchronous, since a graph lacks the waits that made it safe to read."""
    if aten_name(node.op) not in _TRANSFERS:
        return node
    kwargs = {name: arg for name, arg in node.kwargs.items() if name != "non_blocking"}
    return replace(node, args=node.args[:2], kwargs=kwargs)


class _Splitter:
    """Sorts nodes into the host's and the GPU's, and ends both parts at each crossing."""

    def __init__(self, graph: Graph) -> None:
        self.device = device_of(graph)
        self.written = graph.written_roots()
        self.parts: list[Part] = []
        self.host: list[Node] = []
        self.gpu: list[Node] = []
        self.staged: dict[Value, Value] = {}
        self.twins: dict[Value, Value] = {}

    def add(self, node: Node) -> None:
        results = [value for value in node.results if value]
        if _only_views(node) and not any(view.shifts for view in results):
            return  # Each part makes the views that it needs.
        if not any(map(on_gpu, (*node.operands, *results))):
            self.host.append(node)
        elif node.op is philox_rand:
            self._draw(node)
        elif reason := _crossing(node):
            self.end_phase()
            self._end(Side.CROSSING, [node], split=Split(reason, node.source))
        else:
            self.gpu.append(self._on_staged(node))

    def end_phase(self) -> None:
        self._end(Side.HOST, self.host)
        self._end(Side.GPU, self.gpu, staged=self.staged)
        self.host, self.gpu, self.staged, self.twins = [], [], {}, {}

    def _end(self, side: Side, nodes: list[Node], **rest: object) -> None:
        if nodes:
            self.parts.append(Part(side, Graph((), tuple(nodes), ()), **rest))  # type: ignore[arg-type]

    def _draw(self, node: Node) -> None:
        """Add a Philox draw: the GPU makes the values, and the host advances the offset."""
        (values, following), offset = node.results, node.args[2]
        assert values
        self.gpu.append(self._on_staged(replace(node, results=(values, None))))
        counted = (offset, values.type.numel)
        self.host.append(Node(aten.add.Tensor, counted, (following,), source=node.source))

    def _on_staged(self, node: Node) -> Node:
        for value in (*node.operands, *filter(None, node.results)):
            for shift in value.shifts:
                self.staged[shift.index] = shift.index
        return node.with_operands(lambda value: self._stage(value, node))

    def _stage(self, value: Value, node: Node) -> Value:
        """Return what the GPU reads in place of `value`. A number is the same on both sides."""
        if on_gpu(value):
            return value
        type_ = value.type
        if type_.number:
            self.staged[value] = value
            return value
        if value in self.twins:
            return self.twins[value]
        source, changes = value, value.root in self.written
        dense = type_.is_dense
        if changes or value.base or not dense:  # The host may go on to change it.
            strides = type_.strides if dense else Type.contiguous(type_.dtype, type_.sizes).strides
            source = Value(Type(type_.dtype, type_.sizes, strides))
            self.host.append(Node(aten.clone.default, (value,), (source,), source=node.source))
        twin = Value(replace(source.type, device=self.device))
        self.staged[twin] = source
        if not changes:
            self.twins[value] = twin
        return twin


def _only_views(node: Node) -> bool:
    return node.is_view and (node.op is prims.view or bool(aten_name(node.op)))


def _crossing(node: Node) -> str | None:
    """Return why a node that involves the GPU cannot be captured, or None if it can."""
    name = aten_name(node.op)
    if not all(map(on_gpu, (*filter(None, node.results), *node.writes))):
        is_read = isinstance(node.op, Prim) or name in _TRANSFERS
        return "the host reads from the GPU" if is_read else f"{node.op} gives a result on the host"
    if isinstance(node.op, Prim):
        return None
    if not name:
        return f"{node.op} is a custom operator, which may do anything on the host"
    if _SOLVERS.match(name):
        return f"{node.op} belongs to a solver that works partly on the host"
    has_mask = any(value.type.dtype in (torch.bool, torch.uint8) for value in node.operands[1:])
    if torch.Tag.dynamic_output_shape in node.op.tags and (name != "index" or has_mask):
        return f"{node.op} gives a size that depends on values"
    from_host = [value for value in node.operands if not (on_gpu(value) or value.type.number)]
    if not from_host or name in _TRANSFERS:
        return None
    # Eager keeps a host scalar in single precision where the GPU would round it to half.
    exact = all(value.type.dtype in DTYPES for value in node.operands if on_gpu(value))
    if name in _TAKE_COPIES or (torch.Tag.pointwise in node.op.tags and exact):
        return None
    return f"{node.op} takes an operand from the host"


def _closed(part: Part, needed: set[Value]) -> Graph:
    """Return the part as a whole graph, with its inputs, its views and the `needed` outputs."""
    inputs: dict[Value, None] = {}
    defined: set[Value] = set()
    nodes: list[Node] = []

    def require(value: Value, user: Node) -> None:
        if value in defined:
            return
        if value.base:
            for source in _sources_of(value):
                require(source, user)
            nodes.append(_definition(value, part.side, user.source))
        else:
            inputs[value] = None
        defined.add(value)

    for node in part.graph.nodes:
        results = [result for result in node.results if result]
        for value in node.operands:
            require(value, node)
        for view in results:
            for shift in view.shifts:
                require(shift.index, node)
        nodes.append(node)
        defined.update(results)
    made = (value for node in nodes for value in node.results if value and not value.base)
    return Graph(tuple(inputs), tuple(nodes), tuple(value for value in made if value in needed))


def _sources_of(view: Value) -> tuple[Value, ...]:
    return view.root, *(shift.index for shift in view.shifts)


def _definition(view: Value, side: Side, source: Source | None) -> Node:
    """Return a node that defines `view`: for the passes, or in a crossing to be interpreted."""
    if side is Side.CROSSING:
        return Node(View(view), _sources_of(view), (view,), source=source)
    return Node(prims.view, (view.root, view.offset), (view,), source=source)

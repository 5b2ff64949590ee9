"""Folds constants: runs once each operator that depends on frozen weights alone."""

import itertools
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ostinato._torch.schemas import aten_name
from ostinato.export.interpreter import PythonCall
from ostinato.interrupts import reraise_interrupt
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value, leaves
from ostinato.ir.interpreter import run_node, window
from ostinato.ir.sizes import is_symbolic
from ostinato.ir.weights import is_frozen

# A result is kept if it is at most this many times its operands' bytes, or is small.
_GROWTH, _SMALL_BYTES = 4, 1 << 20


@dataclass
class Weights:
    """The weights of all the graphs of one frozen trace, by name. No name is among `taken`."""

    taken: set[str]
    named: dict[str, Tensor] = field(default_factory=dict)

    def keep(self, name: str, tensor: Tensor, is_own: bool) -> str:
        """Return the name of a weight that equals `tensor`, which is copied unless it `is_own`."""
        type_ = Type.of(tensor)
        for each in itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1))):
            if each in self.taken:
                continue
            if (kept := self.named.get(each)) is None:
                is_own = is_own or is_frozen(tensor)
                self.named[each] = tensor if is_own else window(_span(tensor).clone(), type_)
                break
            bits = (_span(x).view(torch.uint8) for x in (kept, tensor))
            if Type.of(kept) == type_ and torch.equal(*bits):
                break
        return each


def _span(tensor: Tensor) -> Tensor:
    return tensor.as_strided((Type.of(tensor).extent,), (1,))


class Known:
    """The values of one graph that are the same in every call."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        self._graph, self._weights = graph, weights
        self._tensors: dict[Value, Tensor] = {}
        #: For each root that is a weight or is computed from one, the name of that weight.
        self._names: dict[Value, str] = {}
        #: The roots that depend on no weight and no argument. Their nodes stay while they are used.
        self._weightless: set[Value] = set()
        self._borrowed: set[Value] = set()

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and _is_fixed(value) and value.root in self._tensors

    def __getitem__(self, value: Value) -> Tensor:
        memory = self._tensors[value.root]
        return memory if value is value.root else window(memory, value.type, int(value.offset))

    def borrow(self, value: Value, name: str, tensor: Tensor) -> None:
        """Take an input to hold `tensor`, which is still the original module's."""
        self._tensors[value], self._names[value] = (
            tensor if is_frozen(tensor) else tensor.detach(),
            name,
        )
        self._borrowed.add(value)

    def add(self, tensor: Tensor, name: str) -> Value:
        """Return a new weight that holds `tensor`."""
        value = Value(Type.of(tensor))
        self._tensors[value], self._names[value] = tensor, name
        return value

    def name_of(self, value: Value) -> str:
        return self._names.get(value.root, "constant")

    def fold(self) -> Graph:
        """Return the graph without the nodes that compute from weights alone."""
        graph, kept = self._graph, []
        changing = may_write(graph) | {value.root for value in graph.outputs}
        for node in graph.nodes:
            results = [value for value in node.results if value]
            if (
                self._is_constant(node, results)
                and changing.isdisjoint(results)
                and self._run(node)
            ):
                names = (self._names.get(value.root) for value in node.operands)
                if name := next(filter(None, names), None):
                    self._names.update(dict.fromkeys(results, folded_name(name)))
                    continue
                self._weightless.update(results)
            kept.append(node)
        return replace(graph, nodes=tuple(kept))

    def finish(self, graph: Graph) -> tuple[Graph, dict[Value, str]]:
        """Drop the nodes that nothing needs now. Return the graph and the weights that it uses."""
        used, kept = {v for value in graph.outputs for v in (value, value.root)}, []
        for node in reversed(graph.nodes):
            results = [value for value in node.results if value]
            is_spare = node.is_view or _is_blank(node) or not self._weightless.isdisjoint(results)
            if not (is_spare and aten_name(node.op)) or used.intersection(results):
                used.update(node.operands, (value.root for value in results))
                kept.append(node)
        held = {
            value: self._weights.keep(name, self._tensors[value], value not in self._borrowed)
            for value, name in self._names.items()
            if value in used
        }
        return replace(graph, nodes=tuple(reversed(kept))), held

    def _is_constant(self, node: Node, results: list[Value]) -> bool:
        if node.draws or node.writes or _is_blank(node) or not results:
            return False
        if not (aten_name(node.op) or node.op is prims.constant):
            return False
        if any(value.base or not _is_fixed(value) for value in results):
            return False
        if any(map(is_symbolic, leaves((node.args, tuple(node.kwargs.values()))))):
            return False
        if not all(value in self for value in node.operands):
            return False
        read = _bytes([value.root for value in node.operands])
        return _bytes(results) <= max(_GROWTH * read, _SMALL_BYTES)

    def _run(self, node: Node) -> bool:
        """Try to run a node. One that raises stays in the graph, so calls raise as eager does."""
        found = {value: self[value] for value in node.operands}
        try:
            run_node(node, found)
        except Exception as error:
            reraise_interrupt(error)
            return False
        self._tensors.update((value, found[value]) for value in node.results if value)
        return True


def may_write(graph: Graph) -> set[Value]:
    """Return the roots that a call may write. A Function's Python may write all that it gets."""
    given = (v.root for n in graph.nodes if isinstance(n.op, PythonCall) for v in n.operands)
    return {*graph.written_roots(), *given}


def folded_name(name: str) -> str:
    """Return the name for a tensor that is computed from the weight of this name."""
    return f"{name.removesuffix('_folded')}_folded"


def _is_blank(node: Node) -> bool:
    return "empty" in aten_name(node.op)


def _is_fixed(value: Value) -> bool:
    type_ = value.type
    is_tensor = not (type_.number or type_.opaque)
    return is_tensor and type_.is_fixed and type(value.offset) is int and not value.shifts


def _bytes(values: list[Value]) -> int:
    return sum(int(value.type.extent) * value.type.dtype.itemsize for value in values)

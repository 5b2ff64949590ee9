"""Makes each complex tensor a view of a real one, so that reinterpreting it costs nothing."""

from dataclasses import replace

from ostinato.ir import prims
from ostinato.ir.graph import COMPLEX_DTYPES, CPU, Graph, Node, Type, Value


def in_pairs(graph: Graph) -> tuple[Graph, dict[Value, Type]]:
    """Return the graph without `as_pairs` and `as_complex`, and with no complex root.

    Also return the complex type that each of some real roots has as a tensor, outside the plan.
    """
    if not any(node.op is prims.as_pairs or node.op is prims.as_complex for node in graph.nodes):
        return graph, {}
    pairing = _Pairing(graph)
    inputs = tuple(map(pairing.real_root, graph.inputs))
    for node in graph.nodes:
        pairing.add(node)
    writes = tuple((pairing.real(old), pairing.real(new)) for old, new in graph.writes)
    outputs = tuple(map(pairing.renamed, graph.outputs))
    found = replace(
        graph, inputs=inputs, nodes=tuple(pairing.nodes), outputs=outputs, writes=writes
    )
    return found, pairing.declared


class _Pairing:
    """The state of one call of `in_pairs`."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self.declared: dict[Value, Type] = {}
        self._names: dict[Value, Value] = {}
        self._returned = {value.root for value in graph.outputs}
        #: The roots that kernels compute, and that no output has yet taken.
        self._free: set[Value] = set()

    def renamed(self, value: Value) -> Value:
        if value not in self._names and value.base in self._names:
            self._names[value] = Value(value.type, self._names[value.root].root, value.offset)
        return self._names.get(value, value)

    def real(self, value: Value) -> Value:
        """Return the same memory as `value`, as pairs if it is complex."""
        found = self.renamed(value)
        if found.type.dtype == found.root.type.dtype:
            return found
        type_, offset = found.type.pairs, 2 * found.offset
        is_whole = offset == 0 and type_ == found.root.type
        return found.root if is_whole else Value(type_, found.root, offset)

    def real_root(self, root: Value) -> Value:
        """Return what takes the place of an input, a constant or a call's result."""
        if root.type.dtype not in COMPLEX_DTYPES or root.type.opaque or root.type.device != CPU:
            return root
        pairs = Value(root.type.pairs)
        self.declared[pairs], self._names[root] = root.type, Value(root.type, pairs)
        return pairs

    def add(self, node: Node) -> None:
        if node.op is prims.as_pairs:
            pairs = self.real(node.args[0])
            is_shared = not pairs.base and node.result not in self._returned
            self._names[node.result] = pairs if is_shared else self._copy(pairs, node)
        elif node.op is prims.as_complex:
            pairs, is_output = self.renamed(node.args[0]), node.result in self._returned
            pairs = pairs if pairs in self._free else self._copy(pairs, node)
            self._names[node.result] = Value(node.result.type, pairs)
            if is_output:
                self._free.discard(pairs)
                self.declared[pairs] = node.result.type
        elif node.op is not prims.view:
            results = tuple(result and self.real_root(result) for result in node.results)
            self.nodes.append(node.with_operands(self.renamed).with_results(results))
            if isinstance(node.op, prims.Prim) and node.op is not prims.constant:
                self._free.update(set(filter(None, results)) - self._returned)

    def _copy(self, pairs: Value, node: Node) -> Value:
        copy = Value(pairs.type)
        self.nodes.append(Node(prims.convert, (pairs,), (copy,), source=node.source))
        return copy

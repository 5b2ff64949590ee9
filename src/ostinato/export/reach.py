"""Finds the elements of a trace's tensors that an archive must hold. Others are saved as zeros."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ostinato._torch.schemas import aten_name
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.sizes import is_symbolic

# These can address the gaps between their operand's elements.
_BY_STRIDES = ("as_strided", "_reshape_alias")
# These take only the type and the sizes of their first operand.
_BY_TYPE = re.compile(
    r"(empty|zeros|ones|full|rand|randn|randint)_like|new_(empty|zeros|ones|full).*"
)


class Part(NamedTuple):
    """A strided view, in bytes from a tensor's first. Its last dimension is one element."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(type_: Type, offset: int = 0) -> "Part":
        size = type_.dtype.itemsize
        distinct = [(n, step) for n, step in zip(type_.sizes, type_.strides) if step or not n]
        sizes, strides = [int(n) for n, _ in distinct], [int(step) * size for _, step in distinct]
        return Part((*sizes, size), (*strides, 1), int(offset) * size)


def needed_parts(
    named: Mapping[str, tuple[str, Tensor]], traced_graphs: Iterable[TracedGraph]
) -> dict[str, list[Part]]:
    """Return for each name the parts that the graphs can read, or that the module shows.

    That is every element, except of a private constant, such as a tensor in a function's closure.
    """
    parts = {
        name: [] if _is_private(name, role) else [Part.of(Type.of(tensor))]
        for name, (role, tensor) in named.items()
    }
    for traced in traced_graphs:
        names = dict(zip(reversed(traced.graph.inputs), reversed(traced.state)))
        for root, part in _reads(traced.graph, names):
            parts[names[root]].append(part)
    return {name: list(dict.fromkeys(found)) for name, found in parts.items()}


def _is_private(name: str, role: str) -> bool:
    return role in ("constant", "frozen") and name.rpartition(".")[2].startswith("_")


def _reads(graph: Graph, roots: Mapping[Value, str]) -> Iterator[tuple[Value, Part]]:
    used = list(graph.outputs)
    for node in graph.nodes:
        is_view = _views_its_operand(node)
        if _BY_TYPE.fullmatch(aten_name(node.op)):
            used += replace(node, args=node.args[1:]).operands
        elif not is_view:
            used += node.operands
        if aten_name(node.op).startswith(_BY_STRIDES):
            if not is_view or not _is_fixed(node.result):
                yield from ((x.root, _span(x.root)) for x in node.operands if x.root in roots)
            else:
                used.append(node.result)
    for value in used:
        if value.root in roots:
            widest = _widest(value)
            yield value.root, Part.of(widest.type, widest.offset)


def _widest(value: Value) -> Value:
    """Return a fixed view that covers `value` at every size: `t[:, 0]` for `t[:n, 0]`."""
    type_, root = value.type, value.root
    varying = [dim for dim, size in enumerate(type_.sizes) if is_symbolic(size)]
    if len(varying) != 1:
        return value if _is_fixed(value) else root
    (dim,) = varying

    def resized(size: int) -> Value:
        sizes = (*type_.sizes[:dim], size, *type_.sizes[dim + 1 :])
        return Value(replace(type_, sizes=sizes), root, value.offset, value.shifts)

    first = resized(1)
    if not (_is_fixed(first) and root.type.is_dense):
        return root
    room, step = root.type.extent - first.offset - first.type.extent, type_.strides[dim]
    return resized(max(room // step + 1, 0)) if step else first


def _views_its_operand(node: Node) -> bool:
    """Return whether `node` gives views of its only tensor, and so reads no element."""
    tensors = [value for value in node.operands if not value.type.number]
    if not node.is_view or len(tensors) != 1 or not aten_name(node.op):
        return False
    return all(result and result.base is tensors[0].root for result in node.results)


def _is_fixed(value: Value) -> bool:
    numbers = *value.type.sizes, *value.type.strides, value.offset
    return not (value.shifts or value.type.opaque or any(map(is_symbolic, numbers)))


def _span(root: Value) -> Part:
    return Part((int(root.type.extent) * root.type.dtype.itemsize,), (1,))

"""Turns each `_foreach_` call into one call for each tensor, which is how the CPU runs it."""

from dataclasses import replace
from typing import Any

from ostinato._torch.schemas import aten_name, out_names, overload_taking
from ostinato.ir.graph import Graph, Node, Value

_PREFIX = "_foreach_"
_RENAMED = {
    "norm": "linalg_vector_norm",
    "maximum": "clamp_min",
    "maximum_": "clamp_min_",
    "minimum": "clamp_max",
    "minimum_": "clamp_max_",
}


def unroll_foreach(graph: Graph) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        name = aten_name(node.op)
        unrolled = name.startswith(_PREFIX) and _unrolled(node, name.removeprefix(_PREFIX))
        nodes += unrolled or [node]
    return replace(graph, nodes=tuple(nodes))


def _unrolled(node: Node, name: str) -> list[Node] | None:
    if out_names(node.op) or any(value.type.device.type != "cpu" for value in node.operands):
        return None
    name, args, kwargs = _RENAMED.get(name, name), list(node.args), node.kwargs
    if name == "linalg_vector_norm" and len(args) == 3:
        args, kwargs = args[:2], {"dtype": args[2]}
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    in_place = name.endswith("_")
    if not in_place and len(node.results) != count:
        return None
    nodes = []
    for index in range(count):
        own = [arg[index] if isinstance(arg, list | tuple) else arg for arg in args]
        found = overload_taking(name, tuple(map(_is_tensor, own)))
        if found is None:
            return None
        op, keywords = found
        positional = len(own) - len(keywords)
        nodes.append(
            Node(
                op,
                tuple(own[:positional]),
                () if in_place else (node.results[index],),
                {**dict(zip(keywords, own[positional:])), **kwargs},
                node.source,
                (own[0],) if in_place else (),
            )
        )
    return nodes


def _is_tensor(arg: Any) -> bool:
    return isinstance(arg, Value) and not arg.type.number

"""Converts a `TracedGraph`, apart from its graph, to and from JSON."""

from collections.abc import Mapping
from typing import Any

import torch

from ostinato._torch.tracing import has_autocast_rule
from ostinato.export import structure
from ostinato.export.conditions import Case, Condition
from ostinato.export.errors import TraceError
from ostinato.export.fields import field, items, need
from ostinato.export.structure import LEAF, Branch, Digest, Fixed, Tree
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir import sizes
from ostinato.ir.graph import Graph
from ostinato.ir.parser import DTYPES, parse_source
from ostinato.ir.printer import show_dtype

_MAX_DEPTH = 64


def traced_to_json(traced: TracedGraph) -> dict[str, Any]:
    return {
        "arguments": [{"name": name, "value": _tree(tree)} for name, tree in traced.arguments],
        "result": _tree(traced.result),
        "state": list(traced.state),
        "philox": traced.philox,
        "exact": sorted(traced.exact),
        "example": [list(shape) for shape in traced.example],
        "cases": [list(map(_condition, case)) for case in traced.cases],
        "marked": list(traced.marked),
    }


def traced_from_json(found: Mapping[str, Any], graph: Graph, modes: dict[str, bool]) -> TracedGraph:
    """Read what `traced_to_json` wrote. `modes` replace the cases of a method that has none."""
    arguments = tuple(
        (field(each, "name", str), _read_tree(each.get("value"), 0))
        for each in items(found.get("arguments"), dict)
    )
    result = _read_tree(found.get("result"), 0)
    need(not holds_digest(result), "its result is malformed")
    return TracedGraph(
        graph,
        arguments,
        result,
        tuple(items(found.get("state"), str)),
        field(found, "philox", bool),
        frozenset(items(found.get("exact"), int)),
        tuple(tuple(items(shape, int)) for shape in items(found.get("example"), list)),
        _read_cases(found["cases"]) if "cases" in found else (_inferred_case(graph, modes),),
        tuple(items(found.get("marked", []), int)),
    )


def _condition(condition: Condition) -> dict[str, Any]:
    found = {"question": condition.question, "of": condition.operands, "answer": condition.answer}
    return found | ({"source": str(condition.source)} if condition.source else {})


def _read_cases(found: Any) -> tuple[Case, ...]:
    return tuple(tuple(map(_read_condition, items(case, dict))) for case in items(found, list))


def _read_condition(found: dict[str, Any]) -> Condition:
    need(type(found.get("answer")) in (bool, int, str), "a condition is malformed")
    source = parse_source(field(found, "source", str)) if "source" in found else None
    operands = tuple(field(found, "of", list))
    return Condition(field(found, "question", str), operands, found["answer"], source)


def _inferred_case(graph: Graph, modes: dict[str, bool]) -> Case:
    """Return the case of a file without any: its modes, and no autocast if that would matter."""
    case = [Condition("training", (name,), mode) for name, mode in modes.items()]
    types = [value.type for node in graph.nodes for value in node.results if value]
    if not any(each.dtype in (torch.bfloat16, torch.float16) for each in types):
        for device in sorted({each.device.type for each in types} & {"cpu", "cuda"}):
            if any(has_autocast_rule(node.op, device) for node in graph.nodes):
                case.append(Condition("autocast", (device,), "off"))
    return tuple(case)


def holds_digest(tree: Tree) -> bool:
    parts = (part for _, part in structure.walk(tree, ""))
    return any(isinstance(part, Fixed) and type(part.value) is Digest for part in parts)


def _tree(tree: Tree) -> Any:
    if isinstance(tree, Fixed):
        return {"constant": _constant(tree.value)}
    if not isinstance(tree, Branch):
        return "tensor"
    found = {"kind": tree.kind, "items": [_tree(child) for child in tree.children]}
    keys = {"keys": [_constant(key) for key in tree.keys], "ordered": tree.ordered}
    return found | (keys if tree.keys else {}) | ({"typed": True} if tree.typed else {})


def _read_tree(found: Any, depth: int) -> Tree:
    if found == "tensor":
        return LEAF
    need(type(found) is dict and depth < _MAX_DEPTH, "a structure is malformed")
    if "constant" in found:
        return Fixed(_read_constant(found["constant"]))
    kind = field(found, "kind", str)
    children = tuple(_read_tree(item, depth + 1) for item in field(found, "items", list))
    keys = tuple(map(_read_constant, field(found, "keys", list))) if "keys" in found else ()
    has_keys = kind in (*structure.MAPPINGS, "fields")
    need(has_keys or kind in structure.SEQUENCES, "a container is of an unknown kind")
    need(len(set(keys)) == len(keys) == len(children) * has_keys, "a container has the wrong keys")
    need(all(isinstance(k, structure.CONSTANTS) for k in keys), "a container has the wrong keys")
    return Branch(kind, children, keys, found.get("ordered") is True, found.get("typed") is True)


def _constant(value: Any) -> Any:
    """Return a constant as JSON, with a tag for infinity, NaN and whatever else JSON lacks."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) in (float, complex):
        return {type(value).__name__: repr(value)}
    if isinstance(value, torch.dtype):
        return {"dtype": show_dtype(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, Digest):
        return {"sha256": value.sha256}
    if sizes.is_symbolic(value):
        return {"size": sizes.show(value)}
    raise TraceError(
        f"an archive cannot hold {value!r}, which the trace takes or gives: "
        f"a {type(value).__name__} is no plain number or string"
    )


_READERS: dict[str, Any] = {
    "float": float,
    "complex": complex,
    "dtype": DTYPES.__getitem__,
    "device": torch.device,
    "size": sizes.parse,
    "sha256": Digest,
}


def _read_constant(found: Any) -> Any:
    if found is None or type(found) in (bool, int, str):
        return found
    need(type(found) is dict and len(found) == 1, "a constant is malformed")
    (tag,) = found
    try:
        return _READERS[tag](field(found, tag, str))
    except (KeyError, RuntimeError):
        raise ValueError("a constant is malformed") from None

"""Prints a traced graph as a Python function."""

import re
from collections.abc import Collection, Iterator

from ostinato.export import structure
from ostinato.export.structure import Branch, Fixed, Tree
from ostinato.export.traced_graph import PHILOX_INPUTS, TracedGraph
from ostinato.ir.code import Writer, expression, is_name

_IMPORTS = ("base64", "math", "torch")
_RESERVED = re.compile(r"self|aten|base64|math|torch|max|min|int|float|bool|abs|s\d+|in\d+_dim\d+")


def source_of(
    traced: TracedGraph, name: str, shadowed: Collection[str], frozen: Collection[str]
) -> str:
    """Return `def name(self, ...)`, where `self` is the traced module.

    `shadowed` has the names that the module's class takes for itself. Under Philox the function
    also takes the seed and the base offset, and also returns the new offset.
    """
    parameters = list(PHILOX_INPUTS) if traced.philox else []
    inputs = list(parameters)
    for given, tree in traced.arguments:
        parameter = given if is_name(given) else f"arg{len(parameters)}"
        while parameter in parameters or _RESERVED.fullmatch(parameter):
            parameter += "_"
        parameters.append(parameter)
        inputs += structure.paths(tree, parameter)
    inputs += [
        f"self._weights[{path!r}]" if path in frozen else _attribute_path(path, shadowed)
        for path in traced.state
    ]
    writer = Writer(traced.graph, inputs, parameters)
    lines = [*(f"{inputs[at]}.requires_grad_()" for at in traced.marked), *writer.statements()]
    outputs = iter([writer.argument(value) for value in traced.graph.outputs])
    returned = [_built(traced.result, outputs), *outputs]
    body = "".join(f"    {line}\n" for line in (*lines, f"return {', '.join(returned)}"))
    imports = "".join(f"import {each}\n" for each in _IMPORTS if f"{each}." in body + "torch.")
    header = f"def {name if is_name(name) else 'forward'}({', '.join(['self', *parameters])}):"
    return f"{imports}\naten = torch.ops.aten\n\n\n{header}\n{body}"


def _attribute_path(path: str, shadowed: Collection[str]) -> str:
    def step(part: str) -> str:
        if is_name(part) and part not in shadowed:
            return f".{part}"
        return f"[{part}]" if re.fullmatch(r"0|[1-9][0-9]*", part) else f"[{part!r}]"

    return "self" + "".join(map(step, path.split(".")))


def _built(tree: Tree, outputs: Iterator[str]) -> str:
    if isinstance(tree, Fixed):
        return expression(tree.value)
    if not isinstance(tree, Branch):
        return next(outputs)
    items = [_built(child, outputs) for child in tree.children]
    if tree.kind in structure.MAPPINGS:
        return f"{{{', '.join(f'{expression(k)}: {item}' for k, item in zip(tree.keys, items))}}}"
    if tree.kind in ("list", "size"):
        listed = f"[{', '.join(items)}]"
        return listed if tree.kind == "list" else f"torch.Size({listed})"
    return f"({', '.join(items)}{',' * (len(items) == 1)})"

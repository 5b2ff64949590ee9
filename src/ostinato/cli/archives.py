"""`ostinato inspect` and `ostinato export`."""

import argparse
import os
import textwrap
from typing import Any

from ostinato.cli.result import CommandError, CommandResult, progress
from ostinato.export.archive import read_archive
from ostinato.export.container import blaming, unsealed
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir import prims
from ostinato.ir.graph import Type
from ostinato.ir.printer import show_type
from ostinato.ir.wording import conditions
from ostinato.report.table import printable, table
from ostinato.tracing.loading import load

_LISTED = 20


def inspect(options: argparse.Namespace) -> CommandResult:
    members = unsealed(options.file)
    with blaming(options.file):
        contents, extra = read_archive(members, None)
    tensors = [
        {"name": name, "role": role, "type": show_type(Type.of(tensor))}
        for name, (role, tensor) in contents.tensors.items()
    ]
    distinct = {id(tensor): tensor for _, tensor in contents.tensors.values()}
    data: dict[str, Any] = {
        "name": contents.name,
        "bytes": os.path.getsize(options.file),
        "rng": contents.rng and str(contents.rng),
        "elements": sum(tensor.numel() for tensor in distinct.values()),
        "methods": [_method(name, p, options.graph) for name, p in contents.traced_graphs.items()],
        "tensors": tensors,
        "extra_files": {name: len(content) for name, content in extra.items()},
    }
    return CommandResult(printable(_text(data)), data)


def export(options: argparse.Namespace) -> CommandResult:
    if os.path.exists(options.onnx) and os.path.samefile(options.file, options.onnx):
        raise CommandError(f"--onnx would overwrite the archive {options.file}")
    loaded = load(options.file, map_location="cpu")
    try:
        with progress("translating to ONNX"):
            loaded.export_onnx(options.onnx, opset_version=options.opset)
    except ImportError as error:
        raise CommandError(str(error)) from error
    size = os.path.getsize(options.onnx)
    data = {"onnx": options.onnx, "bytes": size}
    return CommandResult(f"Wrote {options.onnx}, {size:,} bytes.", data)


def _method(name: str, traced: TracedGraph, with_graph: bool) -> dict[str, Any]:
    graph, names = traced.graph, traced.input_names
    given = names[: len(names) - len(traced.state)]
    found = {
        "name": name,
        "inputs": {name: show_type(value.type) for name, value in zip(given, graph.inputs)},
        "outputs": [show_type(value.type) for value in graph.outputs],
        "operators": sum(not isinstance(node.op, prims.Prim) for node in graph.nodes),
        "assumes": [text for text, _ in conditions(graph.assumptions, traced.size_names)],
        "cases": [[each.show(names) for each in case] for case in traced.cases],
    }
    return found | ({"graph": str(graph)} if with_graph else {})


def _text(data: dict[str, Any]) -> str:
    lines = [f"{data['name']}: {data['bytes']:,} bytes"]
    lines += [f"draws from {data['rng']}"] * bool(data["rng"])
    for method in data["methods"]:
        inputs = ", ".join(f"{name}: {type_}" for name, type_ in method["inputs"].items())
        lines += ["", f"{method['name']}({inputs}) -> {', '.join(method['outputs']) or 'nothing'}"]
        lines.append(f"  operators: {method['operators']:,}")
        lines += [f"  assumes {condition}" for condition in method["assumes"]]
        cases = (
            " and ".join(case[:_LISTED]) + " and more" * (len(case) > _LISTED)
            for case in method["cases"]
        )
        lines += [
            f"  {'or' if at else 'assumes'} that {case}" for at, case in enumerate(cases) if case
        ]
        lines += textwrap.indent(method.get("graph", ""), "  ").splitlines()
    tensors = data["tensors"]
    lines += ["", f"tensors: {len(tensors):,}, with {data['elements']:,} elements"]
    lines += table([(f"  {t['name']}", t["role"], t["type"]) for t in tensors[:_LISTED]], "< <9 <")
    if len(tensors) > _LISTED:
        lines.append(f"  and {len(tensors) - _LISTED:,} more, which --json lists")
    lines += [f"extra file {name}: {size:,} bytes" for name, size in data["extra_files"].items()]
    return "\n".join(lines)

"""A program with all its tensors on another device."""

from dataclasses import replace
from typing import Any

import torch

from ostinato.export.program import Program
from ostinato.ir.graph import Node, Value


def on_device(program: Program, device: torch.device) -> Program:
    """Operators stay as recorded, so one that has no kernel on `device` raises when it runs."""
    values: dict[Value, Value] = {}

    def moved(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return type(arg)(map(moved, arg))
        if isinstance(arg, Value) and arg not in values:
            type_ = arg.type if arg.type.number else replace(arg.type, device=device)
            values[arg] = replace(arg, type=type_, base=moved(arg.base))
        if isinstance(arg, Value):
            return values[arg]
        return device if isinstance(arg, torch.device) else arg

    def node(old: Node) -> Node:
        args, results, writes = moved((old.args, old.results, old.writes))
        kwargs = {name: moved(arg) for name, arg in old.kwargs.items()}
        if kwargs.get("pin_memory") and device.type != "cpu":
            kwargs["pin_memory"] = False
        return replace(old, args=args, results=results, kwargs=kwargs, writes=writes)

    graph = program.graph
    if program.philox:  # A stream keeps its seed and offset on the host.
        values.update((value, value) for value in graph.inputs[:2])
    inputs, nodes = moved(graph.inputs), tuple(map(node, graph.nodes))
    return replace(
        program, graph=replace(graph, inputs=inputs, nodes=nodes, outputs=moved(graph.outputs))
    )

"""Which values of a graph lie on the GPU, and the same graph with them somewhere else."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import torch

from ostinato.diagnostics import Unsupported
from ostinato.ir.graph import Graph, Node, Shift, Value

_NOWHERE = torch.device("meta")


def on_gpu(value: Value) -> bool:
    return value.type.device.type == "cuda"


def values_of(graph: Graph) -> Iterator[Value]:
    yield from graph.inputs
    for node in graph.nodes:
        yield from filter(None, node.results)


def holds_cuda(graph: Graph) -> bool:
    return any(map(on_gpu, values_of(graph)))


def device_of(graph: Graph) -> torch.device:
    devices = {value.type.device for value in values_of(graph) if on_gpu(value)}
    if len(devices) > 1:
        raise Unsupported("it uses more than one GPU", advice="Wrap each device's part by itself.")
    return devices.pop()


def moved(graph: Graph, device: torch.device, dtypes: Container[torch.dtype] = ()) -> Graph:
    """Return a copy of a recorded graph with `device` wherever it says CUDA.

    If `dtypes` are given, values of any other are on no device, where nothing has a kernel.
    """
    twins: dict[Value, Value] = {}

    def twin(value: Value) -> Value:
        if value not in twins:
            shifts = tuple(Shift(twin(s.index), s.step, s.limit) for s in value.shifts)
            base = value.base and twin(value.base)
            home = _NOWHERE if dtypes and value.type.dtype not in dtypes else device
            type_ = replace(value.type, device=home) if on_gpu(value) else value.type
            twins[value] = Value(type_, base, value.offset, shifts)
        return twins[value]

    def argument(arg: Any) -> Any:
        return device if isinstance(arg, torch.device) and arg.type == "cuda" else arg

    def move(node: Node) -> Node:
        node = node.with_operands(twin)
        return replace(
            node,
            args=tuple(map(argument, node.args)),
            kwargs={name: argument(arg) for name, arg in node.kwargs.items()},
            results=tuple(result and twin(result) for result in node.results),
        )

    inputs, nodes = tuple(map(twin, graph.inputs)), tuple(map(move, graph.nodes))
    return replace(graph, inputs=inputs, nodes=nodes, outputs=tuple(map(twin, graph.outputs)))

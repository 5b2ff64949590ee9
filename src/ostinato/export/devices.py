"""Moves a traced graph to another device."""

import re
from dataclasses import replace
from typing import Any

import torch

from ostinato._torch.recording import argument_names
from ostinato.export.conditions import Case, has_autocast
from ostinato.export.fields import need
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir.graph import Node, Value, substitute

aten = torch.ops.aten


def on_device(traced: TracedGraph, device: torch.device) -> TracedGraph:
    """Return `traced` with all its tensors on `device`.

    An operator that has no kernel there, and no replacement here, raises when it runs.
    """
    values: dict[Value, Value] = {}

    def moved_value(old: Value) -> Value:
        if old not in values:
            type_ = old.type if old.type.number else replace(old.type, device=device)
            values[old] = replace(old, type=type_, base=old.base and moved_value(old.base))
        return values[old]

    def moved(tree: Any) -> Any:
        return substitute(substitute(tree, moved_value), lambda _: device, torch.device)

    def node(old: Node) -> Node:
        args, kwargs, results, writes = moved((old.args, dict(old.kwargs), old.results, old.writes))
        if kwargs.get("pin_memory") and device.type != "cpu":
            kwargs["pin_memory"] = False
        new = replace(old, args=args, results=results, kwargs=kwargs, writes=writes)
        is_moved = any(value.type.device.type != device.type for value in old.operands)
        return _for_any_device(new) if is_moved and used.isdisjoint(old.results[1:]) else new

    graph = traced.graph
    used = {*graph.outputs, *(value for each in graph.nodes for value in each.operands)}
    if traced.philox:  # A stream keeps its seed and offset on the host.
        values.update((value, value) for value in graph.inputs[:2])
    inputs, nodes = moved(graph.inputs), tuple(map(node, graph.nodes))
    graph = replace(graph, inputs=inputs, nodes=nodes, outputs=moved(graph.outputs))
    return replace(traced, graph=graph, cases=tuple(_case_on(c, device) for c in traced.cases))


def _case_on(case: Case, device: torch.device) -> Case:
    """Return `case` with its autocast moved to `device`, and no condition on the default device."""
    kept = [each for each in case if each.question not in ("autocast", "default_device")]
    casts = [each for each in case if each.question == "autocast" and has_autocast(device.type)]
    casts.sort(key=lambda each: each.answer == "off")
    return (*kept, *(replace(each, operands=(device.type,)) for each in casts[:1]))


def _for_any_device(node: Node) -> Node:
    """Replace one device's attention or batch normalisation by the operator for all devices.

    Torch picks the device's kernel before a recorder sees the call. Only the first result is kept;
    the others serve that kernel's own backward.
    """
    name = str(node.op).removeprefix("aten.").removesuffix(".default")
    if name in ("cudnn_batch_norm", "miopen_batch_norm") and len(node.args) == 8:
        return replace(
            node, op=aten.native_batch_norm.default, results=(node.results[0], None, None)
        )
    if not re.fullmatch(r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?", name):
        return node
    given = dict(zip(argument_names(node.op), node.args)) | dict(node.kwargs)
    query, key, value = (given[each] for each in ("query", "key", "value"))
    need(all(isinstance(each, Value) for each in (query, key, value)), "attention is malformed")
    options: dict[str, Any] = {
        each: given[each] for each in ("dropout_p", "is_causal", "scale") if each in given
    }
    options["attn_mask"] = given.get("attn_mask") or given.get("attn_bias")
    options["enable_gqa"] = query.type.sizes[1:2] != key.type.sizes[1:2]
    op = aten.scaled_dot_product_attention.default
    return replace(node, op=op, args=(query, key, value), kwargs=options, results=node.results[:1])

"""Trims the nodes of a step with sparse gradients, so that a replay costs what the gradients do."""

import torch
from torch import Tensor

from ostinato._torch.ops import below_autograd
from ostinato.ir.graph import Node, Value
from ostinato.ir.recipe import Slot
from ostinato.record.state.overlaps import overlapping
from ostinato.record.state.rebuild import Rebuilder

aten = torch.ops.aten


def trim_sparse_updates(build: Rebuilder, slots: dict[Value, Slot]) -> None:
    """Drop the parts that autograd only inspected, and make effects of the last sparse updates.

    A graph would copy a whole table to add a few rows to it, since an exit must change nothing.
    `slots` holds each input's.
    """
    memory, nodes = build.memory, build.memory.tape.nodes
    if not (memory.sparse and memory.sparse.is_used):
        return
    needed = {value.root for value, _, _ in build.outputs}
    needed.update(value for group in overlapping(memory) for value in group)
    tables = {v for v, tensor in memory.inputs.items() if _is_whole(memory.peek(tensor), v)}
    kept: list[Node] = []
    updates: list[Node] = []
    for node in reversed(nodes):
        roots = {result.root for result in node.results if result}
        if (table := _table_of(node)) in tables and table not in needed:
            updates.append(node)
        elif not (roots and roots <= memory.sparse.inspected - needed):
            kept.append(node)
            needed.update(operand.root for operand in node.operands)
    nodes[:] = reversed(kept)
    for node in reversed(updates):
        operands = node.args[0].root, node.args[1], node.kwargs.get("alpha", 1)
        build.apply(_add_rows, *(_slot(build, slots, each) for each in operands))


def _is_whole(value: Value | None, root: Value) -> bool:
    if value is None or value.offset or value.shifts:
        return False
    return value.root is root and value.type == root.type


def _table_of(node: Node) -> Value | None:
    """Return the root to all of which `node` adds a sparse tensor, if it does that."""
    if node.op is not aten.add_.Tensor or not isinstance(node.args[1], Value):
        return None
    table, rows = node.args
    is_update = rows.type.opaque and table.type.device.type == "cpu"
    return table.root if is_update and _is_whole(table, table.root) else None


def _slot(build: Rebuilder, slots: dict[Value, Slot], operand: object) -> Slot:
    if not isinstance(operand, Value):
        return build.known(operand)
    outputs = (slot for value, slot, _ in build.outputs if value is operand)
    return slots.get(operand) or next(outputs, None) or build.output(operand, None)


def _add_rows(table: Tensor, rows: Tensor, scale: float) -> None:
    with below_autograd():
        aten.add_.Tensor(table, rows, alpha=scale)

"""Finds what could make a formula exit, so that the forward can exit in its place.

A forward that exits leaves the call to eager. Once backward has begun, that is no longer possible.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import torch

from ostinato.diagnostics import Unsupported
from ostinato.ir import prims
from ostinato.ir.graph import Node, Value, leaves

aten = torch.ops.aten

# The size of their result follows only the masks, which come after the first argument.
_SELECTIONS = (aten.index.Tensor, aten.masked_select.default)


def roots_of(values: Iterable[Value | None]) -> set[Value]:
    """Return the roots of these values, and the numbers that say where they lie in them."""
    found = set()
    for value in filter(None, values):
        found.add(value.root)
        for shift in value.shifts:
            found.add(shift.index)
    return found


def free_roots(nodes: Sequence[Node], results: Iterable[Value | None] = ()) -> set[Value]:
    """Return the roots that `nodes` and `results` use, but that the nodes do not make."""
    made = [result for node in nodes for result in node.results]
    operands = [operand for node in nodes for operand in node.operands]
    return roots_of((*results, *operands, *made)).difference(made)


def hoisted(
    nodes: Sequence[Node], grads: Collection[Value], recomputed: Collection[Value]
) -> list[Node]:
    """Return nodes for the end of the forward that exit just when a formula's `nodes` would."""
    fragile = {node: values for node in nodes if (values := _deciding(node))}
    if not fragile:
        return []
    deciding = {value for each in fragile.values() for value in each}
    free = free_roots(_needed_for(nodes, deciding), deciding)
    needed = _needed_for(nodes, (), fragile)
    used = free_roots(needed)
    if not free.isdisjoint(grads) or any(root in recomputed for root in used):
        raise Unsupported("its backward depends on values that only the backward computes")
    blanks = [_zeros(grad) for grad in grads if grad in used]
    return blanks + [replace(node, grad=False) for node in needed]


def hoisted_from_recomputation(nodes: Sequence[Node], recomputed: Collection[Value]) -> list[Node]:
    """Like `hoisted`, for checks on numbers only: others would double the forward's work."""
    needed = _needed_for(nodes, (), {node for node in nodes if node.op is prims.check})
    on_numbers = all(value.type.number for node in needed for value in node.operands)
    if not on_numbers or any(root in recomputed for root in free_roots(needed)):
        raise Unsupported(
            "code under a checkpoint reads the values of a tensor",
            advice="Move that part out of the checkpoint.",
        )
    return needed


def _deciding(node: Node) -> list[Value]:
    """Return the operands whose values can make the node exit."""
    if node.op in _SELECTIONS:
        indices = [leaf for leaf in leaves(node.args[1:]) if isinstance(leaf, Value)]
        return [index for index in indices if index.type.dtype in (torch.bool, torch.uint8)]
    if node.op is prims.check or torch.Tag.dynamic_output_shape in getattr(node.op, "tags", ()):
        return node.operands
    return []


def _needed_for(
    nodes: Sequence[Node], values: Iterable[Value], kept: Collection[Node] = ()
) -> list[Node]:
    roots, found = roots_of(values), []
    for node in reversed(nodes):
        if node in kept or not roots.isdisjoint(roots_of((*node.results, *node.writes))):
            found.append(node)
            roots |= roots_of(node.operands)
    return found[::-1]


def _zeros(value: Value) -> Node:
    options = {"dtype": value.type.dtype, "device": value.type.device}
    return Node(aten.zeros.default, (list(value.type.sizes),), (value,), options)

"""Hands back to ATen each draw whose native form is not eager's equal on this machine.

Some builds of torch take Bernoulli values from MKL, for instance. The rest still runs natively.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ostinato.cpu import random
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Value
from ostinato.passes.calls import OnCopies
from ostinato.plan.steps import Draw, Plan

aten = torch.ops.aten

_IN_PLACE = {
    prims.uniform: aten.uniform_.default,
    prims.normal: aten.normal_.default,
    prims.bernoulli: aten.bernoulli_.float,
}


def with_exact_draws(graph: Graph) -> Graph:
    """Return a functional graph with an ATen call for each draw that has no exact kernel."""
    return replace(graph, nodes=tuple(new for node in graph.nodes for new in _exact(node)))


def has_exact_draws(plan: Plan) -> bool:
    """Return whether each draw of a plan, which another process may have made, has a kernel."""
    drawn = {(step.name, step.out.type.dtype) for step in plan.steps if type(step) is Draw}
    return all(random.supports(prims.PRIMS[name], dtype) for name, dtype in drawn)


def _exact(node: Node) -> Iterator[Node]:
    is_draw = isinstance(node.op, prims.Prim) and node.op in _IN_PLACE
    if not is_draw or random.supports(node.op, node.result.type.dtype):
        yield node
        return
    blank = Value(node.result.type)
    yield Node(prims.convert, (0.0,), (blank,), source=node.source)
    yield replace(node, op=OnCopies(_IN_PLACE[node.op], ((0,),)), args=(blank, *node.args))

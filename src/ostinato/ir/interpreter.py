"""The reference interpreter of a graph: runs each node as its ATen call."""

from collections.abc import Sequence
from typing import Any

import torch

from ostinato._torch.ops import below_autograd
from ostinato._torch.schemas import negative_view
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value, leaves, substitute
from ostinato.ir.prims import Exit, Prim

Environment = dict[Value, Any]


def interpret(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """Run a graph of fixed sizes, change the inputs that it writes, and return its outputs.

    A failed check raises `Exit`; a failed call raises its own error. Autograd records nothing and
    no version counter moves.
    """
    env: Environment = dict(zip(graph.inputs, inputs, strict=True))
    with below_autograd():
        for node in graph.nodes:
            with torch.set_grad_enabled(node.grad):
                run_node(node, env)
        with torch.no_grad():
            # One write's contents may be a view of another's target.
            finals = [(env[target], env[contents].clone()) for target, contents in graph.writes]
            for tensor, final in finals:
                tensor.copy_(final)
    return [env[value] for value in graph.outputs]


def run_node(node: Node, env: Environment) -> None:
    """Run `node`, and add its results to `env`."""
    if isinstance(node.op, Prim):
        operands = substitute(node.args, lambda value: _as_operand(env[value], value.type))
        type_ = node.result.type if node.results else None
        found = node.op.reference(type_, *operands)
        if type_:
            is_view = node.op is prims.view or node.op is prims.as_pairs
            env[node.result] = found if is_view else _laid_out(found, type_)
        return
    args, kwargs = substitute((node.args, dict(node.kwargs)), env.__getitem__)
    returned = list(leaves(node.op(*args, **kwargs)))
    if node.results and len(returned) != len(node.results):
        raise Exit(f"{node.op} gives another number of results")
    for value, found in zip(node.results, returned):
        if value:
            env[value] = found if value.base else conform(found, value.type)


def conform(found: Any, expected: Type) -> Any:
    """Return a call's result in the recorded layout. Exit if its sizes or dtype differ."""
    if expected.opaque:
        return found
    actual = None if found is None else Type.of(found)
    if actual is None or (actual.dtype, actual.sizes) != (expected.dtype, expected.sizes):
        raise Exit("the size of a result depends on values, and changed")
    return found if actual == expected else _laid_out(found, expected)


def window(memory: torch.Tensor, type_: Type, offset: int = 0) -> torch.Tensor:
    """Return a view of this type that starts `offset` of its elements into `memory`."""
    start = int(memory.storage_offset()) * memory.itemsize // type_.dtype.itemsize
    if memory.dtype != type_.dtype:
        memory = memory.new_empty(0, dtype=type_.dtype).set_(memory.untyped_storage())
    found = memory.as_strided(type_.sizes, type_.strides, start + offset if type_.extent else 0)
    found = found.conj() if type_.conj != found.is_conj() else found
    return negative_view(found) if type_.neg != found.is_neg() else found


def _as_operand(operand: Any, type_: Type) -> torch.Tensor:
    return torch.tensor(operand, dtype=type_.dtype) if type_.number else operand


def _laid_out(found: torch.Tensor, type_: Type) -> Any:
    return found.item() if type_.number else type_.empty().copy_(found)

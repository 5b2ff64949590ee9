"""The reference interpreter of a graph: runs each node as its ATen call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ostinato._torch.ops import below_autograd
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value, leaves, substitute
from ostinato.ir.prims import Exit, Prim
from ostinato.ir.sizes import evaluate

Environment = dict[Value, Any]


def interpret(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """Run `graph`, change the inputs that it writes, and return its outputs.

    A failed check raises `Exit`; a failed call raises its own error. Autograd records nothing and
    no version counter moves.
    """
    bindings = bind_sizes(graph, inputs)
    env: Environment = dict(zip(graph.inputs, inputs, strict=True))
    with below_autograd():
        for node in graph.nodes:
            with torch.set_grad_enabled(node.grad):
                run_node(node, env, bindings)
        with torch.no_grad():
            # One write's contents may be a view of another's target.
            finals = [(env[target], env[contents].clone()) for target, contents in graph.writes]
            for tensor, final in finals:
                tensor.copy_(final)
    return [env[value] for value in graph.outputs]


def bind_sizes(graph: Graph, inputs: Sequence[Any]) -> dict[str, int]:
    """Return the value of each symbol that stands alone as a size of an input."""
    return {
        str(size): tensor.shape[dim]
        for value, tensor in zip(graph.inputs, inputs)
        for dim, size in enumerate(value.type.sizes)
        if getattr(size, "is_Symbol", False)
    }


def run_node(node: Node, env: Environment, bindings: dict[str, int]) -> None:
    """Run `node`, and add its results to `env`."""
    args, kwargs = _with_sizes((node.args, dict(node.kwargs)), bindings)
    types = [_concrete(r.type, bindings) if r else None for r in node.results]
    if isinstance(node.op, Prim):
        operands = substitute(args, lambda value: _as_operand(env[value], value.type))
        found = node.op.reference(types[0] if types else None, *operands)
        if types and types[0]:
            env[node.result] = found if node.op is prims.view else _laid_out(found, types[0])
        return
    args, kwargs = substitute((args, kwargs), env.__getitem__)
    returned = list(leaves(node.op(*args, **kwargs)))
    if node.results and len(returned) != len(node.results):
        raise Exit(f"{node.op} gives another number of results")
    for value, expected, found in zip(node.results, types, returned):
        if value and expected:
            env[value] = found if value.base else conform(found, expected)


def conform(found: Any, expected: Type) -> Any:
    """Return a call's result in the recorded layout. Exit if its sizes or dtype differ."""
    if expected.opaque:
        return found
    actual = None if found is None else Type.of(found)
    if actual is None or (actual.dtype, actual.sizes) != (expected.dtype, expected.sizes):
        raise Exit("the size of a result depends on values, and changed")
    return found if actual == expected else _laid_out(found, expected)


def _as_operand(operand: Any, type_: Type) -> torch.Tensor:
    return torch.tensor(operand, dtype=type_.dtype) if type_.number else operand


def _laid_out(found: torch.Tensor, type_: Type) -> Any:
    return found.item() if type_.number else type_.empty().copy_(found)


def _concrete(type_: Type, bindings: dict[str, int]) -> Type:
    if not bindings:
        return type_
    sizes, strides = _with_sizes((type_.sizes, type_.strides), bindings)
    return replace(type_, sizes=sizes, strides=strides)


def _with_sizes(tree: Any, bindings: dict[str, int]) -> Any:
    return substitute(tree, lambda leaf: evaluate(leaf, bindings), object) if bindings else tree

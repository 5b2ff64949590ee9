"""Carries tangents through operators for which torch has no forward-mode derivative."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ostinato._torch.ops import OpOverload
from ostinato._torch.schemas import is_pure
from ostinato.ir.graph import Graph, Node, Type, Value, leaves, substitute
from ostinato.ir.interpreter import run_node
from ostinato.passes.decompose import decompose
from ostinato.passes.rules import FORWARD_MODE, GENERAL


def call(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run `op`, through the primitives of its rule if `op` itself cannot carry the tangents."""
    try:
        return op(*args, **kwargs)
    except NotImplementedError:
        found = _by_rule(op, args, kwargs) if isinstance(op, OpOverload) and is_pure(op) else None
        if found is None:
            raise
        return found


def _by_rule(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    env: dict[Value, Any] = {}

    def as_input(arg: Tensor) -> Value:
        tensor = arg.contiguous()
        value = Value(Type.of(tensor))
        env[value] = tensor
        return value

    given, options = substitute((tuple(args), dict(kwargs)), as_input, Tensor)
    bare, keywords = substitute((given, options), lambda v: env[v].detach())
    primal = op(*bare, **keywords)
    returned = list(leaves(primal))
    results = [None if tensor is None else Value(Type.of(tensor)) for tensor in returned]
    places = [at for at, tensor in enumerate(returned) if _has_tangent(tensor)]
    node = Node(op, given, tuple(results), options)
    graph = Graph(tuple(env), (node,), tuple(filter(None, (results[at] for at in places))))
    graph = decompose(graph, (FORWARD_MODE, GENERAL), at_any_cost=True)
    if any(step.op is op for step in graph.nodes):
        return None
    for step in graph.nodes:
        run_node(step, env)
    for at, output in zip(places, graph.outputs):
        returned[at] = env[output]
    return returned[0] if isinstance(primal, Tensor) else tuple(returned)


def _has_tangent(result: Tensor | None) -> bool:
    return result is not None and result.is_floating_point() and result.numel() > 0

"""`OSTINATO_VERIFY=1`: compares each replay with the reference interpreter."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ostinato.diagnostics import ReplayError
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import Graph, Node
from ostinato.ir.interpreter import interpret
from ostinato.ir.prims import Exit
from ostinato.ir.printer import Printer
from ostinato.replay.compiler import Runnable, compile_graph

#: Relative to the largest element: sums are reordered, so a small result can lose all its digits.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_UNINITIALISED = ("aten.empty", "aten.new_empty", "aten.resize")


def verified(graph: Graph, program: Runnable) -> Runnable:
    """`program`, but raising `ReplayError`, with nothing changed, where it differs from `graph`."""

    def run(*inputs: Any) -> list[Any]:
        if difference := _difference(graph, program, inputs):
            node = _first_difference(graph, inputs)
            where = (
                f"\nThe first node that differs is {Printer().node(node)}\n  {node.source}"
                if node
                else ""
            )
            raise ReplayError(
                f"a replay differs from the reference interpreter: {difference}.{where}"
            )
        return program(*inputs)

    return run


def _difference(graph: Graph, program: Runnable, inputs: Sequence[Any]) -> str | None:
    expected = _observed(graph, lambda *given: interpret(graph, given), inputs)
    found = _observed(graph, program, inputs)
    if found is None:  # An exit is always safe: the call then runs eagerly.
        return None
    if expected is None:
        return "the interpreter fails where the replay does not"
    for name, value in expected.items():
        if not _agree(found[name], value):
            return name
    return None


def _observed(
    graph: Graph, run: Callable[..., Any], inputs: Sequence[Any]
) -> dict[str, Any] | None:
    """All that a run on copies gives and changes."""
    copies = [_copied(given) if isinstance(given, Tensor) else given for given in inputs]
    named = [arg for node in graph.nodes for arg in (*node.args, *node.kwargs.values())]
    generators = [torch.default_generator, *(g for g in named if isinstance(g, torch.Generator))]
    states = [generator.get_state() for generator in generators]
    try:
        seen = {f"output {at}": output for at, output in enumerate(run(*copies))}
        seen |= {f"input {at}": copy for at, copy in enumerate(copies)}
        return seen | {"the generator's state": torch.get_rng_state()}
    except (Exit, RuntimeError, IndexError, ValueError) as error:
        reraise_interrupt(error)
        return None
    finally:
        for generator, state in zip(generators, states):
            generator.set_state(state)


def _copied(tensor: Tensor) -> Tensor:
    """With the same strides and offset, in memory of its own."""
    with torch.inference_mode(tensor.is_inference()):
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return blank.set_(tensor.untyped_storage().clone(), *layout)


def _agree(found: Any, expected: Any) -> bool:
    found, expected = (torch.as_tensor(side).detach() for side in (found, expected))
    if expected.layout != torch.strided or expected.is_nested:
        return True  # Only ATen makes these, in both runs.
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(found, expected)
    tolerance = _TOLERANCES.get(expected.dtype, 1e-3)
    scale = max(float(expected.abs().nan_to_num(0, 0, 0).max()), 1e-2)
    return torch.allclose(found, expected, tolerance, tolerance * scale, equal_nan=True)


def _first_difference(graph: Graph, inputs: Sequence[Any]) -> Node | None:
    """Fusion leaves no node's result to look at, so this compiles ever shorter prefixes."""
    at = bisect.bisect_left(range(len(graph.nodes)), True, key=partial(_differs_by, graph, inputs))
    return graph.nodes[at] if at < len(graph.nodes) else None


def _differs_by(graph: Graph, inputs: Sequence[Any], last: int) -> bool:
    nodes = graph.nodes[: last + 1]
    made = [node for node in nodes if not str(node.op).startswith(_UNINITIALISED)]
    outputs = [value for node in made for value in node.results if value and not value.base]
    outputs += [value.root for node in nodes for value in node.writes]
    prefix = replace(graph, nodes=nodes, outputs=tuple(dict.fromkeys(outputs)))
    return _difference(prefix, compile_graph(prefix), inputs) is not None

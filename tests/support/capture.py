"""Records the operators of a call as a graph, for tests of the later stages."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ostinato.diagnostics import Unsupported
from ostinato.ir.graph import Graph, leaves
from ostinato.record.aliases import Memory
from ostinato.record.operators import Operators
from ostinato.record.tape import Tape


def capture(fn: Callable[..., Any], *tensors: Tensor) -> Graph:
    """The operators of one real call of `fn`, with no guards on Python's state."""
    return capture_with_inputs(fn, *tensors)[0]


def capture_with_inputs(fn: Callable[..., Any], *tensors: Tensor) -> tuple[Graph, list[Tensor]]:
    """The graph, and its inputs: `tensors`, then each other tensor that `fn` used, in that order.

    The outputs are the tensors in the nested lists and tuples that `fn` returns. `fn` really runs,
    so it changes the inputs that it writes. Numbers read from tensors are checked, not followed.
    """
    tape = Tape()
    memory = Memory(tape, known=None)
    for tensor in tensors:
        memory.value_of(tensor)
    with Operators(memory):
        returned = fn(*tensors)
    if tape.refusal:
        raise Unsupported(tape.refusal.reason, tape.refusal.source)
    outputs = [memory.value_of(leaf) for leaf in leaves(returned) if isinstance(leaf, Tensor)]
    graph = Graph(tuple(memory.inputs), tuple(tape.nodes), tuple(outputs))
    return graph, list(memory.inputs.values())

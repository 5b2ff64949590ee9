"""Records the operators of a call as a graph, for tests of the later stages."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ostinato.diagnostics import Refusal, Unsupported
from ostinato.ir.graph import Graph
from ostinato.record.recorder import Recorder


def capture(fn: Callable[..., Any], *tensors: Tensor) -> Graph:
    """The operators of one real call of `fn`, with no guards on Python's state."""
    return capture_with_inputs(fn, *tensors)[0]


def capture_with_inputs(fn: Callable[..., Any], *tensors: Tensor) -> tuple[Graph, list[Tensor]]:
    """The graph, and its inputs: `tensors`, then each other tensor that `fn` used, in that order.

    The outputs are the tensors in the nested lists and tuples that `fn` returns. `fn` really runs,
    so it changes the inputs that it writes. Numbers read from tensors are checked, not followed.
    """
    recorder = Recorder(tensors, function_mode=False)
    recorded = recorder.record(fn, *tensors)
    if isinstance(recorded, Refusal):
        raise Unsupported(recorded.reason, recorded.source)
    return recorded, list(recorder.memory.inputs.values())

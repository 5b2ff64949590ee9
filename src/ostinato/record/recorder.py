"""The part of recording that every frontend shares: one call's operators become a graph."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from ostinato.diagnostics import Refusal
from ostinato.ir.graph import Graph, Value, leaves
from ostinato.record.aliases import Memory
from ostinato.record.functions import Functions
from ostinato.record.operators import Operators
from ostinato.record.tape import Tape


class Recorder:
    """Runs one call under the dispatch mode and the function mode, and gives its graph.

    A call that cannot be recorded still runs to its end, and `tape.refusal` says why.
    """

    def __init__(
        self,
        inputs: Iterable[Tensor] = (),
        function_mode: bool = True,
        operators: Operators | None = None,
    ) -> None:
        """`inputs` become the graph's first inputs. Other tensors follow as the call uses them."""
        self.operators = operators or Operators(Memory(Tape()))
        self.memory, self.tape = self.operators.memory, self.operators.tape
        self.functions = Functions(self.operators)
        self._function_mode = function_mode
        with self.tape.working():
            for tensor in inputs:
                self.memory.value_of(tensor)

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Return `fn(*args)`, and put its operators on the tape."""
        with self.operators, self.functions if self._function_mode else contextlib.nullcontext():
            return fn(*args)

    def graph(self, outputs: Iterable[Value]) -> Graph:
        """Return the graph of all that has been recorded, with these outputs."""
        return Graph(tuple(self.memory.inputs), tuple(self.tape.nodes), tuple(outputs))

    def record(self, fn: Callable[..., Any], *args: Any) -> Graph | Refusal:
        """Call `fn`, and return a graph whose outputs are the tensors in its nested result."""
        returned = self.call(fn, *args)
        with self.tape.working():
            outputs = [self.memory.value_of(x) for x in leaves(returned) if isinstance(x, Tensor)]
        return self.tape.refusal or self.graph(outputs)

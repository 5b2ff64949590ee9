"""One graph, run at whatever sizes its inputs have."""

from collections.abc import Callable
from typing import Any

from ostinato.ir.graph import Graph
from ostinato.ir.sizer import Sizer, Sizes
from ostinato.ir.specialise import Signature, specialise
from ostinato.replay.compiler import Runnable, compile_graph


class GeneralProgram:
    """From the inputs to the outputs. Raises `Unfit` for sizes that the graph is not valid for."""

    def __init__(self, graph: Graph, recompiled: Callable[[], None] = lambda: None) -> None:
        self.graph = graph
        self._recompiled = recompiled
        self._sizer = Sizer(Signature(tuple(v.type for v in graph.inputs), graph.assumptions))
        self._programs: dict[Sizes, Runnable] = {}

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.at(self._sizer(*inputs))(*inputs)

    def at(self, sizes: Sizes) -> Runnable:
        if sizes not in self._programs:
            if self._programs:
                self._recompiled()
            self._programs[sizes] = compile_graph(specialise(self.graph, sizes.bindings))
        return self._programs[sizes]

    def explain(self) -> str:
        return ""

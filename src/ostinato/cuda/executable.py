"""The executable of a graph with CUDA tensors."""

import functools
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ostinato._torch.ops import below_autograd
from ostinato._torch.recording import unseen_by_function_modes
from ostinato._torch.schemas import aten_name
from ostinato.cuda import kernels, printer, tiles
from ostinato.cuda.capture import Capture, Runnable, save_all
from ostinato.cuda.devices import device_of, moved, on_gpu
from ostinato.cuda.driver import Driver
from ostinato.cuda.planning import Planned, plan_part
from ostinato.cuda.split import Part, Side, blocking, split
from ostinato.cuda.trial import Trial, unspecified
from ostinato.diagnostics import Refusal, refusal_for
from ostinato.ir.graph import Graph
from ostinato.ir.interpreter import interpret
from ostinato.ir.prims import Exit
from ostinato.ir.ranges import without_ranges
from ostinato.plan import make_plan
from ostinato.plan.steps import Loop
from ostinato.runtime.executable import Executable
from ostinato.runtime.plans import compile_for_cpu, compile_plan
from ostinato.runtime.plans.copies import private_copy

_REPORT = "Please report this as a bug."


def plan_graph(graph: Graph) -> Planned:
    """Split and plan a graph. This needs no GPU."""
    graph = replace(graph, nodes=tuple(map(blocking, graph.nodes)))
    parts = split(graph)
    chosen = {index: part for index, part in enumerate(parts) if part.side is Side.GPU}
    return Planned(graph, parts, {index: plan_part(p) for index, p in chosen.items()})


class CudaExecutable(Executable):
    """Runs a graph as CUDA graphs, which it captures at the first call.

    That capture uses every input where it lies. An input that later turns up elsewhere is an
    argument: from then on it is copied into a static buffer, in a new capture.
    """

    def __init__(self, graph: Graph, driver: Driver | None = None) -> None:
        self.captures = 0
        self._driver = driver or Driver(device_of(graph))
        self.planned = plan_graph(without_ranges(graph))
        for plan in self.planned.plans.values():
            for step in plan.steps:
                if isinstance(step, Loop):
                    kernels.load(tiles.write(step.kernel).text)
        self._others = {
            index: compile_for_cpu(part.graph) if part.side is Side.HOST else self._crossing(part)
            for index, part in enumerate(self.planned.parts)
            if part.side is not Side.GPU
        }
        self._reference = moved(self.planned.graph, self._driver.device)
        # An empty plan still checks the types of its inputs, and natively.
        self._check_types = compile_plan(make_plan(Graph(self._reference.inputs, (), ())))
        self._capture: Capture | None = None
        self._copied: set[int] = set()
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> list[Any]:
        if self.refusal:
            raise Exit(self.refusal.reason)
        self._check_types(*inputs)
        if not self._lock.acquire(blocking=False):
            raise Exit("another call is using its static buffers")
        try:
            with (
                self._driver.running(),
                below_autograd(),
                torch.no_grad(),
                unseen_by_function_modes(),
            ):
                moved_inputs = self._capture.moved(inputs) if self._capture else ()
                if self._capture and not moved_inputs:
                    return self._capture(inputs)
                self._copied.update(moved_inputs)
                return self._capture_and_replay(inputs)
        finally:
            self._lock.release()

    @property
    def bytes_held(self) -> int:
        on_host = sum(
            each.bytes_held for each in self._others.values() if isinstance(each, Executable)
        )
        return on_host + (capture.bytes_held if (capture := self._capture) else 0)

    def explain(self) -> str:
        plan = self._capture.plan if self._capture else self.planned.capture_plan(self._copied)
        return printer.show(self.planned, plan)

    def _crossing(self, part: Part) -> Runnable:
        graph = moved(part.graph, self._driver.device)
        if aten_name(part.graph.nodes[-1].op):
            return lambda *inputs: interpret(graph, inputs)
        # A custom operator might keep an operand, which must then not be a static buffer.
        written = part.graph.written_roots()
        private = [on_gpu(value) and value not in written for value in part.graph.inputs]
        return lambda *inputs: interpret(
            graph, [private_copy(x) if copy else x for x, copy in zip(inputs, private)]
        )

    def _capture_and_replay(self, inputs: Sequence[Any]) -> list[Any]:
        self._capture = None  # Its memory is free for the next.
        reference = functools.partial(interpret, self._reference)
        save = functools.partial(save_all, self.planned, self._driver)
        trial = Trial(reference, save, inputs, unspecified(self.planned.graph))
        try:
            capture = Capture(self.planned, self._others, self._driver, inputs, self._copied)
            outputs = trial.replay(capture)
        except Exit:
            outputs = None
        except Exception as error:
            self.refusal = refusal_for(error, "capturing it as a CUDA graph")
            raise Exit(self.refusal.reason) from error
        if outputs is None:
            reason = "its first replay as a CUDA graph differed from PyTorch's own operators"
            self.refusal = Refusal(reason, advice=_REPORT)
            raise Exit(reason)
        self._capture = capture
        self.captures += 1
        return outputs

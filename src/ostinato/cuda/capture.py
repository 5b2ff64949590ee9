"""One capture of a planned graph: its static buffers, its CUDA graphs, and a replay of them."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from ostinato._torch.cuda import distinct
from ostinato.cuda.buffers import Saved, copy_across, span
from ostinato.cuda.devices import on_gpu
from ostinato.cuda.driver import Driver
from ostinato.cuda.planning import CaptureStage, Planned
from ostinato.cuda.statics import StaticPlan
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import Value
from ostinato.ir.interpreter import window
from ostinato.ir.prims import Exit
from ostinato.plan.steps import Call, Step
from ostinato.runtime.executable import bytes_in

Runnable = Callable[..., list[Any]]
Values = dict[Value, Any]


def save_all(planned: Planned, driver: Driver, inputs: Sequence[Any]) -> Saved:
    """Save every input and generator that a run can change."""
    stages, roots = planned.capture_plan().stages, planned.graph.inputs
    written = {root for stage in stages for root in stage.writes}
    generators = distinct(generator for stage in stages for generator in stage.generators)
    tensors = [tensor for root, tensor in zip(roots, inputs) if root in written]
    return Saved(tensors, _generators(generators, driver))


def _generators(named: Iterable[Any], driver: Driver) -> list[torch.Generator]:
    defaults = {"cpu": torch.default_generator, "cuda": driver.generator}
    return [defaults[g.type] if isinstance(g, torch.device) else g for g in named]


class Capture:
    """The CUDA graphs and static buffers of a planned graph. Calling it replays them.

    `__init__` warms up and captures, and changes nothing. `copied` is as in `CapturePlan`, and
    `others` runs each part that is not the GPU's. The capture keeps the inputs that it uses in
    place, so no other tensor can come to lie at one of their addresses.
    """

    def __init__(
        self,
        planned: Planned,
        others: Mapping[int, Runnable],
        driver: Driver,
        inputs: Sequence[Any],
        copied: Collection[int],
    ) -> None:
        self._planned, self._others, self._driver = planned, others, driver
        self._graph, device = planned.graph, driver.device
        self.plan = planned.capture_plan(copied)
        roots = self._graph.inputs
        self._addresses = {index: inputs[index].data_ptr() for index in self.plan.in_place}
        self._memory = {roots[index]: inputs[index].detach() for index in self.plan.in_place}
        given = [value for part in planned.parts for value in part.graph.outputs if on_gpu(value)]
        for value in (*(roots[index] for index in self.plan.copied), *given):
            self._memory[value] = value.type.empty(device)
        self._copy_targets = [span(self._memory[roots[index]]) for index in self.plan.copied]
        size = max((plan.arena_bytes for plan in planned.plans.values()), default=0)
        arena = torch.empty(size, dtype=torch.uint8, device=device)
        #: The bytes of its arena and its static buffers.
        self.bytes_held = bytes_in(arena, self._copy_targets, [self._memory[v] for v in given])
        self._flag = torch.zeros(1, dtype=torch.int32, device=device)
        self._statics = {
            index: StaticPlan(planned.parts[index], plan, self._memory, arena, self._flag, driver)
            for index, plan in planned.plans.items()
        }
        with driver.aside():
            self.plan = planned.capture_plan(copied, self._warm_up(inputs))
            self._actions = [self._capture(stage) for stage in self.plan.stages]

    def moved(self, inputs: Sequence[Any]) -> list[int]:
        """Return the indices of the inputs that no longer lie where the capture uses them."""
        return [i for i, address in self._addresses.items() if inputs[i].data_ptr() != address]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        plan, roots = self.plan, self._graph.inputs
        generators = _generators(plan.saved_generators, self._driver)
        saved = Saved([inputs[i] for i in plan.saved], generators)
        values = self._begin(inputs)
        for at, (stage, action) in enumerate(zip(plan.stages, self._actions)):
            try:
                self._run(stage, action, values)
            except BaseException as error:
                if at > plan.last_exit:
                    raise
                saved.restore()
                reraise_interrupt(error)
                raise error if isinstance(error, Exit) else Exit(str(error)) from None
        changed = [self._memory[roots[index]] for index in plan.copied_back]
        copy_across([inputs[index] for index in plan.copied_back], changed)
        return self._outputs(values, inputs)

    def _begin(self, inputs: Sequence[Any]) -> Values:
        copy_across(self._copy_targets, [span(inputs[index]) for index in self.plan.copied])
        return dict(zip(self._graph.inputs, inputs)) | self._memory

    def _run(self, stage: CaptureStage, action: Callable[[], None] | None, values: Values) -> None:
        if stage.segment is None:
            self._run_part(stage.part, values)
            return
        if stage.segment.steps.start == 0:
            self._statics[stage.part].staging.upload(values)
        assert action
        action()
        if stage.segment.checks and self._flag.item():
            self._flag.zero_()
            raise Exit("a check failed on the GPU")

    def _run_part(self, index: int, values: Values) -> None:
        graph = self._planned.parts[index].graph
        results = self._others[index](*[values[value] for value in graph.inputs])
        for value, result in zip(graph.outputs, results):
            if value in self._memory:
                span(self._memory[value]).copy_(span(result))
            else:
                values[value] = result

    def _outputs(self, values: Values, inputs: Sequence[Any]) -> list[Any]:
        """Return the outputs, copied out of the static buffers that the next replay overwrites."""
        values.update(zip(self._graph.inputs, inputs))
        given = set(self._graph.inputs)
        roots = {value.root: None for value in self._graph.outputs}
        static = [root for root in roots if root in self._memory and root not in given]
        values.update((root, root.type.empty(self._driver.device)) for root in static)
        copy_across(*([span(of[root]) for root in static] for of in (values, self._memory)))
        found = []
        for value in self._graph.outputs:
            whole = values[value.root]
            is_new = value.type.number or not (value.base or value in given)
            found.append(whole if is_new else window(whole, value.type, value.offset))
            given.add(value)
        return found

    def _warm_up(self, inputs: Sequence[Any]) -> set[Step]:
        """Run once and undo it, to ready libraries and kernels. Return the calls that wait."""
        waiting: set[Step] = set()

        def one_by_one(part: int, steps: range) -> None:
            for at in steps:
                step = self._planned.plans[part].steps[at]
                run = functools.partial(self._statics[part].run, [at])
                if not isinstance(step, Call):
                    run()
                elif self._driver.waits(run):
                    waiting.add(step)

        saved = save_all(self._planned, self._driver, inputs)
        try:
            values = self._begin(inputs)
            for stage in self.plan.stages:
                steps = stage.segment.steps if stage.segment else range(0)
                self._run(stage, functools.partial(one_by_one, stage.part, steps), values)
        finally:
            saved.restore()
        return waiting

    def _capture(self, stage: CaptureStage) -> Callable[[], None] | None:
        if stage.segment is None:
            return None
        static, steps = self._statics[stage.part], stage.segment.steps
        if stage.segment.split:
            return static.uncaptured(steps.start)
        own = [g for g in stage.generators if isinstance(g, torch.Generator)]
        return self._driver.capture(functools.partial(static.run, steps), own)

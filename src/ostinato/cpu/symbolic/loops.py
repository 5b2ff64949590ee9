"""Loop nests some of whose sizes and strides are parameters."""

import math
from dataclasses import replace
from typing import Any

from ostinato.cpu.builder import Module
from ostinato.cpu.loops.abi import KernelInfo, kernel_function
from ostinato.cpu.loops.dataflow import analyse
from ostinato.cpu.loops.nest import Nest, scratch_offsets
from ostinato.cpu.loops.reductions import MAX_FLOAT32_CHAIN
from ostinato.cpu.loops.schedule import (
    MIN_TASKS,
    TASK_COST,
    LoopSchedule,
    choose_schedule,
    native_lanes,
)
from ostinato.cpu.sharing import symbolic_tasks
from ostinato.cpu.symbolic.parameters import Parameter, Parameters, at_typical
from ostinato.cpu.target import Target
from ostinato.plan.pending import weight_of
from ostinato.plan.steps import Kernel


def choose(kernel: Kernel, least_sizes: tuple[int, ...], target: Target) -> LoopSchedule:
    """Return the schedule for typical sizes, less what only a fixed or a large size allows."""
    tuned = at_typical(kernel)
    flow, schedule = choose_schedule(tuned, target)
    varies = [isinstance(size, Parameter) for size in kernel.sizes]
    if schedule.transposed and varies[schedule.reduced[0]]:
        long = tuple(1 << 16 if v else size for v, size in zip(varies, tuned.sizes))
        flow, schedule = choose_schedule(replace(tuned, sizes=long), target)
    vector = schedule.vector
    if vector is not None and varies[vector] and least_sizes[vector] < schedule.count:
        schedule = replace(schedule, count=min(schedule.count, native_lanes(flow, target)))
    if schedule.kept and not kernel.ordered:
        shared = max(schedule.kept, key=lambda dim: min(schedule.steps(dim), 2 * MIN_TASKS))
        schedule = replace(schedule, shared=shared)
    return replace(schedule, sizes=kernel.sizes, tasks=1)


def may_be_short(kernel: Kernel, schedule: LoopSchedule, least_sizes: tuple[int, ...]) -> bool:
    """Return whether a vector loop with no scalar remainder could be shorter than a vector."""
    if schedule.vector is None or kernel.in_place or kernel.ordered:
        return False
    return least_sizes[schedule.vector] < schedule.count


def count_tasks(kernel: Kernel, schedule: LoopSchedule) -> Any:
    """Return the number of tasks for a kernel whose sizes are still polynomials."""
    work = math.prod(kernel.sizes) * sum(weight_of(op.name) for op in kernel.ops)
    each = MIN_TASKS * TASK_COST * schedule.count // 2
    return 1 if schedule.shared is None else symbolic_tasks(work, each)


def generate(
    module: Module, kernel: Kernel, schedule: LoopSchedule, short: bool, operands: int
) -> KernelInfo:
    """Emit a loop kernel. If `short`, it has a scalar copy for loops shorter than one vector."""
    typical, varies = at_typical(kernel), [isinstance(size, Parameter) for size in kernel.sizes]
    with kernel_function(module, "loop") as b:
        parameters = Parameters(b, operands)
        kernel = parameters.within(kernel)

        def emit(schedule: LoopSchedule) -> int:
            flow = analyse(replace(kernel, reduced=tuple(sorted(schedule.reduced))))
            schedule = replace(schedule, sizes=kernel.sizes)
            nest = Nest(b, flow, schedule)
            nest.tasks = parameters.tasks
            nest.emit()
            return scratch_offsets(flow, schedule)[1]

        scratch = 0
        if short and schedule.vector is not None:
            with b.when(b.value(kernel.sizes[schedule.vector]) < schedule.count):
                scratch = emit(replace(schedule, vector=None, count=1, transposed=()))
                b.ret(0)
        if len(analyse(typical).passes) > 1 and any(varies[dim] for dim in schedule.reduced):
            # A row that is known to be short is kept between passes, and summed in float32.
            steps = map(replace(schedule, sizes=kernel.sizes).steps, schedule.reduced)
            with b.when(math.prod(steps) <= MAX_FLOAT32_CHAIN):
                scratch = max(scratch, emit(replace(schedule, bound=MAX_FLOAT32_CHAIN)))
                b.ret(0)
        scratch = max(scratch, emit(schedule))
    return KernelInfo("loop", scratch=scratch)

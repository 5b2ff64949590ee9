"""Loop nests some of whose sizes and strides are parameters."""

import math
from dataclasses import replace
from typing import Any

from ostinato.cpu.builder import Builder, Module, Value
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
from ostinato.cpu.loops.transpose import RUN_BYTES
from ostinato.cpu.sharing import symbolic_tasks
from ostinato.cpu.symbolic.parameters import Parameter, Parameters, at_typical
from ostinato.cpu.target import Target
from ostinato.plan.pending import weight_of
from ostinato.plan.steps import Kernel

# The longest row that is transposed, so that each lane has one of its own.
_TRANSPOSED_ROW = 64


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
    return _for_any_size(kernel, schedule)


def _for_any_size(kernel: Kernel, schedule: LoopSchedule) -> LoopSchedule:
    if schedule.kept and not kernel.ordered:
        shared = max(schedule.kept, key=lambda dim: min(schedule.steps(dim), 2 * MIN_TASKS))
        schedule = replace(schedule, shared=shared)
    return replace(schedule, sizes=kernel.sizes, tasks=1)


def _for_short_rows(kernel: Kernel, schedule: LoopSchedule, target: Target) -> list[LoopSchedule]:
    """Return schedules for rows up to some length, if several passes run over a symbolic one.

    Such a row is kept between the passes, and summed in float32.
    """
    varies = [isinstance(kernel.sizes[dim], Parameter) for dim in kernel.reduced]
    if not any(varies) or len(analyse(tuned := at_typical(kernel)).passes) < 2:
        return []
    sizes = [_TRANSPOSED_ROW // 2 if d in kernel.reduced else n for d, n in enumerate(tuned.sizes)]
    found, across = [], choose_schedule(replace(tuned, sizes=tuple(sizes)), target)[1]
    if across.transposed:
        found.append(replace(_for_any_size(kernel, across), bound=_TRANSPOSED_ROW))
    # Two registers at a time hide the wait for each other, unless short rows need this schedule.
    is_wide = found and schedule.vector in kernel.reduced
    count = max(schedule.count, 2 * across.count) if is_wide else schedule.count
    return [*found, replace(schedule, count=count, bound=MAX_FLOAT32_CHAIN)]


def _fits(b: Builder, schedule: LoopSchedule) -> Value:
    """Return whether a schedule for short rows, whose sizes are loaded, suits them."""
    chain = b.value(math.prod(map(schedule.steps, schedule.reduced)))
    fits = (chain <= schedule.bound) & (chain >= (RUN_BYTES // 4 if schedule.transposed else 0))
    if schedule.vector is None:
        return fits
    return fits & (b.value(schedule.sizes[schedule.vector]) >= schedule.count)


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
    bounded = _for_short_rows(kernel, schedule, module.target)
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
        for each in bounded:
            with b.when(_fits(b, replace(each, sizes=kernel.sizes))):
                scratch = max(scratch, emit(each))
                b.ret(0)
        if short and schedule.vector is not None:
            with b.when(b.value(kernel.sizes[schedule.vector]) < schedule.count):
                scalar = replace(schedule, vector=None, count=1, transposed=())
                scratch = max(scratch, emit(scalar))
                b.ret(0)
        scratch = max(scratch, emit(schedule))
    return KernelInfo("loop", scratch=scratch)

"""Chooses how a kernel's loops run: which one fills vectors, how wide, and what threads share."""

import math
from dataclasses import dataclass, replace

import torch

from ostinato.cpu import philox
from ostinato.cpu.builder import f32, f64
from ostinato.cpu.loops.dataflow import REDUCTIONS, STORES, Dataflow
from ostinato.cpu.loops.memory import MAX_SHUFFLED_STRIDE, padded
from ostinato.cpu.target import Target
from ostinato.plan.stages import weight_of
from ostinato.plan.steps import Access, Op

# Costs are in vector instructions. A task is worth a few microseconds of them at the least, and
# a kernel wakes other threads only if it has several tasks' worth.
TASK_COST = 20_000
MIN_TASKS, MAX_TASKS = 4, 64
HORIZONTAL_COST = 10
# A sum waits for the one before it, so a light loop gains from running several registers wide.
WIDENED_WEIGHT = 48
MAX_WIDENING = 4
# Past this many additions in a row, float32 sums are kept in float64.
MAX_FLOAT32_CHAIN = 128


@dataclass(frozen=True, slots=True)
class Layout:
    """Loop `vector`, if any, takes `count` elements at a step; `reduced` loops are inside `kept`.

    Each task takes a part of loop `shared`. With `any_size`, the one loop's size is an operand.
    """

    sizes: tuple[int, ...]
    kept: tuple[int, ...]
    reduced: tuple[int, ...]
    vector: int | None = None
    count: int = 1
    shared: int | None = None
    tasks: int = 1
    any_size: bool = False

    def steps(self, dim: int) -> int:
        return -(-self.sizes[dim] // self.count) if dim == self.vector else self.sizes[dim]

    @property
    def chain(self) -> int:
        """The steps in one pass."""
        return math.prod(map(self.steps, self.reduced))


def choose_layout(flow: Dataflow, target: Target) -> Layout:
    kernel = flow.kernel
    kept = tuple(dim for dim in range(len(kernel.sizes)) if dim not in kernel.reduced)
    scalar = Layout(kernel.sizes, kept, kernel.reduced)
    lanes = native_lanes(flow, target)
    options = [
        replace(
            scalar,
            reduced=tuple(sorted(kernel.reduced, key=lambda other: other == dim)),
            vector=dim,
            count=min(lanes, kernel.sizes[dim]),
        )
        for dim in reversed(range(len(kernel.sizes)))
        if _may_vectorise(flow, dim)
    ]
    cost, layout = min(((_cost(flow, o), o) for o in (*options, scalar)), key=lambda pair: pair[0])
    return _shared(flow, _widened(flow, layout), cost)


def native_lanes(flow: Dataflow, target: Target) -> int:
    varying = {op.dtype for op, dims in zip(flow.kernel.ops, flow.dims) if dims}
    return target.lanes(f32 if torch.float32 in varying or varying == {torch.bool} else f64)


def task_count(cost: float, steps: int) -> int:
    tasks = int(cost // TASK_COST)
    return min(tasks, MAX_TASKS, steps) if tasks >= MIN_TASKS else 1


def _may_vectorise(flow: Dataflow, dim: int) -> bool:
    """Stores that can collide keep their order only if the lanes of the last loop never do."""
    kernel = flow.kernel
    if not kernel.ordered:
        return True
    return dim == len(kernel.sizes) - 1 and all(
        op.detail.strides[dim] and not any(dim in flow.dims[index] for index in op.args[1:])
        for op in kernel.ops
        if op.name in STORES
    )


def _cost(flow: Dataflow, layout: Layout) -> float:
    order = (*layout.kept, *layout.reduced)
    runs, count = {}, 1
    for dim in order:
        runs[dim] = count = count * layout.steps(dim)
    rows = runs[layout.kept[-1]] if layout.kept else 1
    total = float(count)
    for op, dims in zip(flow.kernel.ops, flow.dims):
        if op.name in REDUCTIONS:
            total += 2 * count + rows * HORIZONTAL_COST * (layout.vector in layout.reduced)
        else:
            each = _vector_cost(flow, op, layout) if layout.vector in dims else weight_of(op.name)
            total += each * max((runs[dim] for dim in dims), default=1)
    return total


def _vector_cost(flow: Dataflow, op: Op, layout: Layout) -> float:
    if op.name in philox.NAMES and not flow.counts_up(op.args[2], layout.vector):
        return philox.SCATTERED_COST * weight_of(op.name)
    if not isinstance(op.detail, Access):
        return weight_of(op.name)
    assert layout.vector is not None
    stride = op.detail.strides[layout.vector]
    if op.name == "load" and any(layout.vector in flow.dims[index] for index in op.args):
        return 3 * layout.count
    if stride == 1:
        return 1 if padded(layout.count) == layout.count else 3
    if op.name == "load" and abs(stride) <= MAX_SHUFFLED_STRIDE:
        return 2 * abs(stride) + 1
    return 2 * layout.count


def _widened(flow: Dataflow, layout: Layout) -> Layout:
    ops, dim = flow.kernel.ops, layout.vector
    if dim is None or layout.chain < 16 or not any(op.name in REDUCTIONS for op in ops):
        return layout
    varying = [op for op, dims in zip(ops, flow.dims) if dim in dims and dims & {*layout.reduced}]
    weight = sum(_vector_cost(flow, op, layout) for op in varying) + 1
    size, factor = layout.sizes[dim], MAX_WIDENING
    while factor > 1:
        count = layout.count * factor
        if weight * factor <= WIDENED_WEIGHT and (size % count == 0 or size >= 4 * count):
            return replace(layout, count=count)
        factor //= 2
    return layout


def _shared(flow: Dataflow, layout: Layout, cost: float) -> Layout:
    if flow.kernel.ordered or not layout.kept:
        return layout
    # The outermost loop that divides evenly enough, so that each task has long runs of memory.
    dim = max(layout.kept, key=lambda dim: min(layout.steps(dim), 2 * MIN_TASKS))
    tasks = task_count(cost, layout.steps(dim))
    return replace(layout, shared=dim, tasks=tasks) if tasks > 1 else layout

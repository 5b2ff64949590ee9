"""Chooses how a kernel's loops run: which one fills vectors, how wide, and what threads share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ostinato.cpu import philox
from ostinato.cpu.loops.dataflow import REDUCTIONS, STORES, Dataflow, analyse
from ostinato.cpu.loops.transpose import RUN_BYTES
from ostinato.cpu.loops.vector_access import MAX_SHUFFLED_STRIDE, padded
from ostinato.cpu.target import Target
from ostinato.plan.pending import weight_of
from ostinato.plan.steps import Access, Kernel, Op

# Costs are in vector instructions. A task is worth a few microseconds of them at the least, and
# a kernel wakes other threads only if it has several tasks' worth.
TASK_COST = 20_000
MIN_TASKS, MAX_TASKS = 4, 64
# To combine a reduction's lanes takes about this many of its steps, and the next pass must wait.
HORIZONTAL_STEPS, WAITING_COST = 5, 30
_STEP_COSTS = {"sum": 2, "amax": 4, "amin": 4, "argmax": 10, "argmin": 10}
# The costs to transpose a vector and to call the routine that does so; and the most bytes at once.
TRANSPOSE_COST, CALL_COST = 7, 12
MAX_TRANSPOSED_BYTES = 16 << 10
CACHED_ELEMENTS = 1 << 13
# The cost to start an inner loop, and to work out its addresses.
LOOP_COST = 2
# A sum waits for the one before it, so a light loop gains from running several registers wide.
WIDENED_WEIGHT = 48
MAX_WIDENING = 4
# So does one whose work is a longer chain than the processor can overlap with the next step's.
LONG_CHAIN = 16
# Up to this weight, four registers' worth of it still fit in the registers.
LIGHT_BODY = 40
# A symbolic chain counts as so long that sums use float64, indices int64, and no row is kept.
_SYMBOLIC_CHAIN = 1 << 31


@dataclass(frozen=True, slots=True)
class LoopSchedule:
    """How a kernel's loops run. The `reduced` loops lie inside the `kept` ones.

    Loop `vector`, if any, takes `count` elements at a step. Each task takes a part of loop
    `shared`. With `any_length`, the one loop's size is an operand. The `transposed` lines are
    accesses that go through a transposed copy of their rows.
    """

    sizes: tuple[int, ...]
    kept: tuple[int, ...]
    reduced: tuple[int, ...]
    vector: int | None = None
    count: int = 1
    shared: int | None = None
    tasks: int = 1
    any_length: bool = False
    transposed: tuple[int, ...] = ()
    #: The most that `chain` can be, if a reduced size is symbolic.
    bound: int = _SYMBOLIC_CHAIN

    def steps(self, dim: int) -> int:
        size = self.sizes[dim]
        return (size + (self.count - 1)) // self.count if dim == self.vector else size

    @property
    def chain(self) -> int:
        """The number of steps in one pass through the reduced loops."""
        is_fixed = all(isinstance(self.sizes[dim], int) for dim in self.reduced)
        return math.prod(map(self.steps, self.reduced)) if is_fixed else self.bound


def choose_schedule(
    kernel: Kernel, target: Target, any_length: bool = False
) -> tuple[Dataflow, LoopSchedule]:
    """Return the cheapest schedule. One that transposes rows counts their loop as reduced."""
    flow = analyse(kernel)
    lanes = native_lanes(flow, target)
    options = [(flow, schedule) for schedule in _plain(flow, lanes)]
    if len(kernel.sizes) > 1 and len(kernel.reduced) <= 1 and not kernel.ordered:
        rows = analyse(replace(kernel, reduced=kernel.reduced or (len(kernel.sizes) - 1,)))
        options += [(rows, schedule) for schedule in _transposing(rows, lanes)]
    if not kernel.ordered:
        options += [(f, other) for f, schedule in options for other in _reordered(schedule)]
    cost, flow, schedule = min(((_cost(*o), *o) for o in options), key=lambda triple: triple[0])
    return flow, _shared(flow, _widened(flow, replace(schedule, any_length=any_length)), cost)


def _scalar(kernel: Kernel) -> LoopSchedule:
    kept = tuple(dim for dim in range(len(kernel.sizes)) if dim not in kernel.reduced)
    return LoopSchedule(kernel.sizes, kept, kernel.reduced)


def _plain(flow: Dataflow, lanes: int) -> Iterator[LoopSchedule]:
    scalar = _scalar(flow.kernel)
    for dim, size in reversed(list(enumerate(scalar.sizes))):
        if _may_vectorise(flow, dim):
            reduced = tuple(sorted(scalar.reduced, key=dim.__eq__))
            yield replace(scalar, reduced=reduced, vector=dim, count=min(lanes, size))
    yield scalar


def _reordered(schedule: LoopSchedule) -> Iterator[LoopSchedule]:
    """Yield schedules with a loop moved inside the vector loop, so that fewer loads repeat.

    The cache must hold all that the two loops cover, as they no longer walk it in order.
    """
    kept, vector = schedule.kept, schedule.vector
    for at, dim in enumerate(kept[: kept.index(vector)] if vector in kept else ()):
        if math.prod(schedule.sizes[d] for d in (*kept[at:], *schedule.reduced)) <= CACHED_ELEMENTS:
            yield replace(schedule, kept=(*kept[:at], *kept[at + 1 :], dim))


def _transposing(flow: Dataflow, lanes: int) -> Iterator[LoopSchedule]:
    scalar, ops = _scalar(flow.kernel), flow.kernel.ops
    (along,) = scalar.reduced
    length = scalar.sizes[along]
    rows = [
        line
        for line, op in enumerate(ops)
        if op.name in ("load", "store")
        and not op.detail.terms
        and op.detail.strides[along] == 1
        and op.dtype.itemsize >= 4
        and length * op.dtype.itemsize >= RUN_BYTES
    ]
    for dim in reversed(scalar.kept):
        transposed = tuple(line for line in rows if ops[line].detail.strides[dim] not in (0, 1))
        size = sum(lanes * length * ops[line].dtype.itemsize for line in transposed)
        if 0 < size <= MAX_TRANSPOSED_BYTES and scalar.sizes[dim] >= lanes >= RUN_BYTES // 4:
            yield replace(scalar, vector=dim, count=lanes, transposed=transposed)


def native_lanes(flow: Dataflow, target: Target) -> int:
    varying = {op.dtype for op, dims in zip(flow.kernel.ops, flow.dims) if dims}
    sizes = {dtype.itemsize for dtype in varying - {torch.bool}} or {4 if varying else 8}
    # Beside narrower elements, those of eight bytes take two registers.
    size = 8 if sizes == {8} else min(max(sizes), 4)
    if size < 4:  # So many lanes pay only if they lie side by side.
        strides = [op.detail.strides for op in flow.kernel.ops if type(op.detail) is Access]
        size = size if any(set(along) <= {0, 1} for along in zip(*strides)) else 4
    return target.vector_bits // (8 * size)


def _may_vectorise(flow: Dataflow, dim: int) -> bool:
    """Return whether `dim` may fill vectors without reordering stores that can collide."""
    kernel = flow.kernel
    if not kernel.ordered:
        return True
    return dim == len(kernel.sizes) - 1 and all(
        op.detail.strides[dim] and not any(dim in flow.dims[index] for index in op.args[1:])
        for op in kernel.ops
        if op.name in STORES
    )


def _cost(flow: Dataflow, schedule: LoopSchedule) -> float:
    order = (*schedule.kept, *schedule.reduced)
    runs, count = {}, 1
    for dim in order:
        runs[dim] = count = count * schedule.steps(dim)
    rows = runs[schedule.kept[-1]] if schedule.kept else 1
    across = schedule.vector in schedule.reduced
    total = float(count + across * rows * WAITING_COST * (len(flow.passes) - 1))
    total += LOOP_COST * sum(runs[dim] for dim in order[:-1])
    visits = flow.visits()
    for line, (op, dims) in enumerate(zip(flow.kernel.ops, flow.dims)):
        if op.name in REDUCTIONS:
            total += _STEP_COSTS[op.name] * (count + across * rows * HORIZONTAL_STEPS)
        elif line in schedule.transposed:
            total += (TRANSPOSE_COST + visits[line]) * count + CALL_COST * rows
        else:
            each = (
                _vector_cost(flow, op, schedule) if schedule.vector in dims else weight_of(op.name)
            )
            total += each * visits[line] * max((runs[dim] for dim in dims), default=1)
    return total


def _vector_cost(flow: Dataflow, op: Op, schedule: LoopSchedule) -> float:
    if op.name in philox.NAMES:
        innermost = schedule.vector == (*schedule.kept, *schedule.reduced)[-1]
        in_a_row = innermost and flow.counts_up(op.args[2], schedule.vector)
        return weight_of(op.name) * (1 if in_a_row else philox.SCATTERED_COST)
    if not isinstance(op.detail, Access):
        return weight_of(op.name)
    assert schedule.vector is not None
    stride = op.detail.strides[schedule.vector]
    if op.name == "load" and any(schedule.vector in flow.dims[index] for index in op.args):
        return 3 * schedule.count
    if stride == 1:
        return 1 if padded(schedule.count) == schedule.count else 3
    if op.name == "load":
        return 2 * abs(stride) if abs(stride) <= MAX_SHUFFLED_STRIDE else schedule.count + 1
    return 2 * schedule.count


def _widened(flow: Dataflow, schedule: LoopSchedule) -> LoopSchedule:
    ops, dim = flow.kernel.ops, schedule.vector
    if dim is None or schedule.transposed:
        return schedule
    most = 1
    if flow.longest_chain(dim) >= LONG_CHAIN and not schedule.any_length:
        work = sum(weight_of(op.name) for op, dims in zip(ops, flow.dims) if dim in dims)
        most = MAX_WIDENING if work <= LIGHT_BODY else 2
    if any(op.name in philox.NAMES for op in ops):
        most = philox.INTERLEAVED
    if schedule.chain >= 16 and any(op.name in REDUCTIONS for op in ops):
        inner = [
            op for op, dims in zip(ops, flow.dims) if dim in dims and dims & {*schedule.reduced}
        ]
        weight = sum(_vector_cost(flow, op, schedule) for op in inner) + 1
        most = max(most, min(MAX_WIDENING, int(WIDENED_WEIGHT // weight)))
    size = schedule.sizes[dim]
    # A ragged end costs a whole step, or a scalar one for each element.
    ragged_steps = 64 if flow.kernel.in_place or flow.kernel.ordered else 4
    for count in (schedule.count * factor for factor in (4, 2) if factor <= most):
        if size % count == 0 or size >= ragged_steps * count:
            return replace(schedule, count=count)
    return schedule


def _shared(flow: Dataflow, schedule: LoopSchedule, cost: float) -> LoopSchedule:
    if flow.kernel.ordered or not schedule.kept:
        return schedule
    # The outermost loop that divides evenly enough, so that each task has long runs of memory.
    dim = max(schedule.kept, key=lambda dim: min(schedule.steps(dim), 2 * MIN_TASKS))
    worth = int(cost // TASK_COST)
    tasks = min(worth, MAX_TASKS, schedule.steps(dim)) if worth >= MIN_TASKS else 1
    return replace(schedule, shared=dim, tasks=tasks) if tasks > 1 else schedule

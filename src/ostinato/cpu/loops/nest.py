"""Emits the loops of a kernel, and the passes of its reductions.

No memory access is masked. The last vector of a ragged loop steps back over elements that are
already done; where that would be wrong, the remainder goes through a scalar copy of the body.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ostinato.cpu.builder import DTYPES, Builder, Module, Value, i32, i64
from ostinato.cpu.loops import transpose
from ostinato.cpu.loops.abi import KernelInfo, kernel_function, operand
from ostinato.cpu.loops.body import Scope
from ostinato.cpu.loops.dataflow import REDUCTIONS, Dataflow, Pass, analyse
from ostinato.cpu.loops.reductions import Accumulator
from ostinato.cpu.loops.schedule import LoopSchedule, choose_schedule
from ostinato.cpu.loops.vector_access import padded
from ostinato.plan.steps import Access, Kernel, aligned

# A row longer than this would leave the cache, so later passes compute it again.
MAX_KEPT_ELEMENTS = 1 << 16
# Code for any length is scheduled as for this one.
TYPICAL_LENGTH = 1 << 20

Body = Callable[[Scope], None]


def generate(module: Module, kernel: Kernel, any_length: bool = False) -> KernelInfo:
    """Emit a loop kernel. With `any_length`, a last int64 operand holds its length and tasks."""
    flow, schedule = choose_schedule(kernel, module.target, any_length)
    with kernel_function(module, "loop") as b:
        Nest(b, flow, schedule).emit()
    return KernelInfo("loop", schedule.tasks, scratch_offsets(flow, schedule)[1])


def for_any_length(kernel: Kernel) -> Kernel | None:
    """Return the one kernel to generate with `any_length` for all that differ only in length."""
    if len(kernel.sizes) != 1 or kernel.ordered or len(analyse(kernel).passes) > 1:
        return None
    return replace(kernel, sizes=(TYPICAL_LENGTH,))


def scratch_offsets(flow: Dataflow, schedule: LoopSchedule) -> tuple[dict[int, int], int]:
    """Return the offset of each line that lies in scratch memory, and that memory's size.

    These are the transposed accesses, and the lines that a later pass reads back.
    """
    elements = schedule.chain * padded(schedule.count)
    lines = list(schedule.transposed)
    if schedule.chain > 1 and elements <= MAX_KEPT_ELEMENTS:
        lines += [line for line in flow.worth_keeping() if flow.dims[line] >= set(schedule.reduced)]
    offsets, size = {}, 0
    for line in lines:
        offsets[line] = size
        size += aligned(elements * flow.kernel.ops[line].dtype.itemsize)
    return offsets, size


class Nest:
    """Emits the loops of one kernel by its schedule."""

    def __init__(self, b: Builder, flow: Dataflow, schedule: LoopSchedule) -> None:
        self.b, self.flow, self.schedule = b, flow, schedule
        self.ops = flow.kernel.ops
        self.reductions = frozenset(n for n, op in enumerate(self.ops) if op.name in REDUCTIONS)
        self.scratch_offsets, _ = scratch_offsets(flow, schedule)
        self.saved: set[int] = set()
        self.sizes: Sequence[Value | int] = schedule.sizes
        self.tasks: Value | int = schedule.tasks
        # The state of the pass that is being emitted.
        self.accumulators: dict[int, Accumulator] = {}
        self.steps: dict[int, Value | int] = {}
        self.fresh: Value | None = None

    def emit(self) -> None:
        if self.schedule.any_length:
            accesses = (op.detail for op in self.ops if type(op.detail) is Access)
            count = 1 + max((access.operand for access in accesses), default=-1)
            shape = operand(self.b, count, i64)
            self.sizes, self.tasks = [shape[0]], shape[1]
        lines = range(len(self.ops))
        self.loops(Scope(self.b, self.flow), self.schedule.kept, lines, self.row)

    def loops(self, scope: Scope, dims: Sequence[int], lines: Sequence[int], body: Body) -> None:
        """Run `body` inside the loops `dims`; compute each of `lines` as far out as it can be."""
        if not dims:
            return body(scope)
        scope.hoist(lines, self.reductions)
        self.loop(scope, dims[0], lambda inner: self.loops(inner, dims[1:], lines, body))

    def loop(self, scope: Scope, dim: int, body: Body) -> None:
        b, schedule, size = self.b, self.schedule, self.sizes[dim]
        count = schedule.count if dim == schedule.vector else 1
        ragged = count > 1 and (isinstance(size, Value) or size % count != 0)
        if schedule.any_length or (
            ragged and (self.flow.kernel.in_place or self.flow.kernel.ordered)
        ):
            return self.loop_with_remainder(scope, dim, count, body)
        if size == count:
            self.steps[dim] = 0
            if dim in schedule.reduced and padded(count) != count:
                self.fresh = b.first(count, padded(count))
            inner = scope.inside(dim, 0, count)
            body(inner)
            if schedule.chain == 1:  # With no loop around them, later passes can use these values.
                scope.values.update(inner.values)
            return
        with b.loop(*self.share(dim, schedule.steps(dim))) as step:
            self.steps[dim] = step
            at = step * count if count > 1 else step
            if ragged:
                planned, at = at, b.min(at, size - count)
                if dim in schedule.reduced:
                    self.fresh = b.iota(count, i32) >= (planned - at).to(i32)
            body(scope.inside(dim, at, count))

    def loop_with_remainder(self, scope: Scope, dim: int, count: int, body: Body) -> None:
        b, size = self.b, self.sizes[dim]
        whole = size // count
        with b.loop(*self.share(dim, whole)) as step:
            body(scope.inside(dim, step * count, count))
        if count == 1:
            return
        if dim in self.schedule.reduced:
            for accumulator in self.accumulators.values():
                accumulator.collapse()
        stop = size
        if dim == self.schedule.shared:
            stop = b.select(b.args[2] == self.tasks, b.value(size, i64), 0)
        with b.loop(whole * count, stop) as at:
            body(scope.inside(dim, at))

    def share(self, dim: int, steps: Value | int) -> tuple[Value | int, Value | int]:
        """Return the range of a loop's steps that falls to this call's tasks."""
        if dim != self.schedule.shared:
            return 0, steps
        _, begin, end, _ = self.b.args
        return begin * steps // self.tasks, end * steps // self.tasks

    def row(self, scope: Scope) -> None:
        """Emit all that happens at one position of the kept loops."""
        self.saved = set()
        transposed = self.schedule.transposed if scope.count > 1 else ()
        scope.transposed = {self.ops[line].detail: self.scratch(line) for line in transposed}
        self.move_rows(scope, "load", transpose.to_scratch)
        for each in self.flow.passes:
            self.run_pass(scope, each)
        self.move_rows(scope, "store", transpose.from_scratch)
        scope.run(self.flow.last)

    def move_rows(self, scope: Scope, name: str, move: transpose.Move) -> None:
        schedule = self.schedule
        for op in (self.ops[line] for line in schedule.transposed):
            if op.name == name and scope.transposed:
                (along,), access = schedule.reduced, op.detail
                rows = scope.inside(along, 0).address(access)
                shape = access.strides[schedule.vector], schedule.count, schedule.sizes[along]
                transpose.move_rows(move, rows, *shape, scope.transposed[access])

    def run_pass(self, scope: Scope, each: Pass) -> None:
        b, schedule = self.b, self.schedule
        across_lanes = schedule.vector in schedule.reduced
        lanes = padded(schedule.count if across_lanes else scope.count)
        self.accumulators, self.fresh = {}, None
        for line in each.reductions:
            op = self.ops[line]
            elements = [DTYPES[self.ops[arg].dtype] for arg in op.args]
            self.accumulators[line] = Accumulator(b, op.name, elements, lanes, schedule)
        roots = [*each.effects, *(arg for line in each.reductions for arg in self.ops[line].args)]
        lines = self.flow.needed_by(roots, [*scope.values, *self.saved])
        reloaded = self.saved & {*roots, *(arg for line in lines for arg in self.ops[line].args)}
        to_save = (self.scratch_offsets.keys() & lines).difference(schedule.transposed)

        def step(inner: Scope) -> None:
            for line in sorted(reloaded):
                inner.values[line] = self.slot(line).load(lanes=self.lanes_of(line))
            inner.run(roots)
            for line in sorted(to_save):
                self.slot(line).store(inner.values[line].splat(self.lanes_of(line)))
            for line, accumulator in self.accumulators.items():
                accumulator.add([inner.values[arg] for arg in self.ops[line].args], self.fresh)

        self.loops(scope, schedule.reduced, lines, step)
        self.saved |= to_save
        for line, accumulator in self.accumulators.items():
            if across_lanes:
                accumulator.collapse()
            scope.values[line] = accumulator.result

    def lanes_of(self, line: int) -> int:
        return padded(self.schedule.count) if self.schedule.vector in self.flow.dims[line] else 1

    def slot(self, line: int) -> Value:
        """Return where a line is kept for the current step of a pass."""
        number: Value | int = 0
        for dim in self.schedule.reduced:
            number = number * self.schedule.steps(dim) + self.steps[dim]
        return self.scratch(line) + number * self.lanes_of(line)

    def scratch(self, line: int) -> Value:
        return self.b.args[3].field(self.scratch_offsets[line], DTYPES[self.ops[line].dtype])

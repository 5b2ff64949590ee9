"""Chooses the steps before which a long run lets signal handlers run.

A handler may raise, and the run then ends with nothing changed. So a run pauses only while its
writes to inputs can be undone. An input that is written early, such as a batch norm's statistics,
is copied first if that costs little beside the work that follows. The last writes, such as an
optimizer's, run to the end.
"""

from dataclasses import dataclass

import torch

from ostinato.cpu.sharing import cycles_of
from ostinato.ir.graph import leaves
from ostinato.plan.footprints import bytes_in
from ostinato.plan.steps import Call, Draw, Fresh, Input, Loop, Plan, Ref, Step

# In cycles: the work between two looks at the clock, and the least that is worth a copy.
_BETWEEN, _LONG = 200_000, 10_000_000
_CYCLES_PER_COPIED_BYTE = 16


@dataclass(frozen=True, slots=True)
class Pauses:
    """The `steps` to pause before, and the inputs to save, each with its first writing step."""

    steps: frozenset[int]
    saved: dict[Input, int]


def choose(plan: Plan) -> Pauses:
    """Return where a run of the plan pauses, and which inputs it must save for that."""
    # A call, or a step whose sizes vary, may take any time.
    varies = not all(i.type.opaque or is_fixed(i) for i in plan.inputs)
    costs = [_BETWEEN if isinstance(step, Call) else cycles_of(step) for step in plan.steps]
    saved: dict[Input, int] = {}
    last, size = len(costs) - 1, 0
    left, counted = sum(costs), 0
    for buffer, step in _first_writes(plan).items():
        left, counted = left - sum(costs[counted:step]), step
        can_copy = _can_copy(buffer) and (varies or left >= _LONG)
        size += bytes_in(buffer) if can_copy else 0
        if not can_copy or size * _CYCLES_PER_COPIED_BYTE > left:
            last = step
            break
        saved[buffer] = step
    steps, since = set(), 0.0
    for step in range(1, last + 1):
        since += costs[step - 1]
        if varies or since >= _BETWEEN:
            steps.add(step)
            since = 0
    latest = max(steps, default=0)
    return Pauses(frozenset(steps), {b: step for b, step in saved.items() if step < latest})


def is_fixed(buffer: Input | Fresh) -> bool:
    return all(type(size) is int for size in (*buffer.type.sizes, *buffer.type.strides))


def _can_copy(buffer: Input) -> bool:
    """Return whether an input can be saved. The gaps of a strided one are not ours to put back."""
    type_ = buffer.type
    is_plain = not type_.opaque and type_.device.type == "cpu" and is_fixed(buffer)
    return is_plain and type_.extent == type_.numel


def _first_writes(plan: Plan) -> dict[Input, int]:
    """Return, in order, the first step that writes each input with no undo in the plan."""
    logged = {step for step, _ in plan.undo}
    first: dict[Input, int] = {}
    unseen = set(plan.written)
    for index, step in enumerate(plan.steps):
        for buffer in (ref.buffer for ref in _stored(step)):
            if isinstance(buffer, Input):
                unseen.discard(buffer)
                if index not in logged:
                    first.setdefault(buffer, index)
    # A product fills some of its operands by itself, and does not say which.
    for index, step in enumerate(plan.steps if unseen else ()):
        for ref in getattr(step, "operands", ()):
            if isinstance(ref.buffer, Input) and ref.buffer in unseen:
                first.setdefault(ref.buffer, index)
    return dict(sorted(first.items(), key=lambda item: item[1]))


def _stored(step: Step) -> list[Ref]:
    if isinstance(step, Draw):
        return [step.out]
    if isinstance(step, Call):
        is_copy = step.node.op is torch.ops.aten.copy_.default
        return list(leaves(step.args[:1])) if is_copy else []
    kernel = step.kernel if isinstance(step, Loop) else step.epilogue
    stores = (op for op in kernel.ops if op.name in ("store", "accumulate"))
    return [step.operands[op.detail.operand] for op in stores]

"""A capture plan as text: what happens to the inputs, then each stage and each split."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from ostinato.cuda.planning import CapturePlan, CaptureStage, Planned
from ostinato.cuda.split import Part, Side, Split
from ostinato.cuda.tiles import can_exit
from ostinato.ir import prims
from ostinato.ir.printer import show_dtype
from ostinato.plan.steps import Call, Loop

# More names than this are counted instead.
_MOST_LISTED = 8


def show(planned: Planned, plan: CapturePlan) -> str:
    groups = {
        "used in place": _inputs(plan.in_place),
        "copied to static buffers": _inputs(plan.copied),
        "saved in case of an exit": _inputs(plan.saved),
    }
    lines = [f"{what}: {_listed(names, 'input')}" for what, names in groups.items() if names]
    for stage, following in zip(plan.stages, (*plan.stages[1:], None)):
        lines += _stage(planned, stage, last=following is None)
    if plan.copied_back:
        lines.append(f"copied back: {_listed(_inputs(plan.copied_back), 'input')}")
    return "\n".join(lines)


def _stage(planned: Planned, stage: CaptureStage, last: bool) -> Iterator[str]:
    part, segment = planned.parts[stage.part], stage.segment
    if part.side is Side.HOST:
        count = sum(node.op is not prims.view for node in part.graph.nodes)
        yield f"on the host: {_counted(count, 'operation')}"
        return
    if segment is None:
        yield f"split: {part.split}"
        return
    if segment.steps.start == 0 and part.staged:
        yield f"staged through pinned memory: {_listed(_staged(part))}"
    if segment.split:
        yield f"split: {segment.split}"
        return
    steps = [planned.plans[stage.part].steps[at] for at in segment.steps]
    kernels = [step for step in steps if isinstance(step, Loop)]
    calls = Counter(str(step.node.op) for step in steps if isinstance(step, Call))
    contents = [_counted(len(kernels), "Triton kernel")] if kernels else []
    contents += [op if count == 1 else f"{count} x {op}" for op, count in calls.most_common()]
    yield f"captured: {', '.join(contents)}"
    if stage.generators:
        yield f"  each replay advances {_listed(_generators(stage.generators))}"
    if segment.checks:
        source = next((s.sources[-1] for s in kernels if can_exit(s.kernel) and s.sources), None)
        waits = Split("the host waits for the GPU's checks of indices and ranges", source)
        yield f"{'at the end' if last else 'split'}: {waits}"


def _staged(part: Part) -> list[str]:
    return [
        f"{show_dtype(value.type.dtype)}{' number' if value.type.number else [*value.type.sizes]}"
        for value in part.staged
    ]


def _inputs(indices: Sequence[int]) -> list[str]:
    return [f"input {index}" for index in indices]


def _generators(named: Sequence[torch.Generator | torch.device]) -> list[str]:
    return [
        f"the generator of {each}" if isinstance(each, torch.device) else "a given generator"
        for each in named
    ]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _listed(names: Sequence[str], noun: str = "value") -> str:
    return ", ".join(names) if len(names) <= _MOST_LISTED else _counted(len(names), noun)

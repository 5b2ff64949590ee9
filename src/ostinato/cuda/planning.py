"""Plans the GPU's parts, and says what a replay copies, stages, captures and saves."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from ostinato._torch.cuda import distinct
from ostinato._torch.schemas import aten_name
from ostinato.cuda import tiles, triton_ops
from ostinato.cuda.devices import moved, on_gpu
from ostinato.cuda.split import Part, Side, Split
from ostinato.diagnostics import Unsupported
from ostinato.ir import prims
from ostinato.ir.graph import CPU, Graph, Node, Value
from ostinato.ir.prims import Prim
from ostinato.passes import optimise
from ostinato.passes.opaque import Opaque
from ostinato.plan import Plan, make_plan
from ostinato.plan.steps import Call, Input, Loop, Step
from ostinato.runtime.plans.cache import planned


def plan_part(part: Part) -> Plan:
    """Plan a part that runs on the GPU.

    The passes and the planner know no device, and take the GPU's memory for the CPU's. They
    leave to ATen the dtypes that no Triton kernel takes.

    How eager's random kernels use the generator depends on the card, so those stay. Products and
    convolutions are left to cuBLAS and cuDNN.
    """
    graph = moved(part.graph, CPU, triton_ops.DTYPES)
    nodes = [replace(node, op=Opaque(node.op)) if _stays(node) else node for node in graph.nodes]
    plan, _ = planned(replace(graph, nodes=tuple(nodes)), _plan_as_on_the_cpu)
    ordered = any(isinstance(step, Loop) and step.kernel.ordered for step in plan.steps)
    if ordered and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("it scatters, which its GPU kernels do in no fixed order")
    return plan


def _stays(node: Node) -> bool:
    """Return whether a call draws, or reduces into places otherwise than by atomic additions."""
    name = aten_name(node.op).rstrip("_")
    if name in ("scatter_reduce", "index_reduce"):
        return node.args[4] not in ("sum", "mean")
    return node.draws or "segment_reduce" in name


def _plan_as_on_the_cpu(graph: Graph) -> Plan:
    graph = optimise(graph, for_gpu=True)
    return make_plan(replace(graph, nodes=tuple(map(_left_to_aten, graph.nodes))))


def _left_to_aten(node: Node) -> Node:
    if node.op is prims.matmul:
        batch = len(node.result.type.sizes) > 2
        op = torch.ops.aten.matmul if batch else torch.ops.aten.mm
        return replace(node, op=Opaque(op.default))
    return node if isinstance(node.op, Prim | Opaque) else replace(node, op=Opaque(node.op))


@dataclass(frozen=True, slots=True)
class Segment:
    """Consecutive steps of a plan: one capture, or with a `split` one uncaptured call."""

    steps: range
    #: Whether its kernels can set the flag, which the host then has to read.
    checks: bool = False
    split: Split | None = None


@dataclass(frozen=True, slots=True)
class CaptureStage:
    """One thing that a replay does: a whole part, or on the GPU one `segment` of it."""

    part: int
    segment: Segment | None
    exits: bool
    writes: frozenset[Value]
    generators: tuple[torch.Generator | torch.device, ...]


@dataclass(frozen=True, slots=True)
class CapturePlan:
    """The stages of a replay, and what it does with each input, by index.

    A device among the generators stands for its default generator.
    """

    stages: tuple[CaptureStage, ...]
    #: On the GPU, these are copied into static buffers; the rest are used where they lie.
    copied: tuple[int, ...]
    in_place: tuple[int, ...]
    copied_back: tuple[int, ...]
    #: What may have changed by the time of an exit, and is therefore saved first.
    saved: tuple[int, ...]
    saved_generators: tuple[torch.Generator | torch.device, ...]
    last_exit: int


@dataclass(frozen=True, slots=True)
class Planned:
    """A recorded graph in parts, with the plan of each that runs on the GPU."""

    graph: Graph
    parts: Sequence[Part]
    plans: dict[int, Plan] = field(default_factory=dict)

    def capture_plan(
        self, copied: Collection[int] = (), waiting: Collection[Step] = ()
    ) -> CapturePlan:
        """Plan a replay. `waiting` are the calls that were seen to make the host wait."""
        stages = [s for index in range(len(self.parts)) for s in self._stages(index, waiting)]
        last_exit = max((at for at, stage in enumerate(stages) if stage.exits), default=-1)
        # The host's executable takes back its own changes when it exits.
        undoes_itself = last_exit >= 0 and self.parts[stages[last_exit].part].side is Side.HOST
        early = stages[: last_exit + 1 - undoes_itself]
        written, written_early = (
            {root for stage in some for root in stage.writes} for some in (stages, early)
        )
        used = {value for part in self.parts for value in part.graph.inputs}
        inputs = dict(enumerate(self.graph.inputs))
        resident = [index for index, value in inputs.items() if on_gpu(value) and value in used]
        return CapturePlan(
            stages=tuple(stages),
            copied=tuple(index for index in resident if index in copied),
            in_place=tuple(index for index in resident if index not in copied),
            copied_back=tuple(i for i in resident if i in copied and inputs[i] in written),
            saved=tuple(i for i in inputs if inputs[i] in written_early and i not in copied),
            saved_generators=distinct(g for stage in early for g in stage.generators),
            last_exit=last_exit,
        )

    def _stages(self, index: int, waiting: Collection[Step]) -> Iterator[CaptureStage]:
        part = self.parts[index]
        nodes = part.graph.nodes
        if part.side is not Side.GPU:
            exits, writes = any(map(_can_exit, nodes)), part.graph.written_roots()
            yield CaptureStage(index, None, exits, frozenset(writes), _generators(nodes))
            return
        plan = self.plans[index]
        device = next(v.type.device for n in nodes for v in _values(n) if on_gpu(v))
        for segment in _segments(plan, waiting):
            steps = [plan.steps[at] for at in segment.steps]
            writes = {part.graph.inputs[each.index] for step in steps for each in _written(step)}
            calls = [step.node for step in steps if isinstance(step, Call)]
            exits = segment.checks or segment.split is not None
            yield CaptureStage(index, segment, exits, frozenset(writes), _generators(calls, device))


def _values(node: Node) -> list[Value]:
    return [*node.operands, *filter(None, node.results)]


def _can_exit(node: Node) -> bool:
    """Return whether a node may exit. Reading a result, which is how many steps end, cannot."""
    if any(value.shifts for value in _values(node)):
        return True
    if isinstance(node.op, Prim):
        return node.op in (prims.check, prims.gather, prims.scatter)
    return not node.is_view and aten_name(node.op) not in _NEVER_RAISE


_NEVER_RAISE = frozenset({"_to_copy", "copy_", "clone", "_local_scalar_dense"})


def _generators(
    nodes: Sequence[Node], device: torch.device | None = None
) -> tuple[torch.Generator | torch.device, ...]:
    found: list[torch.Generator | torch.device] = []
    for node in nodes:
        if node.draws:
            given = [a for a in (*node.args, *node.kwargs.values()) if type(a) is torch.Generator]
            devices = [device] if device else [v.type.device for v in _values(node)] or [CPU]
            found += given or devices
    return distinct(found)


def _written(step: Step) -> list[Input]:
    """Return the inputs that a step writes. A call does so only as a plan's final copy."""
    if isinstance(step, Call):
        refs = step.refs[:1] if aten_name(step.node.op) and not step.results else []
    else:
        assert isinstance(step, Loop)
        stores = (op for op in step.kernel.ops if op.name in ("store", "accumulate"))
        refs = [step.operands[op.detail.operand] for op in stores]
    return [ref.buffer for ref in refs if isinstance(ref.buffer, Input)]


def _checks(step: Step) -> bool:
    return isinstance(step, Loop) and tiles.can_exit(step.kernel)


def _uncapturable(step: Step, waiting: Collection[Step]) -> Split | None:
    if not isinstance(step, Call):
        return None
    if step in waiting:
        return Split(f"{step.node.op} makes the host wait for the GPU", step.node.source)
    if any(ref.type.number for ref in step.refs):
        reason = f"{step.node.op} takes a number that changes, which a capture would freeze"
        return Split(reason, step.node.source)
    return None


def _segments(plan: Plan, waiting: Collection[Step]) -> Iterator[Segment]:
    """Cut a plan around each uncapturable call, and before the first write after the last check."""
    steps = plan.steps
    last_check = max((at for at, step in enumerate(steps) if _checks(step)), default=len(steps))
    # The flag is read before these inputs change, so that they need no saving.
    commit = next((at for at in range(last_check + 1, len(steps)) if _written(steps[at])), None)
    splits = [_uncapturable(step, waiting) for step in steps]
    cuts = {0, len(steps), commit or 0}
    cuts.update(at + end for at, split in enumerate(splits) if split for end in (0, 1))
    for start, stop in itertools.pairwise(sorted(cuts)):
        yield Segment(range(start, stop), any(map(_checks, steps[start:stop])), splits[start])

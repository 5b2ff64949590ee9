"""Finds which leaves a run of the autograd engine reaches, when that run is inside the call."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from ostinato._torch import accumulators
from ostinato._torch.autograd import nodes_below
from ostinato.diagnostics import Source, Unsupported
from ostinato.record.sources import user_line
from ostinato.record.state.guards import Guards


@dataclass(frozen=True)
class Backward:
    """One run of the autograd engine, as `backward()` or `torch.autograd.grad` starts it."""

    #: Ids of the leaves that the run reaches.
    leaves: frozenset[int]
    accumulates: bool
    source: Source | None

    @staticmethod
    def starting_in(frame: FrameType, histories: dict[Any, int]) -> "Backward":
        """Describe the run that `frame` starts. Refuse it if it enters older, unguarded history."""
        given = frame.f_locals
        options = (
            dict(zip(("grads", "retain", "create", "inputs"), given["args"])) | given["kwargs"]
        )
        accumulates = options.get("accumulate_grad", True)
        roots = given["t_outputs"]
        leaves = {id(root) for root in roots if isinstance(root, Tensor) and root.is_leaf}
        nodes = nodes_below(roots, ends=histories)
        leaves |= {id(node.variable) for node in nodes if node.name().endswith("::AccumulateGrad")}
        older = {histories[node] for node in nodes if node in histories}
        targets = options.get("inputs") or ()
        # The engine stops at an older tensor if nothing else that it is asked for may lie beyond.
        asked_of_older = set(map(id, targets)).intersection(histories.values())
        asks_leaves = any(getattr(target, "is_leaf", True) for target in targets)
        if older and (accumulates or asks_leaves or len(older | asked_of_older) > 1):
            raise Unsupported(
                "its backward pass goes on into operators that ran before the call",
                advice="Compute that tensor inside the function, or detach it.",
            )
        return Backward(frozenset(leaves), accumulates, user_line())


def guard_accumulators(guards: Guards, runs: Sequence[Backward]) -> None:
    """Require that no hook is on a node that added to a `.grad`: a replay has no such nodes."""
    reached = {leaf: run for run in runs if run.accumulates for leaf in run.leaves}
    if not reached:
        return
    leaves = [s for s in guards.slots if id(s.thing) in reached and s.thing.requires_grad]
    for tracked in leaves:
        accumulators.renew(tracked.thing)
        if accumulators.are_hooked(tracked.thing):
            raise Unsupported(
                f"its backward pass runs a hook that was put on a node of {tracked.path}",
                reached[id(tracked.thing)].source,
                "Use the tensor's register_post_accumulate_grad_hook instead.",
            )
    if slots := [guards.slots[tracked] for tracked in leaves if tracked.read]:
        label = "whether a node that accumulates a gradient has hooks"
        guards.require(label, accumulators.are_hooked, False, *slots)

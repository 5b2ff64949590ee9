"""Gives saved tensors their histories back, for a backward with `create_graph=True`.

A saved tensor's history often lies inside a segment. An edge to the segment's `Replay` node would
lead on to every exit, and so call hooks and run older nodes that eager never reaches. The tensor
leads instead to *outlets*: nodes with edges to just the exits below it. Its gradient waits at the
`Replay` node. Whichever of that node and the outlets runs first passes it through the steps.
"""

import collections
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import autograd as private
from ostinato.ir.derivative import OUTSIDE, Derivative, Edge
from ostinato.replay.autograd import stepwise
from ostinato.replay.autograd.segments import Segment

#: Some of a segment's exits, by their positions.
Exits = tuple[int, ...]


class Saved(torch.autograd.Function):
    """Gives `contents` a history. Its gradient goes to the one anchor, or waits at `owner`."""

    @staticmethod
    def forward(ctx: Any, contents: Tensor, owner: Any, edge: Edge, *anchors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.owner, ctx.edge, ctx.anchors = owner, edge, len(anchors)
        return contents.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.owner is None:
            return None, None, None, grad
        if grad is not None:
            waiting = vars(ctx.owner).setdefault("waiting", {})
            waiting.setdefault(private.running_task(), []).append((ctx.edge, grad))
        return (None,) * (3 + ctx.anchors)


class Outlet(torch.autograd.Function):
    """Sends on the gradients for some exits of the `Replay` node that is its `owner`."""

    @staticmethod
    def forward(ctx: Any, owner: Any, exits: Exits, *targets: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.owner, ctx.exits = owner, exits
        return torch.empty((), device=targets[0].device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        owner, task = ctx.owner, private.running_task()
        ready = vars(owner).setdefault("ready", {})
        if arrivals := waiting_at(owner):
            found = owner.node.run(owner, arrivals, _wants(owner))
            for at, grad in enumerate(found):
                if grad is not None:
                    earlier = ready.get((task, at))
                    ready[task, at] = grad if earlier is None else stepwise.add(earlier, grad)
        return None, None, *[ready.pop((task, at), None) for at in ctx.exits]


_save, _let_out = private.quick_apply(Saved), private.quick_apply(Outlet)


def waiting_at(ctx: Any) -> list[tuple[Edge, Tensor]]:
    """Take the gradients of saved tensors that the running backward left at a `Replay` node."""
    return vars(ctx)["waiting"].pop(private.running_task(), []) if "waiting" in vars(ctx) else []


def _wants(owner: Any) -> tuple[bool, ...] | None:
    if private.task_wants_everything():
        return None
    edges = [pair for each in owner.outlets for pair in zip(each.exits, each.next_functions)]
    answers = private.task_wants(node for _, (node, _) in edges)
    wanted = {at for (at, _), answer in zip(edges, answers) if answer}
    return tuple([at in wanted for at in range(len(owner.node.segment.exits))])


def inner_edges(derivative: Derivative, edges: Iterable[Edge | None]) -> set[Edge]:
    """Return the edges that enter a segment in its middle, and so may reach only some exits."""
    tops = {OUTSIDE, *(edge.step for edge in derivative.entries.values())}
    return {e for e in edges if e and e.step not in tops and not derivative.steps[e.step].custom}


def outlets_below(
    derivative: Derivative, segment: Segment, inner: set[Edge]
) -> dict[int, list[Exits]]:
    """Return, for each step that an `inner` edge enters, the exits below it in fewest groups."""
    position = {edge: at for at, edge in enumerate(segment.exits)}
    below: dict[int, int] = {}
    for index in reversed(segment.steps):
        below[index] = 0
        for edge in filter(None, derivative.steps[index].edges):
            below[index] |= 1 << position[edge] if edge in position else below[edge.step]
    entered = sorted({edge.step for edge in inner} & below.keys())
    groups = collections.defaultdict(list)
    for at in position.values():
        groups[frozenset(index for index in entered if below[index] >> at & 1)].append(at)
    return {index: [tuple(g) for above, g in groups.items() if index in above] for index in entered}


class Revival:
    """Gives saved tensors their histories back, for one run of the `Replay` node `ctx`."""

    def __init__(self, ctx: Any) -> None:
        self._ctx = ctx
        self._outlets: dict[tuple[int, Exits], Tensor] = {}

    def __call__(self, contents: Tensor, edge: Edge | None) -> Tensor:
        with torch.enable_grad():
            return self._revived(self._ctx, contents, edge)

    def _revived(self, ctx: Any, contents: Tensor, edge: Edge | None) -> Tensor:
        node = ctx.node
        if edge is None:
            return contents.detach().requires_grad_()
        if edge in node.inner:
            owner = ctx if edge.step in node.outlets else node.anchor(ctx, edge).grad_fn
            if owner.node.has_anchors(owner):
                outlets = [self._outlet(owner, each) for each in owner.node.outlets[edge.step]]
                if not outlets:
                    return contents.detach().requires_grad_()
                return _save(contents, owner, edge, *outlets)
        anchor = node.anchor(ctx, edge)
        if edge.step == OUTSIDE and anchor.is_set_to(contents):
            return anchor
        return _save(contents, None if edge in node.carriers else anchor.grad_fn, edge, anchor)

    def _outlet(self, owner: Any, exits: Exits) -> Tensor:
        if (id(owner), exits) not in self._outlets:
            made = self._outlets[id(owner), exits] = _let_out(
                owner, exits, *self._targets(owner, [owner.node.segment.exits[at] for at in exits])
            )
            # The engine runs it after the owner, which can then do the work of both at once.
            private.set_sequence_number(made.grad_fn, max(private.sequence_number(owner) - 1, 0))
            vars(owner).setdefault("outlets", weakref.WeakSet()).add(made.grad_fn)
        return self._outlets[id(owner), exits]

    def _targets(self, owner: Any, edges: Sequence[Edge]) -> list[Tensor]:
        node = owner.node
        anchors = [node.anchor(owner, edge) for edge in edges]
        return [
            self._revived(owner, anchor.detach(), edge) if edge in node.inner else anchor
            for anchor, edge in zip(anchors, edges)
        ]

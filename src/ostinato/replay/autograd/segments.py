"""Groups a derivative's steps into as few nodes of autograd as will behave like all of them.

Steps that the same outputs lead to are run, and used up, together. So a backward from some outputs
visits just the tensors, hooks and older nodes that it would in eager.
"""

import collections
import heapq
from collections.abc import Iterable
from dataclasses import dataclass

from ostinato.diagnostics import Unsupported
from ostinato.ir.derivative import OUTSIDE, Derivative, Edge


@dataclass(frozen=True, slots=True)
class Segment:
    """The steps, in order, that share one node of autograd. A custom Function's step is alone."""

    steps: tuple[int, ...]
    #: Where gradients come in, from the caller or from other segments, and where they go out.
    entries: tuple[Edge, ...]
    exits: tuple[Edge | None, ...]
    #: Where the gradients of the tensors that its steps saved go, in a second derivative.
    histories: frozenset[Edge]


def partition(derivative: Derivative) -> list[Segment]:
    """Return the segments, each after those that its gradients go to."""
    steps, groups = derivative.steps, _groups(derivative)
    group_of = {index: group for group in groups for index in group}
    exits: dict[tuple[int, ...], tuple[Edge | None, ...]] = {}
    for group in groups:
        edges = [edge for index in group for edge in steps[index].edges]
        leaving = (edge for edge in edges if edge and group_of.get(edge.step) is not group)
        exits[group] = tuple(edges if steps[group[0]].custom else dict.fromkeys(leaving))
    entries = collections.defaultdict(set)
    for edge in (*derivative.entries.values(), *(e for each in exits.values() for e in each)):
        if edge and edge.step != OUTSIDE:
            entries[group_of[edge.step]].add(edge)
    _refuse_repeated_effects(derivative, groups)

    segments = {}
    for group in groups:
        histories = frozenset().union(*(steps[index].histories for index in group))
        segments[group] = Segment(group, tuple(sorted(entries[group])), exits[group], histories)
    makers, below = makers_of(derivative), {}
    for group, segment in segments.items():
        ends = filter(None, (*segment.exits, *segment.histories))
        lower = {makers.get(e.slot, OUTSIDE) if e.step == OUTSIDE else e.step for e in ends}
        below[group] = {group_of[index] for index in lower if index != OUTSIDE} - {group}
    return [segments[group] for group in _lowest_first(below)]


def makers_of(derivative: Derivative) -> dict[int, int]:
    """Return, by place, the step whose node must exist before that tensor has its history."""
    makers = {place: edge.step for place, edge in derivative.entries.items()}
    for alias in derivative.aliases:
        makers[alias.place] = makers.get(alias.base, OUTSIDE)
    return makers


def _groups(derivative: Derivative) -> list[tuple[int, ...]]:
    """Group the steps by which outputs and custom Functions lie above them."""
    above = {edge.step: 1 << 2 * edge.step for edge in derivative.entries.values()}
    groups = collections.defaultdict(list)
    for index, step in enumerate(derivative.steps):
        if index not in above:
            continue
        signature = above[index] | (1 << 2 * index if step.custom else 0)
        groups[signature].append(index)
        if step.custom:
            signature |= 2 << 2 * index
        for edge in (*step.edges, *step.histories):
            if edge and edge.step > index:
                above[edge.step] = above.get(edge.step, 0) | signature
    return [tuple(group) for group in groups.values()]


def _lowest_first(below: dict[tuple[int, ...], set[tuple[int, ...]]]) -> list[tuple[int, ...]]:
    """Sort the groups topologically, breaking ties by the order in which eager made them."""
    waiting = collections.defaultdict(list)
    for group, lower in below.items():
        for other in lower:
            waiting[other].append(group)
    ready = sorted((-group[0], group) for group, lower in below.items() if not lower)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for group in waiting[order[-1]]:
            below[group].remove(order[-1])
            if not below[group]:
                heapq.heappush(ready, (-group[0], group))
    if len(order) < len(below):
        raise Unsupported("its backward keeps a tensor that was computed from a later result")
    return order


def _refuse_repeated_effects(derivative: Derivative, groups: Iterable[tuple[int, ...]]) -> None:
    """Refuse a checkpoint with effects that spans segments, since each would recompute it."""
    seen: set[object] = set()
    for group in groups:
        blocks = {block for index in group for block in derivative.steps[index].recomputations}
        if any(block.has_effects for block in blocks & seen):
            raise Unsupported(
                "a checkpoint that writes or draws feeds several results or a custom Function",
                advice="Move the statistics or the draws out of the checkpoint.",
            )
        seen |= blocks

"""Lets values share memory: a scatter takes over its base, and an update goes into its input."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.prims import Prim
from ostinato.ir.sizes import is_dense
from ostinato.plan.axes import ZERO, Index, finest, resolve, row_major, span
from ostinato.plan.lowering import Lowered, Scatter, copy_nest, is_native
from ostinato.plan.stages import Invocation, Nest, PendingStep, Place, literal


@dataclass(frozen=True, slots=True)
class Shared:
    """The final stages. Each of `undo` takes back the stage that is its key."""

    stages: list[PendingStep] = field(default_factory=list)
    undo: dict[PendingStep, Nest] = field(default_factory=dict)
    owners: dict[Value, Value] = field(default_factory=dict)

    def owner(self, root: Value) -> Value:
        """The value whose memory `root` lies in."""
        return self.owners.get(root, root)


def share_memory(graph: Graph, lowered: Lowered) -> Shared:
    kept = {value.root for value in graph.outputs} | set(lowered.updates.values())
    stages = _without_dead(lowered.stages, kept)
    last_read = {root: stage.time for stage in stages for root in stage.reads()}
    last_exit = max((stage.time for stage in stages if stage.exits), default=-1)
    writers = defaultdict(list)
    for stage in stages:
        for root in stage.writes():
            writers[root].append(stage)

    shared = Shared()
    dropped: set[PendingStep] = set()
    # For each value that ends a run of scatters into one piece of memory, that run, last first.
    runs: dict[Value, list[Scatter]] = {}
    for scatter in reversed(lowered.scatters):
        base, final = scatter.base, shared.owner(scatter.result)
        if last_read.get(base) != scatter.copy.time or not scatter.copy.stores:
            continue
        runs.setdefault(final, []).append(scatter)
        if base not in kept and base in writers and not any(map(_is_call, writers[base])):
            shared.owners[base] = final
            dropped.add(scatter.copy)

    scattered = {node.result for node in graph.nodes if node.op is prims.scatter}
    saves: dict[PendingStep, Nest] = {}
    copies: list[PendingStep] = []
    for old, new in lowered.updates.items():
        run = runs.get(new, [])
        taken = [scatter.base for scatter in run if scatter.copy in dropped]
        if run and run[-1].base is old:
            dropped.add(run[-1].copy)
            for nest in (scatter.nest for scatter in run if scatter.nest.time <= last_exit):
                saves[nest], shared.undo[nest] = _undo_log(nest, old)
        elif not is_native(old.type):
            copy = Node(torch.ops.aten.copy_.default, (old, new), ())
            copies.append(Invocation(node=copy))
            continue
        else:
            start = taken[-1] if taken else new
            first = writers[start][0]
            read_until = last_read.get(old, -1)
            reads_in_step = read_until == first.time and _updates_in_step(first, old, start)
            # A scatter begins with a copy of all the memory that its base spans, gaps included.
            spills = start in scattered and not is_dense(old.type.sizes, old.type.strides)
            if spills or first.time <= last_exit or not (read_until < first.time or reads_in_step):
                copies.append(copy_nest(old, new))
                continue
        shared.owners.update(dict.fromkeys((new, *taken), old))

    for stage in stages:
        if stage in saves:
            shared.stages.append(saves[stage])
        if stage not in dropped:
            shared.stages.append(stage)
    shared.stages.extend(copies)
    return shared


def _without_dead(stages: list[PendingStep], kept: set[Value]) -> list[PendingStep]:
    """Drop the stores that nothing loads, as their readers merged with them, and idle nests."""
    needed = set(kept)
    alive = []
    for stage in reversed(stages):
        if isinstance(stage, Nest):
            # A scatter checks its indices as it stores.
            stage.stores = [s for s in stage.stores if s.detail.root in needed or s.detail.terms]
            if not (stage.stores or stage.checks or (stage.claim and stage.claim.fills)):
                continue
        needed.update(stage.reads())
        alive.append(stage)
    return alive[::-1]


def _is_call(stage: PendingStep) -> bool:
    return isinstance(stage, Invocation) and not isinstance(stage.node.op, Prim)


def _updates_in_step(stage: PendingStep, old: Value, new: Value) -> bool:
    """Whether `stage` reads each element of `old` only where it stores that element of `new`."""
    if not isinstance(stage, Nest) or stage.claim or stage.reduced:
        return False
    places = [e.detail for e in (*stage.loads, *stage.stores) if e.detail.root in (old, new)]
    offset, strides = places[0].at.offset, resolve(places[0].at.strides)
    return all(p.at.offset == offset and resolve(p.at.strides) == strides for p in places)


def _undo_log(scatter: Nest, target: Value) -> tuple[Nest, Nest]:
    """A nest that saves what `scatter` will overwrite, and where; and one that puts it back."""
    (store,) = scatter.stores
    _, at, terms = store.detail
    indices = store.args[1:]
    values = Value(Type.contiguous(store.dtype, (scatter.volume,)))
    addresses = Value(Type.contiguous(torch.int64, (scatter.volume,)))

    save = Nest(scatter.sources, exits=scatter.exits, axes=scatter.axes)
    save.loads, save.indices = list(scatter.loads), list(scatter.indices)
    slot = Index(0, row_major(finest(scatter.axes)))
    where = save.index(at)
    for index, (step, _) in zip(indices, terms):
        moved = save.apply("mul", torch.int64, index, literal(step, torch.int64))
        where = save.apply("add", torch.int64, where, moved)
    save.store(Place(values, slot), save.load(Place(target, at, terms), indices))
    save.store(Place(addresses, slot), where)

    axes, (slot,) = span((scatter.volume,))
    restore = Nest(scatter.sources, axes=axes, ordered=True)
    anywhere = Place(target, ZERO, ((1, target.type.extent),))
    restore.store(
        anywhere, restore.load(Place(values, slot)), (restore.load(Place(addresses, slot)),)
    )
    return save, restore

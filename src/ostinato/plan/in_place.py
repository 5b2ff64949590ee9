"""Lets values share memory: a scatter takes over its base, and an update goes into its input."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.prims import Prim
from ostinato.plan.axes import ZERO, Index, finest, resolve, row_major, span
from ostinato.plan.lowering import Lowered, Scatter, copy_nest
from ostinato.plan.pending import Invocation, Nest, PendingStep, Place, literal


@dataclass(frozen=True, slots=True)
class Shared:
    """The final steps, and which values share memory. `undo[step]` takes back that step."""

    steps: list[PendingStep] = field(default_factory=list)
    undo: dict[PendingStep, Nest] = field(default_factory=dict)
    owners: dict[Value, Value] = field(default_factory=dict)

    def owner(self, root: Value) -> Value:
        """Return the value in whose memory `root` lies."""
        return self.owners.get(root, root)


def share_memory(graph: Graph, lowered: Lowered) -> Shared:
    """Decide which values take over another's memory, and add the copies that remain."""
    kept = {value.root for value in graph.outputs} | set(lowered.updates.values())
    steps = _without_dead(lowered.steps, kept)
    last_read = {root: step.time for step in steps for root in step.reads()}
    last_exit = max((step.time for step in steps if step.exits), default=-1)
    writers = defaultdict(list)
    for step in steps:
        for root in step.writes():
            writers[root].append(step)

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
        elif not old.type.has_kernels:
            copy = Node(torch.ops.aten.copy_.default, (old, new), ())
            copies.append(Invocation(node=copy))
            continue
        else:
            start = taken[-1] if taken else new
            first = writers[start][0]
            read_until = last_read.get(old, -1)
            elementwise = read_until == first.time and _updates_elementwise(first, old, start)
            # A scatter begins with a copy of all the memory that its base spans, gaps included.
            spills = start in scattered and not old.type.is_dense
            if spills or first.time <= last_exit or not (read_until < first.time or elementwise):
                copies.append(copy_nest(old, new))
                continue
        shared.owners.update(dict.fromkeys((new, *taken), old))

    for step in steps:
        if step in saves:
            shared.steps.append(saves[step])
        if step not in dropped:
            shared.steps.append(step)
    shared.steps.extend(copies)
    return shared


def _without_dead(steps: list[PendingStep], kept: set[Value]) -> list[PendingStep]:
    """Drop the stores that nothing loads after fusion, and the nests left with no work."""
    needed = set(kept)
    alive = []
    for step in reversed(steps):
        if isinstance(step, Nest):
            # A scatter checks its indices as it stores.
            step.stores = [s for s in step.stores if s.detail.root in needed or s.detail.terms]
            if not (step.stores or step.checks or (step.claim and step.claim.fills)):
                continue
        needed.update(step.reads())
        alive.append(step)
    return alive[::-1]


def _is_call(step: PendingStep) -> bool:
    return isinstance(step, Invocation) and not isinstance(step.node.op, Prim)


def _updates_elementwise(step: PendingStep, old: Value, new: Value) -> bool:
    """Return whether `step` reads each element of `old` only where it stores that of `new`."""
    if not isinstance(step, Nest) or step.claim or step.reduced:
        return False
    places = [e.detail for e in (*step.loads, *step.stores) if e.detail.root in (old, new)]
    offset, strides = places[0].at.offset, resolve(places[0].at.strides)
    return all(p.at.offset == offset and resolve(p.at.strides) == strides for p in places)


def _undo_log(scatter: Nest, target: Value) -> tuple[Nest, Nest]:
    """Return a nest that saves what `scatter` will overwrite, and one that puts it back."""
    (store,) = scatter.stores
    at, terms = store.detail.at, store.detail.terms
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

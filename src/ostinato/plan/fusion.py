"""Puts steps in order, fusing each new loop nest with earlier ones where their loops agree.

A nest may join one that nothing depends on yet, which then runs later, or any that runs no earlier
than all it needs. Neither move can make a cycle, so no search is needed.
"""

from ostinato.ir.graph import Value
from ostinato.ir.polynomial import typical
from ostinato.plan.axes import Axis, Strides, finest, pair, resolve, row_major, stride_along
from ostinato.plan.pending import Expr, Nest, PendingStep, Place

# Compile time grows faster than a kernel does, and registers run out.
MAX_WEIGHT = 240
MAX_EPILOGUE_WEIGHT = 64
MAX_ACCESSES = 40
# Arrays of up to this many elements stay in the cache, however they are walked and whenever.
CACHED_VOLUME = 1 << 15
# Larger ones are not computed more than this many steps early, as they take memory meanwhile.
MAX_ADVANCE = 8

Link = tuple[Strides, Strides]


class Schedule:
    """The steps of a plan so far, each with the time at which it runs."""

    def __init__(self) -> None:
        self._steps: list[PendingStep] = []
        self._clock = 0
        self._writer: dict[Value, PendingStep] = {}
        self._stored: dict[Value, Expr] = {}
        self._last_reader: dict[tuple[Value, int], tuple[Nest, Place]] = {}
        self._movable_exits: list[PendingStep] = []

    def ordered(self) -> list[PendingStep]:
        """Return the steps in order. Updates that nothing needs wait until no exit can follow."""
        steps = sorted((s for s in self._steps if not s.merged_into), key=lambda s: s.time)
        for step in _with_early_scalars(steps):
            self._move_to_end(step)
        steps.sort(key=lambda step: step.time)
        last_exit = max((step.time for step in steps if step.exits), default=-1)
        for step in steps:
            can_wait = isinstance(step, Nest) and step.updates and not step.pinned
            if can_wait and step.time < last_exit:
                self._move_to_end(step)
        return sorted(steps, key=lambda step: step.time)

    def append(self, step: PendingStep) -> None:
        """Run `step` after everything so far."""
        for needed in self._needs(step):
            needed.pinned = True
        self._register(step)
        self._move_to_end(step)

    def pin_exits(self) -> None:
        """Keep the checks so far ahead of what comes next."""
        for step in self._movable_exits:
            step.current.pinned = True
        self._movable_exits.clear()

    def seal(self, root: Value, parts: list[PendingStep]) -> None:
        """Declare that `root` is complete only once each of `parts` has run."""
        parts = [part.current for part in parts]
        for part in parts:
            part.pinned = True
        self._writer[root] = max(parts, key=lambda part: part.time)
        self._stored.pop(root, None)

    def fuse(self, nest: Nest, early: bool = False) -> None:
        """Add `nest`, merged into other nests where possible. If `early`, however old they are."""
        needs = self._needs(nest)
        loads = [load.detail for load in nest.loads if not load.args]
        siblings = self._siblings(nest, loads)
        self._register(nest)
        ready = max([step.time for step in needs], default=-1)
        candidates = [s for s in {**needs, **siblings} if isinstance(s, Nest) and not s.alone]
        if len(candidates) > 1:
            candidates.sort(key=lambda other: (bool(other.claim) and other in needs, other.time))
        host = nest
        for other in reversed(candidates):
            if other.pinned:
                recent = self._clock - other.time <= MAX_ADVANCE or _is_cached(nest)
                if other.time < max(ready, host.time) or nest.updates or not (recent or early):
                    continue
            elif host.pinned and other.time > host.time:
                continue
            if not _worth_merging(other, host):
                continue
            links = self._links(other, host) if other in needs else [siblings[other]]
            if links and self._merge(other, host, links):
                host = other
                if host.claim:
                    break
        waits = False
        for step in needs:
            if step.current is not host:
                step.pinned = True
                waits |= step.time >= host.time
        if host is nest or waits or nest.updates:
            self._move_to_end(host)
        for place in loads:
            self._last_reader[place.root, place.at.offset] = host, place

    def _move_to_end(self, step: PendingStep) -> None:
        step.time = self._clock
        self._clock += 1

    def _needs(self, step: PendingStep) -> dict[PendingStep, None]:
        return {self._writer[root].current: None for root in step.reads() if root in self._writer}

    def _register(self, step: PendingStep) -> None:
        self._steps.append(step)
        for root in step.writes():
            self._writer[root] = step
        if isinstance(step, Nest):
            for store in step.stores:
                self._stored[store.detail.root] = store
            if step.exits:
                self._movable_exits.append(step)

    def _siblings(self, nest: Nest, loads: list[Place]) -> dict[PendingStep, Link]:
        """Return the last nests to read the arrays that `nest` reads at every iteration."""
        found: dict[PendingStep, Link] = {}
        rank = len(finest(nest.axes))
        for place in loads if rank else ():
            earlier = self._last_reader.get((place.root, place.at.offset))
            if earlier and len(resolve(place.at.strides)) == rank:
                found[earlier[0].current] = earlier[1].at.strides, place.at.strides
        return found

    def _links(self, producer: Nest, consumer: Nest) -> list[Link] | None:
        """Return the strides that must agree for each element to be read just as it is computed."""
        links = []
        for load in self._loads_from(producer, consumer):
            store = self._stored.get(load.detail.root)
            if store is None or load.args or store.detail.at.offset != load.detail.at.offset:
                return None
            links.append((store.detail.at.strides, load.detail.at.strides))
        return links

    def _loads_from(self, producer: Nest, consumer: Nest) -> list[Expr]:
        return [
            load
            for load in consumer.loads
            if (writer := self._writer.get(load.detail.root)) and writer.current is producer
        ]

    def _merge(self, host: Nest, guest: Nest, links: list[Link]) -> bool:
        pairing = _pair_loops(host, guest, links)
        if pairing is None or (host.claim and not _fits_epilogue(host, guest, pairing)):
            return False
        _merge_sources(host, guest)
        if guest.volume > host.volume:
            host.axes = guest.axes
        host.reduced = host.reduced or guest.reduced
        for axis, twin in pairing.items():
            axis.become(twin)
        for load in self._loads_from(host, guest):
            load.forwarded = self._stored[load.detail.root].args[0]
        host.loads += [load for load in guest.loads if not load.forwarded]
        host.stores += guest.stores
        host.checks += guest.checks
        host.indices += guest.indices
        host.weight += guest.weight
        host.time = max(host.time, guest.time)
        host.pinned |= guest.pinned
        host.exits |= guest.exits
        host.updates |= guest.updates
        guest.merged_into = host
        return True


def _merge_sources(host: Nest, guest: Nest) -> None:
    """Give the host the guest's lines. Those of the nest with fewer iterations weigh less."""
    ours, theirs = (max(typical(nest.volume), 1) for nest in (host, guest))
    if theirs > ours:
        host.sources = {line: weight * ours / theirs for line, weight in host.sources.items()}
    for line, weight in guest.sources.items():
        host.note(line, weight * min(theirs / ours, 1))


def _with_early_scalars(steps: list[PendingStep]) -> list[PendingStep]:
    """Return an order in which the last exit comes sooner, though exits keep their own order.

    An optimizer checks numbers, such as its count of steps, that need nothing of the backward pass.
    """
    scalars: set[PendingStep] = set()
    computed: set[Value] = set()
    for step in steps:
        is_scalar = isinstance(step, Nest) and not (step.claim or step.alone or finest(step.axes))
        if is_scalar and computed.isdisjoint(step.reads()):
            scalars.add(step)
        else:
            computed.update(step.writes())
    exits = [at for at, step in enumerate(steps, 1) if step.exits]
    start = max((at for at in exits if steps[at - 1] not in scalars), default=0)
    end = max(exits, default=0)
    return steps[:start] + sorted(steps[start:end], key=lambda s: s not in scalars) + steps[end:]


def _worth_merging(host: Nest, guest: Nest) -> bool:
    weight = host.weight + guest.weight
    reduces = host.reduced or guest.reduced
    if host.claim:
        plain = not (reduces or guest.exits or guest.updates or guest.merged_into)
        return plain and guest.time < 0 and weight <= MAX_EPILOGUE_WEIGHT
    # An input can be updated in place only by a kernel that makes one pass and never exits.
    if (host.updates or guest.updates) and (reduces or host.exits or guest.exits):
        return False
    if bool(host.reduced) != bool(guest.reduced):
        reduction, pointwise = (host, guest) if host.reduced else (guest, host)
        if not (_is_cached(pointwise) or _reduces_rows(reduction)):
            return False
    accesses = len(host.loads) + len(host.stores) + len(guest.loads) + len(guest.stores)
    return weight <= MAX_WEIGHT and accesses <= MAX_ACCESSES


def _is_cached(nest: Nest) -> bool:
    return typical(nest.volume) <= CACHED_VOLUME


def _reduces_rows(nest: Nest) -> bool:
    """Return whether a reduction walks memory in order, and keeps a loop for threads to share."""
    axes, reduced = finest(nest.axes), finest(nest.reduced)
    return axes[-1] in reduced and len(reduced) < len(axes)


def _pair_loops(host: Nest, guest: Nest, links: list[Link]) -> dict[Axis, Axis] | None:
    """Return the host's axis for each of the guest's, if one nest can do the work of both.

    Either they have the same loops, or one has just those that the other's reductions keep.
    """
    if not (host.axes or guest.axes):
        return {}
    pairing = pair(links)
    if pairing is None:
        return None
    linked = set(pairing.values())
    host_rest = [axis for axis in finest(host.axes) if axis not in linked]
    guest_rest = [axis for axis in finest(guest.axes) if axis not in pairing]
    if host_rest and guest_rest:
        rest = pair([(row_major(host_rest), row_major(guest_rest))])
        if rest is None:
            return None
        pairing |= rest
    elif host_rest or guest_rest:
        wide, narrow = (host, guest) if host_rest else (guest, host)
        kept_only = set(host_rest or guest_rest) == set(finest(wide.reduced))
        return pairing if kept_only and not narrow.reduced else None
    if host.reduced and guest.reduced:
        same = {pairing[axis] for axis in finest(guest.reduced)} == set(finest(host.reduced))
        return pairing if same else None
    return pairing


def _fits_epilogue(product: Nest, guest: Nest, pairing: dict[Axis, Axis]) -> bool:
    """Return whether each address of `guest` is affine in the product's own dimensions."""
    if not any(axis.parts for axis in product.axes):
        return True
    indices = [access.detail.at for access in (*guest.loads, *guest.stores)]
    for index in indices + [expr.detail for expr in guest.indices]:
        strides = {pairing[axis]: stride for axis, stride in resolve(index.strides).items()}
        if any(stride_along(axis, strides) is None for axis in product.axes):
            return False
    return True

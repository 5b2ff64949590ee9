"""Finds what a replay both reads and writes, which another thread could change in between.

Eager's `count += 1` is over in an instant. A replay reads `count` in its guards, runs its kernels
without the GIL, and stores the sum after them. Three things keep such updates from being lost:

- A sum is stored as an increment of whatever the place holds by then.
- Calls that update the same place or tensor take turns: see `turns`.
- If other code has changed a place meanwhile, a replay that has changed nothing yet exits.
"""

import collections
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ostinato._torch.tensor_abi import is_aten
from ostinato.ir import prims
from ostinato.ir import recipe as r
from ostinato.ir.evaluator import namespace
from ostinato.ir.graph import Graph, Node, Value
from ostinato.runtime.guards import members
from ostinato.runtime.guards.rounds import loads, reads

_KEYED = ("setitem", "__setitem__", "pop", "__setattr__", "__delattr__")
# No count that a program compares with is this large, so such a bound only detects overflow.
_FAR = 2**52


@dataclass(frozen=True, slots=True)
class Place:
    """A key or a member of the object in `holder`, or all its contents if `name` is None."""

    holder: r.Slot
    name: Any
    #: The guards that read it.
    loads: tuple[r.Step, ...]
    #: Whether the call only adds to it, and makes no other use of it.
    commutes: bool = False


@dataclass(frozen=True, slots=True)
class Sum:
    """A number that the call adds to: it was in `old`, and the steps `current` load it again."""

    old: r.Slot
    current: tuple[r.Step, ...]


@dataclass(slots=True)
class Updates:
    """The tensors and places that a replay updates, and how to keep other threads' updates."""

    tensors: Sequence[r.Slot] = ()
    places: list[Place] = field(default_factory=list)
    #: By its `out`, each effect whose last argument is a sum.
    sums: dict[r.Slot, Sum] = field(default_factory=dict)
    #: Steps that miss if a place has changed since the guards.
    rechecks: list[r.Step] = field(default_factory=list)


def find_updates(recipe: r.Recipe, graph: Graph) -> Updates:
    """Return what a replay updates. The graph's inputs and outputs are the recipe's first."""
    written = [recipe.inputs[at] for at in graph.written_inputs()]
    updates = Updates(written)
    if not any(_may_overwrite(step) for step in recipe.after):
        return updates
    finder = _Finder(recipe, graph)
    ops = {node.op for node in graph.nodes}
    can_exit = not written and all(is_aten(op) or isinstance(op, prims.Prim) for op in ops)
    cleared = set()
    for step in recipe.after:
        if not isinstance(step, r.Apply) or not step.args or step.args[0] in cleared:
            continue
        if (place := finder.place_of(step)) is None:
            continue
        if place.name is None:
            cleared.add(place.holder)
        if found := finder.sum_in(step, place):
            updates.sums[step.out] = found
            place = replace(place, commutes=finder.only_adds(found.old, step.args[-1]))
        elif can_exit:
            updates.rechecks += finder.rechecks(place)
        updates.places.append(place)
    return updates


class _Finder:
    """Answers questions about the places that a recipe's effects overwrite."""

    def __init__(self, recipe: r.Recipe, graph: Graph) -> None:
        self._nodes, self._new_slots = graph.nodes, itertools.count(recipe.slots)
        self._users: dict[Value, list[int]] = collections.defaultdict(list)
        for position, node in enumerate(graph.nodes if recipe.after else ()):
            for value in node.operands:
                if value.type.number:
                    self._users[value].append(position)
        self._known_keys: dict[r.Slot, dict[Any, r.Slot]] = {}
        self._inputs = dict(zip(recipe.inputs, graph.inputs))
        self._outputs = dict(zip(recipe.outputs, graph.outputs))
        self._readers: dict[r.Slot, list[r.Step]] = collections.defaultdict(list)
        self._values: dict[r.Slot, Any] = {}
        self._constants: dict[int, r.Slot] = {}
        for step in recipe.before:
            if type(step) is r.Known:
                self._values[step.out], self._constants[id(step.value)] = step.value, step.out
            elif type(step) is r.Is or type(step) is r.Equals:
                self._values[step.of] = step.value
                self._readers[step.of].append(step)
            else:
                for slot in reads(step):
                    self._readers[slot].append(step)
        self._values |= {step.out: step.value for step in recipe.after if type(step) is r.Known}
        self._late_uses = collections.Counter(slot for s in recipe.after for slot in reads(s))
        self._late_uses.update((*recipe.inputs, recipe.result))

    def _uses(self, slot: r.Slot) -> int:
        return len(self._readers[slot]) + self._late_uses[slot]

    def place_of(self, effect: r.Apply) -> Place | None:
        """Return what an effect overwrites, if the call depended on what was there."""
        verb, holder = getattr(effect.function, "__name__", ""), effect.args[0]
        if verb in ("__set__", "__delete__"):
            return self._member(holder, getattr(effect.function, "__self__", None))
        if verb == "clear":
            whole = tuple(self._contents(holder))
            return Place(holder, None, whole) if whole else None
        if verb not in _KEYED:
            return None
        if isinstance(owner := self._values.get(holder), type):
            holder = self._constants.get(id(namespace(owner)), holder)
        return self._entry(holder, effect.args[1])

    def _member(self, holder: r.Slot, descriptor: Any) -> Place | None:
        for step in self._readers[holder]:
            if isinstance(step, r.Attribute) and step.descriptor is descriptor:
                if self._uses(step.out):
                    return Place(holder, descriptor, (step,))
        return None

    def _contents(self, holder: r.Slot) -> Iterator[r.Step]:
        for step in self._readers[holder]:
            if isinstance(step, r.Items | r.Entries):
                yield step
            elif isinstance(step, r.Apply) and step.args == (holder,):  # It lists a container.
                if items := [s for s in self._readers[step.out] if isinstance(s, r.Items)]:
                    yield step
                    yield from items

    def _entry(self, holder: r.Slot, key_slot: r.Slot) -> Place | None:
        key, whole = self._values.get(key_slot, r.ABSENT), tuple(self._contents(holder))
        if key is r.ABSENT or isinstance(key, torch.Tensor):  # Each call may have another.
            return Place(holder, None, whole) if whole else None
        fields = [step for step in self._readers[holder] if isinstance(step, r.Fields)]
        if holder not in self._known_keys:
            pairs = [(self._values.get(k, r.ABSENT), v) for s in whole for k, v in _pairs(s)]
            pairs += [pair for step in fields for pair in zip(step.keys, step.outs)]
            self._known_keys[holder] = dict(pairs)
        found = self._known_keys[holder]
        is_watched = bool(whole) or any(key in step.watched for step in fields)
        if not is_watched or (key in found and not self._uses(found[key])):
            return None
        outs, keys = ((found[key],), (key,)) if key in found else ((), ())
        return Place(holder, (key,), (r.Fields(outs, holder, keys, frozenset({key})),))

    def rechecks(self, place: Place) -> Iterator[r.Step]:
        """Yield steps that load a place again, and miss unless it holds the same objects."""
        renamed: dict[r.Slot, r.Slot] = {}

        def new(slot: r.Slot) -> r.Slot:
            renamed[slot] = next(self._new_slots)
            return renamed[slot]

        for step in place.loads:
            if isinstance(step, r.Attribute) and not members.find(step.descriptor):
                continue  # Its getter may make a new object each time.
            yield _loading_into(step, new, renamed)
            if not isinstance(step, r.Apply):
                yield from (r.Same(slot, renamed[slot]) for slot in loads(step))

    def sum_in(self, effect: r.Apply, place: Place) -> Sum | None:
        """Return the `Sum` if the effect stores the place's old number plus something else."""
        if place.name is None or len(loads(load := place.loads[0])) != 1:
            return None
        (old,) = loads(load)
        start, end = self._inputs.get(old), self._outputs.get(effect.args[-1])
        if not (start and end and start.type.number and end in self._follow(start)[0]):
            return None
        out = next(self._new_slots)
        if isinstance(load, r.Attribute):
            return Sum(old, (replace(load, out=out),))
        key = r.Known(next(self._new_slots), place.name[0])
        return Sum(old, (key, r.Apply(out, dict.get, (place.holder, key.out))))

    def only_adds(self, old: r.Slot, new: r.Slot) -> bool:
        """Return whether only one effect, and checks for overflow, depend on `old`."""
        _, dependants, matters = self._follow(self._inputs[old])
        outputs = [slot for slot, value in self._outputs.items() if value in dependants]
        is_guarded = any(not isinstance(step, r.TypeIs) for step in self._readers[old])
        is_stored = self._late_uses[old] > 1
        has_one_use = outputs == [new] and self._uses(new) == 1
        return has_one_use and not (matters or is_guarded or is_stored)

    def _follow(self, start: Value) -> tuple[set[Value], set[Value], bool]:
        """Return the sums that include `start`, its dependants, and if a tensor or check is one."""
        sums, dependants, matters = {start}, {start}, False
        pending, done = list(self._users[start]), -1
        while pending:
            position = heapq.heappop(pending)
            node, is_done, done = self._nodes[position], position == done, position
            if is_done or _detects_overflow(node):
                continue
            taken = [value for value in node.operands if value in dependants]
            results = [value for value in node.results if value]
            dependants.update(results)
            for later in (later for value in results for later in self._users[value]):
                heapq.heappush(pending, later)
            matters |= not results or not all(value.type.number for value in results)
            adds = node.op is prims.add or (node.op is prims.sub and node.args[0] is taken[0])
            if adds and len(taken) == 1 and taken[0] in sums:
                sums.update(results)
        return sums, dependants, matters


def _may_overwrite(step: r.Step) -> bool:
    verb = getattr(step.function, "__name__", "") if type(step) is r.Apply else ""
    return verb in ("__set__", "__delete__", "clear", *_KEYED)


def _detects_overflow(node: Node) -> bool:
    is_far = any(type(arg) in (int, float) and abs(arg) >= _FAR for arg in node.args)
    return is_far and all(value and value.type.dtype is torch.bool for value in node.results)


def _pairs(step: r.Step) -> Iterator[tuple[r.Slot, r.Slot]]:
    """Return the keys and values of a dict loaded whole, or of an ordered one as a list."""
    if isinstance(step, r.Entries):
        return zip(step.keys, step.values)
    return zip(step.outs[::2], step.outs[1::2]) if isinstance(step, r.Items) else iter(())


def _loading_into(
    step: Any, new: Callable[[r.Slot], r.Slot], renamed: dict[r.Slot, r.Slot]
) -> r.Step:
    if isinstance(step, r.Apply | r.Attribute):
        return replace(step, out=new(step.out))
    step = replace(step, of=renamed.get(step.of, step.of))
    if isinstance(step, r.Entries):
        return replace(step, keys=tuple(map(new, step.keys)), values=tuple(map(new, step.values)))
    return replace(step, outs=tuple(map(new, step.outs)))

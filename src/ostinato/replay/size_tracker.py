"""Notices that recordings differ only in the sizes of tensors, and which sizes keep changing."""

import collections
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ostinato.diagnostics import Refusal, refusal_for
from ostinato.ir import recipe as r
from ostinato.record.guarded_recorder import GuardedRecorder
from ostinato.record.recording import Recording, constant_key
from ostinato.record.sizes.probes import Site, selections
from ostinato.replay.control import this_thread

#: Two sizes are usual, as an epoch's last batch is short, and each gets code of its own.
DISTINCT_SIZES = 3
#: A call with this many operators is dear to record, so two first sizes can be enough.
DEAR_OPERATORS = 100
#: A size may equal another by chance, which ties them; a later one will not.
ATTEMPTS = 3
_MAX_FAMILIES, _MAX_SYMBOLIC = 16, 16

Dimensions = dict[r.Slot, set[int]]


class _Argument(NamedTuple):
    """What is kept of an argument, which must not be held."""

    #: A tensor's dtype and rank, a number's value, or else the type.
    kind: Any
    address: int
    sizes: tuple[int, ...] = ()


@dataclass
class _Family:
    """Recordings that take the same tensors and arguments, but for sizes."""

    guards: list[Any]
    #: These are by each tensor's place among the guarded ones.
    first: dict[int, tuple[Any, ...]]
    shapes: set[tuple[Any, ...]] = field(default_factory=set)
    varying: Dimensions = field(default_factory=dict)
    #: The sizes that each line's selections first gave, and the places of those that have varied.
    first_counts: dict[Site, list[int]] = field(default_factory=dict)
    varying_counts: dict[Site, set[int]] = field(default_factory=dict)
    has_obstacle: bool = False
    failures: int = 0
    successes: int = 0


class SizeTracker:
    """Follows the sizes in one function's recordings, and decides when to make them symbolic."""

    def __init__(self) -> None:
        #: Why some size that keeps changing cannot be symbolic.
        self.obstacle: Refusal | None = None
        self._families: list[_Family] = []
        self._failures: collections.Counter[Refusal] = collections.Counter()
        #: The arguments of the last two calls, until one has been recorded.
        self._calls: list[dict[Any, _Argument]] = []

    @property
    def _has_succeeded(self) -> bool:
        return any(family.successes for family in self._families)

    def note_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Note the arguments of a call that is about to run, in case it is only watched."""
        self._calls = [] if self._families else [*self._calls[-1:], _arguments(args, kwargs)]

    def _watched_sizes(self, recorder: GuardedRecorder) -> dict[r.Slot, tuple[int, ...]]:
        """Return the sizes of the arguments in the call before, if it differed in nothing else."""
        if len(self._calls) < 2 or not recorder.walk:
            return {}
        before, now = ({key: x.kind for key, x in call.items()} for call in self._calls)
        if before != now:
            return {}
        tracked = {key: recorder.walk.by_id.get(x.address) for key, x in self._calls[1].items()}
        slots = {key: recorder.slots[x] for key, x in tracked.items() if x in recorder.slots}
        return {slots[key]: x.sizes for key, x in self._calls[0].items() if key in slots}

    def generalised(
        self, recorder: GuardedRecorder, recording: Recording | None, fn: Callable[..., Any]
    ) -> Recording | None:
        """Note a new recording. Return it with symbolic sizes, if some keep changing."""
        dimensions, sites = self._changing(recording, recorder) if recording else ({}, set())
        if not (recording and (dimensions or sites)):
            return None
        if self.obstacle and self._failures[self.obstacle] > ATTEMPTS and not self._has_succeeded:
            self._families[0].has_obstacle = True  # The same line has stopped other families.
            return None
        recorder.tape.meter.symbolic_runs += 1
        # An import adds to state that the call may read, such as the loggers.
        symbolic, obstacle, modules = None, None, len(sys.modules)
        try:
            from ostinato.record.sizes.guarded import generalise_recording

            symbolic, obstacle = generalise_recording(recorder, recording, fn, dimensions, sites)
        except Exception as error:
            obstacle = refusal_for(error, "its run with symbolic sizes")
        self._families[0].failures += bool(obstacle) and len(sys.modules) == modules
        if obstacle and obstacle.source:
            self._failures[obstacle] += 1
        self._families[0].has_obstacle |= bool(obstacle)
        self._families[0].successes += bool(symbolic)
        self.obstacle = obstacle
        return symbolic

    def _changing(
        self, recording: Recording, recorder: GuardedRecorder
    ) -> tuple[Dimensions, set[Site]]:
        """Note a recording's sizes. Return the dimensions and selections that need symbols."""
        steps = recording.recipe.before
        tensors = [step for step in steps if type(step) is r.TensorIs]
        sizes = dict(enumerate(step.type.sizes for step in tensors))
        watched, counts = self._watched_sizes(recorder), _counts(recording)
        enough = 2 if this_thread.is_warming else DISTINCT_SIZES
        first = {at: watched.get(step.of, sizes[at]) for at, step in enumerate(tensors)}
        family = self._family(_outline(recording), first)
        if first != sizes:
            family.shapes.add((*first.values(), *map(tuple, counts.values())))
            # What a call changes may include a number that only a second recording would find.
            if recorder.tape.operators > DEAR_OPERATORS and not recorder.code_profile.shares_state:
                enough = 2
        sites = set()
        for site, found in counts.items():
            pairs = enumerate(zip(found, family.first_counts.setdefault(site, found)))
            varied = family.varying_counts.setdefault(site, set())
            varied.update(at for at, (count, first) in pairs if count != first)
            if any(count > 1 and at in varied for at, count in enumerate(found)):
                sites.add(site)
        if len(family.shapes) < DISTINCT_SIZES:
            family.shapes.add((*sizes.values(), *map(tuple, counts.values())))
        for slot, now in sizes.items():
            if now != family.first[slot]:
                dims = (dim for dim, size in enumerate(now) if size != family.first[slot][dim])
                family.varying.setdefault(slot, set()).update(dims)
        if len(family.shapes) < enough or family.failures >= ATTEMPTS:
            return {}, set()
        if family.successes >= _MAX_SYMBOLIC:
            return {}, set()
        # Torch takes other paths at 0 and 1, so such a call says nothing of larger ones.
        large = {s: {d for d in dims if sizes[s][d] > 1} for s, dims in family.varying.items()}
        return {tensors[at].of: dims for at, dims in large.items() if dims}, sites

    def explained(self, refusal: Refusal) -> Refusal:
        """Return the refusal, with its cause if that is a size that cannot be symbolic."""
        if not (self.obstacle and self._families[0].has_obstacle):
            return refusal
        reason = f"its sizes keep changing, and {self.obstacle.reason}"
        return Refusal(reason, self.obstacle.source, self.obstacle.advice or refusal.advice)

    def _family(self, guards: list[Any], sizes: dict[r.Slot, tuple[Any, ...]]) -> _Family:
        found = next((f for f in self._families if f.guards == guards), _Family(guards, sizes))
        others = (family for family in self._families if family is not found)
        self._families = [found, *others][:_MAX_FAMILIES]
        return found


def _counts(recording: Recording) -> dict[Site, list[int]]:
    """Return the sizes of the results of each line's selections."""
    found: dict[Site, list[int]] = {}
    for node in selections(recording.graph):
        sizes = found.setdefault((node.op, node.source), [])
        sizes += [size for result in node.results if result for size in result.type.sizes]
    return found


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, _Argument]:
    """Return the arguments by their places. The values of a batch in a dict count too."""
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    for place, batch in list(given.items()):
        if type(batch) is dict:
            given |= {(place, key): x for key, x in batch.items() if type(key) is str}
    return {
        place: _Argument((x.dtype, x.dim()), id(x), tuple(x.shape))
        if type(x) is torch.Tensor and not x.is_nested
        else _Argument(x if type(x) in (int, float) else id(type(x)), 0)
        for place, x in given.items()
    }


def _outline(recording: Recording) -> list[Any]:
    """Return what the guards require of the arguments and of tensors, apart from sizes."""
    found: list[Any] = []
    for step in recording.recipe.before:
        if type(step) is r.TensorIs:
            type_, label = step.type, recording.labels.get(step.of)
            found.append((label, type_.dtype, len(type_.sizes), step.requires_grad, step.inference))
        elif type(step) is r.Equals or type(step) is r.Is:
            if recording.is_argument(step.of):
                found.append((recording.labels[step.of], constant_key(step.value)))
    return found

"""Sorts a recipe's guards into those that run at every call and those that are remembered.

Most loads only follow pointers, and find at each call what they found at the last. Such a step is
*remembered*: it runs again only if a word that it read has changed, or if it is given another
object. Remembered steps run no Python code, so within a round nothing that they have passed can
be freed, and they need hold no references.
"""

import collections
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ostinato.ir import recipe as r
from ostinato.runtime.guards import dicts, members

_IMMUTABLE_TYPE = 1 << 8
_CHECKS_OF_ONE, _PLAIN_CHECKS = (r.Is, r.TypeIs, r.Equals), (r.TypeIs, r.Same, r.Distinct)
_OF_DICTS = (r.Fields, r.Entries)
_LOOKS_INTO = (r.Namespace, r.Items, *_OF_DICTS)
_ATOMS = frozenset(
    {types.NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device}
)


@dataclass(slots=True)
class Remembered:
    """A step, and the checks of what it loads that hold for as long as it does."""

    step: r.Step
    reads: Sequence[r.Slot]
    loads: Sequence[r.Slot]
    checks: list[r.Guard]


@dataclass(frozen=True, slots=True)
class Round:
    """Steps that run together: first the `remembered`, which may read earlier rounds' loads."""

    remembered: list[Remembered] = field(default_factory=list)
    others: list[r.Step] = field(default_factory=list)


def into_rounds(steps: Sequence[r.Step], known: set[r.Slot]) -> list[Round]:
    """Sort steps into rounds, each after the checks of what it reads. `known` are constants."""
    if not dicts.has_tags():
        return [Round(others=list(steps))]
    rounds: dict[int, Round] = collections.defaultdict(Round)
    round_of = {r.ARGS: 0, r.KWARGS: 0} | dict.fromkeys(known, 1)
    loaders: dict[r.Slot, Remembered] = {}
    plain: dict[int, bool] = {}
    for step in steps:
        if isinstance(step, _CHECKS_OF_ONE):
            loader = loaders.get(step.of)
            if loader and _holds_with(step, loader.step):
                loader.checks.append(step)
                continue
        given, loaded = reads(step), loads(step)
        is_remembered = _is_plain_load(step, plain) or (
            isinstance(step, _PLAIN_CHECKS) and all(s in loaders or s in known for s in given)
        )
        number = 0
        for slot in given:
            after = round_of[slot] + (is_remembered and slot not in loaders and slot not in known)
            number = after if after > number else number
        for slot in loaded:
            round_of[slot] = number
        if is_remembered:
            rounds[number].remembered.append(unit := Remembered(step, given, loaded, []))
            for slot in loaded:
                loaders[slot] = unit
        else:
            rounds[number].others.append(step)
    return [rounds[number] for number in sorted(rounds)]


def _is_plain_load(step: r.Step, plain: dict[int, bool]) -> bool:
    """`plain` keeps, by id, the answers for the descriptors and sets of keys that steps share."""
    if type(step) is r.Attribute:
        if id(step.descriptor) not in plain:
            plain[id(step.descriptor)] = members.find(step.descriptor) is not None
        return plain[id(step.descriptor)]
    if not isinstance(step, _LOOKS_INTO) or step.of in (r.ARGS, r.KWARGS):  # new at each call
        return False
    if type(step) is r.Fields:
        if id(step.watched) not in plain:
            plain[id(step.watched)] = set(map(type, step.watched)) <= {str, int}
        return plain[id(step.watched)]
    return True


def _holds_with(check: r.Is | r.TypeIs | r.Equals, load: r.Step) -> bool:
    """Return whether a check that has passed still holds while `load` need not run again."""
    if isinstance(check, r.Is):
        return True
    # Only a dict can tell that it holds the same object, and not a new one at that address.
    if not isinstance(load, _OF_DICTS):
        return False
    if isinstance(check, r.TypeIs):  # Other objects may be given another `__class__`.
        return bool(check.kind.__flags__ & _IMMUTABLE_TYPE) and check.kind is not types.ModuleType
    return type(check.value) in _ATOMS


_READS: dict[type, Callable[[Any], Sequence[r.Slot]]] = {
    r.Same: operator.attrgetter("of", "other"),
    r.Distinct: operator.attrgetter("slots"),
    r.Apart: lambda step: (*step.written, *step.read),
    r.Apply: operator.attrgetter("args"),
    r.Pack: operator.attrgetter("items"),
    r.Known: lambda step: (),
}
_LOADS_ONE = frozenset({r.Known, r.Attribute, r.Namespace, r.Apply, r.Pack})


def reads(step: Any) -> Sequence[r.Slot]:
    """Return the slots that a step reads."""
    return _READS[type(step)](step) if type(step) in _READS else (step.of,)


def loads(step: Any) -> Sequence[r.Slot]:
    """Return the slots that a step fills."""
    if type(step) is r.Entries:
        return step.keys + step.values
    return (step.out,) if type(step) in _LOADS_ONE else getattr(step, "outs", ())

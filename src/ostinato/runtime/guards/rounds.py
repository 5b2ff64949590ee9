"""Sorts a recipe's guards into those that run at every call and those that are remembered.

Most loads only follow pointers, and find at each call what they found at the last. Such a step is
*remembered*: it runs again only if a word that it read has changed, or if it is given another
object. Remembered steps run no Python code, so within a round nothing that they have passed can
be freed, and they need hold no references.
"""

import collections
import types
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ostinato.ir import recipe as r
from ostinato.runtime.guards import dicts, members

_IMMUTABLE_TYPE = 1 << 8
_ATOMS = frozenset(
    {types.NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device}
)


@dataclass(frozen=True, slots=True)
class Remembered:
    """A step, and the checks of what it loads that hold for as long as it does."""

    step: r.Step
    checks: list[r.Guard] = field(default_factory=list)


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
    for step in steps:
        if isinstance(step, r.Is | r.TypeIs | r.Equals):
            loader = loaders.get(step.of)
            if loader and _holds_with(step, loader.step):
                loader.checks.append(step)
                continue
        given = reads(step)
        settled = [slot in loaders or slot in known for slot in given]
        is_remembered = _is_plain_load(step) or (_is_plain_check(step) and all(settled))
        number = max(
            (round_of[slot] + (is_remembered and not ok) for slot, ok in zip(given, settled)),
            default=0,
        )
        round_of.update(dict.fromkeys(loads(step), number))
        if is_remembered:
            rounds[number].remembered.append(Remembered(step))
            loaders.update(dict.fromkeys(loads(step), rounds[number].remembered[-1]))
        else:
            rounds[number].others.append(step)
    return [rounds[number] for number in sorted(rounds)]


def _is_plain_load(step: r.Step) -> bool:
    if isinstance(step, r.Attribute):
        return members.find(step.descriptor) is not None
    if not isinstance(step, r.Namespace | r.Fields | r.Entries | r.Items):
        return False
    if isinstance(step, r.Fields) and not set(map(type, step.watched)) <= {str, int}:
        return False
    return step.of not in (r.ARGS, r.KWARGS)  # which are new at each call


def _is_plain_check(step: r.Step) -> bool:
    return isinstance(step, r.TypeIs | r.Same | r.Distinct)


def _holds_with(check: r.Is | r.TypeIs | r.Equals, load: r.Step) -> bool:
    """Return whether a check that has passed still holds while `load` need not run again."""
    if isinstance(check, r.Is):
        return True
    # Only a dict can tell that it holds the same object, and not a new one at that address.
    if not isinstance(load, r.Fields | r.Entries):
        return False
    if isinstance(check, r.TypeIs):  # Other objects may be given another `__class__`.
        return bool(check.kind.__flags__ & _IMMUTABLE_TYPE) and check.kind is not types.ModuleType
    return type(check.value) in _ATOMS


def reads(step: r.Step) -> Sequence[r.Slot]:
    """Return the slots that a step reads."""
    match step:
        case r.Same():
            return step.of, step.other
        case r.Distinct():
            return step.slots
        case r.Apart():
            return (*step.written, *step.read)
        case r.Apply():
            return step.args
        case r.Pack():
            return step.items
        case r.Known():
            return ()
    return (step.of,)


def loads(step: r.Step) -> Sequence[r.Slot]:
    """Return the slots that a step fills."""
    if isinstance(step, r.Entries):
        return (*step.keys, *step.values)
    return (step.out,) if hasattr(step, "out") else getattr(step, "outs", ())

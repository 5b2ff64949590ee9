"""Finds what sets a recording apart from a wrapper's others: a guard, or the side of a branch."""

import collections
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ostinato.diagnostics import Source
from ostinato.ir import recipe as r
from ostinato.ir.specialise import map_type
from ostinato.ir.wording import conditions
from ostinato.record.recording import Recording, constant_key
from ostinato.record.state.spelling import KEYWORD
from ostinato.replay.forks import outcomes
from ostinato.replay.misses import show_required, show_value

_MOST_TOLD = 4


class Fact(NamedTuple):
    """Something that holds in every call that a recording replays."""

    text: str
    #: The path of the object that it is about, or else its line.
    path: str = ""
    source: Source | None = None


class _Branch(NamedTuple):
    """A line at which Python read a value, and how often it had by then."""

    source: Source | None
    times: int


class Facts:
    """What one recording requires of a call. A fact is put into words only if it is shown."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    @functools.cached_property
    def required(self) -> dict[Hashable, tuple[Any, Any]]:
        """By its subject, in the order of testing: a requirement, and the step or fact for it."""
        recording = self._recording
        found: dict[Any, tuple[Any, Any]] = {}
        for step in recording.recipe.before:
            if (wanted := _wanted(step)) is not None:
                route = recording.labels.get(getattr(step, "of", -1))
                found[route, isinstance(step, r.Items | r.Entries)] = wanted, step
        if ("kwargs", True) in found:
            keys = [x for (route, _), (_, x) in found.items() if KEYWORD.fullmatch(route or "")]
            text = _keywords([key.value for key in keys if type(key) is r.Equals], recording)
            found["kwargs", True] = text, Fact(text)
        if sizer := recording.sizer:
            for text, source in conditions(sizer.signature.assumptions, recording.size_names):
                found[text] = True, Fact(text, source=source)
        return found | dict(_branches(recording))

    def fact(self, subject: Hashable) -> Fact:
        step, recording = self.required[subject][1], self._recording
        if isinstance(step, Fact):
            return step
        # No one line needs a tensor's type.
        path = "" if type(step) is r.TensorIs else recording.path(step.of)
        return Fact(demand(step, recording), path)


def telling(ours: Facts, every: Sequence[Facts]) -> list[Fact]:
    """Return a few facts of one recording, of which each of the others lacks at least one."""
    chosen: dict[Hashable, None] = {}
    for theirs in (other.required for other in every if other is not ours):
        unlike = [s for s, (x, _) in ours.required.items() if s not in theirs or theirs[s][0] != x]
        # A subject that the other does not have at all may only follow from an earlier difference.
        unlike = [subject for subject in unlike if subject in theirs] or unlike
        branches = [subject for subject in unlike if type(subject) is _Branch]
        for group in (branches, [subject for subject in unlike if type(subject) is not _Branch]):
            if group and chosen.keys().isdisjoint(group):
                chosen[group[0]] = None
    return [ours.fact(subject) for subject in ours.required if subject in chosen][:_MOST_TOLD]


def _wanted(step: r.Step) -> Any:
    """Return what a step requires of its object, in a form that can be compared."""
    match step:
        case r.Is() | r.Equals():
            return "is", constant_key(step.value)
        case r.TypeIs():
            return step.kind
        case r.TensorIs():
            # What its symbols stand for, and how they are tied, is among the conditions on sizes.
            type_ = map_type(step.type, lambda size: None)
            return step.kind, type_, step.requires_grad, step.inference
        case r.Same():
            return "shared"
        case r.Items():
            return len(step.outs)
        case r.Entries():
            return len(step.keys)
    return None


def demand(step: r.Step, recording: Recording) -> str:
    """Return in words what a step requires of a call, or "" if it only loads something."""
    path = recording.path(step.of) if hasattr(step, "of") else ""
    match step:
        case r.Is():
            return f"{path} is {show_value(step.value)}"
        case r.Equals():
            return f"{path} == {show_value(step.value)}"
        case r.TypeIs():
            return f"{path} is a {step.kind.__name__}"
        case r.Same():
            return " is ".join(recording.paths_of_one(step.of, step.other))
        case r.TensorIs():
            return f"{path} is {show_required(step, recording)}"
        case r.Items(of=r.ARGS) | r.Entries(of=r.KWARGS):
            return f"{path} is {_wanted(step)}"
        case r.Items() | r.Entries():
            return f"len({path}) == {_wanted(step)}"
        case r.Distinct():
            return f"{len(step.slots)} objects are distinct"
        case r.Apart():
            return f"the {len(step.written)} tensors that it writes overlap no other input"
    return ""


def _keywords(names: list[str], recording: Recording) -> str:
    shown = ", ".join(x if x in recording.spelling.keywords else show_value(x) for x in names)
    return f"its keyword arguments are {shown}" if names else "it has no keyword arguments"


def _branches(recording: Recording) -> Iterator[tuple[Hashable, tuple[str, Fact]]]:
    """Yield what Python found each time that it read a value, by the line and the time."""
    times: collections.Counter[Source | None] = collections.Counter()
    for (source, _), outcome in outcomes(recording.graph):
        times[source] += 1
        what = "the condition" if outcome in ("True", "False") else "the number read"
        again = f", in check {times[source]} of its line" * (times[source] > 1)
        fact = Fact(f"{what} is {outcome}{again}", source=source)
        yield _Branch(source, times[source]), (outcome, fact)

"""One recorded call, as data that holds none of the call's tensors."""

import functools
import itertools
import operator
import re
from dataclasses import dataclass, field
from typing import Any

import torch

from ostinato.diagnostics import Refusal, Source
from ostinato.ir.diff import node_keys, step_key
from ostinato.ir.graph import Graph
from ostinato.ir.recipe import ARGS, KWARGS, Apply, Recipe, Slot
from ostinato.ir.wording import size_names
from ostinato.record.state.kinds import ATOM, fingerprint, kind_of
from ostinato.record.state.spelling import Spelling

_FROM_ARGUMENTS = re.compile(r"(kw)?args\b")


@dataclass(eq=False)
class Recording:
    """A call's graph, with the recipe that guards it and repeats its effects."""

    graph: Graph
    recipe: Recipe
    #: The route to what each of the recipe's slots holds.
    labels: dict[Slot, str]
    #: Generators that operators were given by name.
    generators: tuple[torch.Generator, ...] = ()
    #: The inputs, by index, whose version counters the backward's bridge must move.
    bumps: tuple[int, ...] = ()
    #: By route, the line that needed the exact value of a number that keeps changing.
    pins: dict[str, Source | None] = field(default_factory=dict)
    #: How gradients flow back, if some output has a history and the recording is to be compiled.
    derivative: Any = field(default=None, repr=False)
    #: If sizes are symbolic, what finds their values; the recipe's last input is its result.
    sizer: Any = None
    #: If some of those depend on values, what adds them to the sizer's, with probes to compile.
    prober: Any = None
    #: What turns its labels into the paths that a person would write.
    spelling: Spelling = field(default_factory=Spelling, repr=False)

    def is_argument(self, slot: Slot) -> bool:
        """Return whether a slot holds an argument or a region's variable, or a part of one."""
        return bool(_FROM_ARGUMENTS.match(self.labels.get(slot, "")))

    def path(self, slot: Slot) -> str:
        """Return what a person would call the object in a slot, or else what is guarded of it."""
        if slot in (ARGS, KWARGS):
            return f"the number of {'positional' if slot == ARGS else 'keyword'} arguments"
        return self.spelling(self.labels.get(slot, "an object"))

    def paths_of_one(self, slot: Slot, other: Slot) -> tuple[str, str]:
        """Return different paths for two slots that hold one object, if their routes differ."""
        first, second = (self.spelling(self.labels[at], renames=False) for at in (slot, other))
        return first, second

    @functools.cached_property
    def size_names(self) -> dict[str, str]:
        """`x.shape[0]` and the like, for each symbol."""
        if not self.sizer:
            return {}
        return size_names(self.sizer.signature.types, self.sized_inputs, self.graph.nodes)

    @functools.cached_property
    def sized_inputs(self) -> list[str]:
        """The paths of the tensors that the sizer is given, in order."""
        steps = (step for step in reversed(self.recipe.before) if type(step) is Apply)
        given = next((step.args for step in steps if step.function is self.sizer), ())
        return [self.path(slot) for slot in given]

    def agrees_with(self, other: "Recording") -> bool:
        """Return whether both guard, compute and change the same things."""
        if self._outline != other._outline:
            return False
        ours, theirs = ((*each.recipe.before, *each.recipe.after) for each in (self, other))
        for at in itertools.compress(itertools.count(), map(operator.is_not, ours, theirs)):
            if step_key(ours[at], constant_key) != step_key(theirs[at], constant_key):
                return False
        return self._graph_key == other._graph_key

    @functools.cached_property
    def _graph_key(self) -> Any:
        return tuple(node_keys(self.graph))

    @property
    def _outline(self) -> Any:
        recipe = self.recipe
        counts = len(self.graph.nodes), len(recipe.before), len(recipe.after)
        return counts, recipe.inputs, recipe.outputs, recipe.result


@dataclass(frozen=True)
class Outcome:
    """What came of recording a call.

    With neither a recording nor a refusal, it was only watched, or ran code unknown to its walk.
    """

    result: Any
    recording: Recording | None = None
    refusal: Refusal | None = None
    #: Whether the refusal is for what the user's own code did, rather than a library's.
    refused_user: bool = False
    #: Whether the refusal is for the length of the call.
    is_too_long: bool = False
    #: Whether the cache wants the recording, which is then ready to be compiled.
    wanted: bool = False


def constant_key(value: Any) -> Any:
    """Return a key that is equal only for constants that a guard could not tell apart."""
    if type(value) is str:
        return value
    if type(value) is tuple:
        return tuple(map(constant_key, value))
    if kind_of(value) is not ATOM:
        return id(value)
    return type(value), fingerprint(value) or (
        repr(value) if value != value or value == 0 else value
    )

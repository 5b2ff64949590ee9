"""The common type of every compiled graph."""

import abc
import array
import sys
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from ostinato.diagnostics import Refusal
from ostinato.ir.prims import Exit
from ostinato.ir.specialise import Sizes
from ostinato.plan.steps import Plan

#: For each output in turn, the `.grad` that it will replace and its owner, or None twice.
#: The caller holds one more reference to each gradient. See `plans.donations`.
Donors = tuple[Tensor | None, ...] | None


class Timed(Protocol):
    """A plan for fixed sizes whose steps can be timed."""

    @property
    def plan(self) -> Plan: ...

    def profile(self, *inputs: Any) -> Sequence[float]:
        """Run once, writes and draws included, and return the seconds that each step took."""


class Executable(abc.ABC):
    """A compiled graph. If its sizes are symbolic, their `Sizes` follow the graph's inputs."""

    #: The steps that it runs on the CPU. One that runs on a GPU has None, and `explain`s itself.
    plan: Plan | None = None
    #: Why it must no longer be used, if it has found that out since it was compiled.
    refusal: Refusal | None = None
    #: Whether its plan came from the cache, so that making it counts as no compile.
    was_cached = False

    @abc.abstractmethod
    def __call__(self, *inputs: Any) -> list[Any]:
        """Return the graph's outputs, or raise `Exit` with nothing changed."""

    def call_with(self, donors: Donors, /, *inputs: Any) -> list[Any]:
        """Do the same, but perhaps write outputs over their donors."""
        return self(*inputs)

    def spare_for(self, output: int) -> int | None:
        """Return where native code may leave a tensor for the next run to use as this output."""
        return None

    @property
    @abc.abstractmethod
    def bytes_held(self) -> int:
        """The bytes of tables and tensors that it keeps between calls.

        Machine code and the CPU's working memory are shared, so they are not among them.
        """

    @property
    def last_exit(self) -> Exit | None:
        """The most recent exit on any thread, if it is known."""
        return None

    @property
    def last_exit_place(self) -> int:
        """A number that tells one cause of `last_exit` from another, at little cost."""
        return hash(str(self.last_exit))

    def timed(self, sizes: Sizes | None) -> Timed | None:
        """Return what runs at these sizes on the CPU, for a profile."""
        return None

    def explain(self) -> str:
        """Return what it does on a GPU, as text."""
        return ""


@runtime_checkable
class Bridging(Protocol):
    """Runs an executable, `forward`, and returns its first outputs with their history."""

    forward: Any

    def call_with(self, donors: Donors, /, *inputs: Any) -> list[Any]:
        """Run, and offer `forward` the donors."""


def bytes_in(*roots: Any) -> int:
    """Return the bytes of some nested containers, with the arrays and tensors in them."""
    sizes: dict[int, int] = {}
    pending = list(roots)
    while pending:
        each = pending.pop()
        if isinstance(each, Tensor):
            sizes[id(each)] = each.numel() * each.element_size()
        elif type(each) in (tuple, list, dict, array.array) and id(each) not in sizes:
            sizes[id(each)] = sys.getsizeof(each)
            if type(each) is not array.array:
                pending += each.values() if type(each) is dict else each
    return sum(sizes.values())

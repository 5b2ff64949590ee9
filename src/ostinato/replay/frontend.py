"""What a cache asks of the frontend that it serves."""

import abc
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ostinato.diagnostics import Refusal, Source
from ostinato.record.recording import Outcome, Recording
from ostinato.record.tape import Meter
from ostinato.replay.call_stats import Seconds
from ostinato.replay.control import Control
from ostinato.replay.misses import Miss
from ostinato.replay.siblings import Siblings

#: Says whether the cache will compile a recording.
Wanted = Callable[[Recording], bool]


class NewInputs(NamedTuple):
    """Inputs that need a recording of their own. Those with equal keys would share one."""

    key: Hashable


class Frontend(abc.ABC):
    """Runs and records the calls of one function. The cache decides when."""

    #: Runs a call eagerly.
    fn: Callable[..., Any]
    #: Whether `lookup` can ever find anything.
    knows_graphs = False
    #: Whether it serves something that the user made, as opposed to a region.
    is_public = True
    #: The other wrappers of the same code, if the cache may share entries with them.
    siblings: Siblings | None = None

    def __init__(self, control: Control | None = None) -> None:
        self.control = control or Control()

    @property
    def region_replays(self) -> int:
        """How many times a region has replayed inside the calls of `fn`."""
        return 0

    def region_caches(self) -> list[Any]:
        """Return the caches of those regions."""
        return []

    def region_seconds(self) -> Seconds:
        """Return the time that has gone on those regions."""
        return Seconds()

    def split(self) -> Any:
        """Return the `report.regions.Split` of those regions, if there are any."""
        return None

    @abc.abstractmethod
    def record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: Wanted, meter: Meter
    ) -> Outcome:
        """Run the call once and record it, within the limits of `meter`, which gets the counts.

        A recording that is `wanted` is made fit to compile.
        """

    def lookup(self, args: tuple[Any, ...]) -> Recording | Refusal | NewInputs | None:
        """Return a recording for this call, if its graph is known without running it.

        A refusal sends the call to `fn`. Anything else leaves it to be recorded.
        """
        return None

    def refused(self, refusal: Refusal) -> Refusal | None:
        """Note a refusal that the cache is about to warn of. Return what to warn of, if any."""
        return refusal

    def obstacle(self) -> Refusal | None:
        """Return why no call can be recorded just now, if that is so."""
        return None

    def line_naming(self, path: str) -> Source | None:
        """Return a line that reads the object at `path`, if one is known."""
        return None

    def size_obstacle(self) -> Refusal | None:
        """Return why sizes that keep changing cannot be symbolic, if that has been found."""
        return None

    def why_unsettled(self, old: Recording, new: Recording, miss: Miss | None) -> Refusal:
        """Return why two recordings differ. `miss` is how the new call missed the old guards."""
        return Refusal("its recordings keep differing")

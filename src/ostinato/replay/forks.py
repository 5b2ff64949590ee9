"""Notices the checks at which a function's recordings go different ways."""

import itertools
from collections.abc import Hashable, Iterator

from ostinato.diagnostics import Source
from ostinato.ir import prims
from ostinato.ir.graph import Graph

_MAX_PLACES = 100_000


def outcomes(graph: Graph) -> Iterator[tuple[tuple[Source | None, str], str]]:
    """Yield the line and the subject of each value that Python read, with what it found."""
    for node in graph.nodes:
        if node.op is prims.check and prims.OUTCOME in node.args[1]:
            subject, _, outcome = node.args[1].partition(prims.OUTCOME)
            yield (node.source, subject), outcome


class Forks:
    """Counts the forks of one function: the checks at which a recording left every earlier path.

    A branch forks once. A check in a loop can fork in every round, as an early stop does.
    """

    def __init__(self) -> None:
        #: How many ways its loops have been seen to go, and the line of the last fork in one.
        self.in_loops = 0
        self.source: Source | None = None
        #: The paths, as a tree: by a place and the next check, where each outcome leads.
        self._tree: dict[Hashable, dict[str, int]] = {}
        self._places = itertools.count(1)
        self._in_loop: set[Hashable] = set()

    def note(self, graph: Graph) -> None:
        """Add the path that a new recording took."""
        if len(self._tree) > _MAX_PLACES:
            self._tree.clear()
        place, fork, is_late = 0, None, False
        passed: set[Hashable] = set()
        for check, outcome in outcomes(graph):
            is_repeat = check in passed
            (self._in_loop if is_repeat else passed).add(check)
            ways = self._tree.setdefault((place, check), {})
            if outcome not in ways:
                fork, is_late = (check, is_repeat) if ways else (fork, is_late)
                ways[outcome] = next(self._places)
            place = ways[outcome]
        if fork and fork in self._in_loop:
            # A check that forks in its first round may be one branch, repeated in each layer.
            self.in_loops, self.source = max(self.in_loops, is_late) + 1, fork[0]

"""Says where the `record_function` ranges of a recorded call open and close, among its steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ostinato.diagnostics import Range, Source
from ostinato.ir.graph import Graph

#: A depth, from zero, and the name of the range that opens there. With None, the open one closes.
Change = tuple[int, str | None]


def changes_among(sources: Sequence[Source | None]) -> dict[int, list[Change]]:
    """Return the changes before the step at each position, and at `len(sources)` the last ones.

    A step with no source lies in no range. A range that gets no step opens and closes at once, in
    its turn.
    """
    paths = [source.ranges if source else () for source in sources]
    call = next(filter(None, paths), ())[:1]
    if not call or not call[0].inner:
        return {}
    paths = [path if path[:1] == call else call for path in paths]
    walk = _Walk(call[0], {each for path in paths for each in path})
    changes = {at: list(walk.to(path)) for at, path in enumerate([*paths, ()])}
    return {at: found for at, found in changes.items() if found}


def without_ranges(part: Graph) -> Graph:
    """Return a part of a call's graph as one that shows no ranges, since it would show them all."""
    sources = {n.source: n.source and replace(n.source, ranges=()) for n in part.nodes}
    return replace(part, nodes=tuple([replace(n, source=sources[n.source]) for n in part.nodes]))


class _Walk:
    """Moves through a call's tree of ranges, and passes through each one that is not `busy`."""

    def __init__(self, call: Range, busy: set[Range]) -> None:
        self._open, self._busy = [call], busy
        #: For each range, the ranges inside it whose turn has not come.
        self._waiting: dict[Range, Iterator[Range]] = {}
        self._passed: set[Range] = set()

    def to(self, path: tuple[Range, ...]) -> Iterator[Change]:
        while self._open and self._open[-1] not in path:
            yield from self._catch_up(self._open[-1], len(self._open) - 1, None)
            self._open.pop()
            if self._open:
                yield len(self._open) - 1, None
        for entered in path[len(self._open) :]:
            if entered not in self._passed:
                yield from self._catch_up(self._open[-1], len(self._open) - 1, entered)
            yield len(self._open) - 1, entered.name
            self._open.append(entered)

    def _catch_up(self, outer: Range, depth: int, until: Range | None) -> Iterator[Change]:
        """Pass through the idle ranges in `outer` that come before `until`, or through the rest."""
        for inner in self._waiting.setdefault(outer, iter(outer.inner)):
            self._passed.add(inner)
            if inner is until:
                return
            if inner not in self._busy:
                yield depth, inner.name
                yield from self._catch_up(inner, depth + 1, None)
                yield depth, None

"""Sums up a program's regions, and the Python between them, for reports."""

from collections.abc import Iterator

from ostinato.diagnostics import Source
from ostinato.report.regions import PythonLine, RegionSummary, Split
from ostinato.wrappers.regions.planner import Work
from ostinato.wrappers.regions.program import Regions
from ostinato.wrappers.regions.unit import Unit


def summarise(regions: Regions) -> Split:
    with regions.lock:
        trains = regions.tallies.trains
        found = [each for unit in regions.units for each in _regions(unit, trains)]
        lines = [each for unit in regions.units for each in _lines(unit, trains) if each.cost]
    found.sort(key=lambda each: -each.operators * each.replays)
    return Split(tuple(found), tuple(sorted(lines, key=lambda line: -line.cost)))


def _operators(work: Work, trains: bool) -> int:
    """Return the operators of some work, with one in the backward for each node that it makes."""
    return work.operators + work.nodes * trains


def _regions(unit: Unit, trains: bool) -> Iterator[RegionSummary]:
    for cut, region in unit.active.items():
        others = max(region.runs - region.replays, 0)
        operators, last = _operators(region.work, trains), cut.span.end[0]
        yield RegionSummary(
            unit.name, region.source, last, operators, region.replays, others, region.cache
        )


def _lines(unit: Unit, trains: bool) -> Iterator[PythonLine]:
    for statement, block, work, reason in unit.plan.kept:
        line, operators = Source(unit.file, statement.lineno), _operators(work, trains)
        yield PythonLine(line, unit.runs(block), operators, work.events, reason)

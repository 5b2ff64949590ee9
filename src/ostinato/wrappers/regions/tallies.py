"""What surveys and refusals have shown about each place in the source."""

import collections
import itertools
import linecache
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from ostinato.diagnostics import Refusal
from ostinato.wrappers.regions.source import Key
from ostinato.wrappers.regions.syntax import Span

#: A place's path must have been the same this often, to be taken for fixed.
_ENOUGH_VISITS = 3

TOO_LONG = Refusal("it runs too long for one region", warns=False)


@dataclass(slots=True)
class Tally:
    """The work done at one call, subscript or operation, and in its callees, over all visits."""

    visits: int = 0
    #: The visits to each kind of instruction. One call of `f(*a, **b)` visits three.
    by_opcode: dict[int, int] = field(default_factory=dict)
    #: How often a loop began here.
    entries: int = 0
    #: Calls of torch's operators from Python, and the events of any kind that are torch's.
    operators: int = 0
    torch_events: int = 0
    #: The most operators in one visit.
    most: int = 0
    #: The nodes that autograd made, and the backward passes that it ran.
    nodes: int = 0
    backwards: int = 0
    #: Calls, returns and sites: a measure of the work done in Python.
    events: int = 0
    #: The replays of regions, whose operators are among those above.
    replays: int = 0
    #: Why this cannot be in a region.
    blocker: Refusal | None = None
    #: Whether the instruction itself turns a NumPy array into a tensor.
    converts: bool = False
    #: Whether it is in a library, and leads to tensor work of the user's that is not a module's.
    calls_back: bool = False
    #: The instructions that have come next, where this is a branch on a tensor's value.
    ways: set[int] = field(default_factory=set)
    #: A hash of the ways that each visit has taken at such branches, here or in callees.
    paths: set[int] = field(default_factory=set)
    #: Whether one of those branches has gone both ways.
    is_mixed: bool = False
    #: The functions outside torch that it led to.
    callees: set[Key] = field(default_factory=set)

    def visit(self, opcode: int) -> None:
        count = self.by_opcode[opcode] = self.by_opcode.get(opcode, 0) + 1
        self.visits = max(self.visits, count)

    def forget_visit(self) -> None:
        self.visits -= 1
        self.by_opcode = {
            opcode: count - 1 for opcode, count in self.by_opcode.items() if count > 1
        }

    @property
    def forks(self) -> bool:
        """Whether its path depends on tensors' values that change, as far as can be told."""
        return self.is_mixed and (self.visits < _ENOUGH_VISITS or len(self.paths) > 1)


class Tallies:
    """The tallies of a program, by function and by position."""

    def __init__(self) -> None:
        self.places: dict[Key, dict[Span, Tally]] = collections.defaultdict(dict)
        #: The most operators that one call of each function was seen to run.
        self.operators: collections.Counter[Key] = collections.Counter()
        #: What surveys have worked out about each code object, by its id.
        self.codes: dict[int, Any] = {}
        #: How many regions have failed at no known place, by the reason.
        self.unplaced: collections.Counter[str] = collections.Counter()

    @property
    def trains(self) -> bool:
        """Whether a backward pass has been seen anywhere."""
        tables = list(self.places.values())
        return any(tally.backwards for table in tables for tally in list(table.values()))

    @property
    def shows_a_cause(self) -> bool:
        """Whether something is known that would keep the program from replaying whole."""
        tables = self.places.values()
        return any(
            tally.blocker or tally.converts or tally.forks
            for table in tables
            for tally in table.values()
        )

    def at(self, key: Key, span: Span) -> Tally:
        table = self.places[key]
        return table.get(span) or table.setdefault(span, Tally())

    def block_half(self, functions: set[Key], operators: float, refusal: Refusal) -> set[Key]:
        """Block the outer half of the places in these functions that run so many operators."""
        places = ((key, tally) for key in functions for tally in self.places[key].values())
        chain = [(key, tally) for key, tally in places if tally.most >= operators > 0]
        chain.sort(key=lambda each: (-each[1].events / max(each[1].visits, 1), each[0]))
        for _, tally in (outer := chain[: len(chain) // 2]):
            tally.blocker = tally.blocker or refusal
        return {key for key, _ in outer}

    def block_line(self, refusal: Refusal) -> set[Key]:
        """Block a refusal's line, and all that leads there. Return the functions affected."""
        if not (line := refusal.source) or not linecache.getline(line.file, line.line):
            return set()
        places = [(key, *place) for key, table in self.places.items() for place in table.items()]
        around = [each for each in places if each[0][0] == line.file and line.line in each[1].lines]
        shortest = min((len(span.lines) for _, span, _ in around), default=0)
        on_it = [(key, tally) for key, span, tally in around if len(span.lines) == shortest]
        functions = {key for key, _ in on_it}
        leading = [(key, tally) for key, _, tally in places if tally.callees & functions]
        for _, tally in on_it + leading:
            tally.blocker = tally.blocker or refusal
        return {key for key, _ in on_it + leading}


def span_at(code: CodeType, offset: int) -> Span | None:
    """Return the span of the instruction at this offset."""
    return span_for(next(itertools.islice(code.co_positions(), offset // 2, None)))


def span_for(position: tuple[int | None, ...]) -> Span | None:
    """Return the span for an item of `co_positions`. Gates and Python's own steps have none."""
    line, last, start, end = position
    if line and last and start is not None and end is not None and (line, start) < (last, end):
        return Span((line, start), (last, end))
    return None

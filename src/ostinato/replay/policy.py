"""Each frontend's settings for its cache. The allowances are shared, and in `budget`."""

import math
from dataclasses import dataclass

from ostinato.record.tape import MAX_OPERATORS
from ostinato.replay.budget import ALLOWANCE, SECOND


@dataclass(frozen=True)
class Policy:
    """When a cache records, compiles and gives up."""

    #: Whether a recording is compiled only once a second one agrees with it.
    confirms: bool = True
    #: How often new inputs must come before they are recorded. A first call never waits.
    sightings: int = 1
    #: Whether a refusal leads to a backoff and another try. Otherwise it is final.
    retries: bool = True
    #: Whether a call that exits is recorded, as it may have taken another branch.
    records_exits: bool = True
    #: With `records_exits`, an entry is dropped after this many exits with no replay between.
    #: Without, the cache gives up after this many, once they also outnumber the replays.
    max_exits: float = 16
    #: How many recordings of real calls it compiles before it stops recording.
    max_compiles: int = 64
    #: A back-off begins after this many recordings in a row lead to no compile, or are refused.
    max_fruitless: int = 12
    max_refusals: int = 3
    #: The work that it may spend before its first compile, if that is less than its budget.
    first_allowance: float = math.inf
    #: A recording stops at this many operators, and the call finishes eagerly.
    max_operators: int = MAX_OPERATORS


#: A first call fills caches and makes lazy state, so only what has happened twice is compiled.
JIT = Policy()
#: A region that does not settle is cut into smaller ones, so it is soon given up.
REGION = Policy(first_allowance=0.75 * SECOND)
#: A trace has one path, so an exit means that the call is about to be refused.
TRACE = Policy(records_exits=False, max_exits=math.inf)
#: Dynamo has already guarded the Python, and has split the graph at each branch.
BACKEND = Policy(confirms=False, sightings=2, retries=False, records_exits=False)


@dataclass(frozen=True)
class RegionPolicy:
    """How hot code must be before it is surveyed, and before its regions are recorded."""

    #: A block is surveyed at this run.
    hot_runs: int = 1
    #: A region first runs in place this many times, and then until it has run so many operators.
    cold_runs: int = 0
    cold_operators: int = 0
    #: Whether cold code is followed into the user's functions, in search of loops.
    explores: bool = False
    #: The work that all the regions may spend before they have repaid any.
    allowance: float = 3 * SECOND

    def runs_before_recording(self, operators: int) -> int:
        return self.cold_runs + self.cold_operators // operators


#: The user has said that a wrapped function is hot.
WRAPPED = RegionPolicy()
#: Nobody has said what is hot, so code must have cost a good part of what compiling it will.
AUTO = RegionPolicy(
    hot_runs=20, cold_runs=150, cold_operators=20_000, explores=True, allowance=ALLOWANCE
)

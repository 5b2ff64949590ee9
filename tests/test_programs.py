"""Generated programs give eager's results at every stage. `python -m programs` runs more."""

import collections

import pytest
from programs.search import for_programs
from programs.stages import check


@pytest.mark.parametrize("seed", range(2))
def test_generated_programs(seed):
    outcomes = collections.Counter()
    for_programs(lambda program: outcomes.update([check(program)]), 100, seed)
    assert outcomes["replayed"] >= 0.9 * outcomes.total(), outcomes

"""Generated programs give eager's results at every stage. `python -m programs` runs more."""

import collections

import pytest
from programs.resizing import check_at_other_sizes
from programs.search import for_programs
from programs.stages import check
from programs.writer import Program


@pytest.mark.parametrize("seed", range(2))
def test_generated_programs(seed):
    outcomes = collections.Counter()
    for_programs(lambda program: outcomes.update([check(program)]), 100, seed)
    assert outcomes["replayed"] >= 0.9 * outcomes.total(), outcomes


def test_writes_to_a_column_leave_its_neighbours_alone():
    source = """
def arguments(seed):
    return [values(seed, (4, 2), torch.float32)[:, 1]]
def f(column, count):
    column.add_(0)
    least = column.min(0)[0]
    column[0] += 1
    column[1] += least
    return [least]
"""
    assert check(Program(source)) == "replayed"


@pytest.mark.parametrize(
    ("dtype", "statement"),
    [("int64", "x.copy_(float('inf'))"), ("int32", "x.expand(2, 3).zero_()")],
)
def test_unusual_fills_of_integers(dtype, statement):
    source = f"""
def arguments(seed):
    return [values(seed, (3,), torch.{dtype})]
def f(x, count):
    {statement}
    return [x + 0]
"""
    assert check(Program(source)) == "replayed"


def test_at_other_sizes():
    outcomes = []
    for_programs(lambda program: outcomes.append(check_at_other_sizes(program)), 40, seed=0)
    assert outcomes.count("replayed") > len(outcomes) / 3

"""Hypothesis, seeded and without its database or deadlines."""

import hypothesis

from programs.writer import programs


def for_programs(test, count, seed):
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
    )
    @hypothesis.given(programs())
    def search(program):
        test(program)

    search()

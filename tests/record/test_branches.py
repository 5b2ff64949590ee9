"""Functions that branch on a changing number and only compute a float, against eager."""

import functools
import math

import pytest
import torch
from support.same import compare, outcome

FLOOR = 0.25


def linear(step, *, warm, total):
    if step < warm:
        return float(step) / float(max(1, warm))
    return max(0.0, float(total - step) / float(max(1, total - warm)))


def cosine(warm, total):
    def factor(step):
        if step < warm:
            return step / warm
        progress = (step - warm) / (total - warm)
        return FLOOR + math.cos(math.pi * progress) ** 2 if 0 <= progress < 1 else FLOOR

    return factor


def fails_on_the_other_path(step):
    return math.sqrt(8 - step) if step < 8 else 1 / (step - 12)


def pins_on_the_other_path(step):
    return step / 2 if step < 12 else math.gamma(step / 9)


def changes_its_type(step):
    return step / 2 if step < 8 else step


@pytest.mark.parametrize("factor", [functools.partial(linear, warm=8, total=14), cosine(8, 14)])
def test_a_warm_up_needs_no_second_compile(factor):
    def scenario(wrap):
        weight = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (weight @ x).backward()
            optimizer.step()
            schedule.step()

        return [(step(torch.randn(3)), schedule.get_last_lr()) for _ in range(20)], weight

    (f,), _ = compare(scenario)
    assert f.stats.compiles == 1 and f.stats.replays >= 15, f.explain()


@pytest.mark.parametrize("fn", [fails_on_the_other_path, pins_on_the_other_path, changes_its_type])
def test_other_functions_keep_a_check_on_their_branch(fn):
    def scenario(wrap):
        f = wrap(lambda x, step: (x * (factor := fn(step)), factor))
        return [outcome(f, torch.ones(2), step) for step in range(20)]

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 4, f.explain()


def test_a_result_that_python_needs_depends_on_its_branch():
    def scenario(wrap):
        def rate(step):
            return step * 0.0 + 0.5 if step % 7 < 4 else step * 0.0 + 0.25

        f = wrap(lambda x, step: (x * 2, str(rate(step))))
        return [f(torch.ones(2), step) for step in range(24)]

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 10, f.explain()


def test_a_power_of_integers_is_a_float_only_for_a_negative_exponent():
    def scenario(wrap):
        def scale(step):
            return 0.5 if step > 100 else 2**step

        f = wrap(lambda x, step: x * scale(step))
        return [f(torch.arange(3), step) for step in range(-8, 3)]

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 4, f.explain()

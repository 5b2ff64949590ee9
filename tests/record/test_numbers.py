"""Numbers that keep changing are inputs: one compile serves all their values."""

import functools
import gc
import json
import math
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from formulas import SIZES, formulas
from support.same import calls, compare, outcome, replays, runs_eagerly
from torch import nn

import ostinato

USES = {
    "operand": lambda x, t: (x * t + t - x / t) * (t - x) / (t / x),
    "power": lambda x, t: x.abs() ** t + t**x + t**2,
    "options": lambda x, t: torch.add(x, x, alpha=t).clamp(-t, t).lerp(x, t),
    "math": lambda x, t: x * math.cos(math.pi * t) * math.sqrt(t) + math.exp(-t),
    "extremes": lambda x, t: x * max(t, 0.01) + min(1e3, t) + abs(-t),
    "finite": lambda x, t: x if math.isfinite(t) and not math.isnan(t) else -x,
    "factories": lambda x, t: torch.full((3,), t) + torch.tensor([t, 1.0, 2 * t]) + torch.tensor(t),
    "masks": lambda x, t: torch.where(x > t, x, t).masked_fill(x < -t, t),
    "numpy": lambda x, t: x * numpy.exp(-t) + numpy.float64(2) * numpy.cos(t),
    "spellings": lambda x, t: torch.mul(t, x) + x % t + torch.full((3,), fill_value=t),
    "softmax": lambda x, t: F.softmax(x / t, 0),
    "types": lambda x, t: x * t + isinstance(t, float) + (type(t) is float),
    "conversions": lambda x, t: x * float(t) + int(t),
    "returned": lambda x, t: (t, t * 2, [x.sum().item() + t], round(t * 10)),
}


@pytest.mark.parametrize("use", USES)
def test_a_float_argument_needs_one_compile(use):
    def scenario(wrap):
        f = wrap(USES[use])
        return [f(torch.randn(3), 0.1 + n / 7) for n in range(14)]

    (f,), _ = compare(scenario)
    assert f.stats.compiles == 1, f.explain()
    assert f.stats.replays >= 9


CHOICES = {
    "two floats": lambda a, b: (max(a, b), min(a, b), max(b, a), min(b, a)),
    "constants": lambda a, b: (max(0.0, a), min(b, 1.0), min(max(a, -0.5), 0.5), max(a, math.nan)),
    "many": lambda a, b: (max(a, 0.25, b), min([b, a, 0.0]), max(t * t for t in (a, b, a - b))),
    "items": lambda a, b: max(t.item() for t in torch.tensor([a, b, 0.1]).double().neg()),
}
FLOAT_PAIRS = [(n / 8 - 0.3, 0.1 - n / 64) for n in range(5)]
FLOAT_PAIRS += [(2.0, 3.0), (-4.0, -5.0), (0.0, -0.0), (-0.0, 0.0), (1.0, 1.0)]
NOT_FINITE = [(math.nan, 1.0), (1.0, math.nan), (math.inf, -math.inf)]


@pytest.mark.parametrize("name", CHOICES)
def test_max_and_min_choose_without_a_check(name):
    fn, f = CHOICES[name], ostinato.jit(CHOICES[name])
    for pair in FLOAT_PAIRS + NOT_FINITE * (name != "items"):
        assert repr(f(*pair)) == repr(fn(*pair)), pair
    assert (f.stats.compiles, f._cache.stats.exits) == (1, 0), f.explain()


def test_so_do_they_among_integers():
    def scenario(wrap):
        f = wrap(lambda x, n: x[min(max(n - 6, 0), 3)] * max(n, 8))
        return [f(torch.randn(4), n) for n in range(14)]

    (f,), _ = compare(scenario)
    assert (f.stats.compiles, f._cache.stats.exits) == (1, 0), f.explain()


FLOOR = 0.5
OTHER_CHOICES = {
    "two types": lambda t: (max(0, t), min(t, True), max(t, numpy.float64(0.6))),
    "identity": lambda t: max(t, FLOOR) is FLOOR,
    "a tensor": lambda t: max(t, torch.tensor(0.4)),
    "a key": lambda t: max(t, -0.6, key=abs),
    "a default": lambda t: max([], default=t),
    "nothing": lambda t: max([] if t > 0.4 else [t]),
    "one number": lambda t: max(t),
    "no order": lambda t: min("a" if t > 0.4 else t, t),
    "tuples": lambda t: max((t, 1), (0.45, 2)),
}


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
@pytest.mark.parametrize("name", OTHER_CHOICES)
def test_other_uses_of_max_and_min(name):
    fn, f = OTHER_CHOICES[name], ostinato.jit(OTHER_CHOICES[name])
    for t in [0.1, 0.2, 0.15, 0.25, 0.3, 0.35, float("0.5"), 0.7, -1.0, 2.0, 0.0, 1.0]:
        assert repr(outcome(f, t)) == repr(outcome(fn, t)), t


@runs_eagerly("print")
def test_the_key_of_max_is_still_judged(wrap):
    f = wrap(lambda x, t: (max([t], key=print), x * t))
    return [f(torch.ones(2), n / 7) for n in range(7)]


def test_adafactor_needs_one_compile():
    def scenario(wrap):
        model = nn.Linear(3, 4)
        optimizer = torch.optim.Adafactor(model.parameters())

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        f = wrap(step)
        return [f(torch.randn(5, 3) * (1 + n % 3)) for n in range(20)], [*model.parameters()]

    (f,), _ = compare(scenario)
    assert (f.stats.compiles, f._cache.stats.exits) == (1, 0), f.explain()


POSITIONS = {
    "row": lambda x, n: x[n] * 2,
    "from the end": lambda x, n: x[-n - 1] + 0,
    "window": lambda x, n: x[n : n + 2].sum(0),
    "write": lambda x, n: x.__setitem__((n, 1), n) or x.sum(0),
    "range": lambda x, n: torch.arange(n, n + 3) * n,
    "narrow": lambda x, n: x.narrow(0, n, 2) + torch.select(x, 0, n),
    "modulo": lambda x, n: x[n % 3] * (n // 2),
}


@pytest.mark.parametrize("use", POSITIONS)
def test_a_position_needs_one_compile(use):
    def scenario(wrap):
        f = wrap(POSITIONS[use])
        return [outcome(f, torch.randn(16, 2), n) for n in [*range(14), 16, -20, 2**70, 3]]

    (f,), _ = compare(scenario)
    assert f.stats.compiles == 1, f.explain()
    assert f.stats.replays >= 9


@replays
def test_errors_of_python_arithmetic(wrap):
    f = wrap(lambda x, t: x * (1 / t + math.log(t) + t**400))
    return [
        outcome(f, torch.ones(1).double(), t)
        for t in [1 + n / 9 for n in range(7)] + [0.0, -1.0, 9.0]
    ]


@replays
def test_no_proxy_outlives_its_call(wrap):
    kept, box = [], nn.Module()

    def fn(x, t):
        kept.append({"pair": (t, x.sum().item())})
        box.rate = t / 2
        return numpy.float64(2) * 1

    f = wrap(fn)
    seen = [f(torch.randn(2), n / 3) for n in range(9)]
    return seen, kept, json.dumps(box.rate)


@replays
def test_numpy_floats(wrap):
    f = wrap(lambda x, t: (x * t, t * 2))
    return [f(torch.randn(2), t) for t in numpy.linspace(1, 2, 9)]


def test_c_code_that_needs_a_real_number():
    compare(lambda wrap: calls(wrap(lambda x: len(json.dumps([x.sum().item()])) > 2), 3))
    compare(lambda wrap: calls(wrap(lambda x: numpy.array([x.sum().item()]).dtype.name), 3))
    compare(lambda wrap: calls(wrap(lambda x: f"{x.sum().item():.1f}" + "%d" % x[0].item()), 3))  # noqa: UP031


@replays
def test_a_branch_every_few_calls(wrap):
    state = {"step": 0}
    online, target = torch.zeros(2), torch.zeros(2)

    def fn(x):
        online.add_(x)
        state["step"] += 1
        if state["step"] % 3 == 0:
            target.copy_(online)
        return target * 1

    return calls(wrap(fn), 2, times=20), state


SCHEDULES = {
    "StepLR": {"step_size": 5},
    "ExponentialLR": {"gamma": 0.9},
    "CosineAnnealingLR": {"T_max": 30},
    "LambdaLR": {"lr_lambda": lambda step: min(1.0, (step + 1) / 10)},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 40},
    "LinearLR": {"total_iters": 30},
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedulers(name, inside):
    def scenario(wrap):
        model = nn.Linear(3, 1)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        schedule = getattr(torch.optim.lr_scheduler, name)(optimizer, **SCHEDULES[name])

        def step(x):
            optimizer.zero_grad()
            loss = (model(x) - 1).square().mean()
            loss.backward()
            optimizer.step()
            if inside:
                schedule.step()
            return loss.item()

        f, seen = wrap(step), []
        for _ in range(24):
            seen += [f(torch.randn(4, 3)), inside or schedule.step(), schedule.get_last_lr()]
        return seen, dict(model.state_dict()), optimizer.state_dict()

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 10, f.explain()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[x[0].argmax()] * 2,
        lambda x: x[x[0].argmax().item(), x[1].argmin()] * 2,
        lambda x: x.argmax(1).tolist(),
    ],
)
def test_integers_read_from_tensors_need_one_compile(fn):
    (f,), _ = compare(lambda wrap: calls(wrap(fn), (9, 9), times=12))
    assert (f.stats.compiles, f.stats.replays) == (1, 9), f.explain()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: torch.zeros(n, 3) + torch.ones((n, 1)) + x.new_ones(n, 1),
        lambda x, n: x.repeat(n, 1).view(n, -1).expand(n, 3) * n,
        lambda x, n: torch.rand(n) + torch.Size([n, 2]).numel() + len([0] * n),
    ],
)
def test_a_changing_integer_may_be_a_size(fn):
    compare(lambda wrap: [f(torch.ones(3), n) for f in [wrap(fn)] for n in range(1, 7)])


@replays
def test_a_noise_scale_that_decays(wrap):
    def explore(x, scale):
        noise = torch.normal(0.0, scale, x.shape) + torch.empty(3).uniform_(-scale, scale)
        return torch.distributions.Normal(x, scale).sample() + noise

    f = wrap(explore)
    return [f(torch.ones(3), 0.99**n) for n in range(9)]


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"lr": 0.1}])
def test_rates_reach_every_form_of_the_optimizer(options):
    def scenario(wrap):
        weight = torch.ones(3, requires_grad=True)
        rate = {"lr": torch.tensor(options["lr"])} if "lr" in options else {}
        optimizer = torch.optim.AdamW([weight], **options | rate)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        f = wrap(lambda x: ((weight * x).sum().backward(), optimizer.step()))
        return [(f(torch.randn(3)), schedule.step()) for _ in range(9)], weight

    (f,), _ = compare(scenario)
    assert f.stats.replays, f.explain()


@replays
def test_a_custom_operator_reads_the_same_changing_number(wrap):
    state = {"gain": 1.0}

    @torch.library.custom_op(f"tests::scaled_{id(state)}", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * state["gain"]

    f = wrap(lambda x: scaled(x) + state["gain"])
    return [(state.update(gain=min(n, 4) / 2), f(torch.ones(2))) for n in range(9)]


@replays
def test_sampling_from_a_buffer_that_fills(wrap):
    buffer = torch.randn(40, 2)
    f = wrap(lambda size: buffer[torch.randint(0, size, (4,))])
    return [f(size) for size in range(5, 15)]


@runs_eagerly('lambda x, t: x + len(f"{t}")')
def test_the_line_that_needs_a_value_is_named(wrap):
    f = wrap(lambda x, t: x + len(f"{t}"))
    return [f(torch.ones(2), n / 7) for n in range(20)]


@pytest.mark.parametrize("period", [4, 5])
def test_a_checkpoint_saved_now_and_then_holds_real_numbers(tmp_path, period):
    def scenario(wrap):
        def fn(x, step):
            loss = x.sum().item()
            if step % period == 0:
                torch.save({"step": step, "loss": loss}, tmp_path / "saved.pt")

        f = wrap(fn)
        for step in range(1, period + 1):
            f(torch.randn(2), step)
        return torch.load(tmp_path / "saved.pt")

    compare(scenario)


@replays
def test_a_returned_number_needs_no_search_of_the_heap(wrap):
    f = wrap(lambda x: (x.sum().item(), 1))
    with mock.patch.object(gc, "get_referrers", wraps=gc.get_referrers) as search:
        return calls(f, 2), search.call_count


def test_proxies_leave_by_no_other_way():
    def scenario(wrap):
        def fn(x, step):
            if step == 3:
                raise ArithmeticError(x.sum().item())
            return {step: 0}, {step}, slice(step), functools.partial(max, step)

        f, seen = wrap(fn), []
        for step in range(6):
            try:
                keyed, members, part, bound = f(torch.randn(2), step)
                seen.append([*keyed, *members, part.stop, *bound.args])
            except ArithmeticError as error:
                seen.append(error.args)
        return seen

    compare(scenario)


BIG = [2**60 - 7 * n for n in range(8)]
SMALL_THEN_BIG = [*range(3, 10), 2**53 + 1, 2**60 + 1, 2**62 - 1, 2**63 - 1, 2**64, -(2**63)]
OUT_OF_RANGE = [0.3, 0.7, 1.3, 2.2, 0.9, 0.6, 1e19, 1e39, 0.4, -1e39, math.inf, math.nan]
EDGES = {
    "large operand": (lambda x, n: x.long() + 2**60 - n, BIG),
    "large arithmetic": (lambda x, n: (n + n, n * 3 // -7, -n % 1000), SMALL_THEN_BIG),
    "large quotient": (lambda x, n: repr(n / 3 == 3002399751580331.0), SMALL_THEN_BIG),
    "large comparison": (lambda x, n: n == 2.0**53, SMALL_THEN_BIG),
    "power's type": (lambda x, k: x.long() * 2**k, range(-8, 4)),
    "root": (lambda x, n: math.ceil(n**0.5) + int(math.log(n) / math.log(3)), range(18, 30)),
    "extremes": (lambda x, n: torch.sym_max(n, 2) + torch.sym_min(n, 9), range(14)),
    "scale": (lambda x, s: x.addcmul(x, x, value=s), OUT_OF_RANGE),
    "fill": (lambda x, s: x.long().fill_(s), OUT_OF_RANGE),
    "data": (lambda x, s: torch.tensor([s, 1]), OUT_OF_RANGE),
}


@pytest.mark.parametrize("name", EDGES)
def test_numbers_at_the_edges_of_their_types(name):
    fn, values = EDGES[name]
    f = ostinato.jit(fn)
    for value in values:
        found, expected = (outcome(each, torch.ones(2), value) for each in (f, fn))
        assert repr(found) == repr(expected), value
    assert f.stats.replays, f.explain()


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
@pytest.mark.parametrize("seed", range(6))
def test_generated_expressions_of_a_changing_integer(seed):
    texts = formulas(seed)
    fn = eval(f"lambda n: [{', '.join(texts)}]", {"math": math, "torch": torch})
    f = ostinato.jit(fn)
    for n in [*SIZES, -7, 2**31 + 1, 2**53 + 1, 2**61 + 3]:
        assert repr(outcome(f, n)) == repr(outcome(fn, n)), (texts, n)


def test_a_power_with_a_modulus():
    compare(lambda wrap: [f(n) for f in [wrap(lambda n: pow(n, 3, 7))] for n in range(6)])

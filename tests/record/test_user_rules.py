"""`ostinato.decomposes`, as its users meet it."""

import pytest
import torch
from support.optimised import assert_as_eager, calls

import ostinato
from ostinato.record import user_rules


@torch.library.custom_op("ostinato_tests::swish", mutates_args=())
def swish(x: torch.Tensor, beta: float) -> torch.Tensor:
    return x * torch.sigmoid(beta * x)


def _keep(ctx, inputs, output):
    ctx.x, ctx.beta = inputs


swish.register_autograd(lambda ctx, grad: (grad * 7, None), setup_context=_keep)


@pytest.fixture(autouse=True)
def no_rules_left_behind(monkeypatch):
    monkeypatch.setattr(user_rules, "RULES", {})


@pytest.mark.parametrize(
    "op", [swish, torch.ops.ostinato_tests.swish, torch.ops.ostinato_tests.swish.default]
)
def test_a_rule_takes_the_place_of_its_operator(op):
    def function(x):
        return swish(x + 1, 2.0).sum(0)

    x = torch.randn(3, 4)
    assert calls(assert_as_eager(function, x)) == ["ostinato_tests.swish.default"]

    @ostinato.decomposes(op)
    def rule(x, beta):
        return x / (1 + torch.exp(-beta * x))

    assert_as_eager(function, x, then=[torch.randn(3, 4)], native=True)


def test_jit_replays_it_with_the_operators_own_gradient():
    ostinato.decomposes(swish)(lambda x, beta: x * torch.sigmoid(beta * x))

    @ostinato.jit(strict=True)
    def step(x):
        y = swish(x, 0.5)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    for _ in range(7):
        x = torch.randn(5, requires_grad=True)
        torch.testing.assert_close(step(x), (swish(x, 0.5), torch.full((5,), 7.0)))
    assert step.stats.replays >= 2


def test_a_trace_holds_the_rule_and_takes_any_size():
    ostinato.decomposes(swish)(lambda x, beta: x * torch.sigmoid(beta * x))
    traced, x = ostinato.trace(lambda x: swish(x, 2.0), (torch.randn(4),)), torch.randn(7)
    assert "ostinato_tests" not in str(traced.graph)
    torch.testing.assert_close(traced(x), swish(x, 2.0))


SETTINGS = {"loud": False}


@torch.library.custom_op("ostinato_tests::amplify", mutates_args=())
def amplify(x: torch.Tensor) -> torch.Tensor:
    return x * (3 if SETTINGS["loud"] else 1)


def test_what_a_rule_reads_is_guarded(monkeypatch):
    settings = SETTINGS
    for rule in (
        lambda x: x * (3 if SETTINGS["loud"] else 1),
        lambda x: x * (3 if settings["loud"] else 1),
    ):
        ostinato.decomposes(amplify)(rule)
        function = ostinato.jit(lambda x: torch.ops.ostinato_tests.amplify(x))
        for gain in (1, 1, 1, 1, 1, 1, 1, 3):
            monkeypatch.setitem(SETTINGS, "loud", gain == 3)
            assert function(torch.ones(1)).item() == gain
        assert function.stats.replays


def test_a_rule_for_an_aten_operator_with_several_results():
    @ostinato.decomposes(torch.ops.aten.var_mean)
    def var_mean(x, dim=None, *, correction=None, keepdim=False):
        return x.var(dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)

    assert_as_eager(lambda x: torch.var_mean(x, 1), torch.randn(3, 4), native=True)


def test_it_may_work_in_place_and_in_another_layout():
    ostinato.decomposes(swish)(lambda x, beta: x.mul_(torch.sigmoid(beta * x)).contiguous())
    assert_as_eager(lambda x: swish(x.T, 2.0), torch.randn(3, 4), native=True)


def test_it_may_leave_some_arguments_to_the_operator():
    ostinato.decomposes(swish)(lambda x, beta: x / 2 if beta == 0 else swish(x, beta))
    graph = assert_as_eager(lambda x: swish(x, 0.0) + swish(x, 1.0), torch.randn(3))
    assert calls(graph) == ["ostinato_tests.swish.default"]


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        (lambda x, beta: x * torch.sigmoid(x), "other values"),
        (lambda x, beta: (x * torch.sigmoid(beta * x)).double(), "float64 tensor"),
        (lambda x, beta: (x, x), "2 results for 1"),
        (lambda x, beta: None, "gives None"),
        (lambda x: x, "raises TypeError"),
        (lambda x, beta: x * torch.sigmoid(beta * x) + 0 * torch.rand(1), "random numbers"),
    ],
)
def test_a_wrong_rule_is_named_and_not_used(rule, problem):
    ostinato.decomposes(swish)(rule)
    function, x = ostinato.jit(lambda x: swish(x, 2.0)), torch.randn(5)
    state = torch.get_rng_state()
    with pytest.warns(
        ostinato.EagerWarning, match=f"(?s)the rule for .*{problem}.*test_user_rules.py"
    ):
        for _ in range(3):
            assert torch.equal(function(x), swish(x, 2.0))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("op", "error"),
    [
        (torch.sigmoid, TypeError),
        ("aten::sigmoid", TypeError),
        (torch.ops.aten.add_, ValueError),
        (torch.ops.aten.view.default, ValueError),
        (torch.ops.aten.rand_like, ValueError),
        (torch.ops.aten.equal, ValueError),
    ],
)
def test_what_cannot_have_a_rule(op, error):
    with pytest.raises(error, match=r"operator|cannot have a rule"):
        ostinato.decomposes(op)

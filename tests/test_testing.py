"""`ostinato.testing.assert_same` passes what is right, and finds faults that are planted."""

import itertools
import warnings

import pytest
import torch
from torch import nn

import ostinato
from ostinato import against_eager
from ostinato.testing import assert_same


def training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        return loss.detach()

    return model, optimizer, losses, step


def test_a_training_step_passes_and_is_left_as_it_was():
    (model, optimizer, losses, step), x = training(), torch.randn(6, 4)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    generator = torch.get_rng_state()
    ostinato.testing.assert_same(step, [(x,)])
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not losses and not optimizer.state and model[0].weight.grad is None


def test_it_takes_a_wrapper_and_leaves_it_alone():
    wrapper = ostinato.jit(nn.Linear(4, 2))
    assert_same(wrapper, [(torch.randn(3, 4),), (torch.randn(1, 4).expand(5, 4),)])
    assert wrapper.stats.recordings == 0


def test_calls_that_stay_eager_fail_unless_that_is_allowed():
    def noisy(x):
        print(end="")
        return x + 1

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ostinato.EagerWarning)
        assert_same(noisy, [(torch.ones(2),)], must_replay=False)
        with pytest.raises(AssertionError, match=r"(?s)not replayed.*print"):
            assert_same(noisy, [(torch.ones(2),)])


def test_state_that_cannot_be_put_back_is_not_blamed_on_the_replay():
    counter = itertools.count()
    with pytest.raises(AssertionError, match="eager differs from itself"):
        assert_same(lambda x: x + next(counter), [(torch.ones(2),)])


def test_a_wrong_program_is_found(monkeypatch):
    from ostinato.replay import entry

    def wrong(graph, symbols, right=entry.compile_graph):
        program = right(graph, symbols)

        def run(*inputs):
            return [output + 0.01 for output in program(*inputs)]

        run.plan, run.was_cached, run.bytes_held = program.plan, program.was_cached, 0
        return run

    monkeypatch.setattr(entry, "compile_graph", wrong)
    with pytest.raises(AssertionError, match=r"inputs\[0\], at call \d, it differs from eager"):
        assert_same(lambda x: x.sin(), [(torch.ones(2),)])
    assert_same(lambda x: x.sin(), [(torch.ones(2),)], tolerance=0.1)


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda model, x: model[3].bias.data.add_(0.01), "Sequential.3.bias:"),
        (lambda model, x: model[3].bias.grad.add_(0.01), "Sequential.3.bias.grad:"),
        (lambda model, x: model[1].num_batches_tracked.add_(1), "num_batches_tracked"),
        (lambda model, x: x.add_(1), "  x:"),
        (lambda model, x: torch.rand(1), "generator"),
    ],
)
def test_a_wrong_effect_is_named(fault, named):
    model, _, _, step = training()

    def other(x):
        return (step(x), fault(model, x))[0]

    assert named in against_eager.difference(step, other, (torch.randn(6, 4),), 1e-4)


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        (lambda x: x * 2, lambda x: x + x.detach(), "the gradient of x"),
        (lambda x: {"a": [x]}, lambda x: {"a": (x,)}, "the type of the result['a']"),
        (lambda x: x.sum().item(), lambda x: x.sum().item() + 1, "the result"),
        (lambda x: x.detach(), lambda x: x.detach().double(), "dtype"),
        (
            lambda x: torch.distributions.Normal(x, 1),
            lambda x: torch.distributions.Normal(x, 2),
            "the result.scale",
        ),
        (lambda x: torch.tensor([-1e30, 1]), lambda x: torch.tensor([-1e30, 2]), "the result"),
    ],
)
def test_a_wrong_result_is_named(right, wrong, named):
    args = (torch.ones(2, requires_grad=True),)
    assert against_eager.difference(right, right, args, 1e-4) == ""
    assert named in against_eager.difference(right, wrong, args, 1e-4)


@pytest.mark.parametrize("inputs", [[], (torch.ones(2),), torch.ones(2)])
def test_inputs_of_the_wrong_form(inputs):
    with pytest.raises(TypeError, match=r"such as \[\(x,\), \(y,\)\]"):
        assert_same(torch.sin, inputs)

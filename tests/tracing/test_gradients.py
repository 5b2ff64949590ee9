import contextlib
import copy
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from support.traces import from_code, needs_symbolic_attention, reloaded, traced
from torch import nn
from torch.utils.checkpoint import checkpoint

from ostinato import TraceError, trace

pytestmark = pytest.mark.filterwarnings("error::ostinato.EagerWarning")


def gradient(fn, x):
    x = x.clone().requires_grad_()
    fn(x).square().sum().backward()
    return x.grad


def stopped(x):
    with torch.no_grad():
        scale = x.exp()
        with torch.enable_grad():
            kept = x.sin()
    return x * scale + kept


def set_off(x):
    with torch.set_grad_enabled(False):
        scale = x.exp()
    return x.cos() * scale


STOPS = {
    "no_grad": stopped,
    "set_grad_enabled": set_off,
    "decorator": lambda x: x.sin() * torch.no_grad()(torch.exp)(x),
    "detach": lambda x: x * x.detach(),
    "data": lambda x: x * x.data,
    "detach_": lambda x: x * (x * 2).detach_(),
    "parameter": lambda x: x * nn.Parameter(x * 2) * nn.Parameter(x),
    "checkpoint": lambda x: checkpoint(torch.tanh, x * 2, use_reentrant=True),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", STOPS)
def test_gradients_stop_where_the_program_says_and_not_where_its_caller_did(name, mode):
    example = torch.randn(3, requires_grad=True)
    with mode():
        made = traced(STOPS[name], example, dynamic=name == "no_grad")
    x = torch.randn(3)
    for runnable in (made, from_code(made)):
        torch.testing.assert_close(gradient(runnable, x), gradient(STOPS[name], x))


def test_a_gradient_taken_inside_is_differentiated_again():
    def slope(x):
        return torch.autograd.grad(x.tanh().exp().sum(), x, create_graph=True)[0]

    made, x = traced(slope, torch.randn(3, requires_grad=True)), torch.randn(5)
    torch.testing.assert_close(gradient(made, x), gradient(slope, x))


def test_a_loaded_trace_trains_as_its_model_does_and_natively():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2))
    loaded = reloaded(traced(model, torch.randn(3, 4)))
    for each in (model, loaded):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        torch.manual_seed(0)
        for _ in range(5):
            optimizer.zero_grad()
            F.mse_loss(each(torch.randn(6, 4)), torch.randn(6, 8)).backward()
            optimizer.step()
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert loaded.stats.replays >= 2


def test_training_at_many_batch_sizes_shares_its_compiles():
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
    made = traced(model, torch.randn(3, 4))
    for rows in range(2, 14):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(gradient(made, x), gradient(model, x))
    stats = made.stats
    assert stats.replays >= 6
    assert stats.compiles <= 2


def test_parameters_that_a_function_reaches_are_the_traces():
    layer = nn.Linear(2, 1)
    made = traced(lambda x: layer(x).sum(), torch.ones(2), dynamic=False)
    made(torch.tensor([2.0, 3.0])).backward()
    assert layer.weight.grad.tolist() == [[2, 3]]
    assert set(made.parameters()) == set(layer.parameters())


@needs_symbolic_attention
def test_transforms_work_through_a_trace():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    made, (x, tangent) = traced(model, torch.randn(2, 3, 8)), torch.randn(2, 4, 5, 8)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        expected = torch.func.jvp(model, (x,), (tangent,))
    torch.testing.assert_close(torch.func.jvp(made, (x,), (tangent,)), expected)
    other = copy.deepcopy(dict(model.named_parameters()))
    nn.init.zeros_(other["linear1.weight"])
    torch.testing.assert_close(*(torch.func.functional_call(m, other, x) for m in (made, model)))
    small = traced(lambda x: x.sin().sum(), torch.randn(3))
    torch.testing.assert_close(torch.vmap(torch.func.grad(small))(x[0]), x[0].cos())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(numpy.sin(x.detach().numpy())), x * 2

    @staticmethod
    def backward(ctx, a, b):
        return a * ctx.saved_tensors[0].cos() + 2 * b


reverse = Reversed.apply


def test_an_autograd_function_keeps_its_backward():
    def program(x):
        return Reversed.apply(x * 2, 0.5).sin()

    made, x = traced(program, torch.randn(3, requires_grad=True)), torch.randn(5)
    for runnable in (made, made, made, made, from_code(made)):
        torch.testing.assert_close(gradient(runnable, x), gradient(program, x))
    with pytest.raises(TraceError, match=r"autograd.Function Reversed(.|\n)*return Reversed"):
        reloaded(made)


def test_an_apply_that_was_bound_earlier_is_kept_or_warned_of():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        made = trace(lambda x: reverse(x, 1.0), torch.ones(1), check_trace=False, dynamic=False)
    assert ("python(Reversed)" in str(made.graph)) != any("backward" in str(w) for w in caught)


def test_an_autograd_function_may_leave_torch():
    def program(x):
        return sum(ThroughNumpy.apply(x))

    made, x = trace(program, torch.randn(3), dynamic=False), torch.randn(3)
    with pytest.warns(UserWarning, match="runs `program` eagerly"):
        torch.testing.assert_close(gradient(made, x), gradient(program, x))

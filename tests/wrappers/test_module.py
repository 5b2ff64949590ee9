"""A wrapped module is the module, but for its call."""

import copy
import inspect
import io
import pickle

import torch
from support.same import calls, replays
from torch import nn

import ostinato


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.gain = 2.0

    def forward(self, x):
        return self.body(x) * self.gain

    def train(self, mode=True):
        super().train(mode)
        self.body[1].eval()
        return self

    def describe(self):
        return f"gain {self.gain}"


def test_parameters_and_keys_are_the_modules_own():
    model = Model()
    f = ostinato.jit(model)
    assert isinstance(f, nn.Module)
    assert all(a is b for a, b in zip(f.parameters(), model.parameters(), strict=True))
    assert list(f.state_dict()) == list(model.state_dict())
    assert list(nn.Sequential(f).state_dict()) == list(nn.Sequential(model).state_dict())
    f.load_state_dict(weights := Model().state_dict())
    torch.testing.assert_close(model.state_dict(), weights)


def test_train_is_the_modules_own():
    model = Model()
    f = ostinato.jit(model)
    assert f.eval() is f
    assert not model.training
    nn.Sequential(f).train()
    assert (f.training, model.body[2].training, model.body[1].training) == (True, True, False)


def test_attributes_and_methods_pass_through():
    model = Model()
    f = ostinato.jit(model)
    f.gain, f.extra = 3.0, nn.Parameter(torch.ones(1))
    assert (f.describe(), model.gain) == ("gain 3.0", 3.0)
    assert "extra" in dict(model.named_parameters())
    assert f.double().body[0].weight.dtype == torch.float64
    body = ostinato.jit(model.body)
    assert (len(body), body[0], list(body)) == (3, model.body[0], list(model.body))


@replays
def test_hooks_run_once_and_forward_skips_them(wrap):
    f = wrap(nn.Linear(3, 3))
    seen = calls(f.forward, 3)
    f.register_forward_hook(lambda module, args, out: out + 1)
    return seen, calls(f, 3), calls(f.forward, 3)


@replays
def test_inside_another_wrapped_function(wrap):
    inner = wrap(Model().eval())
    f = wrap(lambda x: inner(x) + inner.gain)
    seen = calls(f, (2, 3))
    inner.gain = 5.0
    return seen + calls(f, (2, 3))


@replays
def test_lazy_modules(wrap):
    return calls(wrap(nn.Sequential(nn.LazyLinear(2), nn.Tanh())), (2, 3), times=9)


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_copies_have_their_own_weights_and_replay():
    f, x = ostinato.jit(nn.Linear(3, 2)), torch.randn(4, 3)
    expected = [f(x) for _ in range(5)][-1]
    twins = copy.deepcopy(f), pickle.loads(pickle.dumps(f)), saved_and_loaded(f)
    nn.init.zeros_(f.weight)
    for twin in twins:
        torch.testing.assert_close([twin(x) for _ in range(5)][-1], expected)
        assert twin.stats.replays


def test_code_that_inspects_the_wrapper_sees_the_module():
    model = Model().eval()
    fast = ostinato.jit(model)
    assert isinstance(fast, Model) and not isinstance(fast, nn.Linear)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert fast.forward == fast.forward
    calls(fast.forward, (2, 3))
    assert fast.stats.replays


@replays
def test_a_call_that_asks_for_the_class_of_a_wrapper(wrap):
    f = wrap(lambda layer, x: x + isinstance(layer, nn.ReLU))
    return [f(wrap(kind()), torch.ones(1)) for kind in [nn.ReLU] * 6 + [nn.Tanh]]

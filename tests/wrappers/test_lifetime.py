"""A dropped wrapper frees its model at once, with no help from the cycle collector."""

import gc
import threading
import time
import weakref

import pytest
import torch
from torch import nn

import ostinato


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(4, 4), nn.Dropout(0.25), nn.Linear(4, 2)

    def forward(self, x):
        return self.last(self.drop(self.first(x).tanh())) * (1 + self.training)

    def rollout(self, x):
        for _ in range(3):
            x = self.first(x).tanh().mul(2).sin().add(1).cos()
            time.time()
        return x


def call(wrapper, sizes=(3,) * 5, backward=False):
    for size in sizes:
        result = wrapper(torch.ones(size, 4))
        if backward:
            result.sum().backward()
    return wrapper


def training_step(model, **options):
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return call(ostinato.jit(step, **options))


def beside_a_thread(model):
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        return training_step(model)
    finally:
        done.set()
        thread.join()


def with_philox(model):
    return training_step(model, rng="philox")


def module(model):
    with torch.no_grad():
        return call(ostinato.jit(model))


def module_with_backward(model):
    return call(ostinato.jit(model), backward=True)


def method(model):
    return call(ostinato.jit(model.forward), backward=True)


def changing_sizes(model):
    return call(ostinato.jit(model), range(2, 9), backward=True)


def explained(model):
    wrapper = training_step(model)
    assert "replayed" in wrapper.explain()
    return wrapper


def after_an_error(model):
    wrapper = training_step(model)
    try:
        wrapper(torch.ones(3, 5))
    except RuntimeError:
        return wrapper


def in_regions(model):
    with pytest.warns(ostinato.EagerWarning), torch.no_grad():
        return call(ostinato.jit(lambda x: model.rollout(x)), (3,) * 12)


def method_in_regions(model):
    wrapper = ostinato.jit(model)
    with torch.no_grad():
        call(lambda x: wrapper.rollout(x), (3,) * 12)
    return wrapper


def trace(model):
    with torch.no_grad():
        return call(ostinato.trace(model.eval(), (torch.ones(3, 4),)))


def trained_trace(model):
    return call(ostinato.trace(model, (torch.ones(3, 4),)), backward=True)


@pytest.fixture
def without_the_collector():
    torch.optim.SGD([torch.ones(1)])  # The imports of the first optimizer leave it in a cycle.
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "use",
    [
        *(training_step, with_philox, module, module_with_backward, method, changing_sizes),
        *(explained, after_an_error, in_regions, method_in_regions, beside_a_thread),
        *(trace, trained_trace),
    ],
)
def test_a_dropped_wrapper_frees_its_model(use, without_the_collector):
    model = Net()
    wrapper = use(model)
    assert wrapper.stats.replays or wrapper.stats.region_replays
    alive = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model, wrapper
    assert [each() for each in alive if each() is not None] == []

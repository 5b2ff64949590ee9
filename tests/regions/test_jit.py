"""A wrapped function that cannot replay whole replays in regions, and means what it did."""

import contextlib
import gc
import inspect
import io
import pickle
import random
import sys
import time
import traceback
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from support.same import compare
from torch import nn

import ostinato
from ostinato.replay import budget
from ostinato.wrappers import splitting
from ostinato.wrappers.regions.summary import summarise

CALLS = 16
quiet = pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")


def regions_of(wrapper):
    """The regions that have replayed."""
    return [each for each in summarise(wrapper._cache.frontend.regions).regions if each.replays]


def in_regions(count):
    """A test that the scenario is as in eager, and that so many regions have replayed."""

    def decorate(scenario):
        def test():
            (wrapper,), _ = compare(scenario)
            assert len(regions_of(wrapper)) == count, wrapper.explain()
            assert wrapper.stats.region_replays >= 3 * count

        return test

    return decorate


def network():
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return net, torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)


@in_regions(1)
def test_output_stays_between_the_calls(wrap):
    net, optimizer = network()

    @wrap
    def step(x):
        print("begins")
        optimizer.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        optimizer.step()
        print(f"{loss.item():.2f}")
        return loss

    with contextlib.redirect_stdout(io.StringIO()) as text:
        losses = [step(torch.randn(8, 4)).item() for _ in range(CALLS)]
    return losses, text.getvalue(), dict(net.state_dict())


@quiet
def test_what_the_collector_runs_does_not_cut_a_region():
    def step(x):
        print(end="")
        x = (x * 2).sin().cos().exp() + 1
        x = x * len([[] for _ in range(100)])
        return (x * 2).sin().cos().exp() + 1

    def callback(phase, info):
        time.perf_counter()

    fast, thresholds = ostinato.jit(step), gc.get_threshold()
    try:
        gc.callbacks.append(callback)
        gc.set_threshold(5, 10**6)
        for _ in range(CALLS):
            fast(torch.ones(3))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(callback)
    (region,) = regions_of(fast)
    assert region.operators == 11


@in_regions(1)
def test_a_long_loop_with_an_array_for_an_index(wrap):
    net, optimizer = network()

    @wrap
    def fit(data):
        losses, means = [], []
        for step in range(1, 60):
            rows = numpy.random.randint(len(data), size=8)
            optimizer.zero_grad()
            loss = net(data[rows]).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if step % 50 == 0:
                means.append(float(numpy.mean(losses[-20:])))
        return means

    return [fit(torch.randn(64, 4)) for _ in range(4)], numpy.random.rand()


def test_each_conversion_of_an_array_has_its_own_version():
    def scenario(wrap):
        weight = torch.ones(3, dtype=torch.float64, requires_grad=True)

        @wrap
        def f(state):
            time.time()
            loss = (weight * torch.from_numpy(state)).sin().sum()
            torch.from_numpy(state).mul_(2)
            return torch.autograd.grad(loss, weight)

        return [f(numpy.random.rand(3)) for _ in range(CALLS)]

    compare(scenario)


@pytest.mark.parametrize(
    "convert", [torch.as_tensor, torch.from_numpy, torch.tensor, torch.FloatTensor]
)
def test_arrays_come_in_and_go_out(convert):
    def scenario(wrap):
        net, _ = network()

        @wrap
        @torch.no_grad()
        def act(state):
            noise = random.random()
            given = convert(state)
            given.mul_(2)  # The array shows this only if the two share their memory.
            return (net(given).tanh() + noise).numpy()

        states = [numpy.random.randn(4).astype(numpy.float32) for _ in range(CALLS)]
        return [act(state).tolist() for state in states], [state.tolist() for state in states]

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.region_replays


@in_regions(1)
def test_an_operand_stays_python_and_the_call_around_it_replays(wrap):
    net, _ = network()

    @wrap
    @torch.no_grad()
    def act(state):
        return net(torch.as_tensor(state) * (1 if state[0] > random.random() else -1))

    return [act(numpy.random.randn(4).astype(numpy.float32)) for _ in range(CALLS)]


@in_regions(2)
def test_a_blocker_between_forward_and_backward(wrap):
    net, optimizer = network()

    @wrap
    def step(x):
        loss = (net(x) + net(x.sin()) * net(x.cos())).square().mean()
        time.time()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return [step(torch.randn(8, 4)) for _ in range(CALLS)], dict(net.state_dict())


@in_regions(1)
def test_a_blocker_in_a_callee_leaves_that_function_as_it_was(wrap):
    def inner(x):
        time.time()
        return F.softmax(x.sin() * 2, 0).cumsum(0)

    code, f = inner.__code__, wrap(lambda x: inner(x))
    return [f(torch.randn(5)) for _ in range(CALLS)], inner.__code__ is code


@in_regions(1)
def test_a_rare_branch_gives_its_value_to_the_rest(wrap):
    @wrap
    def f(x, number):
        time.time()
        y = x.sin() + 1
        if number % 13 == 12:
            noise = random.random()
            z = y.flip(0) + noise
        else:
            z = y.cos()
        return (z * y).sum()

    return [f(torch.randn(5), number) for number in range(3 * CALLS)]


@in_regions(1)
def test_an_early_stop_stays_python(wrap):
    @wrap
    def settle(x):
        time.time()
        for turns in range(50):  # noqa: B007
            x = (x.sin() * 0.8 + 0.01).tanh()
            if x.abs().max() < 0.2:
                break
        return turns, x

    return [settle(torch.randn(5)) for _ in range(CALLS)]


@in_regions(1)
def test_a_module_gains_in_its_other_methods(wrap):
    class Agent(nn.Linear):
        def act(self, x):
            if random.random() < 0.1:
                return -1
            return self(x).tanh().argmax().item()

    agent = wrap(Agent(4, 3).requires_grad_(False))
    return [agent.act(torch.randn(4)) for _ in range(2 * CALLS)]


@in_regions(1)
def test_a_hot_method_passes_for_the_modules_own(wrap):
    class Agent(nn.Linear):
        @torch.no_grad()
        def act(self, x: torch.Tensor, scale=2):
            """Choose."""
            return self(x).tanh() * scale

    module = Agent(4, 3)
    agent = wrap(module)
    first = agent.act
    found = [agent.act(torch.randn(4)) for _ in range(CALLS)]
    equal = agent.act == agent.act, first == agent.act, agent.act in {module.act}
    shown = str(inspect.signature(agent.act)), agent.act.__name__, agent.act.__doc__
    weak = weakref.WeakMethod(agent.act)
    return found, equal, shown, weak() == first


@in_regions(1)
def test_an_error_has_the_traceback_of_eager(wrap):
    table = torch.randn(10)

    def look_up(rows):
        time.time()
        doubled = rows * 2
        return table[doubled].sin().sum()

    f = wrap(look_up)
    found = [f(torch.tensor([1, 3])) for _ in range(CALLS)]
    with pytest.raises(IndexError) as caught:
        f(torch.tensor([1, 30]))
    frames = traceback.extract_tb(caught.tb)
    return found, [(each.name, each.line) for each in frames if each.filename == __file__]


def test_one_warning_lists_every_line_that_stays_python():
    def scenario(wrap):
        @wrap
        def f(x):
            began = time.time()
            y = x.sin() * random.random()
            print(end="")
            return y.cos().sum() + 0 * began

        return [f(torch.randn(3)) for _ in range(CALLS)]

    _, (message,) = compare(scenario)
    assert message.startswith("ostinato runs `f` eagerly: it calls time.time()")
    assert all(line in message for line in ("random.random()", 'print(end="")'))


def blocked(x):
    time.time()
    return (x.sin() + 1).cos().sum()


@quiet
def test_each_call_is_counted_once():
    f = ostinato.jit(blocked)
    for _ in range(CALLS):
        f(torch.randn(3))
    stats = f.stats
    assert (stats.replays, stats.recordings, stats.eager_calls) == (0, 0, CALLS)
    assert stats.region_replays == regions_of(f)[0].replays > CALLS / 2
    assert pickle.loads(pickle.dumps(f)).stats.region_replays == 0


def test_strict_means_whole():
    with pytest.raises(ostinato.ReplayError, match=r"time\.time"):
        ostinato.jit(blocked, strict=True)(torch.randn(3))


@quiet
def test_a_function_with_no_source_runs_eagerly():
    scope = {"time": time}
    exec("def f(x):\n    time.time()\n    return (x.sin() + 1).cos().sum()", scope)
    f, x = ostinato.jit(scope["f"]), torch.randn(3)
    assert all(f(x) == blocked(x) for _ in range(CALLS))
    assert f.stats.region_replays == 0


@quiet
def test_a_dropped_wrapper_frees_its_model():
    def make():
        net = network()[0].requires_grad_(False)
        f = ostinato.jit(lambda x: (time.time(), net(x).sin())[1])
        for _ in range(CALLS):
            f(torch.randn(4))
        assert f.stats.region_replays
        return weakref.ref(net)

    net = make()
    gc.collect()
    assert net() is None


@quiet
def test_regions_share_one_budget(monkeypatch):
    def many(x):
        for _ in range(3):
            time.time()
            x = x.sin().cos().tanh().exp().sqrt().neg()
        time.time()
        x = x.sin().cos().exp()
        time.time()
        return x.cos().sin().neg()

    monkeypatch.setattr(budget, "_RECORDING", 10 * budget.SECOND)
    f, x = ostinato.jit(many), torch.randn(3)
    for _ in range(CALLS):
        torch.testing.assert_close(f(x), many(x))
    assert [each.source.line for each in regions_of(f)] == [many.__code__.co_firstlineno + 3]


@quiet
def test_gates_are_left_once_no_region_has_replayed_for_long(monkeypatch):
    def caller():
        return sys._getframe(1).f_code

    def f(x):
        time.time()
        return caller(), x + 1

    monkeypatch.setattr(splitting, "_TRIAL", 5)
    wrapper = ostinato.jit(f)
    codes = [wrapper(torch.ones(1))[0] for _ in range(CALLS)]
    assert codes[4] is not f.__code__
    assert codes[-1] is f.__code__


@in_regions(1)
def test_branches_on_constant_tensors_stay_in_a_region(wrap):
    weights = torch.tensor([0.0, 1.0, 0.5])

    def stage(x):
        for weight in weights:
            x = x.sin() if weight == 1 else x * weight + 1
        return x

    @wrap
    def f(x):
        for _ in range(4):
            time.time()
            x = stage(x).tanh()
        return x

    return [f(torch.randn(3)) for _ in range(CALLS)]


@quiet
def test_a_few_operators_are_not_worth_a_bridge_to_autograd():
    net, _ = network()

    @ostinato.jit
    def f(x):
        y = net(x)
        time.time()
        y.backward()
        return y

    assert all(f(torch.randn(4)).requires_grad for _ in range(CALLS))
    assert f.stats.region_replays == 0


@in_regions(1)
def test_a_small_policy_that_acts_with_gradients_on(wrap):
    net, _ = network()
    act = wrap(lambda x: net(x).tanh().detach().numpy())
    return [act(torch.randn(4)).tolist() for _ in range(CALLS)]

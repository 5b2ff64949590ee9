"""`Auto` finds the hot loops of a script, wherever they are, and leaves cold code alone."""

import ast
import dataclasses
import importlib
import sys
import textwrap

import pytest
import torch
from support.same import assert_agree, observe

from ostinato.replay import policy
from ostinato.wrappers.regions import sampler
from ostinato.wrappers.regions.auto import Auto
from ostinato.wrappers.regions.summary import summarise

HEAD = """
import random, torch
net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
seen = []
"""
STEP = """
scale = random.random()
optimizer.zero_grad()
loss = net(torch.randn(8, 4) * scale).square().mean()
loss.backward()
optimizer.step()
seen.append(loss.item())
"""
LIBRARY = """
import random, torch

def launch(function):
    return function()

def fit(net, optimizer, epochs, steps):
    return [epoch(net, optimizer, steps) for _ in range(epochs)]

def epoch(net, optimizer, steps):
    for _ in range(steps):
        loss = step(net, optimizer)
    return loss

def step(net, optimizer):
    scale = random.random()
    optimizer.zero_grad()
    loss = net(torch.randn(8, 4) * scale).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()
"""


def loop(steps=40, indent=0):
    text = f"for _ in range({steps}):" + textwrap.indent(STEP, "    ")
    return textwrap.indent(text, "    " * indent)


@pytest.fixture
def framework(tmp_path, monkeypatch):
    """A module that counts as a library's, by the folder that it is in."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "framework.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("framework")
    del sys.modules["framework"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script plainly and with gates, compares what it has `seen`, and gives its regions."""
    hasty = dataclasses.replace(policy.AUTO, hot_runs=3, cold_runs=8, cold_operators=0)
    monkeypatch.setattr(policy, "AUTO", hasty)
    monkeypatch.setattr(sampler, "_FIRST_INTERVAL", 16)

    def run(text):
        (path := tmp_path / "script.py").write_text(HEAD + text)
        tree = ast.parse(HEAD + text)
        code, auto = compile(tree, path, "exec"), Auto()

        def execute(gate):
            scope = {"__name__": "__main__"}
            exec(gate(tree, code, scope), scope)
            return scope["seen"], dict(scope["net"].state_dict())

        expected = observe(execute, lambda tree, code, scope: code)
        with auto:
            assert_agree(observe(execute, auto.gate), expected)
        return [each for each in summarise(auto.regions).regions if each.cache]

    return run


def functions(regions):
    assert all(each.replays >= 10 for each in regions)
    return [each.function for each in regions]


def test_a_loop_at_the_top_level(run):
    assert functions(run(loop())) == ["<module>"]


def test_a_loop_that_is_entered_once_through_main(run):
    text = f"@torch.enable_grad()\ndef train():\n{loop(indent=1)}\ndef main():\n    train()\nmain()"
    assert functions(run(text)) == ["train"]


def test_a_loop_in_a_method(run):
    text = f"class Trainer:\n    def fit(self):\n{loop(indent=2)}\nTrainer().fit()"
    assert functions(run(text)) == ["Trainer.fit"]


def test_a_function_that_is_handed_to_a_launcher(run, framework):
    text = f"import framework\ndef main():\n{loop(indent=1)}\nframework.launch(main)"
    assert functions(run(text)) == ["main"]


def test_a_function_with_no_tensors_keeps_its_code_for_other_compilers(run):
    text = (
        "def count(n):\n    for _ in range(n): pass\nseen.append(vars()['count'].__code__.co_code)"
    )
    assert not run(f"{text}\nseen.append(callable(count))")


@pytest.mark.parametrize(("epochs", "steps"), [(1, 80), (20, 4)])
def test_a_loop_that_a_library_owns(run, framework, epochs, steps):
    codes = framework.epoch.__code__, framework.step.__code__
    text = f"import framework\nseen += framework.fit(net, optimizer, {epochs}, {steps})"
    assert functions(run(text)) == ["step"]
    assert (framework.epoch.__code__, framework.step.__code__) == codes
    assert torch.nn.Module._compiled_call_impl is None


def test_a_long_loop_inside_one_call_of_a_module(run):
    text = """
class Simulation(torch.nn.Module):
    def forward(self, x):
        for _ in range(80):
            x = x + 0.1 * net(x)
        return x
with torch.no_grad():
    seen.append(Simulation()(torch.randn(3, 4)))
"""
    assert sum(each.replays for each in run(text)) >= 10


def test_work_that_begins_late_in_a_callee(run):
    step = textwrap.indent(STEP, "    ")
    text = f"def learn(n):\n    if n < 30: return{step}\nfor n in range(80): learn(n)"
    assert functions(run(text)) == ["learn"]


def test_cold_code_is_never_recorded(run):
    assert not run(loop(steps=8))


def test_the_same_calls_replay_in_each_run(run):
    first, second = ([each.replays for each in run(loop())] for _ in range(2))
    assert first == second


def test_a_branch_that_seldom_runs_makes_no_region_of_its_test(run):
    text = """
net.requires_grad_(False)
for step in range(200):
    seen.append(net(torch.randn(4)).sum().item())
    scale = random.random()
    if step % 50 == 30:
        net[0].weight.data.mul_(scale).add_(0.01).clamp_(-1, 1)
"""
    (region,) = run(text)
    assert region.last_line == region.source.line


def test_a_lone_branch_is_tested_in_python(run):
    step = textwrap.indent(STEP.replace("scale = random.random()", ""), " " * 8)
    text = f"for step in range(60):\n    scale = random.random()\n    if step % 2:{step}"
    (region,) = run(text)
    assert region.replays >= 10
    assert region.replays + region.other_runs == 30


def test_a_size_that_seldom_comes_is_not_compiled_and_one_that_stays_is(run):
    text = """
net.requires_grad_(False)
for size in ([8] * 19 + [3]) * 5 + [5] * {}:
    x = torch.randn(size, 4) * random.random()
    seen.append(net(x).sum().item())
"""
    (seldom,), (lasting,) = run(text.format(0)), run(text.format(30))
    assert seldom.cache.stats.compiles == 1
    assert lasting.replays >= seldom.replays + 20


def test_a_loop_over_many_parameters_is_unrolled(run):
    text = """
many = torch.nn.ParameterList(torch.ones(2) for _ in range(40))
for _ in range(30):
    scale = random.random()
    for each in many.parameters():
        each.data.mul_(0.9)
seen.extend(many.parameters())
"""
    (region,) = run(text)
    assert region.operators >= 40
    assert region.replays >= 10


def test_a_check_that_would_raise_is_no_branch(run):
    text = """
for _ in range(40):
    scale = random.random()
    optimizer.zero_grad()
    mean = net(torch.randn(8, 4) * scale)
    loss = -torch.distributions.Normal(mean, mean.exp()).log_prob(torch.ones(8, 1)).mean()
    loss.backward()
    optimizer.step()
    seen.append(loss.item())
"""
    (region,) = run(text)
    assert region.last_line - region.source.line == 5
    assert region.replays >= 10


def test_tensor_work_that_begins_after_a_long_stretch_with_none(run):
    step = textwrap.indent(STEP, "    ")
    text = f"def learn(n):\n    if n < 3000: return{step}\nfor n in range(3060): learn(n)"
    assert functions(run(text)) == ["learn"]


def test_plain_python_soon_runs_its_own_code_again(run):
    text = """
import sys
def count(n):
    for _ in range(n): pass
    return caller()
caller = lambda: sys._getframe(1).f_code is count.__code__
seen += [count(2) for _ in range(1100)][-1:]
"""
    assert not run(text)

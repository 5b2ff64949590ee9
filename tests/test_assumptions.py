"""What native code takes for granted of the platform and of torch, when it does not hold."""

import os
import subprocess
import sys

import torch

import ostinato

ON_WINDOWS = """
import os, platform, time
import pytest, torch

del os.register_at_fork, os.geteuid, time.CLOCK_MONOTONIC, time.CLOCK_THREAD_CPUTIME_ID
platform.system, platform.machine = lambda: "Windows", lambda: "AMD64"
import ostinato

x = torch.arange(3.0)
for wrap in (ostinato.jit, lambda f: ostinato.trace(f, (x,))):
    with pytest.warns(ostinato.EagerWarning, match="this is AMD64 Windows"):
        doubled = wrap(lambda x: x * 2)
        assert [doubled(x).tolist() for _ in range(6)] == [[0, 2, 4]] * 6
"""


def test_on_another_platform_calls_run_eagerly_and_say_why():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", ON_WINDOWS], env=environment, check=True)


def test_a_lazy_copy_does_not_see_a_later_write():
    @ostinato.jit
    def advance(x):
        old = torch._lazy_clone(x)
        x.add_(1)
        return old

    for _ in range(6):
        x = torch.zeros(4)
        assert (advance(x).tolist(), x.tolist()) == ([0] * 4, [1] * 4)
    assert advance.stats.replays


WITHOUT_SAFETENSORS = """
import sys
sys.modules["safetensors"] = None
import torch, ostinato
import benchmarks.cuda, support.no_gpu, support.seven_programs
from ostinato.backend import compile_fx

def training(wrap):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        loss = (model(x) * torch.tensor([1.0, 2.0])).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = wrap(step)
    return [step(torch.randn(3 + max(0, at - 6), 4)) for at in range(14)]

torch.testing.assert_close(training(ostinato.jit(strict=True)), training(lambda step: step))
x = torch.arange(3.0)
double = lambda x: x * 2
for doubled in ostinato.trace(double, (x,)), torch.compile(double, backend=compile_fx):
    assert [doubled(x).tolist() for _ in range(6)] == [[0, 2, 4]] * 6
"""


def test_what_runs_on_a_gpu_needs_no_safetensors():
    root = os.path.dirname(os.path.dirname(__file__))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([root, *sys.path])}
    subprocess.run([sys.executable, "-c", WITHOUT_SAFETENSORS], env=environment, check=True)

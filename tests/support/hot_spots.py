"""Programs whose hot spot is known, and times for their steps that depend on no clock."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn

import ostinato
from ostinato.plan.steps import Call
from ostinato.report import work
from ostinato.runtime.plans import CpuExecutable
from support.pages import warmed


def supply_times(monkeypatch):
    """A kernel takes 1 ns for each operation and byte. ATen calls take 10.8 ms, then 0.6 ms."""
    run = CpuExecutable.profile

    def profile(self, *inputs):
        run(self, *inputs)
        calls = iter([10.8e-3])
        return [
            next(calls, 0.6e-3)
            if isinstance(step, Call)
            else 1e-9 * ((work.flops(step) or 0) + work.traffic(step))
            for step in self.plan.steps
        ]

    monkeypatch.setattr(CpuExecutable, "profile", profile)


def convolutions():
    big, small = (nn.Conv2d(8, width, 3, padding=1).requires_grad_(False) for width in (8, 4))
    norm = nn.BatchNorm2d(8).eval().requires_grad_(False)

    def block(x):
        y = big(x)
        y = norm(y)
        y = y + x
        y = y.relu()
        return small(y)

    return _with_arguments(block, torch.randn(2, 8, 8, 8))


def exponentials():
    def two(x):
        slow = torch.linalg.matrix_exp(x * 1000)
        quick = torch.linalg.matrix_exp(x * 1e-9)
        return slow, quick

    return _with_arguments(two, torch.randn(4, 4))


def recurrent():
    """The output layer is the slowest single step, and the loop the slowest line."""

    def run(h, w, head):
        for _ in range(100):
            h = (h @ w).tanh()
        return h @ head

    return _with_arguments(run, torch.randn(8, 16), torch.randn(16, 16), torch.randn(16, 96))


def training():
    first, second = nn.Linear(32, 32), nn.Linear(32, 4)
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()])

    def step(x, y):
        optimizer.zero_grad()
        hidden = first(x).tanh()
        loss = F.mse_loss(second(hidden), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return _with_arguments(step, torch.randn(64, 32), torch.randn(64, 4))


def both_sides():
    """The arguments take the product's side, and the other side has been replayed since."""

    def sides(x):
        if x.sum() > 0:
            return x @ x
        return x.sin()

    wrapper, x = ostinato.jit(sides), torch.ones(16, 16)
    for each in [x] * 5 + [-x] * 5:
        wrapper(each)
    return wrapper, (x,)


def unshared_sizes():
    """Two recordings, of which the second was replayed last, and sizes that cannot be symbolic."""

    def rows(x):
        return sum(row.sin() for row in x)

    wrapper = ostinato.jit(rows)
    with warnings.catch_warnings(action="ignore", category=ostinato.EagerWarning):
        for size in [2] * 6 + [3] * 3 + [4, 5, 6, 3]:
            wrapper(torch.ones(size, 4))
    return wrapper, (torch.ones(3, 4),)


def refused():
    def noisy(x):
        print(end="")
        return x

    with warnings.catch_warnings(action="ignore", category=ostinato.EagerWarning):
        return _with_arguments(noisy, torch.ones(3))


def _with_arguments(fn, *args):
    return warmed(fn, *args), args

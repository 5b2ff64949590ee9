"""Solves the heat equation with a physics-informed network, eagerly and replayed.

The loss holds a second derivative, so each step differentiates three times. All of it is replayed.
`ostinato bench examples/pinn.py:target` times the step alone.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import ostinato

DIFFUSION, POINTS, STEPS = 0.1, 256, 2000


def temperature(network: nn.Module, x: Tensor, t: Tensor) -> Tensor:
    """It starts as a sine and is zero at both ends, whatever the network gives."""
    return torch.sin(math.pi * x) + t * x * (1 - x) * network(torch.cat([x, t], 1))


def slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def problem() -> tuple[nn.Module, Callable[[], Tensor]]:
    network = nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)

    def step() -> Tensor:
        optimizer.zero_grad()
        x, t = (torch.rand(POINTS, 1, requires_grad=True) for _ in range(2))
        u = temperature(network, x, t)
        loss = (slope(u, t) - DIFFUSION * slope(slope(u, x), x)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return network, step


def target() -> tuple[Callable[[], Tensor], tuple[()]]:
    """For the command line: a function, and the arguments to call it with."""
    return problem()[1], ()


def solve(wrap: Callable[[Any], Any], steps: int) -> tuple[Tensor, float, float, Any]:
    """The losses, the largest error against the exact solution, the seconds, and the step."""
    torch.manual_seed(0)
    network, step = problem()
    step, began = wrap(step), time.perf_counter()
    losses = torch.stack([step() for _ in range(steps)])
    seconds = time.perf_counter() - began
    x, t = torch.cartesian_prod(*[torch.linspace(0, 1, 50)] * 2).split(1, 1)
    exact = torch.sin(math.pi * x) * torch.exp(-DIFFUSION * math.pi**2 * t)
    return losses, (temperature(network, x, t) - exact).abs().max().item(), seconds, step


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="train for a few steps only")
    steps = 20 if parser.parse_args(argv).small else STEPS
    eager, replayed = (solve(wrap, steps) for wrap in (lambda step: step, ostinato.jit))

    print(f"{steps} steps of Adam on {POINTS} random points each\n")
    print(f"{'':10}{'first loss':>12}{'last loss':>12}{'error':>12}{'seconds':>10}")
    for name, (losses, error, seconds, _) in (("eager", eager), ("replayed", replayed)):
        print(f"{name:10}{losses[0]:12.2e}{losses[-1]:12.2e}{error:12.2e}{seconds:10.1f}")
    replays = replayed[3].stats.replays
    print(f"\n{replays} steps were replayed. The time includes recording and compiling.")
    agrees = torch.allclose(eager[0][:20], replayed[0][:20], rtol=1e-3)
    return 0 if agrees and replays and (steps < STEPS or replayed[1] < 0.01) else 1


if __name__ == "__main__":
    sys.exit(main())

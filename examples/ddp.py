"""Data-parallel training with ostinato, timed beside eager DistributedDataParallel.

    torchrun --nproc-per-node 2 examples/ddp.py

The recipe is the two calls of `wrap` in `make_step`. Both runs start from the same weights and see
the same batches, so they must end with the same weights.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ostinato

WARM_STEPS = 10
ROUNDS = 5


class Forecaster(nn.Module):
    """Reads a short series, and gives the error of its guess at the next value."""

    def __init__(self, width=32):
        super().__init__()
        self.cell, self.head = nn.GRUCell(1, width), nn.Linear(width, 1)

    def forward(self, series):
        state = None
        for value in series[:, :-1, None].unbind(1):
            state = self.cell(value, state)
        return F.mse_loss(self.head(state)[:, 0], series[:, -1])


def make_step(wrap):
    torch.manual_seed(0)
    model = DistributedDataParallel(wrap(Forecaster()))  # the wrapper goes inside DDP
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    update = wrap(optimizer.step)

    def step(series):
        optimizer.zero_grad()
        loss = model(series)
        loss.backward()
        update()
        return loss.detach()

    return model, step


def waves(generator, count=16, length=17):
    phase, speed = torch.rand(2, count, 1, generator=generator)
    return torch.sin(6.28 * phase + (0.2 + 0.4 * speed) * torch.arange(length))


def seconds_per_step(step, batches):
    dist.barrier()
    began = time.perf_counter()
    for batch in batches:
        step(batch)
    return (time.perf_counter() - began) / len(batches)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100, help="steps in each timed round")
    steps = max(parser.parse_args().steps, 1)
    dist.init_process_group("gloo")
    generator = torch.Generator().manual_seed(dist.get_rank())
    (eager, eager_step), (replayed, replayed_step) = map(make_step, (lambda f: f, ostinato.jit))

    for _ in range(WARM_STEPS):
        batch = waves(generator)
        eager_step(batch), replayed_step(batch)
    torch.testing.assert_close(replayed.state_dict(), eager.state_dict())

    rounds = []
    for _ in range(ROUNDS):
        batches = [waves(generator) for _ in range(steps)]
        rounds.append([seconds_per_step(step, batches) for step in (eager_step, replayed_step)])
    slow, fast = map(statistics.median, zip(*rounds))
    batch = waves(generator)
    losses = eager_step(batch), replayed_step(batch)
    if dist.get_rank() == 0:
        print(f"eager DDP  {slow * 1e6:7.0f} us a step, final loss {losses[0]:.4f}")
        print(f"ostinato   {fast * 1e6:7.0f} us a step, final loss {losses[1]:.4f}")
        print(f"{slow / fast:.1f}x on {dist.get_world_size()} processes; {replayed.module.stats}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

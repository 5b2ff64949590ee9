"""Searches for a learning rate, a dropout rate and a label smoothing, eagerly and replayed.

Each trial makes its own model, optimizer and wrapped step. Only the first two record and compile:
the second shows which numbers differ between trials, and its recording serves all the rest.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ostinato

TRIALS, EPOCHS, BATCH = 40, 30, 64


class Settings(NamedTuple):
    lr: float
    dropout: float
    smoothing: float


def rings(rows: int) -> tuple[Tensor, Tensor]:
    """Points in a plane, each labelled with the ring in which it lies."""
    x = torch.randn(rows, 2)
    return x, x.norm(dim=1).mul(1.5).long().clamp(max=2)


def trial(wrap: Callable[[Any], Any], settings: Settings, epochs: int) -> tuple[float, Any]:
    """The loss on held-out points, and the step."""
    torch.manual_seed(0)
    (x, y), (held_x, held_y) = rings(10 * BATCH), rings(1000)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.Tanh(), nn.Dropout(settings.dropout), nn.Linear(64, 3)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=settings.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    @wrap
    def step(x: Tensor, y: Tensor) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y, label_smoothing=settings.smoothing).backward()
        optimizer.step()

    for _ in range(epochs):
        for batch in zip(x.split(BATCH), y.split(BATCH)):
            step(*batch)
        schedule.step()
    return F.cross_entropy(model.eval()(held_x), held_y).item(), step


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="run a few short trials only")
    trials, epochs = (4, 2) if parser.parse_args(argv).small else (TRIALS, EPOCHS)
    draw = random.Random(0).uniform
    tried = [Settings(10 ** draw(-3, -1), draw(0, 0.3), draw(0, 0.2)) for _ in range(trials)]
    trial(lambda step: step, tried[0], 1)  # so that neither side pays for torch's own imports

    print(f"{trials} trials of {10 * epochs} steps\n")
    print(f"{'':10}{'best loss':>10}{'lr':>8}{'dropout':>9}{'smoothing':>11}{'seconds':>9}")
    found = []
    for name, wrap in (("eager", lambda step: step), ("replayed", ostinato.jit)):
        began = time.perf_counter()
        losses, steps = zip(*(trial(wrap, settings, epochs) for settings in tried))
        seconds = time.perf_counter() - began
        loss, (lr, dropout, smoothing) = min(zip(losses, tried))
        print(f"{name:10}{loss:10.3f}{lr:8.3f}{dropout:9.2f}{smoothing:11.2f}{seconds:9.1f}")
        found.append(torch.tensor(losses))
    compiles = sum(step.stats.compiles for step in steps)
    print(f"\nThe sweep took {compiles} compiles, which the time includes.")
    agrees = torch.allclose(found[0], found[1], rtol=1e-2)
    return 0 if agrees and compiles <= 2 and all(step.stats.replays for step in steps) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Trains a classifier on scikit-learn's digits, eagerly and replayed."""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import ostinato

EPOCHS, BATCH, HELD_OUT = 20, 64, 389


@dataclass(frozen=True)
class Run:
    losses: Tensor
    accuracy: float
    seconds: list[float]
    step: Any


def train(images: Tensor, labels: Tensor, wrap: Callable[[Any], Any], epochs: int = EPOCHS) -> Run:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    @wrap
    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    order = torch.randperm(len(images))
    held_out, training = order[:HELD_OUT], order[HELD_OUT:]
    losses, seconds = [], []
    for _ in range(epochs):
        for batch in training[torch.randperm(len(training))].split(BATCH):
            x, y = images[batch], labels[batch]
            began = time.perf_counter()
            losses.append(step(x, y))
            seconds.append(time.perf_counter() - began)
        schedule.step()
    guesses = model.eval()(images[held_out]).argmax(1)
    return Run(
        torch.stack(losses), (guesses == labels[held_out]).float().mean().item(), seconds, step
    )


def main() -> int:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        print("The demo's data come with scikit-learn: pip install scikit-learn", file=sys.stderr)
        return 2
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    eager, replayed = (train(images, labels, wrap) for wrap in (lambda step: step, ostinato.jit))

    print(f"{len(eager.losses)} steps of AdamW with dropout, clipping and a cosine schedule\n")
    print(f"{'':18}{'eager':>10}{'replayed':>10}")
    curves = [run.losses.view(EPOCHS, -1).mean(1) for run in (eager, replayed)]
    for epoch in (0, 1, 4, 9, EPOCHS - 1):
        print(f"{f'loss, epoch {epoch + 1}':18}{curves[0][epoch]:10.5f}{curves[1][epoch]:10.5f}")
    print(f"{'held-out accuracy':18}{eager.accuracy:10.1%}{replayed.accuracy:10.1%}")
    slow, fast = (statistics.median(run.seconds) for run in (eager, replayed))
    print(f"{'median step, us':18}{slow * 1e6:10.0f}{fast * 1e6:10.0f}\n")
    gap, stats = (eager.losses - replayed.losses).abs().max().item(), replayed.step.stats
    start_up = sum(replayed.seconds) - fast * len(replayed.seconds)
    print(f"The loss curves differ by at most {gap:.1e} at any step.")
    print(f"{stats.replays} steps were replayed, {slow / fast:.1f}x as fast as eager.")
    print(f"Recording and compiling took {start_up:.1f} s.")
    return 0 if gap < 1e-3 and stats.replays else 1


if __name__ == "__main__":
    sys.exit(main())

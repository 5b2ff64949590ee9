"""What changing sizes cost: `python -m benchmarks.sizes`."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import ostinato
from benchmarks.tables import table
from ostinato import workers

Step = Callable[..., Any]
_MEASURED, _ROUNDS = 32, 30


def _mlp() -> tuple[nn.Module, Callable[[int], torch.Tensor]]:
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    return model, lambda batch: torch.randn(batch, 64)


def _convnet() -> tuple[nn.Module, Callable[[int], torch.Tensor]]:
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(800, 10)]
    return nn.Sequential(*layers), lambda batch: torch.randn(batch, 3, 16, 16)


def _transformer() -> tuple[nn.Module, Callable[[int], torch.Tensor]]:
    layers = [nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 64, 10))
    return model, lambda batch: torch.randn(batch, 16, 64)


def _training(model: nn.Module) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    return step


def _seconds(step: Step, batch: Any) -> float:
    began = time.perf_counter()
    step(*batch)
    return time.perf_counter() - began


def _least(step: Step, batch: Any, between: Any = None) -> float:
    """Return the least time of a call. A call on `between`, if given, precedes each."""
    times = []
    workers.finish()
    for _ in range(_ROUNDS):
        if between:
            step(*between)
        times.append(_seconds(step, batch))
    return min(times)


def _row(make: Callable[[], Any]) -> list[Any]:
    model, example = make()
    batches = {size: (example(size), torch.randint(10, (size,))) for size in range(2, 65)}
    eager, measured = _training(model), batches[_MEASURED]
    fixed, symbolic = ostinato.jit(eager), ostinato.jit(eager)
    ready = sum(_seconds(symbolic, batches[size]) for size in range(64, 56, -1))
    extra = [_seconds(symbolic, batches[n]) - _least(symbolic, batches[n]) for n in range(2, 14)]
    times = [_least(eager, measured), _least(fixed, measured), _least(symbolic, measured)]
    times += [_least(symbolic, measured, batches[_MEASURED - 1]), statistics.median(extra)]
    cells = [f"{1e6 * each:,.0f}" for each in times]
    return [
        make.__name__.lstrip("_"),
        *cells,
        f"{ready:.1f}",
        symbolic.stats.compiles + symbolic.stats.cache_hits,
    ]


def main() -> None:
    times = "eager", "fixed size", "symbolic size", "after another size", "extra for a new size"
    head = [f"training step, batch {_MEASURED}", *(f"{name}, µs" for name in times)]
    rows = [_row(make) for make in (_mlp, _convnet, _transformer)]
    print(table([*head, "first 8 calls, s", "compiles"], rows))


if __name__ == "__main__":
    main()

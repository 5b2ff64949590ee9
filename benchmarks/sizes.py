"""What changing sizes cost: `python -m benchmarks.sizes [NAME ...]`."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import ostinato
from benchmarks.tables import table
from ostinato import workers

Step = Callable[..., Any]
#: A classifier, and a function that gives its inputs at a size, with the number of results.
Example = tuple[nn.Module, Callable[[int], tuple[Any, ...]]]
_MEASURED, _ROUNDS = 32, 30


class _Network(nn.Module):
    """Some layers, and a function of them and of the inputs."""

    def __init__(self, function: Callable[..., torch.Tensor], *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*self.layers, *inputs)


def _encoder() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(*layers)


def _averaged(body: nn.Module, width: int, dims: Any) -> nn.Module:
    return _Network(lambda body, head, x: head(body(x).mean(dims)), body, nn.Linear(width, 10))


def _mlp() -> Example:
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    return model, lambda batch: (torch.randn(batch, 64), batch)


def _convnet() -> Example:
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(800, 10)]
    return nn.Sequential(*layers), lambda batch: (torch.randn(batch, 3, 16, 16), batch)


def _transformer() -> Example:
    model = nn.Sequential(_encoder(), nn.Flatten(), nn.Linear(16 * 64, 10))
    return model, lambda batch: (torch.randn(batch, 16, 64), batch)


def _attention() -> Example:
    return _averaged(_encoder(), 64, 1), lambda length: (torch.randn(8, length, 64), 8)


def _lstm(width: int = 64) -> Example:
    layers = nn.LSTM(32, width), nn.Linear(width, 10)
    model = _Network(lambda lstm, head, x: head(lstm(x)[0][-1]), *layers)
    return model, lambda length: (torch.randn(length, 16, 32), 16)


def _packed() -> Example:
    def classify(gru: Any, head: Any, x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        return head(gru(pack_padded_sequence(x, lengths, enforce_sorted=False))[1][0])

    def example(length: int) -> tuple[Any, ...]:
        return torch.randn(length, 16, 32), torch.arange(16) * (length - 1) // 15 + 1, 16

    return _Network(classify, nn.GRU(32, 64), nn.Linear(64, 10)), example


def _graph() -> Example:
    def classify(mix: Any, head: Any, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        x, (source, target) = mix(x), edges.unbind()
        messages, zeros = x.index_select(0, source), torch.zeros_like(x)
        most = zeros.scatter_reduce(0, target[:, None].expand_as(messages), messages, "amax")
        return head(most + zeros.index_add(0, target, messages))

    def example(size: int) -> tuple[Any, ...]:
        return torch.randn(16 * size, 32), torch.randint(16 * size, (2, 80 * size)), 16 * size

    return _Network(classify, nn.Linear(32, 32), nn.Linear(32, 10)), example


def _conv1d() -> Example:
    layers = [nn.Conv1d(16, 64, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(64, 64, 3)]
    model = _averaged(nn.Sequential(*layers, nn.ReLU()), 64, 2)
    return model, lambda size: (torch.randn(8, 16, 8 * size), 8)


def _conv2d() -> Example:
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3, 2, 1), nn.ReLU()]
    model = _averaged(nn.Sequential(*layers), 64, (2, 3))
    return model, lambda size: (torch.randn(4, 3, size + 16, size + 24), 4)


#: By name, with what varies.
EXAMPLES: dict[str, tuple[Callable[[], Example], str]] = {
    "mlp": (_mlp, "batch"),
    "convnet": (_convnet, "batch"),
    "transformer": (_transformer, "batch"),
    "attention": (_attention, "length"),
    "lstm": (_lstm, "length"),
    "wide_lstm": (lambda: _lstm(256), "length"),
    "packed_gru": (_packed, "lengths"),
    "graph": (_graph, "nodes, edges"),
    "conv1d": (_conv1d, "length"),
    "conv2d": (_conv2d, "height, width"),
}


def _training(model: nn.Module) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step(*batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(*batch[:-1]), batch[-1]).backward()
        optimizer.step()

    return step


def _labelled(*example: Any) -> tuple[torch.Tensor, ...]:
    return *example[:-1], torch.randint(10, example[-1:])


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


def _row(name: str) -> list[Any]:
    make, varying = EXAMPLES[name]
    model, example = make()
    batches = {size: _labelled(*example(size)) for size in range(2, 65)}
    eager, measured = _training(model), batches[_MEASURED]
    fixed, symbolic = ostinato.jit(eager), ostinato.jit(eager)
    ready = sum(_seconds(symbolic, batches[size]) for size in range(64, 56, -1))
    extra = [_seconds(symbolic, batches[n]) - _least(symbolic, batches[n]) for n in range(2, 14)]
    times = [_least(eager, measured), _least(fixed, measured), _least(symbolic, measured)]
    times += [_least(symbolic, measured, batches[_MEASURED - 1]), statistics.median(extra)]
    cells = [f"{1e6 * each:,.0f}" for each in times]
    return [
        name,
        varying,
        *cells,
        f"{ready:.1f}",
        symbolic.stats.compiles + symbolic.stats.cache_hits,
    ]


def main() -> None:
    times = "eager", "fixed size", "symbolic size", "after another size", "extra for a new size"
    head = ["training step", "what varies", *(f"{name}, µs" for name in times)]
    rows = [_row(name) for name in sys.argv[1:] or EXAMPLES]
    print(table([*head, "first 8 calls, s", "compiles"], rows))


if __name__ == "__main__":
    main()

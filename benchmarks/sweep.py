"""A hyper-parameter sweep whose trials each wrap a new closure, as the guide writes one."""

import statistics
import time

import torch
from torch import nn

TRIALS, EPOCHS = 20, 15
#: An epoch has twenty batches, of which the last is short.
ROWS, BATCH = 1264, 64


def trial(wrap, batches, lr, epochs=EPOCHS):
    """Train a new model, with a rate that is cut twice. Return the first epoch's losses."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)

    @wrap
    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    losses = []
    for _ in range(epochs):
        losses += [step(x, y) for x, y in batches]
        schedule.step()
    if wrap is not _eager and step.stats.eager_calls:
        raise RuntimeError(step.explain())
    return torch.stack(losses[: len(batches)])


def race(trials=TRIALS, epochs=EPOCHS):
    """Return each engine's seconds for the `whole` sweep, its `first` trial and a `later` one."""
    torch.manual_seed(0)
    x = torch.randn(ROWS, 20)
    batches = list(zip(x.split(BATCH), (x[:, 0] * x[:, 1] > 0).long().split(BATCH)))
    trial(_eager, batches, 1e-3, epochs=1)  # torch's own first calls import and set up much
    found, losses = {}, {}
    for engine, wrap in (("eager", _eager), ("ostinato", _jit)):
        seconds, losses[engine] = [], []
        for lr in torch.logspace(-4, -2, trials).tolist():
            began = time.perf_counter()
            losses[engine].append(trial(wrap, batches, lr, epochs))
            seconds.append(time.perf_counter() - began)
        later = statistics.median(seconds[1:])
        found[engine] = {"whole": sum(seconds), "first": seconds[0], "later": later}
    torch.testing.assert_close(losses["ostinato"], losses["eager"], rtol=2e-3, atol=2e-4)
    return found


def _eager(step):
    return step


def _jit(step):
    import ostinato  # Its import is a part of the first trial.

    return ostinato.jit(step)

"""Saved models, as archives and as TorchScript files, for measuring a load and a first call."""

import functools

import torch
from torch import nn

from benchmarks.workloads import WORKLOADS


def _mlp(width, depth):
    layers = (layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU()))
    return nn.Sequential(*layers).eval(), (torch.randn(2, width),)


def _minilm():
    work = WORKLOADS["minilm_embed"]()
    return work.model, work.inputs


MODELS = {
    "large MLP": functools.partial(_mlp, 2048, 16),
    "MiniLM": _minilm,
    "tiny MLP": functools.partial(_mlp, 64, 4),
}
ENGINES = ("trace", "ostinato")


@torch.no_grad()
def save(name, folder):
    """Write a file for each engine, and one with the inputs and eager's result."""
    import ostinato

    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    torch.jit.trace(model, inputs, check_trace=False).save(f"{folder}/trace")
    ostinato.trace(model, inputs, check_trace=False).save(f"{folder}/ostinato")
    torch.save((inputs, model(*inputs)), f"{folder}/call")


@torch.no_grad()
def load_and_call(engine, folder, inputs):
    if engine == "trace":
        return torch.jit.load(f"{folder}/trace")(*inputs)
    import ostinato  # Its import is a part of the load.

    return ostinato.load(f"{folder}/ostinato")(*inputs)

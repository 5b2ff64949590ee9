"""What a workload is, and the step that its user would write around it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Workload:
    """A model and its inputs. With an optimizer, `model(*inputs)` is the loss."""

    model: nn.Module
    inputs: tuple
    optimizer: Callable | None = None
    clip: float | None = None
    grad: bool = False  # inference that differentiates inside

    @property
    def differentiates(self):
        return self.grad or self.optimizer is not None

    def step(self, forward, **optimizer_options):
        """Return a function that runs `forward`, and in training the backward and the update."""
        if self.optimizer is None:

            def infer(*inputs):
                with torch.set_grad_enabled(self.grad):
                    return forward(*inputs)

            return infer
        parameters = list(self.model.parameters())
        optimizer = self.optimizer(parameters, **optimizer_options)

        def train(*inputs):
            optimizer.zero_grad()
            loss = forward(*inputs)
            loss.backward()
            if self.clip:
                torch.nn.utils.clip_grad_norm_(parameters, self.clip)
            optimizer.step()
            return loss.detach()

        return train


class Field(nn.Module):
    """A model that gives one field of another's result."""

    def __init__(self, net, field):
        super().__init__()
        self.net, self.field = net, field

    def forward(self, *inputs):
        return getattr(self.net(*inputs), self.field)


def mlp(*widths, act=nn.Tanh):
    layers = []
    for a, b in itertools.pairwise(widths):
        layers += [nn.Linear(a, b), act()]
    return nn.Sequential(*layers[:-1])

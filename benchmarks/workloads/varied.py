"""Programs with odd sizes, float64, indexing, built-in cells and short inner dimensions."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads.base import Workload, mlp


class Residuals(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(13, 37, 51, 7, act=nn.SiLU)

    def forward(self, x, y):
        return F.smooth_l1_loss(self.net(x), y)


def odd_double_train():
    inputs = (torch.randn(45, 13).double(), torch.randn(45, 7).double())
    return Workload(Residuals().double(), inputs, torch.optim.AdamW)


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.messages = nn.ModuleList(nn.Linear(48, 24) for _ in range(3))
        self.head = nn.Linear(24, 5)

    def forward(self, x, sources, targets, labels):
        for layer in self.messages:
            sent = layer(torch.cat([x[sources], x[targets]], dim=1)).relu()
            x = x + torch.zeros_like(x).index_add(0, targets, sent) / 4
        return F.cross_entropy(self.head(x), labels)


def graph_train():
    inputs = (torch.randn(70, 24), *torch.randint(70, (2, 230)), torch.randint(5, (70,)))
    return Workload(MessagePassing(), inputs, torch.optim.Adam)


class Coupling(nn.Module):
    def __init__(self):
        super().__init__()
        self.nets = nn.ModuleList(mlp(3, 40, 6) for _ in range(5))

    def forward(self, x):
        log_det = 0
        for net in self.nets:
            kept, moved = x.split(3, dim=1)
            scale, shift = net(kept).chunk(2, dim=1)
            x = torch.cat([moved * scale.tanh().exp() + shift, kept], dim=1)
            log_det = log_det + scale.tanh().sum(1)
        return (0.5 * x.square().sum(1) - log_det).mean()


def flow_train():
    return Workload(Coupling(), (torch.randn(100, 6),), torch.optim.Adam)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(9, 40), nn.Linear(40, 9)

    def forward(self, series):
        return F.mse_loss(self.head(self.cell(series[:-1])[0]), series[1:])


def gru_train():
    return Workload(Forecaster(), (torch.randn(21, 10, 9),), torch.optim.Adam, clip=1.0)


class Gravity(nn.Module):
    def forward(self, position, velocity, mass):
        for _ in range(4):
            apart = position[None] - position[:, None]
            pull = (apart.square().sum(-1) + 0.1).pow(-1.5) * mass
            velocity = velocity + 0.01 * (apart * pull[..., None]).sum(1)
            position = position + 0.01 * velocity
        return position


def nbody_steps():
    return Workload(Gravity().eval(), (torch.randn(50, 3), torch.randn(50, 3), torch.rand(50)))


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 12, 3, stride=2, padding=1),
            nn.ELU(),
            nn.Conv2d(12, 12, 3, padding=1, groups=12),
            nn.Conv2d(12, 20, 1),
            nn.ELU(),
            nn.ConvTranspose2d(20, 1, 4, stride=2, padding=1),
        )

    def forward(self, images):
        return F.mse_loss(self.net(images), images)


def autoencoder_train():
    return Workload(Autoencoder(), (torch.rand(6, 1, 22, 22),), torch.optim.Adam)

"""Cools a cluster of atoms by Langevin dynamics, with forces from autograd and no model."""

import argparse
import math

import torch

ATOMS, DT, FRICTION = 16, 0.01, 10.0


def energy(x):
    """Return the Morse energy of all pairs, with a weak trap that keeps the atoms together."""
    distance = ((x[:, None] - x[None]).square().sum(-1) + torch.eye(ATOMS)).sqrt()
    pairs = (1 - torch.exp(-2 * (distance - 1))) ** 2 - 1
    return pairs.triu(1).sum() + 0.05 * x.square().sum()


def force(x):
    x = x.detach().requires_grad_()
    return -torch.autograd.grad(energy(x), x)[0]


def simulate(epochs):
    x, v = 1.5 * torch.randn(ATOMS, 3), torch.zeros(ATOMS, 3)
    keep = math.exp(-FRICTION * DT)
    for epoch in range(epochs):
        temperature, energies = 0.5 * 0.8**epoch, []
        for step in range(3000):
            v += DT * force(x)
            x += DT / 2 * v
            v = keep * v + math.sqrt((1 - keep**2) * temperature) * torch.randn_like(v)
            x += DT / 2 * v
            if step % 50 == 0:
                energies.append(energy(x).item())
        mean = sum(energies) / len(energies)
        print(f"epoch {epoch:2d}  temperature {temperature:.3f}  energy {mean:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    torch.manual_seed(0)
    simulate(parser.parse_args().epochs)

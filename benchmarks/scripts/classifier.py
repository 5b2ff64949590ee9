"""Tells five noisy spirals apart, with a DataLoader, batch normalisation and a schedule."""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def spirals(count):
    labels, radius = torch.randint(5, (count,)), torch.rand(count)
    angle = 2 * math.pi * (labels / 5 + radius) + 0.2 * torch.randn(count)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels)


class Net(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.stem, self.head = nn.Linear(2, width), nn.Linear(width, 5)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.GELU())
            for _ in range(3)
        )
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.dropout(x))


def train(model, device, loader, optimizer):
    model.train()
    total = 0.0
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        total += loss.item() * len(x)
    return total / len(loader.dataset)


@torch.no_grad()
def evaluate(model, device, loader):
    model.eval()
    correct = 0
    for x, y in loader:
        correct += (model(x.to(device)).argmax(1).cpu() == y).sum().item()
    return correct / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    train_loader = DataLoader(spirals(6000), batch_size=32, shuffle=True)
    test_loader = DataLoader(spirals(1000), batch_size=250)
    model = Net().to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    for epoch in range(args.epochs):
        loss = train(model, args.device, train_loader, optimizer)
        scheduler.step()
        if epoch % 5 == 0 or epoch == args.epochs - 1:
            accuracy = evaluate(model, args.device, test_loader)
            print(f"epoch {epoch:2d}  loss {loss:.4f}  accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()

"""Programs whose eager time is mostly the cost of calling operators."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads.base import Workload, mlp


class PPO(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(17, 64, 64, 6), mlp(17, 64, 64, 1)
        self.log_std = nn.Parameter(torch.zeros(6))

    def forward(self, obs, action, old_logp, advantage, returns):
        policy = torch.distributions.Normal(self.actor(obs), self.log_std.exp())
        ratio = (policy.log_prob(action).sum(-1) - old_logp).exp()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        value_loss = F.mse_loss(self.critic(obs).squeeze(-1), returns)
        return -surrogate.mean() + 0.5 * value_loss - 0.01 * policy.entropy().mean()


def ppo_train():
    r = torch.randn
    inputs = (r(64, 17), r(64, 6), r(64) * 0.1 - 8.5, r(64), r(64))
    return Workload(PPO(), inputs, torch.optim.Adam, clip=0.5)


class CharLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 32), nn.Linear(64, 64)
        self.ih, self.hh = nn.Linear(32, 256), nn.Linear(64, 256)

    def forward(self, tokens, targets):
        h = c = torch.zeros(tokens.shape[1], 64)
        states = []
        for x in self.embed(tokens).unbind(0):
            i, f, g, o = (self.ih(x) + self.hh(h)).chunk(4, dim=1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            states.append(h)
        return F.cross_entropy(self.head(torch.stack(states)).flatten(0, 1), targets.flatten())


def lstm_train(steps=24):
    inputs = (torch.randint(64, (steps, 8)), torch.randint(64, (steps, 8)))
    return Workload(CharLSTM(), inputs, torch.optim.Adam)


class Burgers(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(2, 32, 32, 32, 1)

    def forward(self, points):
        points = points.detach().requires_grad_()
        u = self.net(points)[:, 0]
        (du,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (ddu,) = torch.autograd.grad(du[:, 0].sum(), points, create_graph=True)
        residual = du[:, 1] + u * du[:, 0] - 0.003 * ddu[:, 0]
        return residual.square().mean() + (u + torch.sin(3.14 * points[:, 0])).square().mean()


def pinn_train():
    return Workload(Burgers(), (torch.rand(256, 2),), torch.optim.Adam)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(196, 96, 32, act=nn.ReLU), mlp(16, 96, 196, act=nn.ReLU)

    def forward(self, x):
        mean, log_var = self.encoder(x).chunk(2, dim=1)
        logits = self.decoder(mean + torch.randn_like(mean) * (0.5 * log_var).exp())
        kl = -0.5 * (1 + log_var - mean**2 - log_var.exp()).sum()
        return (F.binary_cross_entropy_with_logits(logits, x, reduction="sum") + kl) / len(x)


def vae_train():
    return Workload(VAE(), (torch.rand(32, 196),), torch.optim.Adam)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp, self.drop = mlp(width, 4 * width, width, act=nn.GELU), nn.Dropout(0.1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.drop(self.mlp(self.norm2(x)))


class GPT(nn.Module):
    def __init__(self, width, depth, length):
        super().__init__()
        self.token, self.position = nn.Embedding(96, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 96)

    def forward(self, tokens, targets):
        x = self.token(tokens) + self.position(torch.arange(tokens.shape[1]))
        return F.cross_entropy(self.head(self.blocks(x)).flatten(0, 1), targets.flatten())


def gpt(width, depth, batch, length):
    inputs = (torch.randint(96, (batch, length)), torch.randint(96, (batch, length)))
    return Workload(GPT(width, depth, length), inputs, torch.optim.AdamW, clip=1.0)


def gpt_tiny_train():
    return gpt(width=48, depth=2, batch=4, length=32)


class RK4(nn.Module):
    def __init__(self):
        super().__init__()
        self.field = mlp(4, 32, 4)

    def forward(self, y):
        dt = 0.05
        for _ in range(16):
            k1 = self.field(y)
            k2 = self.field(y + dt / 2 * k1)
            k3 = self.field(y + dt / 2 * k2)
            k4 = self.field(y + dt * k3)
            y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y


def ode_solve():
    return Workload(RK4().eval(), (torch.randn(16, 4),))


def policy_act():
    return Workload(mlp(17, 64, 64, 6).eval(), (torch.randn(1, 17),))


class Leapfrog(nn.Module):
    def forward(self, q, x, y):
        def force(q):
            q = q.detach().requires_grad_()
            energy = F.binary_cross_entropy_with_logits(x @ q, y, reduction="sum") + q @ q / 2
            return -torch.autograd.grad(energy, q)[0]

        p = torch.randn_like(q)
        for _ in range(10):
            q = q + 0.01 * p
            p = p + 0.01 * force(q)
        return q


def hmc_leapfrog():
    inputs = (torch.zeros(16), torch.randn(200, 16), torch.rand(200).round())
    return Workload(Leapfrog(), inputs, grad=True)

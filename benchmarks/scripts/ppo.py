"""PPO in one file, on eight pendulums that NumPy simulates."""

import argparse

import numpy as np
import torch
from torch import nn
from torch.distributions import Normal


class Pendulums:
    def __init__(self, count):
        self.count = count
        self.reset()

    def reset(self):
        self.angle = np.random.uniform(-np.pi, np.pi, self.count)
        self.speed = np.random.uniform(-1, 1, self.count)
        self.time = 0

    def observe(self):
        return np.stack([np.cos(self.angle), np.sin(self.angle), self.speed / 8], axis=1)

    def step(self, action):
        torque = np.clip(2 * action[:, 0], -2, 2)
        error = (self.angle + np.pi) % (2 * np.pi) - np.pi
        reward = -(error**2 + 0.1 * self.speed**2 + 0.001 * torque**2) / 10
        self.speed = np.clip(self.speed + 0.05 * (15 * np.sin(self.angle) + 3 * torque), -8, 8)
        self.angle = self.angle + 0.05 * self.speed
        self.time += 1
        done = self.time == 200
        if done:
            self.reset()
        return self.observe(), reward, done


def mlp(outputs):
    return nn.Sequential(
        nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(1), mlp(1)
        self.log_std = nn.Parameter(torch.zeros(1))

    def forward(self, obs):
        return Normal(self.actor(obs), self.log_std.exp()), self.critic(obs).squeeze(1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()
ENVS, STEPS, BATCH, GAMMA, LAMBDA, CLIP = 8, 200, 64, 0.95, 0.95, 0.2

np.random.seed(0)
torch.manual_seed(0)
envs, agent = Pendulums(ENVS), Agent()
optimizer = torch.optim.Adam(agent.parameters(), lr=2e-3)
observations, actions = torch.zeros(STEPS, ENVS, 3), torch.zeros(STEPS, ENVS, 1)
log_probs, rewards, values, dones, advantages = (torch.zeros(STEPS, ENVS) for _ in range(5))
obs = envs.observe()

for epoch in range(args.epochs):
    optimizer.param_groups[0]["lr"] = 2e-3 * (1 - epoch / args.epochs)
    for t in range(STEPS):
        with torch.no_grad():
            observations[t] = torch.tensor(obs, dtype=torch.float32)
            policy, values[t] = agent(observations[t])
            action = policy.sample()
            actions[t], log_probs[t] = action, policy.log_prob(action).sum(1)
        obs, reward, done = envs.step(action.numpy())
        rewards[t], dones[t] = torch.tensor(reward), float(done)

    with torch.no_grad():
        _, next_value = agent(torch.tensor(obs, dtype=torch.float32))
        gae = torch.zeros(ENVS)
        for t in reversed(range(STEPS)):
            alive = 1 - dones[t]
            delta = rewards[t] + GAMMA * alive * next_value - values[t]
            gae = delta + GAMMA * LAMBDA * alive * gae
            advantages[t], next_value = gae, values[t]
    b_obs, b_actions = observations.flatten(0, 1), actions.flatten(0, 1)
    b_log_probs, b_advantages = log_probs.flatten(), advantages.flatten()
    b_returns = b_advantages + values.flatten()

    losses = []
    for _ in range(6):
        order = np.random.permutation(STEPS * ENVS)
        for start in range(0, len(order), BATCH):
            batch = order[start : start + BATCH]
            policy, value = agent(b_obs[batch])
            ratio = (policy.log_prob(b_actions[batch]).sum(1) - b_log_probs[batch]).exp()
            advantage = b_advantages[batch]
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            loss = 0.5 * (value - b_returns[batch]).square().mean() - gain.mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
            losses.append(loss.item())

    if epoch % 5 == 0 or epoch == args.epochs - 1:
        print(f"epoch {epoch:2d}  return {rewards.sum(0).mean():7.2f}  loss {np.mean(losses):.4f}")

"""Double DQN with a replay buffer in NumPy, on a game of catching a falling ball."""

import argparse
import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

ROWS, COLUMNS = 10, 7


class Catch:
    def reset(self):
        self.row, self.column, self.paddle = 0, random.randrange(COLUMNS), COLUMNS // 2
        return self.draw()

    def draw(self):
        screen = np.zeros((ROWS, COLUMNS), dtype=np.float32)
        screen[self.row, self.column] = screen[-1, self.paddle] = 1
        return screen.ravel()

    def step(self, action):
        self.paddle = min(max(self.paddle + action - 1, 0), COLUMNS - 1)
        self.row += 1
        done = self.row == ROWS - 1
        reward = (1.0 if self.paddle == self.column else -1.0) if done else 0.0
        return self.draw(), reward, done


class ReplayBuffer:
    def __init__(self, capacity):
        self.states = np.zeros((capacity, ROWS * COLUMNS), dtype=np.float32)
        self.next_states = np.zeros_like(self.states)
        self.actions = np.zeros(capacity, dtype=np.int64)
        self.rewards = np.zeros(capacity, dtype=np.float32)
        self.dones = np.zeros(capacity, dtype=np.float32)
        self.capacity, self.count = capacity, 0

    def add(self, state, action, reward, next_state, done):
        i = self.count % self.capacity
        self.states[i], self.actions[i], self.rewards[i] = state, action, reward
        self.next_states[i], self.dones[i] = next_state, done
        self.count += 1

    def sample(self, size):
        i = np.random.randint(min(self.count, self.capacity), size=size)
        fields = self.states, self.actions, self.rewards, self.next_states, self.dones
        return [torch.from_numpy(field[i]) for field in fields]


class Agent:
    def __init__(self):
        self.net = nn.Sequential(
            nn.Linear(ROWS * COLUMNS, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
        )
        self.target = copy.deepcopy(self.net)
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=5e-4)
        self.buffer = ReplayBuffer(5000)

    def act(self, state, epsilon):
        if random.random() < epsilon:
            return random.randrange(3)
        with torch.no_grad():
            return self.net(torch.from_numpy(state)).argmax().item()

    def learn(self):
        states, actions, rewards, next_states, dones = self.buffer.sample(32)
        with torch.no_grad():
            best = self.net(next_states).argmax(1, keepdim=True)
            wanted = rewards + 0.95 * (1 - dones) * self.target(next_states).gather(1, best)[:, 0]
        loss = F.smooth_l1_loss(self.net(states).gather(1, actions[:, None])[:, 0], wanted)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        for slow, fast in zip(self.target.parameters(), self.net.parameters()):
            slow.data.lerp_(fast.data, 0.01)
        return loss.item()


def train(epochs):
    env, agent, epsilon = Catch(), Agent(), 1.0
    for epoch in range(epochs):
        scores, losses = [], []
        for _ in range(100):
            state, done = env.reset(), False
            while not done:
                action = agent.act(state, epsilon)
                next_state, reward, done = env.step(action)
                agent.buffer.add(state, action, reward, next_state, done)
                state = next_state
                if agent.buffer.count > 200:
                    losses.append(agent.learn())
            scores.append(reward)
        print(f"epoch {epoch:2d}  score {np.mean(scores):5.2f}  loss {np.mean(losses):.4f}")
        epsilon = max(0.02, epsilon / 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    train(parser.parse_args().epochs)

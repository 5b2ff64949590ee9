"""Trains PPO on Gymnasium's CartPole until it is solved, eagerly and replayed.

The environments stay in Python. Choosing an action and updating the networks are each one replay.
"""

import argparse
import collections
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import ostinato

GAME, SOLVED, EPISODES = "CartPole-v1", 475, 100
ENVIRONMENTS, HORIZON, EPOCHS, ROUNDS = 8, 32, 20, 600
DISCOUNT, SMOOTHING, CLIP = 0.98, 0.8, 0.2


class Games:
    """Several environments, each of which starts again when its episode ends."""

    def __init__(self) -> None:
        self.games = [gymnasium.make(GAME) for _ in range(ENVIRONMENTS)]
        self.seen = _tensor([game.reset(seed=at)[0] for at, game in enumerate(self.games)])
        self.scores: collections.deque[float] = collections.deque(maxlen=EPISODES)
        self._running = [0.0] * ENVIRONMENTS

    def step(self, actions: Tensor) -> tuple[Tensor, ...]:
        """The next states, the rewards, and whether each game was lost and whether it ended."""
        results, seen = [], []
        for at, (game, action) in enumerate(zip(self.games, actions.tolist())):
            state, reward, lost, timed_out, _ = game.step(action)
            results.append((state, reward, lost, lost or timed_out))
            self._running[at] += float(reward)
            if lost or timed_out:
                self.scores.append(self._running[at])
                self._running[at], state = 0.0, game.reset()[0]
            seen.append(state)
        self.seen = _tensor(seen)
        return tuple(map(_tensor, zip(*results)))

    @property
    def score(self) -> float:
        return statistics.fmean(self.scores or [0])


def _tensor(rows: Any) -> Tensor:
    return torch.from_numpy(numpy.array(rows, dtype=numpy.float32))


def network(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


@dataclass(frozen=True)
class Run:
    score: float
    steps: int
    seconds: float
    functions: tuple[Any, ...]


def train(wrap: Callable[[Any], Any], rounds: int) -> Run:
    torch.manual_seed(0)
    actor, critic = network(2), network(1)
    weights = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(weights, lr=1e-3, eps=1e-5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, ROUNDS)

    @wrap
    @torch.no_grad()
    def act(states: Tensor) -> tuple[Tensor, Tensor]:
        policy = Categorical(logits=actor(states))
        actions = policy.sample()
        return actions, policy.log_prob(actions)

    @wrap
    @torch.no_grad()
    def judge(states: Tensor, after: Tensor, rewards: Tensor, lost: Tensor, ended: Tensor) -> Any:
        """Generalised advantage estimation."""
        values = critic(states).squeeze(-1)
        surprises = rewards + DISCOUNT * critic(after).squeeze(-1) * (1 - lost) - values
        found = [torch.zeros(ENVIRONMENTS)]
        for t in reversed(range(HORIZON)):
            found.append(surprises[t] + DISCOUNT * SMOOTHING * (1 - ended[t]) * found[-1])
        advantages = torch.stack(found[:0:-1])
        return (advantages - advantages.mean()) / (advantages.std() + 1e-8), advantages + values

    @wrap
    def update(states: Tensor, actions: Tensor, old: Tensor, gains: Tensor, worth: Tensor) -> None:
        optimizer.zero_grad()
        ratio = (Categorical(logits=actor(states)).log_prob(actions) - old).exp()
        gain = torch.minimum(ratio * gains, ratio.clamp(1 - CLIP, 1 + CLIP) * gains).mean()
        error = nn.functional.mse_loss(critic(states).squeeze(-1), worth)
        (0.5 * error - gain).backward()
        nn.utils.clip_grad_norm_(weights, 0.5)
        optimizer.step()

    games, steps, began = Games(), 0, time.perf_counter()
    for _ in range(rounds):
        moves = []
        for _ in range(HORIZON):
            actions, chances = act(games.seen)
            moves.append((games.seen, actions, chances, *games.step(actions)))
        states, actions, chances, *results = map(torch.stack, zip(*moves))
        advantages, returns = judge(states, *results)
        for _ in range(EPOCHS):
            update(states, actions, chances, advantages, returns)
        schedule.step()
        steps += HORIZON * ENVIRONMENTS
        if len(games.scores) == EPISODES and games.score >= SOLVED:
            break
    return Run(games.score, steps, time.perf_counter() - began, (act, judge, update))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="train for a few rounds only")
    small = parser.parse_args(argv).small
    eager, replayed = (train(wrap, 5 if small else ROUNDS) for wrap in (lambda f: f, ostinato.jit))

    print(f"{GAME} is solved at a mean score of {SOLVED} over {EPISODES} episodes.\n")
    print(f"{'':10}{'score':>8}{'steps':>10}{'seconds':>10}{'steps/s':>10}")
    for name, run in (("eager", eager), ("replayed", replayed)):
        speed = run.steps / run.seconds
        print(f"{name:10}{run.score:8.1f}{run.steps:10,}{run.seconds:10.1f}{speed:10,.0f}")
    print("\nThe times include the environments, recording and compiling.")
    for function in replayed.functions:
        print(f"{function.__name__}: {function.stats.replays:,} replays")
    # Over a long run, rounding sends the two down different paths.
    is_right = abs(eager.score - replayed.score) < 1 if small else replayed.score >= SOLVED
    return 0 if is_right and all(f.stats.replays for f in replayed.functions) else 1


if __name__ == "__main__":
    sys.exit(main())

"""PPO with no RL framework. Between the tasks, only the head changes.

python examples/ppo_plain_torch.py {masked,joint,autoregressive,ordinal} [--steps N] [--seed N]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers import vector
from torch import Tensor, nn

from actiondist import AutoregressiveHead, CategoricalHead, Head, JointHead, MultiCategoricalHead, Ordinal
from actiondist_gym import BinActions

ENVS, HORIZON, EPOCHS, MINIBATCHES = 16, 128, 10, 8
LEARNING_RATE, CLIP, LAMBDA, MAX_GRAD_NORM = 3e-4, 0.2, 0.95, 0.5


def network(inputs: int, outputs: int, last_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, [2**0.5, 2**0.5, last_gain], strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, features: int, head: Head) -> None:
        super().__init__()
        # A small last layer starts the policy near uniform, which matters most for Ordinal.
        self.actor = network(features, head.param_size, last_gain=0.01)
        self.critic = network(features, 1, last_gain=1.0)
        self.head = head

    def policy(self, obs: Tensor, mask: Tensor | None) -> Any:
        return self.head(self.actor(obs), mask)

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).squeeze(-1)


@torch.no_grad()
def rollouts(envs: gym.vector.VectorEnv, agent: Agent, gamma: float, seed: int) -> Iterator[dict[str, Tensor]]:
    """Yields one batch of experience after another."""
    obs, info = envs.reset(seed=seed * ENVS)
    done = np.zeros(ENVS, bool)
    while True:
        steps = []
        for _ in range(HORIZON):
            # After an episode's final observation, a vector environment ignores the action and resets.
            step = {"obs": torch.tensor(obs, dtype=torch.float32), "live": torch.tensor(~done)}
            if "action_mask" in info:
                step["mask"] = torch.tensor(info["action_mask"])
            policy = agent.policy(step["obs"], step.get("mask"))
            step["action"] = policy.sample()
            step["logp"] = policy.log_prob(step["action"])
            obs, reward, terminated, truncated, info = envs.step(step["action"].numpy())
            done = terminated | truncated
            steps.append(step | {"reward": torch.tensor(reward).float(), "ended": torch.tensor(terminated)})
        batch = {key: torch.stack([step[key] for step in steps]) for key in steps[0]}

        values = agent.value(torch.cat([batch["obs"], torch.tensor(obs, dtype=torch.float32)[None]]))
        errors = batch["reward"] + gamma * values[1:] * ~batch["ended"] - values[:-1]
        advantages = torch.zeros_like(values)
        for t in reversed(range(HORIZON)):
            advantages[t] = (errors[t] + gamma * LAMBDA * advantages[t + 1]) * batch["live"][t]
        batch |= {"advantage": advantages[:-1], "return": (advantages + values)[:-1]}
        yield {key: column[batch["live"]] for key, column in batch.items()}


def ppo_loss(agent: Agent, batch: dict[str, Tensor]) -> Tensor:
    policy = agent.policy(batch["obs"], batch.get("mask")).along(batch["action"])
    ratio = (policy.log_prob(batch["action"]) - batch["logp"]).exp()
    gain = torch.min(ratio * batch["advantage"], ratio.clamp(1 - CLIP, 1 + CLIP) * batch["advantage"])
    return (0.5 * (agent.value(batch["obs"]) - batch["return"]).square() - gain).mean()


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: dict[str, Tensor]) -> None:
    batch["advantage"] = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
    parameters = list(agent.parameters())
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch["obs"])).tensor_split(MINIBATCHES):
            optimizer.zero_grad()
            ppo_loss(agent, {key: column.index_select(0, rows) for key, column in batch.items()}).backward()
            nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM, foreach=True)
            optimizer.step()


def train(
    make_env: Callable[[], gym.Env[Any, Any]], head: Head, steps: int, seed: int = 0, gamma: float = 0.99
) -> Iterator[tuple[int, float]]:
    """After each batch, yields the steps so far and the mean return of the last 100 episodes."""
    torch.manual_seed(seed)
    episodes = vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([make_env] * ENVS))
    envs = vector.NormalizeReward(vector.NormalizeObservation(episodes), gamma)
    envs = vector.TransformObservation(envs, lambda obs: obs.clip(-10, 10))
    agent = Agent(gym.spaces.flatdim(envs.single_observation_space), head)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, fused=True)
    batches, taken = rollouts(envs, agent, gamma, seed), 0
    while taken < steps:
        batch = next(batches)
        update(agent, optimizer, batch)
        taken += len(batch["obs"])
        yield taken, float(np.mean(episodes.return_queue)) if episodes.return_queue else float("nan")


class BestOffer(gym.Env[Any, Any]):
    """Ten rounds of picking the highest of some prices, half of which are not on offer."""

    def __init__(self, action_space: gym.spaces.Discrete | gym.spaces.MultiDiscrete) -> None:
        self.action_space = action_space
        self.grid = tuple(np.atleast_1d(getattr(action_space, "nvec", None) if action_space.shape else action_space.n))
        self.observation_space = gym.spaces.Box(0, 1, (int(np.prod(self.grid)),), np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.round = 0
        return self._deal()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        pick = tuple(np.atleast_1d(action))
        if not self.legal[pick]:
            raise ValueError(f"{action} is not on offer")
        best = self.prices[pick] == self.prices[self.legal].max()
        self.round += 1
        obs, info = self._deal()
        return obs, float(best), self.round == 10, False, info

    def _deal(self) -> tuple[Any, dict[str, Any]]:
        self.prices = self.np_random.random(self.grid)
        self.legal = self.np_random.permutation(self.prices.size).reshape(self.grid) % 2 == 0
        return self.prices.ravel(), {"action_mask": self.legal}


TASKS: dict[str, tuple[Callable[[], gym.Env[Any, Any]], Head]] = {
    "masked": (lambda: BestOffer(gym.spaces.Discrete(8)), CategoricalHead(8)),
    "joint": (lambda: BestOffer(gym.spaces.MultiDiscrete([3, 4])), JointHead((3, 4))),
    "autoregressive": (lambda: BestOffer(gym.spaces.MultiDiscrete([3, 4])), AutoregressiveHead((3, 4))),
    "ordinal": (lambda: BinActions(gym.make("Pendulum-v1"), 11), MultiCategoricalHead([11], transforms=[Ordinal()])),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--steps", type=int, default=150_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the network is too small to gain from more
    for taken, mean_return in train(*TASKS[args.task], args.steps, args.seed, gamma=0.9):
        print(f"{taken:>8} steps  return {mean_return:8.2f}")

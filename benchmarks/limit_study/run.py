"""The exact heads beside the usual ways to keep to a limit, under one PPO: python -m benchmarks.limit_study.run

Each run is saved as it ends, and one that is saved is not run again.
"""

from __future__ import annotations

import itertools
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.limit_study.portfolio import Portfolio
from benchmarks.limit_study.tasks import TASKS, Charging

RESULTS = Path(__file__).with_name("results.json")
SEEDS, BATCHES, ROWS, EPOCHS, LEARNING_RATE, CLIP = 5, 150, 256, 3, 5e-3, 0.2
CELLS = [(name, method) for name, task in TASKS.items() for method in task.methods]
# The methods whose actions may break the limit, and are then punished.
PUNISHED = ("penalty", "stepwise")


def network(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, outputs))


def run(task: Any, method: str, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    head, start = task.head(method), time.perf_counter()
    # All entities share the networks. Each sees its own features and the mean of everyone's.
    actor, critic = network(2 * task.features, head.param_size // task.entities), network(2 * task.features, 1)
    actor[-1].weight.data *= 0.01
    actor[-1].bias.data *= 0
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE)

    def forward(state: Tensor) -> tuple[Any, Tensor]:
        features = torch.cat([state, state.mean(1, keepdim=True).expand_as(state)], -1)
        params = actor(features)
        if isinstance(task, (Charging, Portfolio)):  # a Gaussian's means come first
            params = params.mT
        return head(params.flatten(1), task.mask(state) if method == "exact" else None), critic(features).mean((1, 2))

    def earned(state: Tensor, action: Tensor) -> Tensor:
        """Under a penalty, an action that breaks the limit earns nothing."""
        if method == "softmax":
            action = action.softmax(-1)
        reward = task.reward(state, task.repair(state, action))
        return reward * (task.excess(state, action) == 0) if method in PUNISHED else reward

    for _ in range(BATCHES):
        with torch.no_grad():
            policy, value = forward(state := task.deal(ROWS))
            logp = policy.log_prob(action := policy.sample())
            reward = earned(state, action) - (task.excess(state, action) if method in PUNISHED else 0)
            advantage = (reward - value - (reward - value).mean()) / ((reward - value).std() + 1e-8)
        for _ in range(EPOCHS):
            policy, value = forward(state)
            ratio = (policy.log_prob(action) - logp).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            optimizer.zero_grad()
            (0.5 * (value - reward).square() - gain).mean().backward()
            nn.utils.clip_grad_norm_(actor.parameters(), 0.5)
            optimizer.step()
    seconds = time.perf_counter() - start
    torch.manual_seed(10**6)  # the same unseen states for every run
    with torch.no_grad():
        policy, best = forward(state := task.deal(4096))[0], task.optimum(state).mean()
        shares = [float(earned(state, action).mean() / best) for action in (policy.sample(), policy.mode)]
    return {"sampled": shares[0], "greedy": shares[1], "seconds": seconds}


def main() -> None:
    torch.set_num_threads(1)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for seed, (name, method) in itertools.product(range(SEEDS), CELLS):
        if (key := f"{name} {method} {seed}") not in results:
            results[key] = run(TASKS[name], method, seed)
            RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    print("task | method | sampled | greedy | seconds")
    for name, method in CELLS:
        runs = {
            key: [results[f"{name} {method} {s}"][key] for s in range(SEEDS)]
            for key in ("sampled", "greedy", "seconds")
        }
        shares = [f"{statistics.mean(v):.3f} ({min(v):.3f} to {max(v):.3f})" for v in (runs["sampled"], runs["greedy"])]
        print(name, method, *shares, f"{statistics.mean(runs['seconds']):.0f}", sep=" | ")


if __name__ == "__main__":
    main()

"""The scheduler's network, and scheduling with it in plain torch."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from actiondist import JointCategorical
from shop import Shop, Task, makespan_of
from shop_env import Observation, ShopEnv
from shop_features import PAIR_FEATURES

WEIGHTS = "scorer.pt"  # in a run's folder
_SCHEDULES_PER_BATCH = 100


def small_network(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))


class Scorer(nn.Module):
    """Scores each (machine, job) pair from its own features, so the same weights suit a shop of any size."""

    def __init__(self) -> None:
        super().__init__()
        self.network = small_network(PAIR_FEATURES)

    def forward(self, pairs: Tensor) -> Tensor:
        """From features `(..., machines, jobs, PAIR_FEATURES)` to scores `(..., machines * jobs)`."""
        # About one pair in ten is legal, and the others' scores are never read.
        is_legal = pairs[..., -1] > 0
        centred_features = 2 * pairs[is_legal] - 1
        legal_scores = self.network(centred_features).squeeze(-1)
        scores = pairs.new_zeros(is_legal.shape).masked_scatter(is_legal, legal_scores)
        return scores.flatten(-2)


def best_schedule(scorer: Scorer, shop: Shop, samples: int = 1) -> list[Task]:
    """The shortest of this many schedules. The first is greedy, and the others are sampled."""
    is_greedy = torch.arange(samples) == 0
    best_of_each_batch = []
    for batch in is_greedy.split(_SCHEDULES_PER_BATCH):
        schedules = _schedule_batch(scorer, shop, batch)
        best_of_each_batch.append(min(schedules, key=makespan_of))
    return min(best_of_each_batch, key=makespan_of)


@torch.no_grad()
def _schedule_batch(scorer: Scorer, shop: Shop, is_greedy: Tensor) -> list[list[Task]]:
    """One schedule for each entry of `is_greedy`. They all take one step for each operation, so they run in step."""
    envs = [ShopEnv({"shop": shop}) for _ in is_greedy]
    observations = [env.reset()[0] for env in envs]
    num_operations = sum(len(job) for job in shop.jobs)
    for _ in range(num_operations):
        scores = scorer(_stack(observations, "pairs"))
        mask = _stack(observations, "action_mask")
        policy = JointCategorical(scores, (shop.machines, len(shop.jobs)), mask)
        actions = torch.where(is_greedy[:, None], policy.mode, policy.sample())
        observations = [env.step(action)[0] for env, action in zip(envs, actions.tolist(), strict=True)]
    return [env.schedule for env in envs]


def _stack(observations: list[Observation], key: str) -> Tensor:
    return torch.from_numpy(np.stack([obs[key] for obs in observations]))

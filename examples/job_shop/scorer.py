"""The scheduler's network, and scheduling with it in plain torch."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from actiondist import JointCategorical
from shop import Shop, Task
from shop_env import PAIR_FEATURES, ShopEnv

WEIGHTS = "scorer.pt"  # in a run's folder
_AT_ONCE = 100  # schedules


def small_network(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))


class Scorer(nn.Module):
    """Scores each (machine, job) pair from its own features, so the same weights suit a shop of any size."""

    def __init__(self) -> None:
        super().__init__()
        self.network = small_network(PAIR_FEATURES)

    def forward(self, pairs: Tensor) -> Tensor:
        """From `(..., machines, jobs, features)` to a score for each pair, flat."""
        legal = pairs[..., -1] > 0  # about one in ten, and the others' scores are never read
        scores = self.network(2 * pairs[legal] - 1).squeeze(-1)
        return pairs.new_zeros(legal.shape).masked_scatter(legal, scores).flatten(-2)


def best_schedule(scorer: Scorer, shop: Shop, samples: int = 1) -> list[Task]:
    """The shortest of this many schedules. The first is greedy, and the others are sampled."""
    is_greedy = (torch.arange(samples) == 0).split(_AT_ONCE)
    schedules = (schedule for rows in is_greedy for schedule in _schedules(scorer, shop, rows))
    return min(schedules, key=lambda schedule: max(task.end for task in schedule))


@torch.no_grad()
def _schedules(scorer: Scorer, shop: Shop, is_greedy: Tensor) -> list[list[Task]]:
    envs = [ShopEnv({"shop": shop}) for _ in is_greedy]
    rows = [env.reset()[0] for env in envs]
    for _ in range(sum(map(len, shop.jobs))):
        pairs, mask = (torch.from_numpy(np.stack([obs[key] for obs in rows])) for key in ("pairs", "action_mask"))
        policy = JointCategorical(scorer(pairs), mask.shape[1:], mask)
        actions = torch.where(is_greedy[:, None], policy.mode, policy.sample())
        rows = [env.step(action)[0] for env, action in zip(envs, actions.tolist(), strict=True)]
    return [env.schedule for env in envs]

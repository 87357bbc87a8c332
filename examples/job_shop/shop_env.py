"""Scheduling as an environment: each step gives one job's next operation to one machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from shop import MOST_JOBS, MOST_MACHINES, Shop, Task, random_shop
from shop_features import PAIR_FEATURES, SUMMARY_FEATURES, pair_features, summary_features
from shop_state import ShopState

Observation = dict[str, np.ndarray]
Pair = Sequence[int]  # (machine, job)
Info = dict[str, object]


class ShopEnv(gym.Env[Observation, Pair]):
    """Actions are (machine, job) pairs. A step's reward is minus the rise in a lower bound on the makespan.

    It plays `config["shop"]`, or else a new random shop in each episode, padded to the largest size.
    """

    def __init__(self, config: dict[str, Shop]) -> None:
        self._fixed_shop = config.get("shop")
        if self._fixed_shop is None:
            size = [MOST_MACHINES, MOST_JOBS]
        else:
            size = [self._fixed_shop.machines, len(self._fixed_shop.jobs)]

        self.action_space = spaces.MultiDiscrete(size)
        self.observation_space = spaces.Dict(
            action_mask=spaces.MultiBinary(size),
            pairs=spaces.Box(0, np.inf, (*size, PAIR_FEATURES)),  # all zeros where a pair is illegal
            summary=spaces.Box(0, np.inf, (SUMMARY_FEATURES,)),
        )

    @property
    def schedule(self) -> list[Task]:
        return self.state.schedule

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        super().reset(seed=seed)
        self.state = ShopState(self._fixed_shop or random_shop(self.np_random))
        return self._observe(), {}

    def step(self, action: Pair) -> tuple[Observation, float, bool, bool, Info]:
        machine, job = action
        bound_before = self.state.bound
        self.state.place(int(machine), int(job))
        reward = (bound_before - self.state.bound) / self.state.unit
        return self._observe(), reward, self.state.is_complete, False, {}

    def most_work_remaining(self) -> Pair:
        """The action of the dispatching rule of that name."""
        return self.state.most_work_remaining()

    def _observe(self) -> Observation:
        legal_pairs = self.state.legal.nonzero()
        mask = np.zeros(self.action_space.nvec, np.int8)
        mask[legal_pairs] = 1
        pairs = np.zeros((*mask.shape, PAIR_FEATURES), np.float32)
        pairs[legal_pairs] = pair_features(self.state)
        return {"action_mask": mask, "pairs": pairs, "summary": summary_features(self.state)}


def play(env: ShopEnv, policy: Callable[[Observation], Pair]) -> list[Task]:
    """The schedule of one episode."""
    obs, _ = env.reset()
    is_done = False
    while not is_done:
        obs, _, is_done, _, _ = env.step(policy(obs))
    return env.schedule


def by_rule(shop: Shop) -> list[Task]:
    """The schedule of the dispatching rule "most work remaining"."""
    state = ShopState(shop)
    while not state.is_complete:
        state.place(*state.most_work_remaining())
    return state.schedule

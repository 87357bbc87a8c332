"""Scheduling as an environment: each step gives one job's next operation to one machine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from shop import MOST_JOBS, MOST_MACHINES, Shop, Task, random_shop
from shop_prices import balance, priced_bound

PAIR_FEATURES, SUMMARY_FEATURES = 16, 6


class ShopEnv(gym.Env[Any, Any]):
    """Actions are (machine, job) pairs. A step's reward is minus the rise in a lower bound on the makespan.

    It plays `config["shop"]`, or else a new random shop in each episode, padded to the largest size.
    """

    def __init__(self, config: dict[str, Shop]) -> None:
        self._fixed = shop = config.get("shop")
        size = [shop.machines, len(shop.jobs)] if shop else [MOST_MACHINES, MOST_JOBS]
        self.action_space = spaces.MultiDiscrete(size)
        self.observation_space = spaces.Dict(
            action_mask=spaces.MultiBinary(size),
            pairs=spaces.Box(0, np.inf, (*size, PAIR_FEATURES)),  # all zeros where a pair is illegal
            summary=spaces.Box(0, np.inf, (SUMMARY_FEATURES,)),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        shop = self._fixed or random_shop(self.np_random)
        self._jobs, self._lengths = np.arange(len(shop.jobs)), np.array([len(job) for job in shop.jobs])
        # By job, operation and machine; inf where the machine cannot, and after a job's end.
        self._durations = np.full((len(shop.jobs), self._lengths.max() + 1, shop.machines), np.inf)
        for j, job in enumerate(shop.jobs):
            for index, operation in enumerate(job):
                self._durations[j, index, list(operation)] = list(operation.values())
        able = np.isfinite(self._durations)
        shortest, options = np.nan_to_num(self._durations.min(-1), posinf=0), able.sum(-1, keepdims=True)
        self._unit = shortest.sum() / self._lengths.sum() or 1.0
        # From each operation to the job's end: the least work, and what only one machine can do.
        self._work = _to_the_end(shortest)
        self._sure_load = _to_the_end(np.where(able & (options == 1), self._durations, 0))
        self._next, self._to_do = np.zeros(len(shop.jobs), int), able.any(-1)
        self._job_free, self._machine_free = np.zeros(len(shop.jobs)), np.zeros(shop.machines)
        self._prices = np.ones(shop.machines)
        for _ in range(30):  # after this, one round a step keeps up
            self._prices, _ = balance(self._prices, self._durations[self._to_do], self._machine_free, self._unit)
        self.schedule: list[Task] = []
        self._bound = 0.0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        machine, job = map(int, action)
        if not self._mask[machine, job]:
            raise ValueError(f"Machine {machine} may not take job {job} now.")
        start, end = self._start[machine, job], self._end[machine, job]
        self.schedule.append(Task(job, int(self._next[job]), machine, int(start), int(end)))
        self._to_do[job, self._next[job]] = False
        self._next[job] += 1
        self._job_free[job] = self._machine_free[machine] = end
        before, obs = self._bound, self._observe()
        return obs, (before - self._bound) / self._unit, len(self.schedule) == self._lengths.sum(), False, {}

    def most_work_remaining(self) -> tuple[int, int]:
        """A dispatching rule: of the jobs that may start, the longest, on the machine that ends it first."""
        job = np.where(self._legal.any(0), self._work[self._jobs, self._next], -1).argmax()
        return int(np.where(self._legal[:, job], self._end[:, job], np.inf).argmin()), int(job)

    def _observe(self) -> dict[str, Any]:
        now = self._jobs, self._next
        durations, work, left = self._durations[now].T, self._work[now], self._lengths - self._next
        self._start = np.maximum(self._machine_free[:, None], self._job_free)
        self._end, able = self._start + durations, np.isfinite(durations)
        # Whatever would start after the earliest possible end can wait: an optimal schedule remains in reach.
        soonest = self._end.min()
        self._legal = able & ((self._start < soonest) | (self._end == soonest))

        to_do = self._durations[self._to_do]
        self._prices, load = balance(self._prices, to_do, self._machine_free, self._unit)
        likely, costs = self._machine_free + load, durations * self._prices[:, None]
        job_bound, machine_bound = self._job_free + work, self._machine_free + self._sure_load[now].sum(0)
        bounds = job_bound.max(), machine_bound.max(), (self._machine_free.sum() + work.sum()) / len(durations)
        # No schedule from here ends sooner.
        self._bound = bound = max(self._bound, *bounds, priced_bound(self._prices, to_do, self._machine_free))

        self._mask = np.zeros(self.action_space.nvec, np.int8)
        pairs = np.zeros((*self._mask.shape, PAIR_FEATURES), np.float32)
        machines, jobs = legal = self._legal.nonzero()
        if len(jobs):
            start, duration, wanted = self._start[legal], durations[legal], able.sum(1)
            times = [
                start - start.min(),
                self._end[legal] - self._end.min(0)[jobs],  # than on the job's best machine
                duration - durations.min(0)[jobs],
                costs[legal] - costs.min(0)[jobs],
                duration,
                start - self._machine_free[machines],  # the machine's idle time
                bound - job_bound[jobs],
                bound - machine_bound[machines],
                np.full(len(jobs), bound - bounds[2]),  # whether the total of work is what limits the shop
                likely.max() - likely[machines],
            ]
            shares = [_of_most(work)[jobs], _of_most(left)[jobs], _of_most(load)[machines], _of_most(wanted)[machines]]
            price, options = self._prices[machines], able.sum(0)[jobs]
            pairs[legal] = np.log1p([*np.divide(times, self._unit), *shares, price, options]).T
            self._mask[legal] = 1
        slacks = bound - np.array([*bounds, self._job_free.min()])
        ahead = likely.max() - self._machine_free.min()
        summary = np.log1p([*slacks / self._unit, ahead / self._unit, left.sum() / len(durations)], dtype=np.float32)
        return {"action_mask": self._mask.copy(), "pairs": pairs, "summary": summary}


def _to_the_end(values: Any) -> Any:
    return values[:, ::-1].cumsum(1)[:, ::-1]


def _of_most(values: Any) -> Any:
    return values / (values.max() or 1)


def play(env: ShopEnv, policy: Callable[[Any], Any]) -> list[Task]:
    (obs, _), done = env.reset(), False
    while not done:
        obs, _, done, _, _ = env.step(policy(obs))
    return env.schedule


def by_rule(shop: Shop) -> list[Task]:
    return play(env := ShopEnv({"shop": shop}), lambda obs: env.most_work_remaining())

"""One-step tasks under a limit, each with a known optimum and several ways to keep to the limit."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from actiondist import BoundedHead, BudgetHead, GaussianHead, Head, MultiCategoricalHead, SubsetHead
from benchmarks.limit_study.assignment import Assignment
from benchmarks.limit_study.portfolio import Portfolio
from benchmarks.limit_study.roster import Roster

METHODS = ("exact", "repair", "penalty")


class Knapsack:
    """Twenty items with a value and a weight, and a capacity of 30."""

    methods = METHODS
    entities, features, capacity = 20, 2, 30

    def deal(self, rows: int) -> Tensor:
        return torch.stack([torch.rand(rows, 20), torch.randint(1, 11, (rows, 20)) / 10], -1)

    def head(self, method: str) -> Head:
        return SubsetHead(20, (0, self.capacity)) if method == "exact" else MultiCategoricalHead([2] * 20)

    def mask(self, state: Tensor) -> Any:
        return {"costs": (10 * state[..., 1]).round().long()}

    def excess(self, state: Tensor, action: Tensor) -> Tensor:
        return ((self.mask(state)["costs"] * action).sum(-1) / self.capacity - 1).clamp_min(0)

    def repair(self, state: Tensor, action: Tensor) -> Tensor:
        """Packs the chosen items in their order, until one does not fit."""
        return action * ((self.mask(state)["costs"] * action).cumsum(-1) <= self.capacity)

    def reward(self, state: Tensor, action: Tensor) -> Tensor:
        return (state[..., 0] * action).sum(-1)

    def optimum(self, state: Tensor) -> Tensor:
        best, room = torch.zeros(len(state), self.capacity + 1), torch.arange(self.capacity + 1)
        for value, weight in zip(state[..., 0].T, self.mask(state)["costs"].T, strict=True):
            left = room - weight[:, None]
            best = torch.maximum(best, (best.gather(1, left.clamp_min(0)) + value[:, None]) * (left >= 0))
        return best[:, -1]


class Shares:
    """At most 20 units over 8 sites. Each pays its demand times the square root of what it gets."""

    methods = METHODS
    entities, features = 8, 1

    def deal(self, rows: int) -> Tensor:
        return torch.rand(rows, 8, 1)

    def head(self, method: str) -> Head:
        return BudgetHead([11] * 8, (0, 20)) if method == "exact" else MultiCategoricalHead([11] * 8)

    def mask(self, state: Tensor) -> Any:
        return None

    def excess(self, state: Tensor, action: Tensor) -> Tensor:
        return (action.sum(-1) / 20 - 1).clamp_min(0)

    def repair(self, state: Tensor, action: Tensor) -> Tensor:
        """Scales the shares down, and rounds them down."""
        return action * 20 // action.sum(-1, keepdim=True).clamp_min(20)

    def reward(self, state: Tensor, action: Tensor) -> Tensor:
        return (state[..., 0] * action.sqrt()).sum(-1)

    def optimum(self, state: Tensor) -> Tensor:
        return (state * torch.arange(11).sqrt().diff()).flatten(1).topk(20).values.sum(-1)  # as returns diminish


class Charging:
    """Four batteries, each with limits of its own and a rate that it would like."""

    methods = METHODS
    entities, features = 4, 3

    def deal(self, rows: int) -> Tensor:
        return torch.cat([2 * torch.rand(rows, 4, 1) - 1, (2 * torch.rand(rows, 4, 2) - 1).sort().values], -1)

    def head(self, method: str) -> Head:
        return BoundedHead([-1.0] * 4, 1.0) if method == "exact" else GaussianHead(4)

    def mask(self, state: Tensor) -> Any:
        return {"low": state[..., 1], "high": state[..., 2]}

    def excess(self, state: Tensor, action: Tensor) -> Tensor:
        return (action - self.repair(state, action)).abs().mean(-1)

    def repair(self, state: Tensor, action: Tensor) -> Tensor:
        """Clips."""
        return action.clamp(state[..., 1], state[..., 2])

    def reward(self, state: Tensor, action: Tensor) -> Tensor:
        return (-3 * (action - state[..., 0]).abs()).exp().sum(-1)

    def optimum(self, state: Tensor) -> Tensor:
        return self.reward(state, self.repair(state, state[..., 0]))


TASKS: dict[str, Any] = {
    "knapsack": Knapsack(),
    "shares": Shares(),
    "charging": Charging(),
    "roster": Roster(),
    "portfolio": Portfolio(),
    "assignment-10x6": Assignment(10, 6),
    "assignment-20x20": Assignment(20, 20),
}

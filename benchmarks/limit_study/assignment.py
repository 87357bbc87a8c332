"""Vehicles and jobs, where each pair has a value. The Hungarian method gives the optimum."""

from __future__ import annotations

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import pad

from actiondist import Head, MatchingHead


class Assignment:
    """A pair's features are its value, and the best values of its vehicle and of its job.

    The method "sequence" is the usual way: each vehicle in turn takes a softmax over the jobs that are left.
    """

    methods = ("exact", "sequence")
    features = 3

    def __init__(self, vehicles: int, jobs: int) -> None:
        self.shape = (vehicles, jobs)
        self.entities = vehicles * jobs

    def deal(self, rows: int) -> Tensor:
        values = torch.rand(rows, *self.shape)
        features = torch.broadcast_tensors(values, values.amax(2, keepdim=True), values.amax(1, keepdim=True))
        return torch.stack(features, -1).flatten(1, 2)

    def head(self, method: str) -> Head:
        if method == "sequence":
            return MatchingHead(*self.shape, rounds=0)
        return MatchingHead(*self.shape)

    def mask(self, state: Tensor) -> None:
        return None

    def repair(self, state: Tensor, action: Tensor) -> Tensor:
        return action

    def reward(self, state: Tensor, action: Tensor) -> Tensor:
        with_idling = pad(self._values(state), (0, 1))
        return with_idling.gather(-1, action.unsqueeze(-1)).sum((1, 2))

    def optimum(self, state: Tensor) -> Tensor:
        return torch.stack([row[linear_sum_assignment(row, maximize=True)].sum() for row in self._values(state)])

    def _values(self, state: Tensor) -> Tensor:
        return state[..., 0].unflatten(1, self.shape)

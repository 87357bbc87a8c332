"""The backward recursion for a budget with one resource in NumPy, for acting on one row."""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actiondist.distributions.graphs._cost_graph import Resource
from actiondist.distributions.graphs._forward_backward import MIN_PROBABILITY


class SingleRow:
    """For one small row, the time goes into calls and not arithmetic, and NumPy's calls cost far less than torch's.

    It works with weights, not their logarithms, and gives neither gradients nor marginals.

    Attributes:
        log_partition: The log-weight of all legal actions, `(1,)`.
        is_accurate: False if the weights underflowed or overflowed, or no action is legal. Then use another engine.
    """

    def __init__(self, scores: Tensor, resource: Resource) -> None:
        self._weights = np.exp(scores.numpy()[0])
        self._costs = resource.costs.numpy()[0]
        max_total = resource.max_total

        # beta[s] is the weight of all the ways to finish from state s. It is long enough for any cost from any state.
        beta = np.zeros(2 * max_total + 2)
        first_final = max(int(resource.low), 0)
        last_final = min(int(resource.high), max_total)
        beta[first_final : max(last_final + 1, 0)] = 1.0

        self._betas: list[NDArray[np.float64]] = []  # after each axis
        for weights, costs in zip(self._weights[::-1], self._costs[::-1], strict=True):
            self._betas.insert(0, beta)
            weight_by_cost = np.bincount(costs, weights, max_total + 2)
            earlier = np.zeros(len(beta))
            earlier[: max_total + 1] = np.correlate(beta, weight_by_cost)
            beta = earlier

        partition = beta[0]
        self.is_accurate = MIN_PROBABILITY < partition < math.inf
        log_partition = math.nan
        if self.is_accurate:
            log_partition = math.log(partition)
        self.log_partition = scores.new_full((1,), log_partition)

    def sample_once(self) -> Tensor:
        """Draws one action `(axes,)`, by inverting each axis's cumulative distribution in turn."""
        quantiles = torch.rand(len(self._costs), dtype=torch.float64, device="cpu").tolist()
        state = 0
        choices = []
        for weights, costs, beta, quantile in zip(self._weights, self._costs, self._betas, quantiles, strict=True):
            cumulative = (weights * beta[state:][costs]).cumsum()
            choice = cumulative.searchsorted(quantile * cumulative[-1], "right")
            choices.append(choice)
            state += costs[choice]
        return torch.from_numpy(np.array(choices))

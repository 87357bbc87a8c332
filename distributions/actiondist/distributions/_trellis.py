"""The problem that the engines of a budget solve: independent axes, conditioned on the total of their costs."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Trellis(NamedTuple):
    """A layered graph with a layer per axis. A state is the cost so far, and an edge is a value of the axis.

    A path is an action, and its weight is `exp` of the sum of its scores. It is legal if `low <= total cost <= high`.

    Attributes:
        scores: The score of each value, `(rows, axes, values)`, and -inf where it is illegal.
        costs: The cost of each value, as integers shaped like `scores`. None exceeds `max_total + 1`.
        low: The lower limit of each row, `(rows,)`.
        high: The upper limit of each row, `(rows,)`.
        max_total: A number that no upper limit exceeds.
    """

    scores: Tensor
    costs: Tensor
    low: Tensor
    high: Tensor
    max_total: int

    def with_scores(self, scores: Tensor) -> Trellis:
        return Trellis(scores, self.costs, self.low, self.high, self.max_total)

    def unweighted(self) -> Trellis:
        """The same legal actions, all with a score of 0."""
        is_illegal = self.scores == -math.inf
        return self.with_scores(torch.zeros_like(self.scores).masked_fill(is_illegal, -math.inf))

    def select(self, rows: Tensor) -> Trellis:
        """Only the rows whose flag is set."""
        return Trellis(self.scores[rows], self.costs[rows], self.low[rows], self.high[rows], self.max_total)

    def states(self) -> Tensor:
        """The numbers from 0 to `max_total + 1`. The last stands for every total above `max_total`."""
        return torch.arange(self.max_total + 2, device=self.scores.device)

    def is_final(self) -> Tensor:
        """Whether a legal path may end in each state, `(rows, states)`."""
        states = self.states()
        return (states >= self.low[:, None]) & (states <= self.high[:, None])

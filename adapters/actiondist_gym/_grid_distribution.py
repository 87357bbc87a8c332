"""A discrete policy in a space's own coordinates."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, constraints, kl_divergence, register_kl

from actiondist import MaskedCategorical
from actiondist.authoring import Action, ActionLike, as_tensor
from actiondist_gym._recoded import RecodedDistribution
from actiondist_gym._spaces import Grid


class GridDistribution(RecodedDistribution):
    """A discrete policy whose actions have a space's start, shape and dtype. `logits` and `probs` stay flat.

    Args:
        base: A policy over the same axes in row-major order, counting from 0.
        grid: The space.
    """

    def __init__(self, base: Distribution, grid: Grid) -> None:
        super().__init__(base, grid.shape)
        self.grid = grid
        self.nvec = grid.nvec

    def _arguments(self) -> dict[str, Any]:
        return {"base": self.base, "grid": self.grid}

    @property
    def mean(self) -> Tensor:
        from_zero = super().mean
        return from_zero + from_zero.new_tensor(self.grid.start).view(self.grid.shape)

    @property
    def support(self) -> constraints.Constraint:
        device = self.logits.device if hasattr(self.base, "logits") else None
        low = torch.tensor(self.grid.start, device=device).view(self.grid.shape)
        high = low + low.new_tensor(self.nvec).view(self.grid.shape) - 1
        each_axis: constraints.Constraint = constraints.integer_interval(low, high)
        if self.grid.shape:
            return constraints.independent(each_axis, len(self.grid.shape))
        return each_axis

    def marginal(self, axis: int) -> Distribution:
        """The axes are numbered in row-major order. One that does not start at 0 keeps its values."""
        choice: MaskedCategorical = self._method_of_base("marginal")(axis)
        start = self.grid.start[axis]
        if start == 0:
            return choice
        return GridDistribution(choice, Grid((), choice.nvec, [start], torch.int64))

    def _to_space(self, action: Action) -> Tensor:
        return to_space(action, self.grid, self.base.event_shape)

    def _from_space(self, action: ActionLike) -> Tensor:
        return from_space(action, self.grid, self.base.event_shape)

    def _arranged(self, values: Action) -> Tensor:
        values = as_tensor(values)
        batch = values.shape[: values.dim() - len(self.base.event_shape)]
        return values.reshape(batch + self.event_shape)


def to_space(action: Action, grid: Grid, event_shape: torch.Size) -> Tensor:
    """From actions `(..., *event_shape)` that count from 0, to the space's coordinates."""
    axes = as_tensor(action).unsqueeze(-1).flatten(-1 - len(event_shape))
    return grid.from_axes(axes)


def from_space(action: ActionLike, grid: Grid, event_shape: torch.Size) -> Tensor:
    """The inverse of `to_space`."""
    axes = grid.to_axes(action)
    return axes.reshape(axes.shape[:-1] + event_shape)


def _base_and_start(policy: Distribution) -> tuple[Distribution, list[int]]:
    if isinstance(policy, GridDistribution):
        return policy.base, policy.grid.start
    return policy, [0]


def _kl(p: Distribution, q: Distribution) -> Tensor:
    p_base, p_start = _base_and_start(p)
    q_base, q_start = _base_and_start(q)
    if p_start != q_start:
        raise ValueError(f"KL needs the same actions, but those of p start at {p_start} and those of q at {q_start}.")
    return kl_divergence(p_base, q_base)


for _other in (GridDistribution, MaskedCategorical, Categorical):
    register_kl(GridDistribution, _other)(_kl)
    register_kl(_other, GridDistribution)(_kl)

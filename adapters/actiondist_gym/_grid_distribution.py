"""A discrete policy in a space's own coordinates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, constraints, kl_divergence, register_kl

from actiondist import ActionDistribution, MaskedCategorical
from actiondist.authoring import Action, ActionLike, as_tensor
from actiondist.distributions._foreign import as_policy
from actiondist_gym._spaces import Grid


class GridDistribution(ActionDistribution):
    """A discrete policy whose actions have a space's start, shape and dtype. `logits` and `probs` stay flat.

    Args:
        base: A policy over the same axes in row-major order, counting from 0.
        grid: The space.
    """

    _derived = ()

    def __init__(self, base: Distribution, grid: Grid) -> None:
        self.base = as_policy(base)
        self.grid = grid
        self.nvec = grid.nvec
        self.has_enumerate_support = base.has_enumerate_support
        self.is_listable = self.base.is_listable
        self._batch_shape = base.batch_shape
        self._event_shape = torch.Size(grid.shape)

    def _arguments(self) -> dict[str, Any]:
        return {"base": self.base, "grid": self.grid}

    @property
    def logits(self) -> Tensor:
        logits: Tensor = self.base.logits  # type: ignore[attr-defined]  # if it has none, then neither has this
        return logits

    @property
    def probs(self) -> Tensor:
        probs: Tensor = self.base.probs  # type: ignore[attr-defined]  # likewise
        return probs

    @property
    def mode(self) -> Tensor:
        return self._to_space(self.base.mode)

    @property
    def placeholder(self) -> Tensor:
        return self._to_space(self.base.placeholder)

    @property
    def support(self) -> constraints.Constraint:
        device = self.logits.device if hasattr(self.base, "logits") else None
        low = torch.tensor(self.grid.start, device=device).view(self.grid.shape)
        high = low + low.new_tensor(self.nvec).view(self.grid.shape) - 1
        each_axis: constraints.Constraint = constraints.integer_interval(low, high)
        if self.grid.shape:
            return constraints.independent(each_axis, len(self.grid.shape))
        return each_axis

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._to_space(self.base.sample(torch.Size(sample_shape)))

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._to_space(self.base.enumerate_support(expand))

    def log_prob(self, value: ActionLike) -> Tensor:
        return self.base.log_prob(from_space(value, self.grid, self.base.event_shape))

    def along(self, action: ActionLike) -> GridDistribution:
        return GridDistribution(self.base.along(from_space(action, self.grid, self.base.event_shape)), self.grid)

    def applies(self, action: ActionLike) -> Tensor | None:
        flags = self.base.applies(from_space(action, self.grid, self.base.event_shape))
        if not isinstance(flags, Tensor):
            return None
        batch = flags.shape[: flags.dim() - len(self.base.event_shape)]
        return flags.reshape(batch + self.event_shape)

    def entropy(self) -> Tensor:
        return self.base.entropy()

    def log_count(self) -> Tensor:
        return self.base.log_count()

    def mode_log_prob(self) -> Tensor:
        return self.base.mode_log_prob()

    def expand(self, batch_shape: Sequence[int], _instance: Distribution | None = None) -> GridDistribution:
        return GridDistribution(self.base.expand(torch.Size(batch_shape)), self.grid)

    # What only a categorical policy has

    def top_k(self, k: int) -> GridDistribution:
        return GridDistribution(self._method_of_base("top_k")(k), self.grid)

    def top_p(self, p: float) -> GridDistribution:
        return GridDistribution(self._method_of_base("top_p")(p), self.grid)

    def epsilon_greedy(self, epsilon: float | Tensor) -> GridDistribution:
        return GridDistribution(self._method_of_base("epsilon_greedy")(epsilon), self.grid)

    def relaxed_sample(self, temperature: float | Tensor = 1.0, *, hard: bool = True) -> Tensor:
        sample: Tensor = self._method_of_base("relaxed_sample")(temperature, hard=hard)
        return sample

    def marginal(self, axis: int) -> Distribution:
        """The axes are numbered in row-major order. One that does not start at 0 keeps its values."""
        choice: MaskedCategorical = self._method_of_base("marginal")(axis)
        start = self.grid.start[axis]
        if start == 0:
            return choice
        return GridDistribution(choice, Grid((), choice.nvec, [start], torch.int64))

    def _method_of_base(self, name: str) -> Any:
        if not hasattr(self.base, name):
            raise ValueError(f"Only a categorical policy can be edited, and this one is a {type(self.base).__name__}.")
        return getattr(self.base, name)

    def _to_space(self, action: Action) -> Tensor:
        return to_space(action, self.grid, self.base.event_shape)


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

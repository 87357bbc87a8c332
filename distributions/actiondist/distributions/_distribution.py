"""What all our distributions share."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from actiondist._stored import Stored
from actiondist._tensors import Action

_Self = TypeVar("_Self", bound="ActionDistribution")


class ActionDistribution(Stored, Distribution):
    arg_constraints: dict[str, constraints.Constraint] = {}

    _batch_shape: torch.Size
    _event_shape: torch.Size
    _validate_args: bool

    def __copy__(self: _Self) -> _Self:
        clone = object.__new__(type(self))
        clone.__dict__.update(self.__dict__)
        return clone

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        # Immutable, so tensors can be shared; torch refuses to deep-copy one that is in a graph.
        return self.__copy__()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)})"

    def along(self, action: Action) -> ActionDistribution:
        """The policy along one action's path, for a learner. One with closed forms is that already."""
        return self

    @property
    def deterministic_sample(self) -> Action:
        """The name under which TorchRL looks for the greedy action."""
        return self.mode

    def _log_count(self) -> Tensor:
        """The logarithm of the number of legal actions, for the metrics. It is inf if they cannot be counted."""
        if not self.has_enumerate_support:
            return torch.full(self.batch_shape, math.inf)
        return self.log_prob(self.enumerate_support()).gt(-math.inf).sum(0).double().log()

    def _on_a_path(self) -> ActionDistribution:
        """A policy whose `_log_count` and `entropy` are of the same steps."""
        return self


def summed_along(values: Tensor, log_probs: Tensor) -> Tensor:
    """The sum of a value for each step of a sampled path, with an unbiased gradient (Zhang et al. 2018).

    The chance of reaching a step depends on the weights too. So each value is multiplied by 1, with the gradient of
    the log-probability of the steps before it.
    """
    if not log_probs.requires_grad:
        return values.sum(-1)
    change = torch.where(log_probs.isfinite(), log_probs, 0.0)
    change = change - change.detach()
    before = change.cumsum(-1) - change
    return (values + torch.where(values.isfinite(), values, 0.0) * before.expm1()).sum(-1)

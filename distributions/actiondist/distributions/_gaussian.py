"""The distribution of a continuous action."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal

from actiondist._tensors import as_tensor
from actiondist._types import ActionLike
from actiondist.distributions._distribution import ActionDistribution


class Gaussian(ActionDistribution, Independent):  # type: ignore[type-arg]
    """torch's diagonal Gaussian, but it refuses an action whose rows it would take for its dimensions."""

    def __init__(self, mean: Tensor, std: Tensor, event_dims: int) -> None:
        super().__init__(Normal(mean, std, validate_args=False), event_dims, validate_args=False)

    def _arguments(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": self.base_dist.scale, "event_dims": len(self.event_shape)}

    @property
    def mean(self) -> Tensor:
        mean: Tensor = self.base_dist.loc
        return mean

    @property
    def variance(self) -> Tensor:
        variance: Tensor = self.base_dist.variance
        return variance

    @property
    def mode(self) -> Tensor:
        return self.mean.clone()

    def log_prob(self, value: ActionLike) -> Tensor:
        action = as_tensor(value, self.mean.device)
        event = self.event_shape
        if action.dim() and action.shape[max(action.dim() - len(event), 0) :] != event:
            raise ValueError(f"Actions of shape {tuple(action.shape)} do not end in the shape {tuple(event)}.")
        log_prob: Tensor = Independent.log_prob(self, action)
        return log_prob

    def expand(self, batch_shape: Sequence[int], _instance: Distribution | None = None) -> Gaussian:
        base = self.base_dist.expand(torch.Size(batch_shape) + self.event_shape)
        return Gaussian(base.loc, base.scale, len(self.event_shape))

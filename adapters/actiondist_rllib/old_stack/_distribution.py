"""A head's distribution behind the old stack's interface."""

from __future__ import annotations

from typing import Any

import torch
from ray.rllib.models.torch.torch_action_dist import TorchDistributionWrapper
from torch import Tensor

from actiondist_gym import Decoder


class ModelDistribution(TorchDistributionWrapper):
    """The base class does the rest once a subclass sets these three attributes."""

    dist: Any
    decoder: Decoder
    errors: list[ValueError]  # from rows in which nothing was legal

    def sample(self) -> Tensor:
        return self._act(self.dist.sample())

    def deterministic_sample(self) -> Tensor:
        return self._act(self.dist.mode)

    def _act(self, action: Tensor) -> Tensor:
        # A policy first acts on a dummy batch of zeros. After that it acts only on live steps.
        if self.errors and getattr(self.model, "_has_acted", False):
            raise self.errors[0]
        self.model._has_acted, self.last_sample = True, action
        return action

    def logp(self, actions: Tensor) -> Tensor:
        padding = self.decoder.padding  # a distribution here is not told which rows are padding
        filled = padding.fill_actions(torch.as_tensor(actions))
        example: Any = padding.action
        if example.is_floating_point():
            filled = filled.to(example.dtype)
        return self.dist.log_prob(filled)

"""A head's distribution behind the old stack's interface."""

from __future__ import annotations

from typing import Any

import torch
from ray.rllib.models.torch.torch_action_dist import TorchDistributionWrapper
from torch import Tensor

from actiondist_gym import Decoder
from actiondist_rllib._batches import Padding


class ZeroPadding(Padding):
    """A distribution here is not told which rows are padding. But if zeros are no policy or no action, those are."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self.zero_is_logits = _works(decoder, torch.zeros_like(self.logits), self.action)
        self.zero_is_action = _works(decoder, self.logits, torch.zeros_like(self.action))

    def mend_logits(self, logits: Tensor) -> Tensor:
        return logits if self.zero_is_logits else self.fill_logits(logits, logits.bool().any(-1))

    def mend_actions(self, actions: Tensor) -> Tensor:
        actions = torch.as_tensor(actions)
        if not self.zero_is_action:
            actions = self.fill_actions(actions, actions.reshape(len(actions), -1).bool().any(-1))
        return actions.to(self.action.dtype) if self.action.is_floating_point() else actions


def _works(decoder: Decoder, logits: Tensor, action: Tensor) -> bool:
    try:
        return bool(decoder.distribution(logits).log_prob(action).isfinite())
    except (ValueError, RuntimeError):
        return False


class ModelDistribution(TorchDistributionWrapper):
    """The base class does the rest once a subclass sets these three attributes."""

    dist: Any
    padding: ZeroPadding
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
        return self.dist.log_prob(self.padding.mend_actions(actions))

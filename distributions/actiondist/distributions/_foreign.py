"""Any torch distribution, with what a learner needs and it may lack."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Independent,
    TransformedDistribution,
    kl_divergence,
    register_kl,
)

from actiondist._tensors import Action, as_tensor
from actiondist.distributions._categorical import from_torch
from actiondist.distributions._distribution import ActionDistribution
from actiondist.masks._flags import tensors_in


def complete(distribution: Distribution) -> ActionDistribution:
    return distribution if isinstance(distribution, ActionDistribution) else Completed(distribution)


class Completed(ActionDistribution):
    """Where `base` has no closed form for the entropy or KL, one sample estimates its value and its gradient."""

    def __init__(self, base: Distribution) -> None:
        self.base, self.has_enumerate_support = base, base.has_enumerate_support
        self._batch_shape, self._event_shape = base.batch_shape, base.event_shape

    def _arguments(self) -> dict[str, Any]:
        return {"base": self.base}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "base":
            raise AttributeError(name)
        return getattr(self.base, name)

    @property
    def support(self) -> Any:
        return self.base.support

    @property
    def mode(self) -> Action:
        return _mode(self.base)

    def sample(self, sample_shape: Sequence[int] = ()) -> Action:
        return self.base.sample(torch.Size(sample_shape))

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self.base.enumerate_support(expand)

    def log_prob(self, value: Action) -> Tensor:
        action: Action = value if isinstance(value, (dict, tuple)) else as_tensor(value)
        return self.base.log_prob(action)

    def along(self, action: Action) -> ActionDistribution:
        own = getattr(self.base, "along", None)
        return self if own is None else complete(own(action))

    def entropy(self) -> Tensor:
        try:
            return self.base.entropy()
        except NotImplementedError:
            return -self._mean_log_ratio(None)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Completed:
        return Completed(self.base.expand(torch.Size(batch_shape)))

    def _mean_log_ratio(self, other: Distribution | None) -> Tensor:
        """An unbiased estimate of the mean of log(p / q) under p, where no `other` stands for q = 1."""
        base = self.base
        action = base.rsample() if base.has_rsample else base.sample()
        logp, logq = base.log_prob(action), 0.0 if other is None else other.log_prob(action)
        if base.has_rsample:
            return logp - logq
        return (logp.detach() - logq) * (logp - logp.detach()).exp()  # 1, with the gradient of the sample's chance


def _mode(distribution: Distribution) -> Action:
    if type(distribution) is Independent:
        return _mode(distribution.base_dist)
    try:
        mode = distribution.mode
        return mode.nan_to_num(0.0) if isinstance(distribution, Bernoulli) else mode  # which gives NaN for a tie
    except NotImplementedError:
        if not isinstance(distribution, TransformedDistribution):
            raise NotImplementedError(
                f"{type(distribution).__name__} has no mode, which greedy actions need. Give it that property."
            ) from None
    action = _mode(distribution.base_dist)  # as is usual for a squashed Gaussian
    for transform in distribution.transforms:
        action = transform(action)
    return action


def _kl(p: Distribution, q: Distribution) -> Tensor:
    first, second = (each.base if isinstance(each, Completed) else each for each in (p, q))
    try:  # torch's own formula has a NaN gradient where an action is illegal
        return kl_divergence(from_torch(first) if type(first) is Categorical else first, second)
    except NotImplementedError:
        return Completed(first)._mean_log_ratio(second)


for _pair in ((Completed, Completed), (Completed, Distribution), (Distribution, Completed)):
    register_kl(*_pair)(_kl)


def is_continuous(distribution: Distribution, action: Action) -> bool:
    """Whether `log_prob` is a density. Floats alone do not tell: torch's Bernoulli gives them too."""
    if not any([values.is_floating_point() for values in tensors_in(action)]):
        return False
    try:
        return distribution.support is None or not distribution.support.is_discrete
    except NotImplementedError:
        return True

"""Any torch distribution, with what a learner needs and it may lack."""

from __future__ import annotations

import contextlib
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
    constraints,
    kl_divergence,
    register_kl,
)

from actiondist._random import private_rng
from actiondist._tensors import as_tensor, can_check
from actiondist._types import Action, ActionLike
from actiondist.distributions._categorical import from_torch
from actiondist.distributions._distribution import ActionDistribution, estimate_log_ratio


def as_policy(distribution: Distribution) -> ActionDistribution:
    """An `ActionDistribution` for whatever a head's `distribution` gave."""
    if isinstance(distribution, ActionDistribution):
        return distribution
    return Completed(distribution)


class Completed(ActionDistribution):
    """Forwards to `base`, and fills in the defaults of `ActionDistribution` for what that lacks."""

    def __init__(self, base: Distribution) -> None:
        self.base = base
        self.has_enumerate_support = base.has_enumerate_support
        self.is_listable = getattr(base, "is_listable", True)
        self._batch_shape = base.batch_shape
        self._event_shape = base.event_shape

    def _arguments(self) -> dict[str, Any]:
        return {"base": self.base}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "base":
            raise AttributeError(name)
        return getattr(self.base, name)

    @property
    def support(self) -> constraints.Constraint | None:
        return self.base.support

    @property
    def mode(self) -> Tensor:
        return _mode(self.base)

    @property
    def mean(self) -> Action:  # type: ignore[override]
        try:
            return self.base.mean
        except NotImplementedError:
            return self._undefined_moment()

    @property
    def variance(self) -> Action:  # type: ignore[override]
        try:
            return self.base.variance
        except NotImplementedError:
            return self._undefined_moment()

    @property
    def placeholder(self) -> Action:
        if hasattr(type(self.base), "placeholder"):
            own: Action = self.__getattr__("placeholder")
            return own
        # It may have no mode, or one that is NaN or has no finite density.
        with contextlib.suppress(NotImplementedError, ValueError):
            mode = self.mode
            log_prob = self.log_prob(mode)
            if not can_check(log_prob) or log_prob.isfinite().all():
                return mode
        with private_rng():
            return self.sample()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base.sample(torch.Size(sample_shape))

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self.base.enumerate_support(expand)

    def log_prob(self, value: ActionLike) -> Tensor:
        # Torch's signature knows only tensors, but a user's distribution may have nested actions.
        action: Any = value if isinstance(value, (dict, tuple)) else as_tensor(value)
        return self.base.log_prob(action)

    def along(self, action: ActionLike) -> ActionDistribution:
        if not hasattr(self.base, "along"):
            return self
        return as_policy(self.base.along(action))

    def entropy(self) -> Tensor:
        try:
            return _with_safe_gradients(self.base).entropy()
        except NotImplementedError:
            return -estimate_log_ratio(self.base, None)

    def log_count(self) -> Tensor:
        count: Tensor = getattr(self.base, "log_count", super().log_count)()
        return count

    def mode_log_prob(self) -> Tensor:
        log_prob: Tensor = getattr(self.base, "mode_log_prob", super().mode_log_prob)()
        return log_prob

    def expand(self, batch_shape: Sequence[int], _instance: Distribution | None = None) -> Completed:
        return Completed(self.base.expand(torch.Size(batch_shape)))


def _with_safe_gradients(distribution: Distribution) -> Distribution:
    """Ours in place of torch's `Categorical`, whose entropy and KL can have a NaN gradient at an illegal action."""
    if type(distribution) is Categorical:
        return from_torch(distribution)
    if type(distribution) is Independent and type(distribution.base_dist) is Categorical:
        axes = from_torch(distribution.base_dist)
        return Independent(axes, distribution.reinterpreted_batch_ndims, validate_args=False)
    return distribution


def _mode(distribution: Distribution) -> Tensor:
    if type(distribution) is Independent:
        return _mode(distribution.base_dist)
    if isinstance(distribution, Bernoulli):
        return distribution.mode.nan_to_num(0.0)  # torch gives NaN for a tie
    try:
        return distribution.mode
    except NotImplementedError:
        if not isinstance(distribution, TransformedDistribution):
            raise NotImplementedError(
                f"{type(distribution).__name__} has no mode, which greedy actions need. Give it that property."
            ) from None

    # The image of the base's mode, as is usual for a squashed Gaussian.
    action = _mode(distribution.base_dist)
    for transform in distribution.transforms:
        action = transform(action)
    return action


def _unwrap(distribution: Distribution) -> Distribution:
    if isinstance(distribution, Completed):
        return distribution.base
    return distribution


@register_kl(Completed, Completed)
@register_kl(Completed, Distribution)
@register_kl(Distribution, Completed)
def _completed_kl(p: Distribution, q: Distribution) -> Tensor:
    p = _unwrap(p)
    q = _unwrap(q)
    try:
        return kl_divergence(_with_safe_gradients(p), q)
    except NotImplementedError:
        return estimate_log_ratio(p, q)

"""A head's distribution behind the new stack's interface."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.distributions import kl_divergence

from actiondist_gym import Decoder
from actiondist_rllib._compat import Distribution
from actiondist_rllib._permanent import permanent


@permanent
class ModuleDistribution(Distribution):
    """`from_logits` gets nothing but the tensor, so each module has a subclass that holds its decoder."""

    decoder: Decoder

    def __init__(self, dist: Any, greedy: bool = False) -> None:
        self.dist, self.greedy = dist, greedy

    @classmethod
    def from_logits(cls, logits: Tensor, **kwargs: Any) -> ModuleDistribution:
        return cls(cls.decoder.distribution(logits))

    @classmethod
    def required_input_dim(cls, space: Any = None, **kwargs: Any) -> int:
        return cls.decoder.head.param_size

    def to_deterministic(self) -> ModuleDistribution:
        return type(self)(self.dist, greedy=True)

    def sample(self, *, sample_shape: Any = None, return_logp: bool = False, **kwargs: Any) -> Any:
        action = self.dist.mode if self.greedy else self.dist.sample(sample_shape or ())
        return (action, self.logp(action)) if return_logp else action

    def rsample(self, **kwargs: Any) -> Any:
        raise NotImplementedError("Discrete actions have no reparameterised sample. Use sample().")

    def logp(self, value: Any, **kwargs: Any) -> Tensor:
        return self.dist.log_prob(value)

    def entropy(self, **kwargs: Any) -> Tensor:
        return self.dist.entropy()

    def kl(self, other: Any, **kwargs: Any) -> Tensor:
        return kl_divergence(self.dist, other.dist)

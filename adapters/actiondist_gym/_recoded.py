"""A head and a policy that are another's, but write its actions in the form that a space has."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.distributions import Distribution

from actiondist import ActionDistribution, Head
from actiondist.authoring import Action, ActionLike, Mask, as_tensor
from actiondist.distributions._foreign import as_policy
from actiondist.heads._head import spec_of

_Self = TypeVar("_Self", bound="RecodedDistribution")


class RecodedDistribution(ActionDistribution):
    """The policy `base`, whose actions a subclass translates one to one. `logits` and `probs` stay those of `base`."""

    _derived: ClassVar[tuple[str, ...]] = ()

    def __init__(self, base: Distribution, event_shape: Sequence[int]) -> None:
        self.base = as_policy(base)
        self.has_enumerate_support = base.has_enumerate_support
        self.is_listable = self.base.is_listable
        self._batch_shape = base.batch_shape
        self._event_shape = torch.Size(event_shape)

    @abc.abstractmethod
    def _to_space(self, action: Action) -> Tensor:
        """From an action of `base` to one of the space."""

    @abc.abstractmethod
    def _from_space(self, action: ActionLike) -> Action:
        """The inverse of `_to_space`."""

    @abc.abstractmethod
    def _arranged(self, values: Action) -> Tensor:
        """From a value for each element of an action of `base` to the space's shape. The values are not changed."""

    @property
    def logits(self) -> Tensor:
        logits: Tensor = self.base.logits  # type: ignore[attr-defined]  # if it has none, then neither has this
        return logits

    @property
    def probs(self) -> Action:
        probs: Action = self.base.probs  # type: ignore[attr-defined]  # likewise
        return probs

    @property
    def mode(self) -> Tensor:
        return self._to_space(self.base.mode)

    @property
    def placeholder(self) -> Tensor:
        return self._to_space(self.base.placeholder)

    @property
    def mean(self) -> Tensor:
        return self._arranged(self.base.mean)

    @property
    def variance(self) -> Tensor:
        return self._arranged(self.base.variance)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._to_space(self.base.sample(torch.Size(sample_shape)))

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._to_space(self.base.enumerate_support(expand))

    def log_prob(self, value: ActionLike) -> Tensor:
        return self.base.log_prob(self._from_space(value))

    def along(self: _Self, action: ActionLike) -> _Self:
        return self._with_base(self.base.along(self._from_space(action)))

    def applies(self, action: ActionLike) -> Tensor | None:
        flags = self.base.applies(self._from_space(action))
        if flags is None:
            return None
        return self._arranged(flags)

    def entropy(self) -> Tensor:
        return self.base.entropy()

    def log_count(self) -> Tensor:
        return self.base.log_count()

    def mode_log_prob(self) -> Tensor:
        return self.base.mode_log_prob()

    def expand(self: _Self, batch_shape: Sequence[int], _instance: Distribution | None = None) -> _Self:
        return self._with_base(self.base.expand(torch.Size(batch_shape)))

    # What only a categorical policy has

    def cross_entropy(self, target: ActionLike) -> Tensor:
        cross_entropy: Tensor = self._method_of_base("cross_entropy")(target)
        return cross_entropy

    def top_k(self: _Self, k: int) -> _Self:
        return self._with_base(self._method_of_base("top_k")(k))

    def top_p(self: _Self, p: float) -> _Self:
        return self._with_base(self._method_of_base("top_p")(p))

    def epsilon_greedy(self: _Self, epsilon: float | Tensor) -> _Self:
        return self._with_base(self._method_of_base("epsilon_greedy")(epsilon))

    def relaxed_sample(self, temperature: float | Tensor = 1.0, *, hard: bool = True) -> Action:
        sample: Action = self._method_of_base("relaxed_sample")(temperature, hard=hard)
        return sample

    def _method_of_base(self, name: str) -> Any:
        if not hasattr(self.base, name):
            raise ValueError(f"Only a categorical policy has {name}, and this one is a {type(self.base).__name__}.")
        return getattr(self.base, name)

    def _with_base(self: _Self, base: Distribution) -> _Self:
        other = self.__copy__()
        RecodedDistribution.__init__(other, base, self._event_shape)
        return other


class RecodedHead(Head):
    """The head `base`, whose policy and masks a subclass translates. Its final logits are those of `base`."""

    _derived: ClassVar[tuple[str, ...]] = ("_base_spec",)

    def __init__(self, base: Head) -> None:
        super().__init__()
        self.base = base
        self.param_size = base.param_size
        self.follows_paths = base.follows_paths
        self._base_spec = spec_of(base)

    @abc.abstractmethod
    def _recoded(self, policy: Distribution) -> RecodedDistribution:
        """A policy of `base`, with the space's actions."""

    @abc.abstractmethod
    def _base_mask(self, mask: Mask, params: Tensor) -> Mask:
        """From a mask for the space to one for `base`."""

    def forward(self, params: Tensor, mask: Mask = None) -> RecodedDistribution:
        params = as_tensor(params)
        return self._recoded(self.base(params, self._base_mask(mask, params)))

    def logits(self, params: Tensor, mask: Mask = None) -> Tensor:
        params = as_tensor(params)
        return self.base.logits(params, self._base_mask(mask, params))

    def distribution(self, logits: Tensor) -> RecodedDistribution:
        return self._recoded(self.base.distribution(logits))

    def is_empty(self, params: Tensor, mask: Mask = None) -> Tensor:
        return self.base.is_empty(params, self._base_mask(mask, params))

    def is_idle(self, params: Tensor, mask: Mask = None) -> Tensor:
        return self.base.is_idle(params, self._base_mask(mask, params))

    def padding_logits(self, like: Tensor) -> Tensor:
        return self.base.padding_logits(like)

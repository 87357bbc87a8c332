"""The base class of our distributions, and the estimators for those without closed forms."""

from __future__ import annotations

import math
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from actiondist._nested import map_tensors, tensors_in
from actiondist._stored import Stored
from actiondist._types import Action, ActionLike

_Self = TypeVar("_Self", bound="ActionDistribution")


class ActionDistribution(Stored, Distribution):
    """The base class of action distributions: a torch `Distribution` with the extra members that learners need.

    A subclass implements `sample`, `log_prob` and `mode`. Everything else has a default. Entropy and KL are estimated
    from one sample, unless the subclass implements them too. A distribution never changes once it is built.

    Attributes:
        is_listable: Whether Q-learning may keep a value for each action of the space. Set it to False if the legal
            actions are a small share of a space that is too large to list, as with subsets.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    is_listable = True

    _derived: ClassVar[tuple[str, ...]] = ()
    _batch_shape: torch.Size
    _event_shape: torch.Size

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__bases__ == (ActionDistribution,):  # so it inherits no formula; its own `register_kl` replaces this
            register_kl(cls, cls)(estimate_log_ratio)

    @property
    def placeholder(self) -> Action:
        """An action for the rows in which this policy is a part that does not apply. By default, the mode.

        It must have a finite `log_prob` and use no random numbers. Override it if the mode is costly.
        """
        return self.mode

    @property
    def deterministic_sample(self) -> Action:
        """The name under which TorchRL looks for the greedy action."""
        return self.mode

    @property
    def mean(self) -> Action:  # type: ignore[override]
        """The mean of each element, shaped and nested like an action. By default NaN, as for torch's Categorical."""
        try:
            return super().mean  # a subclass may inherit from one of torch's distributions too
        except NotImplementedError:
            return self._undefined_moment()

    @property
    def variance(self) -> Action:  # type: ignore[override]
        """The variance of each element, shaped and nested like an action. By default NaN."""
        try:
            return super().variance
        except NotImplementedError:
            return self._undefined_moment()

    @property
    def stddev(self) -> Action:  # type: ignore[override]
        """The square root of `variance`."""
        return map_tensors(torch.sqrt, self.variance)

    def log_prob(self, value: ActionLike) -> Tensor:
        """The log-probability of whole actions, which may nest: one for each row, and -inf where illegal."""
        return super().log_prob(value)  # type: ignore[arg-type]  # torch's signature knows only tensors

    def along(self, action: ActionLike) -> ActionDistribution:
        """The policy whose entropy and KL are estimated along `action`. If they are exact, it is this policy."""
        return self

    def applies(self, action: ActionLike) -> Action | None:
        """Bools shaped and nested like `action`, which are False where it holds a placeholder.

        None means that every element counts, as it does unless the policy has parts that may not apply.
        """
        return None

    def entropy(self) -> Tensor:
        """By default, an unbiased estimate of the entropy and its gradient, from one sample."""
        try:
            return super().entropy()  # a subclass may inherit from one of torch's distributions too
        except NotImplementedError:
            return -estimate_log_ratio(self, None)

    def log_count(self) -> Tensor:
        """The logarithm of the number of legal actions in each row, for the metrics.

        By default they are enumerated, and it is inf if they cannot be.
        """
        if not self.has_enumerate_support:
            return torch.full(self.batch_shape, math.inf)
        is_legal = self.log_prob(self.enumerate_support()) > -math.inf
        return is_legal.sum(0).double().log()

    def mode_log_prob(self) -> Tensor:
        """The log-probability of the mode's discrete choices, by which a container finds its most probable action.

        A density is not a probability, so a continuous action counts 0.
        """
        mode = self.mode
        if is_continuous(self, mode):
            return tensors_in(mode)[0].new_zeros(self.batch_shape)
        return self.log_prob(mode)

    def _undefined_moment(self) -> Action:
        """NaN for each element of an action."""
        return map_tensors(lambda values: values.detach() * math.nan, self.placeholder)

    def __copy__(self: _Self) -> _Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        # A value can share its tensors, and torch refuses to deep-copy one that is in a graph.
        return self.__copy__()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)})"


def is_continuous(distribution: Distribution, action: Action) -> bool:
    """Whether `log_prob` is a density. Floats alone do not tell: torch's Bernoulli gives them too."""
    if not any([values.is_floating_point() for values in tensors_in(action)]):
        return False
    try:
        support = distribution.support
    except NotImplementedError:
        return True
    return support is None or not support.is_discrete


def estimate_log_ratio(p: Distribution, q: Distribution | None) -> Tensor:
    """An unbiased estimate of `E_p[log p(a) - log q(a)]` and its gradient, from one sample. None stands for q = 1."""
    action = p.rsample() if p.has_rsample else p.sample()
    log_p = p.log_prob(action)
    log_q = 0.0 if q is None else q.log_prob(action)
    if p.has_rsample:
        return log_p - log_q
    # The score function estimator: this weight is 1, and has the gradient of the sample's log-probability.
    weight = (log_p - log_p.detach()).exp()
    return (log_p.detach() - log_q) * weight


def sum_along_path(values: Tensor, log_probs: Tensor) -> Tensor:
    """Sums a value for each step of a sampled path, so that the gradient is unbiased too (Zhang et al. 2018).

    With each step's entropy or KL as `values`, the mean over paths is the whole policy's. The chance of reaching a
    step depends on the weights, so each value is multiplied by a factor that is 1 and has that chance's gradient:

        sum over t of values[t] * exp(s[t] - s[t].detach()),  where s[t] = sum over u < t of log_probs[u]

    Args:
        values: Shaped `(..., steps)`, each given the choices before that step.
        log_probs: The log-probability of each step's choice, shaped `(..., steps)`.

    Returns:
        The sums, shaped `(...)`.
    """
    finite_log_probs = torch.where(log_probs.isfinite(), log_probs, 0.0)
    scores = finite_log_probs - finite_log_probs.detach()
    scores_before = scores.cumsum(-1) - scores
    # Written as values + values * (factor - 1), so that an infinite value gives no NaN.
    finite_values = torch.where(values.isfinite(), values, 0.0)
    return (values + finite_values * scores_before.expm1()).sum(-1)

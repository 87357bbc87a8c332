"""Making the rows harmless that a framework adds to a batch, to give its sequences one length."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from actiondist import ActionDistribution, Head
from actiondist._nested import map_tensors, tensors_in
from actiondist.authoring import Action
from actiondist.distributions._foreign import as_policy
from actiondist_gym._types import Observation

_Actions = TypeVar("_Actions", bound=Action)


class Padding:
    """One row of final logits, and an action that they allow.

    Frameworks pad with zeros, which need not be either. Their losses multiply a padded row by 0, so it must be finite.

    Attributes:
        logits: The final logits of a padded row, on the CPU.
        action: The action of a padded row, on the CPU.
    """

    @torch.no_grad()
    def __init__(self, head: Head) -> None:
        self.logits = head.padding_logits(torch.zeros(())).cpu()
        self.action = as_policy(head.distribution(self.logits)).placeholder

        zero_logits = torch.zeros_like(self.logits)
        zero_action = map_tensors(torch.zeros_like, self.action)
        self._zeros_are_logits = _allows(lambda: as_policy(head.distribution(zero_logits)), self.action)
        self._zeros_are_an_action = _allows(lambda: as_policy(head.distribution(self.logits)), zero_action)

    def fill_logits(self, logits: Tensor, live: Tensor | None = None) -> Tensor:
        """Replaces the rows of `logits` in which `live` is False.

        Without `live`, the rows of zeros in a batch `(rows, width)` are replaced, unless zeros are valid logits.
        """
        if live is None:
            if self._zeros_are_logits:
                return logits
            live = _has_nonzero(logits)
        return _fill(logits, self.logits, live)

    def fill_actions(self, actions: _Actions, live: Tensor | None = None) -> _Actions:
        """The same for actions."""
        if live is None:
            if self._zeros_are_an_action:
                return actions
            live = _has_nonzero(actions)
        return map_tensors(lambda values, row: _fill(values, row, live), actions, self.action)

    def find_live(
        self, policy_at: Callable[[Observation], ActionDistribution], obs: Observation, actions: Action
    ) -> Tensor | None:
        """Which rows are not padding, for a framework that pads with zeros and does not say where.

        Args:
            policy_at: Gives a policy for a batch of one observation.
            obs: Tensors `(rows, ...)`.
            actions: Tensors `(rows, ...)`.

        Returns:
            A bool for each row, or None if zeros are a legal step, so that padding needs no care.
        """
        zero_obs, zero_action = map_tensors(lambda values: torch.zeros_like(values[:1]), (obs, actions))
        if _allows(lambda: policy_at(zero_obs), zero_action):
            return None
        return _has_nonzero((obs, actions))


@torch.no_grad()
def _allows(make_policy: Callable[[], ActionDistribution], action: Action) -> bool:
    try:
        return bool(make_policy().log_prob(action).isfinite())
    except (ValueError, RuntimeError):
        return False


def _has_nonzero(batch: object) -> Tensor:
    """A bool for each row of nested tensors `(rows, ...)`."""
    by_part = [values.reshape(len(values), -1).bool().any(-1) for values in tensors_in(batch)]
    return torch.stack(by_part).any(0)


def _fill(values: Tensor, row: Tensor, live: Tensor) -> Tensor:
    row_dims = values.dim() - live.dim()
    is_live = live.view(*live.shape, *[1] * row_dims)
    return torch.where(is_live, values, row.to(values))
